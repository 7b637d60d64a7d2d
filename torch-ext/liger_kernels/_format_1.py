"""Opens pickles of format 1, which name files of the package as it was then, and under a Hub build its id.

Python asks this finder last, so it answers only for modules that do not exist. Where the package is loaded from the
Hub, and an older one or none is installed, it also answers for `liger_kernels.saving`, which later pickles name.
"""

import importlib.util
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

from . import nn
from .ops.glu import op as glu
from .ops.norm import op as norm
from .ops.norm_rope import op as norm_rope
from .ops.rope import op as rope
from .patching.modules.attention import AttentionSwap
from .patching.modules.decoder_layer import LayerSwap
from .patching.modules.experts import ExpertsSwap
from .patching.modules.mlps import MlpSwap, ReluSquaredSwap
from .patching.modules.norms import LayerNormSwap, RmsNormSwap
from .patching.subclass import Swap, blank_module
from .patching.switches import Switches
from .patching.whole_model import ModelSwap

# The installed package, a build's id, or the name that `kernels` gave a build before there were ids.
_MODULE_NAME = re.compile(
    r"(?P<root>liger_kernels|_liger_kernels_[a-z]+_\w+|liger_kernels_[0-9a-f]{6,})(\.(?P<path>.+))?"
)
#: These files have become folders, whose functions a module may hold.
_FOLDERS = {"ops.glu": glu, "ops.norm": norm, "ops.norm_rope": norm_rope, "ops.rope": rope}


class _SavedSwap(NamedTuple):
    """Where `build` named the function that made the forward, it now finds one that makes today's swap."""

    switch: str
    build: Callable[..., Swap[object]]
    constants: tuple[object, ...]
    note: str


def _blank(base: type, saved: _SavedSwap) -> object:
    return blank_module(base, saved.build(*saved.constants))


def _rms_norm(formula: tuple[object, ...], n_inputs: int) -> RmsNormSwap:
    _, weight_offset, *_ = formula
    return RmsNormSwap(with_scale=weight_offset is not None)


def _attention(rotaries: tuple[str, ...], projections: tuple[str, ...], norms: tuple[str, ...]) -> AttentionSwap:
    return AttentionSwap(fuse_projections=bool(projections), fuse_head_norms=bool(norms))


def _model(fuse: bool) -> ModelSwap:
    """Only the loss's switch was saved. The modules inside carry their own."""
    return ModelSwap(Switches(cross_entropy=not fuse, fused_linear_cross_entropy=fuse), with_loss=True)


class _SavedLayout:
    """A layer's structure, which is read from its source again."""

    def __new__(cls, *fields: object) -> "_SavedLayout":
        return super().__new__(cls)


_MOVED: dict[str, object] = {
    **dict.fromkeys(("nn.rows", "nn.functions", "nn.passes", "ops.norm_variants"), nn),
    **_FOLDERS,
    "patching.swap": SimpleNamespace(_blank=_blank, Swap=_SavedSwap),
    "patching.blocks": SimpleNamespace(
        _rms_norm_forward=_rms_norm,
        _layer_norm_forward=LayerNormSwap,
        _mlp_forward=lambda formula, fuse: MlpSwap(fuse=fuse),
        _relu_squared_forward=ReluSquaredSwap,
    ),
    "patching.attention": SimpleNamespace(_attention_forward=_attention),
    "patching.experts": SimpleNamespace(_experts_forward=lambda fuse: ExpertsSwap(fuse=fuse)),
    "patching.flow": SimpleNamespace(Layout=_SavedLayout),
    "patching.layer": SimpleNamespace(_layer_forward=lambda layout: LayerSwap()),
    "patching.loss": SimpleNamespace(_loss_forward=_model),
}


class _StandIn(ModuleType):
    """A module that does not exist, with the names of one that does."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name not in ("__version__", "__all__"):
            raise AttributeError(name)
        root, _, path = self.__name__.partition(".")
        if root != "liger_kernels" and isinstance(sys.modules.get(root), _StandIn):
            for other in [other for other in sys.modules if other.partition(".")[0] == root]:
                del sys.modules[other]  # a pickle has what it came for, and that build may yet be loaded
        return getattr(_MOVED.get(path) or importlib.import_module(f".{path}", __package__), name)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        match = _MODULE_NAME.fullmatch(name)
        if match is None:
            return None
        inside = match["path"]
        is_ours = inside is None or inside in _MOVED or inside == "saving"
        if not is_ours and isinstance(sys.modules.get(match["root"]), _StandIn):
            is_ours = importlib.util.find_spec(f".{inside}", __package__) is not None
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.append(_Finder())
    for path, functions in _FOLDERS.items():  # they exist, so the finder is not asked
        vars(sys.modules[f"{__package__}.{path}"])["__getattr__"] = partial(_function_in, functions)


def _function_in(module: ModuleType, name: str) -> object:
    value = getattr(module, name, None)
    if getattr(value, "__module__", None) != module.__name__:
        raise AttributeError(name)
    return value
