"""One file for each op, with a list `SPECS`. Every file here is found by itself."""

import importlib
import pkgutil

from ..op_spec import OpSpec

SPECS: list[OpSpec] = [
    spec for file in pkgutil.iter_modules(__path__) for spec in importlib.import_module(f".{file.name}", __name__).SPECS
]
