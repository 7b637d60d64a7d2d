"""Whether a decoder layer lets tokens meet in transformers' attention function alone, and so can do without padding.

The layer's own code runs on the CPU, on stand-ins for it and its parts, with an attention function that mixes nothing.
It may use only operations that treat all positions alike, and a token's output must not depend on where the token
stands or which others are there. Nor may a token get a gradient from elsewhere than its own output. No real module is
called, so no hook runs and no weight is gathered.

Two things are allowed beside that, since the padding can be put back around them: a mixer that is blind to the padding
(mixers.py), and a layer that counts its tokens' places but mixes none.
"""

import inspect
import math
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial, reduce
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from .._runtime import ceil_div, private
from .adapters import LORA_OF_PARAMETER, is_adapted, is_four_bit, lora_kind
from .gates import MOE
from .mixers import MaskedInput, masked_input
from .probe import Function, OnlyKnownOps, UnknownForward, examine, module_of_code, noise, original_function

#: The global through which transformers' attention modules find their function.
ATTENTION_FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"
MASK, CACHES = "attention_mask", ("cache", "past_key_values", "layer_past")
#: A layer's keywords that hold something for each token, with the axis of the tokens. The batch's is the one before.
TOKEN_AXES = {"position_embeddings": -2, "position_ids": -1}
_WRAPPERS = ("FullyShardedDataParallel", "CheckpointWrapper")
_TRANSPARENT = ("transformers.", "kernels.", "torch.", __name__.partition("._recognize")[0] + ".")
_LARGEST_PARAMETER = 2**22
#: Beside those that work element by element. Any of them that ran along the tokens would show in the result.
_OPS = (
    *"t transpose permute mm addmm mv bmm native_layer_norm native_group_norm var amax max topk sort argmax".split(),
    *"zeros_like ones_like full_like empty_like new_empty new_zeros new_ones scalar_tensor lift_fresh copy_".split(),
    *"gather scatter scatter_ masked_fill masked_fill_ index_select index constant_pad_nd".split(),
    *private.SOFTMAX_OPS,
)
#: And for code that gets the padded batch, where a token's place is what it was.
_PLACING_OPS = ("arange", "floor_divide", "index_put_")
BATCH, _PICKED = (2, 3), [5, 0, 3, 4]
#: Between neighbours' positions in a probe, so that three of them reach far into a long row.
_STRIDE = 4099


class Patched(NamedTuple):
    """What the caller knows of the modules that it has swapped."""

    is_norm: Callable[[nn.Module], bool]
    takes_flat_tokens: Callable[[nn.Module], bool]  #: for attention
    masked_input: Callable[[nn.Module], MaskedInput | None]  #: for a mixer whose forward puts the padding back


#: The modules' attributes that a trial has read, and on which its result may rest.
Reads = set[tuple[nn.Module, str]]


class Role(Enum):
    """Takes a mask's place in a call that is to be tried."""

    ATTENTION_MASK = auto()
    MIXER_MASK = auto()  #: the (rows, length) one that convolutions and recurrences get


class TrialCall(NamedTuple):
    layer: nn.Module
    inputs: Sequence[object]  #: after the hidden states
    named: Mapping[str, object]


class Needs(NamedTuple):
    """What a stack's layers need beside the real tokens in one row."""

    padded_layers: frozenset[int] = frozenset()  #: the numbers of those that count their tokens' places
    has_mixers: bool = False
    shares_states: bool = False  #: whether a layer leaves keys and values in a dict for later ones


class _Opaque:
    """A value that a layer may only pass on."""


_MASKS = {role: _Opaque() for role in Role}


def _large_product(x: Tensor, n_outputs: int) -> Tensor:
    """Stands for a product with a weight that is too large for noise."""
    return x.sin().repeat(*[1] * (x.dim() - 1), ceil_div(n_outputs, x.shape[-1]))[..., :n_outputs] + x.mean(-1, True)


class _ForTrial(TorchFunctionMode):
    def __torch_function__(self, function: Function, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is F.dropout:  # it treats all positions alike, and its noise would hide whether the rest does
            return args[0]
        if function is torch.bmm and args[1].is_meta:
            return _large_product(args[0], n_outputs=args[1].shape[-1])
        if function is F.linear and args[1].is_meta:
            return _large_product(args[0], n_outputs=args[1].shape[0])
        result = function(*args, **(kwargs or {}))
        return _STRIDE * result if function is torch.arange else result


def is_wrapper(module: nn.Module) -> bool:
    """One of torch's, around a layer or a part."""
    return type(module).__name__ in _WRAPPERS and type(module).__module__.startswith("torch.")


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **named: object
) -> tuple[Tensor, None]:
    if attention_mask is not _MASKS[Role.ATTENTION_MASK]:
        raise UnknownForward("attention makes a mask of its own")
    if not getattr(module, "is_causal", True) or named.get("is_causal") is False:
        raise UnknownForward("attention is not causal")
    for name, value in named.items():
        if isinstance(value, Tensor) and value.dim() > 1 and name != "position_ids":
            raise UnknownForward(f"attention has a {name}")
    if not q.shape[2] == k.shape[2] == v.shape[2]:
        raise UnknownForward("attention has other keys than its queries' tokens")
    heads = q.shape[1] // k.shape[1]
    scores = (q * k.repeat(1, heads, 1, 1)).mean(-1, keepdim=True)
    return (v.repeat(1, heads, 1, 1) * scores.sin()).transpose(1, 2).contiguous(), None


