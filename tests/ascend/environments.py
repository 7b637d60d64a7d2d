"""Install what the Ascend checks need under .envs: `python -m tests.ascend.environments NAME...`.

What cannot be installed is announced here and skipped by the tests. With CI=true both are failures.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVS = ROOT / ".envs"
COMPILERS = ("1.0.0", "1.2.0")
TRITON_ASCEND = ["triton-ascend==3.2.0", "pybind11"]
IN_CI = os.environ.get("CI") == "true"


def pip(python, *arguments):
    return [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]


def overlay(*packages):
    return [pip("{python}", "--no-deps", "--target", "{prefix}", *packages)]


def conda(*packages):
    return [["micromamba", "create", "--yes", "--quiet", "--prefix", "{prefix}", "-c", "conda-forge", *packages]]


RECIPES = {
    "triton-ascend": overlay(*TRITON_ASCEND),  # on PYTHONPATH, it hides the Triton of .venv
    **{f"ascendnpu-ir-{version}": overlay(f"ascendnpu-ir=={version}") for version in COMPILERS},
    "llvm-19": conda("mlir=19.1.7", "llvm-tools=19.1.7"),
    "torch-2.7": [
        *conda("python=3.10", "pytorch=2.7.1=cpu_generic*", "numpy", "pip"),
        pip("{prefix}/bin/python", "--root-user-action=ignore", *TRITON_ASCEND, "pytest"),
    ],
}


def installed(name):
    stamp = ENVS / name / ".ready"
    return stamp.exists() and stamp.read_text() == repr(RECIPES[name])


def install(name):
    prefix = ENVS / name
    print(f"Installing {prefix.relative_to(ROOT)}", flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    for command in RECIPES[name]:
        subprocess.run([word.format(python=sys.executable, prefix=prefix) for word in command], check=True)
    (prefix / ".ready").write_text(repr(RECIPES[name]))


def main(names):
    for name in names:
        try:
            if not installed(name):
                install(name)
        except (OSError, subprocess.CalledProcessError) as error:
            if IN_CI:
                sys.exit(f"Cannot install {name}: {error}")
            print(f"{'!' * 80}\nCannot install {name}, so its tests will be SKIPPED: {error}\n{'!' * 80}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
