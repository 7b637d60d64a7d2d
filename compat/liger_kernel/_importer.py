"""Makes the modules that `_names` lists. A module fetches a name from liger_kernels when it is first asked for."""

import importlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._names import ABSENT, FORWARDS, OFFERED

ROOT = "liger_kernel."
#: path, patterns, and the module that has the names
ROWS = [(ROOT + path, patterns, source) for source, table in OFFERED.items() for path, patterns in table.items()]
MODELS = ROOT + "transformers.model."
LEAVES = [path for path, _, _ in ROWS] + [MODELS + name.partition(".")[0] for name in FORWARDS]
PATHS = {path.rsplit(".", depth)[0] for path in LEAVES for depth in range(path.count("."))}
#: Liger's models look this up in each step, so they call whatever a trainer has put there.
FUSED_LOSS = ROOT + "transformers.functional", "liger_fused_linear_cross_entropy"
#: A function that has its module's name, and in the package takes that module's place.
HIDES_ITS_MODULE = ROOT + "ops", "fused_linear_score_centering"


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _not_offered(name: str) -> str:
    return f"{name} is not offered by liger_kernels, which stands in for Liger-Kernel here"


def _fused_forward(model_class: str) -> Any:
    import transformers

    from liger_kernels.patching.head.standalone import fused_forward

    return fused_forward(getattr(transformers, model_class))


class Module(ModuleType):
    """Has the names of its own row, or as a package those of the modules directly in it."""

    def _rows(self) -> list[tuple[str, str, str]]:
        return [row for row in ROWS if self.__name__ in (row[0], row[0].rpartition(".")[0])]

    def __getattr__(self, name: str) -> Any:
        if f"{self.__name__}.{name}" in PATHS:
            module = importlib.import_module(f"{self.__name__}.{name}")
            return vars(self).get(name, module)
        if name == "__all__":
            return [offered for offered in self._offered() if not offered.startswith("_")]
        if model_class := FORWARDS.get(f"{self.__name__.removeprefix(MODELS)}.{name}"):
            return vars(self).setdefault(name, _fused_forward(model_class))
        for path, patterns, source in self._rows():
            if _matches(name, patterns):
                if path != self.__name__:
                    value = getattr(importlib.import_module(path), name, None)
                else:
                    value = getattr(importlib.import_module(source), name, None)
                if value is not None:
                    return vars(self).setdefault(name, value)
        raise AttributeError(_not_offered(f"{self.__name__}.{name}"))

    def __setattr__(self, name: str, value: Any) -> None:
        is_hidden = (self.__name__, name) == HIDES_ITS_MODULE and isinstance(value, Module)
        super().__setattr__(name, getattr(value, name) if is_hidden else value)
        if (self.__name__, name) == FUSED_LOSS:
            importlib.import_module("liger_kernels.losses.wrapped").use(value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if (self.__name__, name) == FUSED_LOSS:
            importlib.import_module("liger_kernels.losses.wrapped").use()

    def _offered(self) -> list[str]:
        names: set[str] = set()
        for _, patterns, source in self._rows():
            candidates = dir(importlib.import_module(source))
            names.update(name for name in candidates if _matches(name, patterns))
        return sorted(names)

    def __dir__(self) -> Iterable[str]:
        return {*vars(self), *self._offered()}


class Importer:
    """Every module is a package, so that `from module import absent` ends here too, and gets the reason."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in PATHS or (name.startswith(ROOT) and _matches(name.rpartition(".")[2], ABSENT)):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if spec.name not in PATHS:
            raise ImportError(_not_offered(spec.name), name=spec.name)
        return Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
