"""Which of the known computations a class's forward is. One hook name hides several, so each is probed once.

Every answer is a tuple of constants, which torch.compile takes as it stands, or None for an unknown body. The
`examine_*` functions give the answer together with the reason for a None. Nothing here warns.
"""

import inspect
import itertools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ._hooks import has_global_hooks, is_watched
from ._probe import Finding, UnknownBody, examine, noise, run, run_with_matmuls, same, stand_in
from .ops._tiles import ACTIVATIONS
from .ops.norm import formula as norm_formula
from .ops.rope import formula as rope_formula
from .ops.rope import promoted

BF16, FP32 = torch.bfloat16, torch.float32
EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_OTHER_DTYPE = "its result has another dtype than the kernels give"
_ACTIVATION_NAMES = ("act_fn", "activation_fn", "act")
_KNOWN_LOSSES = (
    ("transformers.loss.loss_utils", "ForCausalLMLoss"),
    (f"{__package__}.losses.causal_lm", "LigerForCausalLMLoss"),
)
_ACTIVATION_MODULES = ("torch.nn.modules.activation", "transformers.activations")
_ACTIVATION_CLASSES = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLUSquaredActivation": "relu2",
    "Sigmoid": "sigmoid",
}
#: transformers' names for the activations of `glu`
ACTIVATION_KEYS = {name: name for name in ("silu", "gelu", "quick_gelu", "sigmoid")} | {
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def _once(probe: Callable[..., Any]) -> Callable[..., Finding]:
    known: dict[Any, Finding] = {}

    def finding(owner: Any, *switches: bool) -> Finding:
        key = owner, owner.forward, switches  # a class may be given another forward
        if key not in known:
            known[key] = examine(probe, owner, *switches)
        return known[key]

    return finding


def _probe_norm(cls: Any, *with_scale: bool) -> tuple[str, float | None, str, bool, str | None] | None:
    offered = dict.fromkeys(EPS_NAMES, 0.3) | ({"with_scale": with_scale[0]} if with_scale else {})
    gated = len(inspect.signature(cls.forward).parameters) == 3

    def trial(shape: tuple[int, ...], dtype: torch.dtype, weight_dtype: torch.dtype, activation: str = "silu") -> Any:
        x, weight = noise(*shape, dtype=dtype), noise(shape[-1], dtype=weight_dtype, seed=1)
        gate = noise(*shape, dtype=dtype, seed=2) if gated else None
        module, read = stand_in(cls, weight=weight, activation=activation, **offered)
        got = run(cls.forward, module, *((x, gate) if gated else (x,)))
        used = weight if "weight" in read else None

        def ours(offset: float, rounding: str = "gemma") -> Tensor:
            return norm_formula(x, None, gate, used, None, (0.3, offset, rounding, activation, False, got.dtype))[0]

        return got, ours, read, [t for t in (x, used, gate) if t is not None]

    got, ours, read, inputs = trial((3, 16), FP32, FP32)
    if len(read.intersection(EPS_NAMES)) != 1:
        raise UnknownBody(f"it does not take its eps from one of the attributes {', '.join(EPS_NAMES)}")
    (eps_name,) = read.intersection(EPS_NAMES)
    offset = next((offset for offset in (0.0, 1.0) if same(got, ours(offset), *inputs)), None)
    if offset is None:
        return None
    got, ours, _, inputs = trial((2, 3, 5, 24), FP32, FP32, "sigmoid" if "activation" in read else "silu")
    if not same(got, ours(offset), *inputs):
        return None
    got, ours, *_ = trial((8, 64), BF16, BF16)
    rounding = max(("llama", "gemma"), key=lambda rounding: (got == ours(offset, rounding)).sum().item())
    dtypes = (got.dtype, trial((2, 16), BF16, FP32)[0].dtype, trial((2, 16), FP32, BF16)[0].dtype)
    promotes = {(BF16, FP32, FP32): True, (BF16, BF16, FP32): False}.get(dtypes)
    if promotes is None:
        raise UnknownBody(_OTHER_DTYPE)
    activation = "activation" if "activation" in read else None
    return eps_name, offset if "weight" in read else None, rounding, promotes, activation


def original_function(cls: Any) -> Any:
    """The function that kernels wrapped in this module class, or None for a class that was written as one."""
    forward = cls.forward
    if cls.__name__ == "Func" and "func" in forward.__code__.co_freevars:  # a decorator may have a `func` too
        return forward.__closure__[forward.__code__.co_freevars.index("func")].cell_contents
    return None


def written_forward(cls: Any) -> Any:
    """What the class's author wrote: its forward, or the function that kernels wrapped."""
    return original_function(cls) or cls.forward


def probe_rotary(function: Any, *head: Any) -> tuple[bool, bool, bool, bool, bool, str, int] | None:
    """See `rotary_body`. `head` is the arguments before q."""
    axis_parameter = inspect.signature(function).parameters.get("unsqueeze_dim")

    def trial(size: int, width: int, axis: int, dtypes: tuple[Any, ...] = (FP32,) * 3, batch: Any = (2,)) -> Any:
        q, k = (noise(*batch, 5, n, size, dtype=dtypes[i], seed=i).transpose(-2, axis) for i, n in enumerate((4, 3)))
        cos, sin = (noise(*batch, 5, width, dtype=dtypes[2], seed=seed) for seed in (2, 3))
        named = {"unsqueeze_dim": axis} if axis_parameter else {}
        return (q, k), cos, sin, run(function, *head, q, k, cos, sin, **named)

    def agrees(size: int, turned: int, axis: int, batch: Any, halved: bool, *style: bool) -> bool:
        per_pair, interleaved, reverse = style
        try:
            inputs, cos, sin, got = trial(size, turned // (1 + (per_pair and not halved)), axis, batch=batch)
        except RuntimeError:  # a table of another width
            return False
        tables = [table[..., : turned // (1 + per_pair)] for table in (cos, sin)]
        options = (axis, turned, per_pair, interleaved, reverse, -1, -1)
        want = [rope_formula(x, tables[0], tables[1], FP32, options) for x in inputs]
        return all(same(a, b, x, cos, sin) for a, b, x in zip(got, want, inputs, strict=True))

    first, second = ((1, (2,)), (2, (2,))) if axis_parameter else ((-2, (2,)), (-2, ()))
    styles = (style for style in itertools.product((False, True), repeat=4) if style[1] or not style[0])
    matches = (style for style in styles if agrees(12, 12, *first, *style) and agrees(32, 32, *second, *style))
    style = next(matches, None)
    if style is None:
        return None
    halved, per_pair, interleaved, reverse = style
    partial = agrees(20, 8, *first, *style)
    mixes = ((BF16, BF16, FP32), (BF16, FP32, BF16), (FP32, BF16, BF16))
    rules = {
        (FP32, FP32, BF16, FP32, FP32, BF16): "promoted",
        (BF16, BF16, BF16, FP32, FP32, BF16): "own",
        (BF16, BF16, BF16, BF16, FP32, FP32): "q",
    }
    width = 6 if per_pair and not halved else 12
    rule = rules.get(tuple(y.dtype for mix in mixes for y in trial(12, width, first[0], mix)[-1]))
    if rule is None:
        raise UnknownBody(_OTHER_DTYPE)
    axis = -2 if axis_parameter is None else axis_parameter.default
    return halved, partial, per_pair, interleaved, reverse, rule, axis if isinstance(axis, int) else 1


def _probe_rotary(cls: Any) -> Any:
    function = original_function(cls)
    return probe_rotary(function) if function else probe_rotary(cls.forward, stand_in(cls)[0])


def _probe_mlp(cls: Any) -> tuple[bool, str | None, str | None] | None:
    x, gate, up, down = noise(2, 3, 8), noise(8, seed=1), noise(8, seed=2), noise(8, seed=3)
    dtypes: set[torch.dtype] = set()

    def affine(x: Tensor, factor: Tensor = gate, term: int = 1) -> Tensor:
        dtypes.add(x.dtype)
        return x * factor.to(x.dtype) + term

    def activate(x: Tensor) -> Tensor:
        dtypes.add(x.dtype)
        return torch.tanh(x)

    module, read = stand_in(
        cls,
        gate_proj=affine,
        up_proj=lambda x: affine(x, up, 2),
        gate_up_proj=lambda x: torch.cat((affine(x), affine(x, up, 2)), -1),
        down_proj=lambda x: affine(x, down, 3),
        **dict.fromkeys(_ACTIVATION_NAMES, activate),
    )
    if run(cls.forward, module, x.to(BF16)).dtype != BF16 or dtypes != {BF16}:
        raise UnknownBody("it changes the dtype on the way")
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


def _home_of(function: Any) -> tuple[str, str]:
    """The module, and the class or function in it, where this was written."""
    return getattr(function, "__module__", ""), getattr(function, "__qualname__", "").partition(".")[0]


def _probe_activation(cls: Any) -> str | None:
    """`glu`'s name for it."""
    function = original_function(cls)
    module_name, class_name = _home_of(function or cls.forward)
    if module_name in _ACTIVATION_MODULES and class_name in _ACTIVATION_CLASSES:
        return _ACTIVATION_CLASSES[class_name]

    def trial(x: Tensor) -> Tensor:
        return run(function, x) if function else run(cls.forward, stand_in(cls)[0], x)

    if trial(noise(2, 8, dtype=BF16)).dtype != BF16:
        raise UnknownBody(_OTHER_DTYPE)
    x = noise(3, 5, 16)
    return next((name for name, formula in ACTIVATIONS.items() if same(trial(x), formula(x), x)), None)


def _probe_linear(cls: Any) -> str | None:
    x, weight, bias = noise(2, 3, 8), noise(5, 8, seed=1), noise(5, seed=2)
    module, _ = stand_in(cls, weight=weight, bias=bias)
    got = run_with_matmuls(cls.forward, module, x)
    narrow = stand_in(cls, weight=weight.to(BF16), bias=bias.to(BF16))[0]
    if run_with_matmuls(cls.forward, narrow, x.to(BF16)).dtype != BF16:
        raise UnknownBody(_OTHER_DTYPE)
    formulas = {"linear": x @ weight.T + bias, "linear without a bias": x @ weight.T}
    return next((name for name, want in formulas.items() if same(got, want, x, weight)), None)


def examine_loss(cls: type) -> Finding:
    """A loss has special cases, such as ignored labels, so no trial could prove two the same."""
    if _home_of(written_forward(cls)) in _KNOWN_LOSSES:
        return Finding("causal")
    return Finding(None, "it is not transformers' ForCausalLMLoss, and a trial cannot prove two losses the same")


examine_norm, examine_rotary, examine_mlp = _once(_probe_norm), _once(_probe_rotary), _once(_probe_mlp)
examine_activation, examine_linear = _once(_probe_activation), _once(_probe_linear)


@torch.compiler.assume_constant_result
def norm_body(cls: type) -> Any:
    """The name of its eps, the weight's offset (None without a weight), the rounding, whether the weight's dtype
    promotes the result, and the attribute that names the gate's activation."""
    return examine_norm(cls).body


def switched_norm_body(cls: type, with_scale: bool) -> Any:
    """The same for a class whose `with_scale` says whether it has a weight."""
    return examine_norm(cls, with_scale).body


def norm_arguments(module: Any, body: tuple[Any, ...], dtype: Any, activation: str = "silu") -> tuple[Any, Any]:
    """The weight and the options that `norm` takes to do as that body does to an input of this dtype."""
    eps_name, offset, rounding, promotes, _ = body
    weight = result = None
    if offset is not None:
        weight = module._parameters.get("weight")  # nn.Module's __getattr__ would cost a tenth of the call
        if weight is None:
            weight = module.weight
        if promotes and weight is not None and weight.dtype != dtype:
            result = torch.promote_types(weight.dtype, dtype)
    return weight, (getattr(module, eps_name), offset or 0.0, rounding, activation, False, result)


@torch.compiler.assume_constant_result
def rotary_body(cls: type) -> Any:
    """Whether it reads only the tables' first halves and lets channels beyond the tables pass; whether the tables are
    per pair, the pairs interleaved and the turn reversed; whose dtype the results take ("promoted", "own" or "q");
    and the default `unsqueeze_dim`."""
    return examine_rotary(cls).body


def rotary_arguments(body: tuple[Any, ...], q: Any, k: Any, cos: Tensor, sin: Tensor, axis: int | None) -> Any:
    """What `rotate` takes after q and k to do as that body does."""
    halved, partial, per_pair, interleaved, reverse, rule, default_axis = body
    if halved:
        cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
    if rule == "promoted":
        q_dtype, k_dtype = promoted(q, cos, sin), promoted(k, cos, sin)
    else:
        q_dtype, k_dtype = q.dtype, (k if rule == "own" else q).dtype
    turned = cos.shape[-1] * (1 + per_pair) if partial else q.shape[-1]
    options = (default_axis if axis is None else axis, turned, per_pair, interleaved, reverse, -1, -1)
    return cos, sin, q_dtype, k_dtype, options


@torch.compiler.assume_constant_result
def mlp_body(cls: type) -> Any:
    """Whether gate and up share a projection, the attribute that holds the activation, or else the activation."""
    return examine_mlp(cls).body


def mlp_activation(module: Any, body: tuple[Any, ...]) -> Any:
    """`glu`'s name for the activation that the module has now, or None."""
    parts, (_, attribute, fixed) = module._modules, body
    return fixed or activation_of(parts[attribute] if attribute in parts else getattr(module, attribute))


def activation_of(function: Any) -> str | None:
    """`glu`'s name for an activation module of torch or transformers, if it has one and nobody has hooked it."""
    if function is nn.functional.silu:
        return "silu"
    cls = type(function)
    if cls.__module__ not in _ACTIVATION_MODULES:
        return None
    hooked = function._forward_hooks or function._forward_pre_hooks or function._backward_hooks
    if has_global_hooks() or ((hooked or function._backward_pre_hooks) and is_watched(function)):
        return None
    own = function.__dict__  # a forward from accelerate or from kernels computes the same
    if "forward" in own and "_hf_hook" not in own:
        if not (hasattr(cls, "kernel_layer_name") and isinstance(function.forward, MethodType)):
            return None
    if cls is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    return _ACTIVATION_CLASSES.get(cls.__name__)
