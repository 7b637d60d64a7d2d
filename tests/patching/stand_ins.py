"""Stand-ins for what only a GPU has. They show that our use of it is right, and nothing about the real thing."""

import contextlib
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from liger_kernels import _runtime
from liger_kernels._runtime import Launch, graphs
from liger_kernels.patching.stack import layouts


def flash_attention(q, k, v, bounds, longest, *, scale, dropout, window, causal):
    """torch's variable-length kernel, from its documented formula and limits. Like it, this never waits."""
    torch._assert_async((bounds[0] == 0) & (bounds[-1] == len(q)) & (bounds.diff() >= 0).all(), "bad bounds")
    torch._assert_async(bounds.diff().max() <= longest, "a sequence is longer than was said")
    assert bounds.dtype == torch.int32
    places = torch.arange(len(q), device=q.device, dtype=torch.int32)
    sequence, distance = torch.searchsorted(bounds, places, right=True), places[:, None] - places
    sees = (sequence[:, None] == sequence) & ((distance >= 0) | (not causal)) & (distance < (window or len(q)))
    q, k, v = (heads.transpose(0, 1) for heads in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, sees, dropout, scale=scale, enable_gqa=True).transpose(0, 1)


def for_varlen_attention(monkeypatch):
    """In any dtype and on any device. Gives a list with the number of tokens in each call."""
    calls = []

    def counted(q, *rest, **named):
        calls.append(len(q))
        return flash_attention(q, *rest, **named)

    monkeypatch.setattr(_runtime, "has_varlen_attention", lambda device, dtype: True)
    monkeypatch.setattr(_runtime.varlen, "_fits_kernel", lambda *_: True)
    monkeypatch.setattr(_runtime.private, "flash_attention", counted)
    return calls


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _addresses(tree):
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(tree)}


class _NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal"):
            raise RuntimeError("called a synchronizing operation")
        return self.run(op, args, kwargs or {})

    def run(self, op, args, kwargs):
        return op(*args, **kwargs)

    def launch(self, plain, launch, *tensors):
        with _disable_current_modes():  # the interpreter's own copies are no part of the work
            plain(launch, *tensors)

    @contextlib.contextmanager
    def watching(self):
        plain = Launch.__call__
        Launch.__call__ = lambda *arguments: self.launch(plain, *arguments)
        try:
            with self:
                yield
        finally:
            Launch.__call__ = plain


class _Graph(_NoWaiting):
    """Operations and launches on fixed memory. As with a CUDA graph, no Python of the model's runs in a replay."""

    def __init__(self, pool):
        super().__init__()
        self.pool, self.steps, self.allocated, self.touched = pool, [], [], set()

    def _fixed(self, tree):
        with _disable_current_modes():
            self.touched |= _addresses(tree)
            return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)

    def run(self, op, args, kwargs):
        result = op(*args, **kwargs)
        fixed_args, fixed_kwargs, results = self._fixed((args, kwargs, _tensors(result)))
        is_new = [not _addresses(tensor) <= _addresses((args, kwargs)) for tensor in results]
        self.allocated += [tensor for tensor, new in zip(results, is_new, strict=True) if new]

        def step():
            again = _tensors(op(*fixed_args, **fixed_kwargs))
            for tensor, value, new in zip(results, again, is_new, strict=True):
                if new:
                    tensor.copy_(value)

        if torch.Tag.inplace_view not in op.tags:
            self.steps.append(step)
        return result

    def launch(self, plain, launch, *tensors):
        super().launch(plain, launch, *tensors)
        self.steps.append(partial(plain, launch, *self._fixed(tensors)))

    def _spoil_others(self, *, also_what_it_reads):
        for graph in self.pool.graphs:
            for tensor in graph.allocated if graph is not self else ():
                if also_what_it_reads or not _addresses(tensor) <= self.touched:
                    tensor.untyped_storage().fill_(255)  # NaN in every float

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._spoil_others(also_what_it_reads=False)
            for step in self.steps:
                step()
            self._spoil_others(also_what_it_reads=True)


class GraphPool:
    """The worst case of a shared pool: a replay spoils all that the other graphs have allocated."""

    is_capturing = False

    def __init__(self, device):
        self.graphs = []

    def capturing(self):
        return contextlib.nullcontext()

    def rehearse(self, work):
        work()
        with _NoWaiting().watching():
            work()

    def capture(self, work):
        self.graphs.append(graph := _Graph(self))
        GraphPool.is_capturing = True
        try:
            with graph.watching():
                work()
        finally:
            GraphPool.is_capturing = False
        return graph.replay


def for_graphs_without_a_gpu(monkeypatch, device):
    """With one or without, buckets have 8 tokens."""
    monkeypatch.setattr(layouts, "GRAIN", 8)
    if device.type == "cpu":
        monkeypatch.setattr(graphs, "GraphPool", GraphPool)
        monkeypatch.setattr(graphs, "why_no_graphs", lambda device: None)
        monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: GraphPool.is_capturing, raising=False)
