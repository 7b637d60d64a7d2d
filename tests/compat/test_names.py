import pytest

from .harness import environment, run


def test_every_import_path(site, tmp_path):
    run("names.py", tmp_path, site)


@pytest.mark.slow
def test_what_programs_change_by_hand(site, tmp_path):
    run("by_hand.py", tmp_path, site)


@pytest.mark.slow
def test_packed_weights(site, tmp_path):
    run("packed_weights.py", tmp_path, site)


@pytest.mark.slow
def test_every_name_of_liger_s_has_its_arguments(site, tmp_path):
    run("signatures.py", tmp_path, site, arguments=environment("liger-wheel").glob("*.whl"))
