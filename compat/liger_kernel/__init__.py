"""Liger-Kernel's import paths, served by liger_kernels. `_names` lists them, and `_importer` makes the modules."""

import importlib.util
import sys

from ._importer import Importer

# The release whose interface this follows. A requirement such as `liger-kernel==0.8.7` accepts the suffix.
__version__ = "0.8.7+compat"

if importlib.util.find_spec("liger_kernels") is None:
    raise ImportError("this liger_kernel only forwards to liger_kernels: in its checkout, run `pip install . ./compat`")

# Ahead of the file system, where directories that an uninstalled Liger left behind would import as empty packages.
sys.meta_path.insert(0, Importer())


def __getattr__(name: str) -> object:
    """`liger_kernel.functional` needs no import of its own."""
    if name != "functional":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
