"""The command of kernel-builder's `ci-test`, on the files and with the packages that it has."""

import os
import re
import shutil
from importlib.metadata import distribution, packages_distributions

import pytest
from packaging.requirements import Requirement

from .harness import REPO_ID, ROOT, python


def link_with_dependencies(names, site):
    """Fill `site` with links to these installed distributions and to all that they require."""
    pending, seen = [Requirement(name) for name in names], set()
    while pending:
        wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        installed = distribution(wanted.name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(installed.locate_file(top))
        for required in map(Requirement, installed.requires or ()):
            if not required.marker or any(required.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)):
                pending.append(required)


@pytest.mark.slow
def test_kernel_builder_s_runner_passes_with_a_build_alone(build, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site-packages"
    for file in (ROOT / "build.toml", *(ROOT / "tests").rglob("*.py")):
        copy = source / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    site.mkdir()
    # There, torch brings NumPy and Triton.
    link_with_dependencies(["torch", "kernels", "pytest", "numpy", *packages_distributions()["triton"]], site)
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, (build / "torch-cpu", site))),
        "LOCAL_KERNELS": f"{REPO_ID}={build}",
        "TRITON_INTERPRET": None,
    }

    for name in ("transformers", "hypothesis", "liger_kernels"):
        assert f"No module named '{name}'" in python("-S", "-c", f"import {name}", fails=True, cwd=site, **variables)
    command = ("-m", "pytest", source / "tests", "-m", "kernels_ci", "-p", "no:cacheprovider")
    output = python("-S", *command, cwd=tmp_path, **variables)
    assert re.search(r"= \d+ passed(, \d+ warnings?)? in ", output), output
    assert "PytestUnknownMarkWarning" not in output
