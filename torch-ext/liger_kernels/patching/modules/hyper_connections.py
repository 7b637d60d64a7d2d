"""Hyper-connections, in their two halves.

A module makes a layer's input and some coefficients from the residual streams. The decoder layer then mixes the streams
in a statement of its own code, which we replace. Each half is right without the other. Together they save passes.
"""

import ast
import copy
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from ..._recognize.checkpoints import same_in_both_forwards
from ..._recognize.hooks import attachment
from ..._recognize.hyper_connections import HyperFormula, examine_hyper_connection, is_candidate
from ..._recognize.premises import Premises, premises_of
from ..._recognize.probe import Function, ModuleClass
from ..._recognize.source import with_body
from ..._recognize.steps import followed_source
from ..._recognize.stream_mixing import Mixing, mixings_in
from ..._recognize.syntax import load, nodes_in, place_of
from ..._runtime import why_reference
from ..._runtime.private import submodules_of
from ...ops.mhc_coefficients.op import open_connection
from ...ops.mhc_post.op import mix_streams
from ..record import ran_without_op, skipped
from ..subclass import HIDDEN_BY_DECORATOR, OTHER_CALL, Found, Left, Swap, facts_of, plain_class, runs_swap, swap_of
from ..wrappers import can_redecorate, redecorated

SWITCH, MIXING = "hyper_connections", "mixing of the streams"
_OTHER_SHAPES = "its tensors have other shapes or dtypes than we probed"


class _Opened(NamedTuple):
    """What a module leaves for the mixing. If that reads `through_node`, one pass adds up the streams' gradients."""

    streams: Tensor
    through_node: Tensor
    has_res: bool


#: By the `post` that the module has returned, and for as long as that lives.
_opened = WeakIdKeyDictionary()


class _Facts(NamedTuple):
    formula: HyperFormula
    of_norm: Premises


@same_in_both_forwards
def _norm_obstacle(norm: nn.Module, probed_class: ModuleClass, premises: Premises) -> str | None:
    if plain_class(norm) is not probed_class or not premises.hold_for(norm) or not runs_swap(norm):
        return "is not the norm that we probed"
    return attachment(norm)


@dataclass(frozen=True)
class HyperConnectionSwap(Swap[_Facts]):
    saved_as = SWITCH
    norm_name: str
    norm_class: ModuleClass

    def recognize(self, base: ModuleClass) -> _Facts | Left:
        finding = examine_hyper_connection(base, self.norm_name, self.norm_class)
        if finding.formula is None:
            return Left(f"its forward is not a known hyper-connection: {finding.why_unknown}")
        return _Facts(finding.formula, premises_of(self.norm_class))

    def attributes(self, base: ModuleClass, facts: _Facts) -> dict[str, Function]:
        premises = self.premises(base)
        (formula, of_norm), norm_name, norm_class = facts, self.norm_name, self.norm_class

        def obstacle(self: nn.Module, norm: nn.Module, x: Tensor) -> str | None:
            if why_not := _norm_obstacle(norm, norm_class, of_norm):
                return f"{norm_name} {why_not}"
            if "parametrizations" in submodules_of(self):  # each reading of a parameter would run one
                return "it has a parametrization"
            if why_not := why_reference(x, *formula.parameters(self)):
                return why_not
            fits = x.dim() == 4 and (formula.n_streams is None or x.shape[2] == getattr(self, formula.n_streams))
            return None if fits else _OTHER_SHAPES

        def forward(self: nn.Module, *inputs: Tensor, **named: Any) -> Tensor | tuple[Tensor, ...]:
            norm = submodules_of(self)[norm_name]
            is_other_call = named or len(inputs) != 1 or not premises.hold_for(self)
            if why_not := OTHER_CALL if is_other_call else obstacle(self, norm, inputs[0]):
                skipped(self, SWITCH, why_not)
                return base.forward(self, *inputs, **named)
            ran_without_op(self, SWITCH)
            ran_without_op(norm, "rms_norm" if swap_of(norm) else SWITCH)
            (x,) = inputs
            layer_input, connection = open_connection(x, formula.parameters(self), formula.options(self, norm))
            _, post, res = connection.coefficients
            if post is None:
                return layer_input
            if not is_dynamo_compiling() and connection.streams is not x:
                _opened[post] = _Opened(x, connection.streams, has_res=res is not None)
            return (post, layer_input) if res is None else (post, res, layer_input)

        return {"forward": forward}


