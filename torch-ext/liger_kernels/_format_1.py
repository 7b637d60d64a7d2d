"""Opens pickles of format 1, which name files of the package as it was then, and under a Hub build its id.

Python asks this finder last, so it answers only for modules that do not exist. Where the package is loaded from the
Hub and not installed, it also answers for `liger_kernels`, which later pickles name.
"""

import importlib
import re
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

from . import nn
from .patching.modules.attention import AttentionSwap
from .patching.modules.decoder_layer import LayerSwap
from .patching.modules.experts import ExpertsSwap
from .patching.modules.mlps import MlpSwap, ReluSquaredSwap
from .patching.modules.norms import LayerNormSwap, RmsNormSwap
from .patching.subclass import Swap, blank_module
from .patching.switches import Switches
from .patching.whole_model import ModelSwap

# The installed package, a build's id, or the name that `kernels` gave a build before there were ids.
_MODULE_NAME = re.compile(r"(liger_kernels|_liger_kernels_[a-z]+_\w+|liger_kernels_[0-9a-f]{6,})(\.(?P<path>.+))?")
#: These still hold the classes that they held.
_UNMOVED = (
    "",
    "_register",
    "layers",
    "nn",
    "patching",
    *(f"nn.{name}" for name in "attention distillation divergences grpo losses mlps".split()),
    *(f"nn.{name}" for name in "norm_variants norms preference tiled".split()),
)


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
    **dict.fromkeys(("nn.rows", "nn.functions", "nn.passes"), nn),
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


def _path_of(name: str) -> str | None:
    match = _MODULE_NAME.fullmatch(name)
    return match and (match["path"] or "")


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _path_of(name) in (*_MOVED, *_UNMOVED) else None

    def exec_module(self, module: ModuleType) -> None:
        path = _path_of(module.__name__) or ""
        source = _MOVED.get(path) or importlib.import_module(f".{path}", __package__)
        vars(module).update({name: value for name, value in vars(source).items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Finder())
