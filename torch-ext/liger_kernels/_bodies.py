"""Which of the known computations a class's forward is. One hook name hides several, so each is probed once.

Every answer is a tuple of constants, which torch.compile takes as it stands, or None for an unknown body.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._probe import in_isolation, noise, run, same, stand_in
from .ops._tiles import ACTIVATIONS
from .ops.norm import formula as norm_formula
from .ops.rope import formula as rope_formula

BF16, FP32 = torch.bfloat16, torch.float32
_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_ACTIVATION_NAMES = ("act_fn", "activation_fn", "act")
_ACTIVATION_CLASSES = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "Sigmoid": "sigmoid",
}
#: transformers' names for the activations of `glu`
ACTIVATION_KEYS = {name: name for name in ("silu", "gelu", "quick_gelu", "sigmoid")} | {
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def _once(probe: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[Any, Any] = {}

    def body(owner: Any) -> Any:
        forward = owner.forward  # keyed by this, since a class may be given another
        if (owner, forward) not in known:
            known[owner, forward] = in_isolation(probe, owner)
        return known[owner, forward]

    return body


def _probe_norm(cls: Any) -> tuple[str, float, str, bool, str | None] | None:
    gated = len(inspect.signature(cls.forward).parameters) == 3

    def trial(shape: tuple[int, ...], dtype: torch.dtype, weight_dtype: torch.dtype, activation: str = "silu") -> Any:
        x, weight = noise(*shape, dtype=dtype), noise(shape[-1], dtype=weight_dtype, seed=1)
        gate = noise(*shape, dtype=dtype, seed=2) if gated else None
        module, read = stand_in(cls, weight=weight, activation=activation, **dict.fromkeys(_EPS_NAMES, 0.3))
        got = run(cls.forward, module, *((x, gate) if gated else (x,)))

        def ours(offset: float, rounding: str = "gemma") -> Tensor:
            return norm_formula(x, None, gate, weight, None, (0.3, offset, rounding, activation, False, got.dtype))[0]

        return got, ours, read, (x, weight, gate)[: 2 + gated]

    got, ours, read, inputs = trial((3, 16), FP32, FP32)
    (eps_name,) = read.intersection(_EPS_NAMES)
    offset = next(offset for offset in (0.0, 1.0) if same(got, ours(offset), *inputs))
    got, ours, _, inputs = trial((2, 3, 5, 24), FP32, FP32, "sigmoid" if "activation" in read else "silu")
    if not same(got, ours(offset), *inputs):
        return None
    got, ours, *_ = trial((8, 64), BF16, BF16)
    rounding = max(("llama", "gemma"), key=lambda rounding: (got == ours(offset, rounding)).sum().item())
    dtypes = (got.dtype, trial((2, 16), BF16, FP32)[0].dtype, trial((2, 16), FP32, BF16)[0].dtype)
    promotes = {(BF16, FP32, FP32): True, (BF16, BF16, FP32): False}[dtypes]
    return eps_name, offset, rounding, promotes, "activation" if "activation" in read else None


def original_function(cls: Any) -> Any:
    """The function that kernels wrapped in this module class, or None for a class that was written as one."""
    forward = cls.forward
    if "func" in forward.__code__.co_freevars:
        return forward.__closure__[forward.__code__.co_freevars.index("func")].cell_contents
    return None


def _probe_rotary(cls: Any) -> tuple[bool, bool, bool, str, int] | None:
    function = original_function(cls)
    head = () if function else (stand_in(cls)[0],)
    function = function or cls.forward
    default_axis = list(inspect.signature(function).parameters.values())[-1].default

    def trial(size: int, axis: int, per_pair: bool, dtypes: tuple[torch.dtype, ...] = (FP32,) * 3) -> Any:
        q, k = (noise(2, heads, 5, size, dtype=dtypes[i], seed=i).transpose(1, axis) for i, heads in enumerate((4, 3)))
        cos, sin = (noise(2, 5, size // (1 + per_pair), dtype=dtypes[2], seed=seed) for seed in (2, 3))
        return (q, k), cos, sin, run(function, *head, q, k, cos, sin, axis)

    def agrees(size: int, axis: int, *style: bool) -> bool:
        try:
            inputs, cos, sin, got = trial(size, axis, style[0])
        except RuntimeError:  # a table of the other width
            return False
        want = [rope_formula(x, cos, sin, FP32, (axis, size, style[0], style[1], style[2], -1, -1)) for x in inputs]
        return all(same(a, b, x, cos, sin) for a, b, x in zip(got, want, inputs, strict=True))

    styles = itertools.product((False, True), repeat=3)
    per_pair, interleaved, reverse = next(style for style in styles if agrees(12, 1, *style) and agrees(32, 2, *style))
    mixes = ((BF16, BF16, FP32), (BF16, FP32, BF16), (FP32, BF16, BF16))
    rules = {
        (FP32, FP32, BF16, FP32, FP32, BF16): "promoted",
        (BF16, BF16, BF16, FP32, FP32, BF16): "own",
        (BF16, BF16, BF16, BF16, FP32, FP32): "q",
    }
    rule = rules[tuple(y.dtype for mix in mixes for y in trial(12, 1, per_pair, mix)[-1])]
    return per_pair, interleaved, reverse, rule, default_axis if isinstance(default_axis, int) else 1


def _probe_mlp(cls: Any) -> tuple[bool, str | None, str | None] | None:
    x, gate, up, down = noise(2, 3, 8), noise(8, seed=1), noise(8, seed=2), noise(8, seed=3)
    module, read = stand_in(
        cls,
        gate_proj=lambda x: x * gate + 1,
        up_proj=lambda x: x * up + 2,
        gate_up_proj=lambda x: torch.cat((x * gate + 1, x * up + 2), -1),
        down_proj=lambda x: x * down + 3,
        **dict.fromkeys(_ACTIVATION_NAMES, torch.tanh),
    )
    got = run(cls.forward, module, x)
    attribute = next(iter(read.intersection(_ACTIVATION_NAMES)), None)
    candidates: dict[Any, Any] = {None: torch.tanh} if attribute else ACTIVATIONS
    packed = "gate_up_proj" in read
    if len(read) != 3 - packed + bool(attribute):  # it mixes attributes that stand for the same thing here
        return None
    for name, activation in candidates.items():
        if same(got, activation(x * gate + 1) * (x * up + 2) * down + 3, x, gate, up, down):
            return packed, attribute, name
    return None


_norm, _rotary, _mlp = _once(_probe_norm), _once(_probe_rotary), _once(_probe_mlp)


@torch.compiler.assume_constant_result
def norm_body(cls: type) -> Any:
    """The name of its eps, the weight's offset, the rounding, whether the weight's dtype promotes the result, and
    the attribute that names the gate's activation."""
    return _norm(cls)


@torch.compiler.assume_constant_result
def rotary_body(cls: type) -> Any:
    """Whether the tables are per pair, the pairs interleaved and the turn reversed; whose dtype the results take
    ("promoted", "own" or "q"); and the default `unsqueeze_dim`."""
    return _rotary(cls)


@torch.compiler.assume_constant_result
def mlp_body(cls: type) -> Any:
    """Whether gate and up share a projection, the attribute that holds the activation, or else the activation."""
    return _mlp(cls)


def activation_of(function: Any) -> str | None:
    """`glu`'s name for an activation module of torch or transformers, if it has one and nobody has hooked it."""
    if function is nn.functional.silu:
        return "silu"
    cls = type(function)
    if cls.__module__ not in ("torch.nn.modules.activation", "transformers.activations"):
        return None
    if function._forward_hooks or function._forward_pre_hooks or function._backward_hooks:
        return None
    if cls is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    return _ACTIVATION_CLASSES.get(cls.__name__)
