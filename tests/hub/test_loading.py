import pytest

from .harness import PROGRAMS, REPO_ID, ROOT, SOURCE, python


@pytest.mark.slow
def test_the_readme_examples(build, hub, hub_variables, stack, tmp_path):
    hub.commit(REPO_ID, "v1", {})  # kernels 0.16 asks which versions exist, even for a local build.
    variables = {"LOCAL_KERNELS": f"{REPO_ID}={build}", **hub_variables}
    python(PROGRAMS / "readme.py", ROOT / "README.md", path=[*stack, SOURCE], cwd=tmp_path, **variables)


@pytest.mark.slow
def test_register_layers_outlasts_the_stock_table_offline(build, stack, tmp_path):
    python(PROGRAMS / "registration.py", path=[*stack, SOURCE], cwd=tmp_path, LOCAL_KERNELS=f"{REPO_ID}={build}")


@pytest.mark.slow
def test_loading_on_a_stand_in_npu(build, stack, tmp_path):
    python(PROGRAMS / "npu.py", path=stack, cwd=tmp_path, LOCAL_KERNELS=f"{REPO_ID}={build}")


def test_register_layers_needs_kernels_but_not_transformers():
    python(PROGRAMS / "without_transformers.py", path=[SOURCE])
