"""Which buckets of a backbone have graphs, and when those are captured and dropped."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import _runtime as rt
from ..._recognize.token_mixing import is_scalar
from ..._runtime import graphs as device_graphs
from ..record import Notes, open_step
from .calls import LayerCall
from .graphs import Pool, Segment, capture, is_checkpointed
from .layouts import LaidOutCalls, Layout
from .masks import Mask
from .snapshot import Snapshot
from .survey import Survey

#: In a larger step the device is the cost, and not the host.
MOST_TOKENS = 8192
MOST_BUCKETS = 64


class _Bucket(NamedTuple):
    segments: list[Segment]
    notes: Notes  #: what ran in the capture, and so runs in each replay


def why_not_replayed(x: Tensor, calls: Sequence[LayerCall]) -> str | None:
    """The reasons that hold for any batch, beside those of a `Survey`."""
    if not torch.is_grad_enabled():
        return "the call wants no gradients"
    if reason := device_graphs.why_no_graphs(x.device) or rt.why_intercepted():
        return reason
    if rt.private.has_dispatch_modes() or rt.private.has_saved_tensor_hooks():
        return "a dispatch mode or hooks on saved tensors are around the layers"
    if rt.private.is_replica(calls[0].layer):
        return "DataParallel makes the layers anew for each call"
    if any(call.inputs and any(value is not None for value in call.inputs) for call in calls):
        return "a layer has further inputs beside the hidden states"
    for call in filter(is_checkpointed, calls):
        function = call.layer._gradient_checkpointing_func
        if not isinstance(function, partial) or function.func is not checkpoint or "context_fn" in function.keywords:
            return "its checkpoints offload, select or are not torch's"
    return None


def _key(x: Tensor, layout: Layout, laid_out: LaidOutCalls) -> tuple[object, ...]:
    shapes = tuple((tensor.shape, tensor.dtype) for tensor in (x, *laid_out.tensors))
    scalars = frozenset(item for call in laid_out.calls for item in call.named.items() if is_scalar(item[1]))
    modes = x.requires_grad, rt.autocast_dtype(x.device), torch.are_deterministic_algorithms_enabled()
    return type(layout), layout.key(), shapes, scalars, modes


class Replayer:
    def __init__(self) -> None:
        self.pool: Pool | None = None
        self.most_tokens = 0
        self.buckets: dict[object, _Bucket] = {}
        self.refusals: dict[object, str] = {}
        self.snapshot: Snapshot | None = None
        self.structure: object = None

    def _drop_graphs(self) -> None:
        """A forward that still waits for its backward keeps its own."""
        self.pool, self.most_tokens, self.buckets = None, 0, {}

    def check(self, found: Survey) -> str | None:
        """After a change one step runs as usual, so that layers which change in every step are never captured."""
        if self.snapshot is not None and self.structure == found.structure and self.snapshot.holds_for(found.modules):
            return None
        is_first = self.snapshot is None
        self._drop_graphs()
        self.refusals, self.snapshot, self.structure = {}, Snapshot(found.modules), found.structure
        return None if is_first else "the layers have changed since the last step"

    def _capture(self, x: Tensor, layout: Layout, laid_out: LaidOutCalls) -> _Bucket:
        if self.pool is None or layout.n_tokens > self.most_tokens:  # small blocks cannot serve larger tensors
            self._drop_graphs()
            self.pool, self.most_tokens = Pool(device_graphs.GraphPool(x.device)), layout.n_tokens
        step = open_step()
        before = set() if step is None else set(step.notes)
        segments = capture(self.pool, x, laid_out)
        assert self.snapshot is not None
        self.snapshot = Snapshot(self.snapshot.modules)  # a module may set itself up in its first call
        return _Bucket(segments, {} if step is None else {k: v for k, v in step.notes.items() if k not in before})

    def replay(self, hidden: Tensor, layout: Layout, calls: Sequence[LayerCall], masks: Sequence[Mask]) -> Tensor | str:
        """The last layer's output in that layout, or why the layers have to run as usual."""
        if layout.n_tokens > MOST_TOKENS:
            return f"the step has more than {MOST_TOKENS} tokens"
        x, laid_out = layout.gather(hidden), layout.laid_out(hidden, calls, masks)
        if any(table.requires_grad for table in laid_out.tensors):
            return "the positions' embeddings want a gradient"
        key = _key(x, layout, laid_out)
        if key in self.refusals:
            return self.refusals[key]
        if key not in self.buckets:
            if len(self.buckets) >= MOST_BUCKETS:
                return f"there are {MOST_BUCKETS} buckets already"
            try:
                bucket = self._capture(x, layout, layout.laid_out(hidden, calls, masks))
            except RuntimeError as error:
                self._drop_graphs()
                self.refusals[key] = "its capture ended in: " + str(error).partition("\n")[0]
                return self.refusals[key]
            self.buckets[key] = bucket
        segments, notes = self.buckets[key]
        if step := open_step():
            step.notes.update(notes)
        for segment in segments:
            x = segment(x, laid_out.tensors)
        return x


_replayers: WeakKeyDictionary[nn.Module, Replayer] = WeakKeyDictionary()


def replayer_of(backbone: nn.Module) -> Replayer:
    if backbone not in _replayers:
        _replayers[backbone] = Replayer()
    return _replayers[backbone]


def forget_graphs(backbone: nn.Module) -> None:
    _replayers.pop(backbone, None)