def _fits(streams: Tensor, output: Tensor, post: Tensor, res: Tensor | None, dtype: torch.dtype | None) -> bool:
    if streams.dim() != 4 or dtype not in (None, streams.dtype):
        return False
    batch, tokens, n_streams, width = streams.shape
    if res is not None and res.shape != (batch, tokens, n_streams, n_streams):
        return False
    return output.shape == (batch, tokens, width) and post.shape == (batch, tokens, n_streams)


def _mix(
    layer: nn.Module,
    mixing: Mixing,
    streams: Tensor,
    output: Tensor,
    post: Tensor,
    res: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:
    why_not = why_reference(streams, output, post, res)
    if why_not or not _fits(streams, output, post, res, dtype):
        skipped(layer, MIXING, why_not or _OTHER_SHAPES)
        return mixing.as_written(streams, output, post, res, dtype)
    ran_without_op(layer, MIXING)
    opened: _Opened | None = None if is_dynamo_compiling() else _opened.pop(post, None)
    if opened is not None and opened.streams is streams and opened.has_res == (res is not None):
        streams = opened.through_node
    is_widened = mixing.promotes and output.dtype != streams.dtype  # any two of the three dtypes promote to fp32
    matrix = res if res is None or mixing.rows_are_sources else res.mT
    return mix_streams(streams, output, post, matrix, torch.float32 if is_widened else streams.dtype)


def _with_our_mixing(source: Function, mixings: tuple[Mixing, ...]) -> Function:
    """The function with `self._liger_mix(number, *operands)` in the place of each of those expressions."""
    tree = followed_source(source)
    assert tree is not None
    body, numbers = copy.deepcopy(tree.body), {mixing.place: number for number, mixing in enumerate(mixings)}
    for node in nodes_in(body):
        if isinstance(node, (ast.Assign, ast.Return)) and node.value is not None and place_of(node.value) in numbers:
            number = numbers[place_of(node.value)]
            operands = [load(name) if name else ast.Constant(None) for name in mixings[number].operands]
            call = ast.Call(
                ast.Attribute(load("self"), "_liger_mix", ast.Load()), [ast.Constant(number), *operands], []
            )
            node.value = ast.copy_location(call, node.value)
    return with_body(source, body)


@dataclass(frozen=True)
class StreamMixingSwap(Swap[tuple[Mixing, ...]]):
    saved_as = "stream_mixing"

    @property
    def switch(self) -> str:
        return SWITCH

    def recognize(self, base: ModuleClass) -> tuple[Mixing, ...] | Left:
        mixings = mixings_in(inspect.unwrap(base.forward))
        if not mixings:
            return Left("its forward has no source, or mixes the residual streams in no way that we know")
        return mixings if can_redecorate(base.forward) else Left(HIDDEN_BY_DECORATOR)

    def attributes(self, base: ModuleClass, mixings: tuple[Mixing, ...]) -> dict[str, Function]:
        premises = self.premises(base)
        plain = base.forward
        decorated = redecorated(plain, _with_our_mixing(inspect.unwrap(plain), mixings))

        def mix(self: nn.Module, number: int, *operands: Any) -> Tensor:
            return _mix(self, mixings[number], *operands)

        def forward(self: nn.Module, *inputs: Any, **named: Any) -> object:
            if not premises.hold_for(self):
                skipped(self, MIXING, OTHER_CALL)
                return base.forward(self, *inputs, **named)
            return decorated(self, *inputs, **named)

        return {"forward": forward, "_liger_mix": mix}


def find_hyper_connection(module: nn.Module) -> Found:
    if not is_candidate(module):
        return None
    ((name, norm),) = submodules_of(module).items()
    swap = HyperConnectionSwap(name, plain_class(norm))
    facts = swap.recognize(type(module))
    return facts if isinstance(facts, Left) else swap


def find_stream_mixing(module: nn.Module) -> Found:
    """To be asked after the module's parts have been swapped."""
    parts = [facts_of(part, HyperConnectionSwap) for part in submodules_of(module).values() if part is not None]
    if not any(facts and facts.formula.groups > 1 for facts in parts):
        return None
    swap = StreamMixingSwap(note=MIXING)
    mixings = swap.recognize(type(module))
    return mixings if isinstance(mixings, Left) else swap
