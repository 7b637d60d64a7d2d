"""Whether a function is the depthwise causal convolution or its update, and which calls of it the kernels may take."""

import dis
import functools
import inspect
import itertools
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.causal_conv.reference import IDENTITY, ConvOptions, reference
from .activation_keys import ACTIVATION_KEYS
from .premises import verdict
from .probe import (
    OTHER_DTYPE,
    SCALES,
    Finding,
    Function,
    OnlyKnownOps,
    UnknownForward,
    examine,
    module_of_code,
    noise,
    original_function,
    require_straight_helpers,
    require_torchs_own,
    same,
)

_OPS = ("convolution", "constant_pad_nd", "copy_")
#: Its decorator only chooses between a function and the same from the causal-conv1d package.
_CHOOSER = "transformers.integrations.hub_kernels"
_OPTIONAL = ("bias", "activation")
_SIGNATURE = "(hidden_states, weight, bias=None, activation=None, **kwargs)"
_DILATED_SIGNATURE = "(hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs)"
_UPDATE_SIGNATURE = "(hidden_states, conv_state, weight, bias=None, activation=None)"
#: The keywords for which transformers' function raises, unless a kernel takes the call.
_REFUSED = ("seq_idx", "cu_seqlens")
_KIND_OF: dict[str | None, str] = {None: IDENTITY} | ACTIVATION_KEYS


class Recurrence(NamedTuple):
    """What else carries a state along the tokens in the models that have the convolution."""

    name: str  #: part of its function's name
    keyword: str | None  #: the argument of the model from which it learns where sequences begin, if it can


_RECURRENCES = (
    Recurrence("gated_delta_rule", "cu_seq_lens_q"),
    Recurrence("kimi_delta_attention", "cu_seqlens"),
    Recurrence("chunk_scan", "seq_idx"),
    Recurrence("selective_scan", None),
    Recurrence("dynamic_causal_conv1d", None),
)


def refused_keyword(named: Mapping[str, object]) -> str | None:
    return next((keyword for keyword in _REFUSED if named.get(keyword) is not None), None)


class ConvFormula(NamedTuple):
    activations: tuple[str | None, ...] = tuple(_KIND_OF)  #: those for which it has been verified
    dilated: bool = True  #: whether it takes a dilation
    recurrences: tuple[Recurrence, ...] = ()  #: those of its model

    def kind_of(self, activation: str | None) -> str | None:
        """The op's name for one of its `activations`."""
        return None if activation is None else ACTIVATION_KEYS[activation]

    def why_not_packed(self, named: Mapping[str, object]) -> str | None:
        """Why a model that has passed these keywords will not keep sequences apart, whatever the convolution does."""
        for name, keyword in self.recurrences:
            if keyword is None:
                return f"the model's {name} cannot keep packed sequences apart"
            if named.get(keyword) is None:
                return f"the model's {name} keeps packed sequences apart only if the model is also given {keyword}"
        return None

    def obstacle(self, activation: str | None, dilation: int, named: Mapping[str, object]) -> str | None:
        """Why this call is left to the function. Its refusal of boundaries may be all that stops a wrong result."""
        if activation not in self.activations:
            return f"the kernels do not have its activation, {activation}"
        if dilation != 1 and not self.dilated:
            return "it is given a dilation, and takes none"
        return self.why_not_packed(named) if refused_keyword(named) else None


def written_function(function: Any) -> Any:
    """What is under the decorators of `kernels` and of transformers."""
    if isinstance(function, nn.Module):
        function = original_function(type(function)) or function
    return function.__wrapped__ if module_of_code(function) == _CHOOSER else function


