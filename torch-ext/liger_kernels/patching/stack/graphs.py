"""The layers as CUDA graphs for one bucket of token counts: their capture, and the autograd node that replays them.

All graphs share a pool, which holds the activations of whichever forward ran last. A backward that finds another's
there replays its own forward first, with the same random numbers. That one rule serves two forwards before a backward,
a retained graph, and checkpointing, under which each layer is a graph by itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from ... import _runtime as rt
from ..._runtime.graphs import GraphPool, Work
from .calls import LayerCall
from .layouts import LaidOutCalls
from .snapshot import Placement, placements


@dataclass
class Pool:
    graphs: GraphPool
    #: By a parameter's id, where every graph leaves its gradient. Autograd gets a copy.
    grads: dict[int, Tensor] = field(default_factory=dict)
    holder: object = None  #: the token of the forward whose activations are there


@dataclass
class Buffers:
    """What a bucket's graphs read and write outside the pool."""

    hidden: Tensor  #: the input
    result: Tensor  #: in turn the output, its gradient and the input's gradient
    tables: list[Tensor]  #: the positions and the sequences' bounds
    loaded: list[Tensor] | None = None  #: those of which `tables` is a copy now


class Segment(NamedTuple):
    """Layers that are one graph in each direction."""

    pool: Pool
    buffers: Buffers
    forward: Work
    backward: Work | None
    parameters: list[Tensor]  #: all of them
    trained: list[Tensor]  #: those that get a gradient

    def play_forward(self, x: Tensor, tables: list[Tensor], token: object) -> None:
        if self.buffers.loaded is not tables:
            rt.private.copy_all(self.buffers.tables, tables)
            self.buffers.loaded = tables
        self.buffers.hidden.copy_(x)
        self.pool.holder = token
        self.forward()

    def __call__(self, x: Tensor, tables: list[Tensor]) -> Tensor:
        return rt.apply(_Replayed, self, tables, x, *self.trained)


class _State(NamedTuple):
    segment: Segment
    tables: list[Tensor]
    token: object
    random_state: Tensor
    placements: list[Placement]
    versions: list[int]


