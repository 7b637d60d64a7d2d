"""Process groups for one process, and a count of what a rank hands to collective calls."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
_KINDS = {"allgather": "all_gather", "allreduce": "all_reduce", "reducescatter": "reduce_scatter"}


class Call(NamedTuple):
    kind: str
    nbytes: int  #: of this rank's input

    def sent(self, ranks: int) -> float:
        """By each rank of a ring."""
        return self.nbytes * (ranks - 1) * {"all_gather": 1, "all_reduce": 2 / ranks}.get(self.kind, 1 / ranks)


class Traffic(TorchDispatchMode):
    """It sees torch.distributed's calls and the functional ones, in the backward too.

    With `echoes`, a functional all-gather is answered as if every rank had sent what this one sends.
    """

    def __init__(self, *, echoes: bool = False) -> None:
        super().__init__()
        self.echoes = echoes
        self.calls: list[Call] = []

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as calls on its local tensors
        name = function.name().replace("_", "")
        if "c10d" in function.namespace and not name.endswith(("waittensor", "wraptensorautograd")):
            kind = next((kind for part, kind in _KINDS.items() if part in name), name)
            given = arguments[function.namespace == "c10d" and kind != "all_reduce"]  # there the output comes first
            self.calls.append(Call(kind, sum(t.nbytes for t in ([given] if isinstance(given, Tensor) else given))))
            if self.echoes and kind == "all_gather":
                return torch.cat([given] * arguments[1])
        return function(*arguments, **named or {})


@contextlib.contextmanager
def group_of_one(device: torch.device) -> Iterator[Any]:
    """Its collectives are launched as on many cards, and cross no link."""
    with mock.patch.dict(os.environ, _ON_LOOPBACK):
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield dist.group.WORLD
        finally:
            dist.destroy_process_group()


@contextlib.contextmanager
def as_one_of(ranks: int) -> Iterator[Any]:
    """A process group in which this process is rank 0, and nothing is sent."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