def rewired(function: Any) -> Function:
    """The code that its author wrote, with our attention function, and with no kernel in place of a helper."""
    while hasattr(function, "__wrapped__"):
        home = module_of_code(function)
        if not home.startswith(_TRANSPARENT):
            raise UnknownForward(f"a decorator from {home or 'elsewhere'} is around its forward")
        function = function.__wrapped__
    namespace = function.__globals__ | {ATTENTION_FUNCTIONS: SimpleNamespace(get_interface=lambda *_: _attention)}
    for name in function.__code__.co_names:
        if isinstance(helper := namespace.get(name), nn.Module):
            namespace[name] = original_function(type(helper))
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _like(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise UnknownForward("it has a table of integers")
    if tensor.numel() > _LARGEST_PARAMETER:
        return torch.empty(tensor.shape, device="meta")
    return (
        noise(*tensor.shape).detach() / math.sqrt(tensor.shape[-1] if tensor.dim() > 1 else 1)
        if tensor.dim()
        else torch.ones(())
    )


@dataclass
class _Parts:
    """What has been met while making one layer's stand-in."""

    patched: Patched
    read: Reads
    tensors: list[Tensor] = field(default_factory=list)
    has_mixer: bool = False


class _StandIn:
    """A module with noise for its tensors and stand-ins for its parts."""

    def __init__(self, module: nn.Module, met: _Parts) -> None:
        if is_parametrized(module):  # reading the weight would run it, and it may have a state
            raise UnknownForward(f"it has a {type(module).__name__}")
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        replaced = {name: _like(tensor) for name, tensor in own.items()}
        met.tensors += replaced.values()
        parts = {name: part for name, part in private.submodules_of(module).items() if part is not None}
        vars(self).update(replaced, **{name: _stand_in(part, met) for name, part in parts.items()})
        vars(self).update(_stands_for=module, _read=met.read)

    def __getattr__(self, name: str) -> object:
        vars(self)["_read"].add((self._stands_for, name))
        method = inspect.getattr_static(type(self._stands_for), name, None)
        return MethodType(rewired(method), self) if inspect.isfunction(method) else getattr(self._stands_for, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `super()`."""
        return type(self._stands_for)

    def __setattr__(self, name: str, value: object) -> None:
        raise UnknownForward(f"it assigns to `self.{name}`")

    def __call__(self, *inputs: object, **named: object) -> Any:
        return self.forward(*inputs, **named)  # type: ignore[operator]


def _is_linear(module: Any) -> bool:
    """Some quantised layers and some variants of LoRA take statistics over the batch."""
    if lora_kind(module):
        variants = {type(variant).__name__ for variant in module.lora_variant.values()}
        return variants <= {"DoraLinearVariant"} and _is_linear(module.base_layer)
    return type(module).forward is nn.Linear.forward or is_four_bit(module)


def _is_experts(module: nn.Module) -> bool:
    """transformers' contract for them is a token, its experts and their weights in, and that token out."""

    def is_dispatcher(function: object) -> bool:
        return module_of_code(function) == MOE

    return is_dispatcher(inspect.unwrap(type(module).forward, stop=is_dispatcher))


def _linear(inputs: Tensor, outputs: Tensor, x: Tensor) -> Tensor:
    return torch.sin((x * inputs).sum(-1, keepdim=True) * outputs + outputs)


def _with_weight(function: Function) -> Function:
    """Some callers ask for its dtype."""
    vars(function)["weight"] = torch.empty(0)
    return function


def _mixer(names: MaskedInput, /, *inputs: Any, **named: Any) -> Tensor:
    if len(inputs) > 1 or named.pop(names.mask, None) is not _MASKS[Role.MIXER_MASK]:
        raise UnknownForward("a mixer does not get the padding's mask by its keyword")
    x = inputs[0] if inputs else named.pop(names.hidden)
    for name, value in named.items():
        is_cache = isinstance(value, _Cache)
        if not (is_scalar(value) or is_cache or (type(value) is _Opaque and value not in _MASKS.values())):
            raise UnknownForward(f"a mixer is given a {name}")
    if x.dim() != 3 or x.shape[:2] not in (BATCH, (1, len(_PICKED))):
        raise UnknownForward("a mixer gets the tokens in another shape than the layer")
    return x.sin()


def _stand_in(module: Any, met: _Parts) -> Any:
    cls = type(module)
    if is_wrapper(module):
        return _stand_in(next(module.children()), met)
    if (cls.__module__, cls.__name__) == LORA_OF_PARAMETER:
        return _stand_in(module.base_layer, met)
    if cls is nn.ModuleDict:
        return {name: _stand_in(part, met) for name, part in module.items()}
    if cls is nn.ModuleList:
        return [_stand_in(part, met) for part in module]
    if cls is nn.Sequential:
        parts = [_stand_in(part, met) for part in module]
        return lambda x: reduce(lambda x, part: part(x), parts, x)
    if cls.__call__ is not nn.Module.__call__ and not cls.__call__.__module__.startswith("transformers."):
        raise UnknownForward(f"{cls.__name__} has a __call__ of its own")
    if _is_linear(module):
        inputs = noise(module.in_features).detach() / math.sqrt(module.in_features)
        return _with_weight(partial(_linear, inputs, noise(module.out_features, seed=1).detach()))
    if (isinstance(module, nn.Linear) and not cls.__module__.startswith("transformers.models.")) or is_adapted(module):
        raise UnknownForward(f"it has a {cls.__module__}.{cls.__name__} of a kind that may look at other tokens")
    if cls is nn.Dropout or met.patched.is_norm(module):
        return _with_weight(lambda x, gate=None: x.tanh() if gate is None else x.tanh() * gate)
    if _is_experts(module):
        return lambda x, choices, shares: x * (shares * choices.cos()).sum(-1, keepdim=True)
    if names := met.patched.masked_input(module):
        rewired(cls.forward)  # which looks at its decorators
        met.has_mixer = True
        return partial(_mixer, names)
    if masked_input(cls.forward):
        raise UnknownForward(f"{cls.__name__} has none of our kernels, and so cannot get its padding back")
    if ATTENTION_FUNCTIONS in rewired(cls.forward).__code__.co_names and not met.patched.takes_flat_tokens(module):
        raise UnknownForward(f"{cls.__name__} does not have our rope, or does not call get_interface")
    return _StandIn(module, met)


def _in_batch(tensor: Tensor, axis: int) -> Tensor:
    """Values for each token of the probe's batch, with the tensor's other axes."""
    shape = (*tensor.shape[: axis - 1], *BATCH, *tensor.shape[tensor.dim() + axis + 1 :])
    if tensor.is_floating_point() or tensor.is_complex():
        return noise(*shape, dtype=torch.complex64 if tensor.is_complex() else torch.float32, seed=2).detach()
    return _STRIDE * torch.arange(math.prod(shape)).view(shape)


def _picked(tensor: Tensor, axis: int) -> Tensor:
    """Some of those tokens, in another order and in one row."""
    return tensor.flatten(axis - 1, axis).index_select(axis, torch.tensor(_PICKED)).unsqueeze(axis - 1)


def _require_same(got: Tensor, want: Tensor) -> None:
    if got.shape != want.shape or not (got - want).norm() <= 1e-5 * want.norm():
        raise UnknownForward("a token's output depends on its place or on other tokens")


def _tried(function: Callable[[Tensor], Tensor], x: Tensor, ops: tuple[str, ...]) -> Tensor:
    """Its result. Tokens may also meet in the backward alone, as where a router adds a loss of its own to it."""
    x = x.detach().requires_grad_()
    # The copies are for stand-ins that save a tensor which the real part does not, and which the code then changes.
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        with _ForTrial(), OnlyKnownOps(ops, elementwise=True):
            y = function(x.clone())
    is_scored = (torch.arange(x.shape[:2].numel()) % 2).view(x.shape[:2]).bool()
    upstream = noise(*y.shape, seed=4).detach() * is_scored[..., None]
    (gradient,) = torch.autograd.grad(y, x, upstream, retain_graph=True)
    if gradient[~is_scored].any():
        raise UnknownForward("a token gets a gradient that does not come from its own output")
    return y.detach()


def require_no_mixing(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    """For a function that may know each token's place. A NaN in one token shows in all that it reaches."""

    def run(x: Tensor) -> Tensor:
        with torch.no_grad(), _ForTrial(), OnlyKnownOps((*_OPS, *_PLACING_OPS), elementwise=True):
            return function(x)

    want = _tried(function, x, (*_OPS, *_PLACING_OPS))
    for is_spoiled in torch.eye(math.prod(BATCH), dtype=torch.bool).unflatten(1, BATCH):
        _require_same(run(x.masked_fill(is_spoiled[..., None], torch.nan))[~is_spoiled], want[~is_spoiled])


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, (bool, int, float, str))


def is_for_each_token(value: object, x: Tensor) -> bool:
    """For a layer's positional argument, such as the embeddings that Gemma 4 has for each layer."""
    return type(value) is Tensor and value.dim() == 3 and value.shape[:2] == x.shape[:2]


def is_for_shared_states(value: object) -> bool:
    """For an argument, before any layer has run."""
    return isinstance(value, (dict, UserDict)) and not value


class _Cache:
    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return keys, values


class _CacheOfRows(_Cache):
    """For a layer that gets the padded batch, and so the real cache."""

    def get_seq_length(self, *_: object) -> int:
        return 0


class _Form:
    """One form of the probe's batch, in which all layers run one after another."""

    def __init__(self, x: Tensor, tokens: Callable[[Tensor, int], Tensor], cache: _Cache) -> None:
        self.real_x, self.tokens, self.cache = x, tokens, cache
        self.shared: dict[int, dict[object, Any]] = {}

    def x(self) -> Tensor:
        return self.tokens(noise(*BATCH, self.real_x.shape[-1], seed=3).detach(), -2)

    def _argument(self, value: object, name: str | None = None) -> object:
        if isinstance(value, Role):
            return _MASKS[value]
        if is_scalar(value):
            return value
        if name in CACHES:
            return self.cache
        if name in TOKEN_AXES or (name is None and is_for_each_token(value, self.real_x)):
            axis = -2 if name is None else TOKEN_AXES[name]
            return private.tree_map_only(Tensor, lambda tensor: self.tokens(_in_batch(tensor, axis), axis), value)
        return self.shared.setdefault(id(value), {}) if name and is_for_shared_states(value) else _Opaque()

    def bound(self, layer: Function, call: TrialCall, *, returns_tuple: bool) -> Callable[[Tensor], Tensor]:
        inputs = [self._argument(value) for value in call.inputs]
        named = {name: self._argument(value, name) for name, value in call.named.items()}
        return lambda x: layer(x, *inputs, **named)[0] if returns_tuple else layer(x, *inputs, **named)


class _Trial:
    def __init__(self, x: Tensor, patched: Patched, read: Reads, *, returns_tuple: bool) -> None:
        self.x, self.patched, self.read, self.returns_tuple = x, patched, read, returns_tuple
        self.whole, self.picked = _Form(x, lambda tensor, _: tensor, _Cache()), _Form(x, _picked, _Cache())
        self.needs = Needs()

    def _require_unchanged(self, met: _Parts) -> None:
        if any(map(private.version_of, met.tensors)):
            raise UnknownForward("it changes a tensor of its own")

    def _compare_shared_states(self) -> None:
        """They are tuples of (rows, heads, length, size), as keys and values are."""
        for key, states in self.whole.shared.items():
            for name, tensors in states.items():
                self.needs = self.needs._replace(shares_states=True)
                for whole, picked in zip(tensors, self.picked.shared[key][name], strict=True):
                    _require_same(picked.transpose(1, 2), _picked(whole.transpose(1, 2), -3))

    def in_one_row(self, call: TrialCall) -> bool:
        met = _Parts(self.patched, self.read)
        layer = _stand_in(call.layer, met)
        whole, picked = (
            _tried(form.bound(layer, call, returns_tuple=self.returns_tuple), form.x(), _OPS)
            for form in (self.whole, self.picked)
        )
        self._require_unchanged(met)
        _require_same(picked, _picked(whole, -2))
        self._compare_shared_states()
        self.needs = self.needs._replace(has_mixers=self.needs.has_mixers or met.has_mixer)
        return True

    def with_padding(self, call: TrialCall) -> bool:
        met, form = _Parts(self.patched, self.read), _Form(self.x, lambda tensor, _: tensor, _CacheOfRows())
        run = form.bound(_stand_in(call.layer, met), call, returns_tuple=self.returns_tuple)
        require_no_mixing(run, form.x())
        self._require_unchanged(met)
        return not form.shared  # the others would share theirs in one row


def needs_of(
    calls: Sequence[TrialCall], x: Tensor, patched: Patched, read: Reads, *, returns_tuple: bool
) -> Needs | str:
    """For layers that get hidden states like `x`. A string says why they cannot do without padding. It fills `read`."""
    trial, reasons = _Trial(x, patched, read, returns_tuple=returns_tuple), {}
    for number, call in enumerate(calls):
        if reason := examine(trial.in_one_row, call).why_unknown:
            reasons[number] = f"layer {number} may mix tokens outside attention: {reason}"
            if not examine(trial.with_padding, call).formula:
                return reasons[number]
    if 2 * len(reasons) > len(calls):  # too little would be saved
        return next(iter(reasons.values()))
    return trial.needs._replace(padded_layers=frozenset(reasons))
