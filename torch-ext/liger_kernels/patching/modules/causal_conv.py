"""A mixer, such as Mamba's or a linear attention, runs its own code with our causal convolution under other names."""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _runtime as rt
from ..._recognize.convolutions import ConvFormula, examine_convolution, examine_update, written_function
from ..._recognize.premises import Premises, premises_of, premises_of_copy
from ..._recognize.probe import Function, ModuleClass
from ...ops.causal_conv.op import causal_conv1d_update
from ..integrations.convolution_calls import convolve, despite, why_no_kernel
from ..record import CALLER, enter, ran, skipped
from ..subclass import HIDDEN_BY_DECORATOR, OTHER_CALL, Found, Left, Swap
from ..wrappers import alias_for, can_redecorate, own_forward, redecorated, with_aliases

CAUSAL_CONV = "causal_conv"
_PREFIX = "causal_conv1d_"
_CONVOLUTION, _UPDATE = "causal_conv1d_fn", "causal_conv1d_update"
_EXAMINE = {_CONVOLUTION: examine_convolution, _UPDATE: examine_update}
Namespace = Mapping[str, Any]


class ConvFacts(NamedTuple):
    methods: tuple[str, ...]  #: those that call the convolution, by themselves or through a helper
    known: tuple[str, ...]  #: the functions that a trial has verified, among the globals of the model's file
    premises: Premises  #: of those, and of the helpers between


def _globals_called(function: object) -> list[str]:
    """The convolution's functions and helpers, if the code uses their names for nothing but globals that exist."""
    if not isinstance(function, FunctionType):
        return []
    names = [name for name in function.__code__.co_names if name.startswith(_PREFIX)]
    uses = dis.get_instructions(function) if names else ()
    other = {each.argval for each in uses if each.opcode in dis.hasname and each.opname != "LOAD_GLOBAL"}
    return [name for name in names if name not in other and callable(function.__globals__.get(name))]


def _functions_reached(source: Function) -> Iterator[tuple[str, Function]]:
    """A helper, such as the one that keeps the cache, may stand between."""
    for name in _globals_called(source):
        called = source.__globals__[name]
        helper = written_function(called)
        if name in _EXAMINE:
            yield name, called
        elif getattr(helper, "__globals__", None) is source.__globals__:
            yield from ((inner, source.__globals__[inner]) for inner in _globals_called(helper) if inner in _EXAMINE)


def _methods(base: ModuleClass) -> dict[str, Function]:
    classes = [cls for cls in reversed(base.__mro__) if not cls.__module__.startswith("torch.")]
    attributes = {name: value for cls in classes for name, value in vars(cls).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, FunctionType)}


def _recognize(base: ModuleClass) -> ConvFacts | Left | None:
    methods = _methods(base)
    reached = {name: dict(_functions_reached(inspect.unwrap(method))) for name, method in methods.items()}
    callers = tuple(name for name in methods if reached[name])
    if not callers:
        return None
    if not all(can_redecorate(methods[name]) for name in callers):
        return Left(HIDDEN_BY_DECORATOR)
    findings = [(name, _EXAMINE[name](function)) for caller in callers for name, function in reached[caller].items()]
    unknown = {name: finding.why_unknown for name, finding in findings if finding.formula is None}
    if _CONVOLUTION in unknown or len(unknown) == len(dict(findings)):
        return Left("; ".join(f"{name} is not a known convolution: {why}" for name, why in unknown.items()))
    sources = [inspect.unwrap(methods[name]) for name in callers]
    premises = premises_of(*(source.__globals__[name] for source in sources for name in _globals_called(source)))
    return ConvFacts(callers, tuple(name for name in dict(findings) if name not in unknown), premises)


def convolution_facts(base: ModuleClass) -> ConvFacts | None:
    """For another swap of a mixer, whose forward then calls `enter_convolution` and has the `convolution_aliases`."""
    facts = _recognize(base)
    return facts if isinstance(facts, ConvFacts) and facts.methods == ("forward",) else None


def _watch(namespace: Namespace, name: str) -> Callable[[], bool]:
    """The result says whether that global still is what it is now."""
    plain, premises = namespace[name], premises_of(namespace[name])
    return lambda: namespace[name] is plain and premises.hold_for()


def _our_convolution(namespace: Namespace, formula: ConvFormula) -> Function:
    is_as_recognized = _watch(namespace, _CONVOLUTION)

    def convolution(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **named: Any,
    ) -> Tensor:
        obstacle = None if is_as_recognized() else f"{_CONVOLUTION} has been replaced"
        obstacle = obstacle or formula.obstacle(activation, dilation, named)
        obstacle = obstacle or why_no_kernel(formula, hidden_states, weight, named)
        if obstacle is None:
            ran(CALLER, CAUSAL_CONV, hidden_states, weight, bias)
            return convolve(formula, hidden_states, weight, bias, activation, dilation, named)
        skipped(CALLER, CAUSAL_CONV, obstacle)
        named |= {} if dilation == 1 else {"dilation": dilation}
        return despite(obstacle, namespace[_CONVOLUTION], hidden_states, weight, bias, activation=activation, **named)

    return convolution


