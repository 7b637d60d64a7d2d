from .harness import run


def test_every_import_path(site, tmp_path):
    run("names.py", tmp_path, site)