def _versions(segment: Segment) -> list[int]:
    return list(map(rt.private.version_of, segment.parameters))


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[_State], segment: Segment, tables: list[Tensor], x: Tensor, *_: Tensor) -> Tensor:
        token, random_state = object(), rt.random_state(x.device)
        segment.play_forward(x, tables, token)  # first of all: the device is idle
        ctx.save_for_backward(x)
        ctx.state = _State(segment, tables, token, random_state, placements(segment.parameters), _versions(segment))
        return segment.buffers.result.clone()

    @staticmethod
    def backward(ctx: rt.Context[_State], output_grad: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("a replayed layer")
        state, (x,) = ctx.state, ctx.saved_tensors
        segment, pool = state.segment, state.segment.pool
        has_moved = any(
            now[0] != then[0] for now, then in zip(placements(segment.parameters), state.placements, strict=True)
        )
        if has_moved or _versions(segment) != state.versions:
            raise RuntimeError("a parameter of a replayed layer was changed or moved between its forward and backward")
        if pool.holder is not state.token:
            with rt.from_random_state(x.device, state.random_state):
                segment.play_forward(x, state.tables, state.token)
        assert segment.backward is not None
        pool.holder = None  # the backward reuses the activations' memory
        segment.buffers.result.copy_(output_grad)
        segment.backward()
        grads = [torch.empty_like(parameter) for parameter in segment.trained]
        rt.private.copy_all(grads, [pool.grads[id(parameter)] for parameter in segment.trained])
        return None, None, segment.buffers.result.clone() if x.requires_grad else None, *grads


def _leaves_of(output: Tensor) -> set[int]:
    """The ids of the tensors that its backward reaches."""
    seen: set[Any] = {None}
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class _Recipe:
    """A segment's work, on leaves that only share the parameters' memory, so that no hook of theirs or DDP's runs."""

    def __init__(self, pool: Pool, buffers: Buffers, calls: Sequence[LayerCall], wants_input_grad: bool) -> None:
        self.pool, self.buffers, self.calls, self.wants_input_grad = pool, buffers, calls, wants_input_grad
        self.parameters: list[Tensor] = list(dict.fromkeys(each for call in calls for each in call.layer.parameters()))
        self.trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        self.autocast_dtype = rt.autocast_dtype(buffers.hidden.device)
        for parameter in self.trained:
            if id(parameter) not in pool.grads:
                pool.grads[id(parameter)] = torch.empty_like(parameter)

    def _autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        """Without its cache, in which a cast from outside the graph would stand in for one inside."""
        return torch.autocast(self.buffers.hidden.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def forward(self) -> None:
        self.leaves = {id(parameter): parameter.detach().requires_grad_() for parameter in self.trained}
        x = self.input = self.buffers.hidden.detach().requires_grad_(self.wants_input_grad)
        with self._autocast(self.autocast_dtype):
            for call in self.calls:
                layer = call.layer
                own = {
                    name: self.leaves[id(each)] for name, each in layer.named_parameters() if id(each) in self.leaves
                }
                x = call.hidden_in(functional_call(layer, own, (x, *call.inputs), call.named))
        if x.dtype != self.input.dtype or x.shape != self.input.shape:
            raise RuntimeError("a layer changes the dtype or the shape of the hidden states")
        if not _leaves_of(x) <= {id(self.input), *map(id, self.leaves.values())}:
            raise RuntimeError("a layer sends a gradient to a tensor that is not its parameter")
        self.output: Any = x
        self.buffers.result.copy_(x.detach())

    def backward(self) -> None:
        inputs = [*self.leaves.values(), *[self.input] * self.wants_input_grad]
        output, self.output = self.output, None
        with self._autocast(None):
            grads: Any = torch.autograd.grad(output, inputs, self.buffers.result, allow_unused=True)
        reached = {key: grad for key, grad in zip(self.leaves, grads, strict=False) if grad is not None}
        self.trained = [parameter for parameter in self.trained if id(parameter) in reached]
        rt.private.copy_all([self.pool.grads[key] for key in reached], list(reached.values()))
        if self.wants_input_grad:
            self.buffers.result.copy_(grads[-1])

    def has_backward(self) -> bool:
        return self.wants_input_grad or bool(self.trained)

    def run(self) -> None:
        self.forward()
        if self.has_backward():
            self.backward()
        self.output = None

    def captured(self) -> Segment:
        forward = self.pool.graphs.capture(self.forward)
        backward = self.pool.graphs.capture(self.backward) if self.has_backward() else None
        self.output = None
        return Segment(self.pool, self.buffers, forward, backward, self.parameters, self.trained)


def is_checkpointed(call: LayerCall) -> bool:
    return bool(getattr(call.layer, "gradient_checkpointing", False)) and call.layer.training


@contextmanager
def _without_checkpoints(calls: Sequence[LayerCall]) -> Iterator[None]:
    layers: list[Any] = [call.layer for call in calls if is_checkpointed(call)]
    for layer in layers:
        layer.gradient_checkpointing = False
    try:
        yield
    finally:
        for layer in layers:
            layer.gradient_checkpointing = True


def capture(pool: Pool, x: Tensor, laid_out: LaidOutCalls) -> list[Segment]:
    """The graphs take `laid_out`'s tensors for their own. A RuntimeError says why the layers cannot be captured."""
    calls, wants_grad = laid_out.calls, x.requires_grad
    buffers = Buffers(x.detach().clone(), torch.empty_like(x), laid_out.tensors)
    recipes = []
    for group in [[call] for call in calls] if any(map(is_checkpointed, calls)) else [calls]:
        recipes.append(_Recipe(pool, buffers, group, wants_input_grad=wants_grad))
        wants_grad = recipes[-1].has_backward()

    def run_all() -> None:
        for recipe in recipes:
            recipe.run()

    with (
        rt.from_random_state(x.device, rt.random_state(x.device)),  # a rehearsal uses up no random numbers
        torch.autograd.set_multithreading_enabled(False),  # the backward belongs in the thread that captures
        _without_checkpoints(calls),
        pool.graphs.capturing(),
    ):
        pool.graphs.rehearse(run_all)
        return [recipe.captured() for recipe in recipes]
