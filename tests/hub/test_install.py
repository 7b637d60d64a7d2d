import subprocess

import pytest

from .harness import PROGRAMS, SOURCE, copy_project, python, read_files, release, unavailable

PIP_OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def wheel(project):
    python("-m", "pip", "wheel", *PIP_OFFLINE, "--wheel-dir", project / "dist", project)
    (path,) = (project / "dist").glob("liger_kernels-*-py3-none-any.whl")
    return path


def git_url(project):
    git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{project.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_install_works_outside_the_checkout(requirement, tmp_path):
    from importlib.metadata import distributions

    if release("setuptools") < (77, 0):
        unavailable("building the package offline needs setuptools 77")
    site = tmp_path / "site"
    python("-m", "pip", "install", *PIP_OFFLINE, "--target", site, requirement(copy_project(tmp_path / "project")))

    files = read_files(site / "liger_kernels")
    assert "py.typed" in files
    assert files == read_files(SOURCE / "liger_kernels")
    (installed,) = distributions(path=[str(site)])
    assert [line for line in installed.requires if "extra ==" not in line] == ["torch"]
    assert f"{installed.version} {site}" in python(PROGRAMS / "run_ops.py", path=[site], cwd=tmp_path)
