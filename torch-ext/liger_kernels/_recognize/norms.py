"""Which norm a class's forward is: an RMSNorm, or a LayerNorm without a bias."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.private import parameters_of
from ..ops.norm.reference import Norm, NormOptions, Rounding, reference
from .activation_keys import ACTIVATION_KEYS
from .premises import premises_of
from .probe import OTHER_DTYPE, SCALES, ModuleClass, UnknownForward, noise, once_for_each_class, run, same, stand_in

BF16, FP32 = torch.bfloat16, torch.float32
EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_EPS = 0.3  # large enough to show in the result
_FORMS = (
    NormOptions(_EPS, rounding="gemma"),
    NormOptions(_EPS, weight_offset=1.0, rounding="gemma"),
    NormOptions(_EPS, rounding="gemma", subtract_mean=True),
)


class NormFormula(NamedTuple):
    eps_name: str  #: the module's attribute
    has_weight: bool = True
    zero_centered: bool = False  #: whether it scales by 1 + weight. To torch.compile, a float would be no constant
    rounding: Rounding = "llama"
    promotes: bool = False  #: whether a wider weight widens the result
    gated: bool = False
    activation_name: str | None = None  #: the attribute that names the gate's activation; by default it is SiLU
    subtract_mean: bool = False
    methods: tuple[str, ...] = ()  #: those of the class that the forward calls

    def of(self, module: nn.Module, dtype: torch.dtype | None, activation: str = "silu") -> Norm:
        """What this module, as it is now, does to an input of that dtype."""
        weight = out_dtype = None
        if self.has_weight:
            weight = parameters_of(module).get("weight")
            if weight is None:  # FSDP1 replaces parameters with plain attributes
                weight = getattr(module, "weight")  # noqa: B009
            if self.promotes and weight is not None and dtype is not None and weight.dtype != dtype:
                out_dtype = torch.promote_types(weight.dtype, dtype)
        eps = getattr(module, self.eps_name)
        weight_offset = 1.0 if self.zero_centered else 0.0
        return Norm(weight, NormOptions(eps, weight_offset, self.rounding, out_dtype, activation, self.subtract_mean))


class _Trial:
    """One run of the class's forward."""

    def __init__(
        self,
        cls: ModuleClass,
        settings: dict[str, bool],
        shape: tuple[int, ...],
        *,
        dtype: torch.dtype = FP32,
        weight_dtype: torch.dtype = FP32,
        activation: str = "silu",
        scale: float = 1.0,
    ) -> None:
        self.x, self.activation, self.eps = noise(*shape, dtype=dtype, scale=scale), activation, _EPS * scale**2
        is_gated = len(inspect.signature(cls.forward).parameters) == 3
        self.gate = noise(*shape, dtype=dtype, seed=2, scale=scale) if is_gated else None
        self.read: set[str] = set()
        weight = noise(shape[-1], dtype=weight_dtype, seed=1, scale=scale)
        module = stand_in(
            cls, self.read, weight=weight, activation=activation, **dict.fromkeys(EPS_NAMES, self.eps), **settings
        )
        self.got: Tensor = (
            run(cls.forward, module, self.x) if self.gate is None else run(cls.forward, module, self.x, self.gate)
        )
        self.weight = weight if "weight" in self.read else None

    def ours(self, form: NormOptions) -> Tensor:
        options = form._replace(eps=self.eps, out_dtype=self.got.dtype, activation=ACTIVATION_KEYS[self.activation])
        return reference(self.x, self.weight, options, gate=self.gate)

    def agrees(self, form: NormOptions) -> bool:
        inputs = [tensor for tensor in (self.x, self.weight, self.gate) if tensor is not None]
        return same(self.got, self.ours(form), *inputs)

    def equal_elements(self, form: NormOptions, rounding: Rounding) -> int:
        return int((self.got == self.ours(form._replace(rounding=rounding))).sum())


def _trials_of_activations(cls: ModuleClass, settings: dict[str, bool]) -> Iterator[_Trial]:
    """The module may be given any of these later. Its own table need not have them all."""
    for key, scale in itertools.product(ACTIVATION_KEYS, SCALES):
        with contextlib.suppress(KeyError):
            yield _Trial(cls, settings, (3, 24), activation=key, scale=scale)


def _probe(cls: ModuleClass, with_scale: bool | None = None, may_center: bool = False) -> NormFormula | None:
    """`with_scale` is the module's attribute of that name, by which some classes have a weight or none.

    Without `may_center`, it must be an RMSNorm.
    """
    settings = {} if with_scale is None else {"with_scale": with_scale}
    first = _Trial(cls, settings, (3, 16))
    eps_names = first.read.intersection(EPS_NAMES)
    if len(eps_names) != 1:
        raise UnknownForward(f"it does not take its eps from one of the attributes {', '.join(EPS_NAMES)}")
    form = next(filter(first.agrees, _FORMS), None)
    names_activation = "activation" in first.read
    if form is None or (form.subtract_mean and not (may_center and first.gate is None)):
        return None
    others = [_Trial(cls, settings, (2, 3, 5, 24), scale=scale) for scale in SCALES]
    if names_activation:
        others += _trials_of_activations(cls, settings)
    if not all(trial.agrees(form) for trial in others):
        return None

    narrow = _Trial(cls, settings, (8, 64), dtype=BF16, weight_dtype=BF16)
    rounds_like_llama = narrow.equal_elements(form, "llama") >= narrow.equal_elements(form, "gemma")
    with_wide_weight = _Trial(cls, settings, (2, 16), dtype=BF16).got.dtype
    with_wide_input = _Trial(cls, settings, (2, 16), weight_dtype=BF16).got.dtype
    if narrow.got.dtype != BF16 or with_wide_input != FP32 or with_wide_weight not in (BF16, FP32):
        raise UnknownForward(OTHER_DTYPE)
    return NormFormula(
        eps_name=eps_names.pop(),
        has_weight=first.weight is not None,
        zero_centered=form.weight_offset == 1.0,
        rounding="llama" if rounds_like_llama else "gemma",
        promotes=with_wide_weight == FP32,
        gated=first.gate is not None,
        activation_name="activation" if names_activation else None,
        subtract_mean=form.subtract_mean,
        methods=premises_of(cls).methods,
    )


examine_norm = once_for_each_class(_probe)