def _signature(function: object) -> str:
    """Without annotations."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        raise UnknownForward("it is not a plain Python function")
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _require_no_special_case(function: Function) -> None:
    """It may only ask whether it has a bias or an activation, and the trial tries both."""
    require_torchs_own(function)
    code = function.__code__
    if function.__closure__ or any(inspect.iscode(constant) for constant in code.co_consts):
        raise UnknownForward("it is a closure, or makes one")
    if any(isinstance(function.__globals__.get(name), FunctionType) for name in code.co_names):
        raise UnknownForward("it calls a helper")
    require_straight_helpers(function)  # the activations that it looks up
    # Python 3.10 spells `is None` out, where later releases have a jump for it.
    spelling = (("LOAD_CONST", "None"), ("IS_OP", ""))
    instructions = [each for each in dis.get_instructions(code) if (each.opname, each.argrepr) not in spelling]
    for last, this in itertools.pairwise(instructions):
        names = this.argval if isinstance(this.argval, tuple) else (this.argval,)
        if "_IF_" in this.opname and not (last.opname.startswith("LOAD_FAST") and last.argval in _OPTIONAL):
            raise UnknownForward(f"`{code.co_name}` branches")
        if this.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"):
            raise UnknownForward(f"`{code.co_name}` assigns to an attribute, an item or a global")
        if "LOAD_FAST" in this.opname and "kwargs" in names:
            raise UnknownForward("it reads its further keywords")


def _run(function: Function, *arguments: object) -> Tensor:
    with OnlyKnownOps(also=_OPS):
        return function(*arguments)


def _operands(width: int, tokens: int, scale: float, *, has_bias: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    bias = noise(5, seed=2, scale=scale**2) if has_bias else None
    return noise(2, 5, tokens, scale=scale), noise(5, width, seed=1, scale=scale), bias


def _convolves(function: Function, dilations: tuple[int, ...], activation: str | None) -> bool:
    sizes = zip(((4, 9), (2, 11), (3, 1)), itertools.cycle(dilations))
    for ((width, tokens), dilation), scale in itertools.product(sizes, SCALES):
        x, weight, bias = _operands(width, tokens, scale, has_bias=tokens != 11)
        got = _run(function, x, weight, bias, activation, *([dilation] if dilation > 1 else []))
        want = reference(x, weight, bias, None, ConvOptions(_KIND_OF[activation], dilation))
        if not same(got, want, x, weight, *([] if bias is None else [bias])):
            return False
    return True


def _updates(function: Function, activation: str | None) -> bool:
    for (width, length, tokens), scale in itertools.product(((4, 4, 1), (3, 2, 3)), SCALES):
        x, weight, bias = _operands(width, tokens, scale, has_bias=tokens == 1)
        state = noise(2, 5, length, seed=3, scale=scale).detach()
        inputs = torch.cat([state, x], dim=-1)
        got = _run(function, x, state, weight, bias, activation)
        want = reference(inputs, weight, bias, None, ConvOptions(_KIND_OF[activation]))[:, :, length:]
        if not (torch.equal(state, inputs[:, :, tokens:]) and same(got, want, x, weight)):
            return False
    return True


def _verified_activations(agrees: Function) -> tuple[str | None, ...]:
    """None, and those others for which the function `agrees`."""
    if not agrees(None):
        return ()
    return None, *(key for key in ACTIVATION_KEYS if examine(lambda key: agrees(key) or None, key).formula)


def _probe_convolution(function: Function) -> ConvFormula | None:
    signature = _signature(function)
    if signature not in (_SIGNATURE, _DILATED_SIGNATURE):
        raise UnknownForward(f"it takes {signature}")
    _require_no_special_case(function)
    dilated = signature == _DILATED_SIGNATURE
    activations = _verified_activations(functools.partial(_convolves, function, (1, 3) if dilated else (1,)))
    if not activations:
        return None
    if _run(function, noise(1, 2, 3).bfloat16(), noise(2, 2)).dtype != torch.bfloat16:
        raise UnknownForward(OTHER_DTYPE)
    recurrences = tuple(each for each in _RECURRENCES if any(each.name in name for name in list(function.__globals__)))
    return ConvFormula(activations, dilated, recurrences)


def _probe_update(function: Function) -> ConvFormula | None:
    if (signature := _signature(function)) != _UPDATE_SIGNATURE:
        raise UnknownForward(f"it takes {signature}")
    _require_no_special_case(function)
    activations = _verified_activations(functools.partial(_updates, function))
    if not activations:
        return None
    x = noise(1, 2, 1).detach().bfloat16()
    if _run(function, x, x.clone(), noise(2, 2)).dtype != torch.bfloat16:
        raise UnknownForward(OTHER_DTYPE)
    return ConvFormula(activations, dilated=False)


@verdict
def examine_convolution(function: Function) -> Finding[ConvFormula]:
    return examine(_probe_convolution, written_function(function))


@verdict
def examine_update(function: Function) -> Finding[ConvFormula]:
    return examine(_probe_update, written_function(function))