def _our_update(namespace: Namespace, formula: ConvFormula) -> Function:
    is_as_recognized = _watch(namespace, _UPDATE)

    def update(
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        obstacle = None if is_as_recognized() else f"{_UPDATE} has been replaced"
        obstacle = obstacle or formula.obstacle(activation, 1, {}) or rt.why_reference(hidden_states, weight)
        if obstacle is None:
            ran(CALLER, CAUSAL_CONV, hidden_states, conv_state, weight, bias)
            return causal_conv1d_update(hidden_states, conv_state, weight, bias, formula.kind_of(activation))
        skipped(CALLER, CAUSAL_CONV, obstacle)
        return namespace[_UPDATE](hidden_states, conv_state, weight, bias, activation=activation)

    return update


def _our_helper(namespace: Namespace, name: str, aliases: Mapping[str, str]) -> Function:
    is_as_recognized = _watch(namespace, name)
    redirected = with_aliases(written_function(namespace[name]), aliases)

    def helper(*inputs: Any, **named: Any) -> object:
        if is_as_recognized():
            return redirected(*inputs, **named)
        skipped(CALLER, CAUSAL_CONV, f"{name} has been replaced")
        return namespace[name](*inputs, **named)

    return helper


def convolution_aliases(source: Function, facts: ConvFacts) -> dict[str, str]:
    """For `with_aliases`. Our functions join the model's own globals, so that they see what others change there."""
    namespace, aliases = source.__globals__, {}
    for name, function in _functions_reached(source):
        formula = _EXAMINE[name](function).formula
        if name in facts.known and formula is not None:
            aliases[name] = alias_for(f"{name}_{id(premises_of(function)):x}")
            namespace.setdefault(
                aliases[name], (_our_update if name == _UPDATE else _our_convolution)(namespace, formula)
            )
    of_functions = dict(aliases)
    for name in _globals_called(source):
        if name not in _EXAMINE and getattr(written_function(namespace[name]), "__globals__", None) is namespace:
            identities = "_".join(f"{id(premises_of(namespace[each])):x}" for each in (name, *of_functions))
            aliases[name] = alias_for(f"{name}_{identities}")
            namespace.setdefault(aliases[name], _our_helper(namespace, name, of_functions))
    return aliases


def helper_with_layer(module: nn.Module) -> str | None:
    """A runtime that keeps the convolution's state by itself puts a layer on the helper, which then has to run."""
    for name, hook in vars(module).get("_kernel_funcs", {}).items():
        if name.startswith(_PREFIX) and name not in _EXAMINE and own_forward(hook) is not None:
            return f"kernelize has given {name} a layer"
    return None


def enter_convolution(module: nn.Module) -> bool:
    """Whether this call may run the code that has the aliases."""
    obstacle = helper_with_layer(module)
    enter(module, CAUSAL_CONV, obstacle or "it did not call the convolution, which another kernel may include")
    return obstacle is None


@dataclass(frozen=True)
class ConvSwap(Swap[ConvFacts]):
    saved_as = CAUSAL_CONV

    def recognize(self, base: ModuleClass) -> ConvFacts | Left:
        return _recognize(base) or Left(f"it does not call {_CONVOLUTION}")

    def premises(self, base: ModuleClass) -> Premises:
        facts = self.recognize(base)
        return premises_of_copy(base, *(() if isinstance(facts, Left) else facts.methods))

    def attributes(self, base: ModuleClass, facts: ConvFacts) -> dict[str, Function]:
        premises = self.premises(base)
        methods = {}
        for name in facts.methods:
            source = inspect.unwrap(getattr(base, name))
            methods[name] = redecorated(getattr(base, name), with_aliases(source, convolution_aliases(source, facts)))
        plain = base.forward
        redirected = methods.get("forward", plain)

        def forward(self: nn.Module, *inputs: Any, **named: Any) -> object:
            if not premises.hold_for(self):
                skipped(self, CAUSAL_CONV, OTHER_CALL)
                return base.forward(self, *inputs, **named)
            return (redirected if enter_convolution(self) else plain)(self, *inputs, **named)

        return methods | {"forward": forward}


def find_convolution(module: nn.Module) -> Found:
    facts = _recognize(type(module))
    return ConvSwap() if isinstance(facts, ConvFacts) else facts
