"""A STAND-IN for an NPU: a device named `npu` whose memory is the host's.

The CPU does its aten ops and Triton's interpreter its kernels, so the code for `device.type == "npu"` runs, and
costs.py judges each op. It shows nothing of speed, streams or the card's arithmetic, nor which dtypes an op refuses.
It has no allocator, so a tensor on it cannot be deep-copied.
"""

import contextlib
import importlib.machinery
import itertools
import sys
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import GridExecutor

from . import costs, fused_ops
from .costs import Cost

ARCH, VECTOR_CORES = "Ascend910B1", 48
_DEVICE_KEY, _AUTOCAST_KEY = "PrivateUse1", "AutocastPrivateUse1"
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "view_as_real", "view_as_complex"}
#: These are the same code for every device of torch's own, but another has to supply them.
_NOT_DECOMPOSED = {"copy_", "convolution", "convolution_backward"}
#: Of the ops that autocast narrows, those that a model's step has.
_NARROWED = ("mm", "addmm", "bmm", "matmul", "linear", "scaled_dot_product_attention")
_libraries = []  # their kernels last as long as they do


class Event:
    """All work counts as unfinished until the host has waited for it."""

    _ticks, _finished = itertools.count(1), 0

    def __init__(self, **_):
        self.tick = 0

    def record(self):
        self.tick = next(self._ticks)

    def query(self):
        return self.tick <= Event._finished

    def synchronize(self):
        """The copies that are asked for one after another end together, so one wait serves all that are under way."""
        if not self.query():
            _note(Cost.WAIT, "Event.synchronize")


def _note(cost, name):
    if cost in (Cost.WAIT, Cost.FALLBACK):
        Event._finished = next(Event._ticks)
    if cost:
        costs.note(cost, name)


def _on_host(value):
    """For a tensor on the device, a CPU tensor on the same memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_npu):
        return value
    memory = getattr(value.untyped_storage(), "on_host", torch.UntypedStorage())
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(memory, value.storage_offset(), value.shape, value.stride())


def _pointed_at(host, tensor):
    """Gives a tensor on the device the memory and the layout of a CPU tensor."""
    memory, storage = host.untyped_storage(), tensor.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()):
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
        storage.on_host = memory  # which keeps that alive
    layout = host.storage_offset(), host.shape, host.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *layout)


def _run(op, *inputs, **named):
    name = op.overloadpacket.__name__
    if name in _VIEWS:
        return op.redispatch(_CPU_KEYS, *inputs, **named)
    positional = dict(zip((argument.name for argument in op._schema.arguments), inputs, strict=False))
    _note(costs.cost_of(op, positional | named), name)
    host_inputs, host_named = on_host = tree_map(_on_host, (inputs, named))
    given = dict(zip(map(id, tree_leaves(on_host)), tree_leaves((inputs, named)), strict=True))
    if name == "histc":  # the CPU's takes no integers
        host_inputs = host_inputs[0].float(), *host_inputs[1:]
    if name.startswith(("bitwise_", "remainder")):  # a number arrives bare, where this overload wants a tensor
        op = op.overloadpacket

    def on_device(result):
        tensor = given[id(result)] if id(result) in given else torch._C._acc.create_empty_tensor((0,), result.dtype)
        return _pointed_at(result, tensor) if tensor.is_npu else tensor  # an `out` may have been resized

    return tree_map_only(torch.Tensor, on_device, op(*host_inputs, **host_named))


def _to_copy(tensor, *, non_blocking=False, **options):
    """torch's own would pin the memory of a copy to the host."""
    return torch.empty_like(tensor, **options).copy_(tensor, non_blocking)


def _pinned(tensor):
    copy = tensor.clone()
    copy.untyped_storage().pinned = True
    return copy


def _narrowed(op, *inputs, **named):
    def cast(tensor):
        is_narrowed = tensor.is_npu and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype("npu")) if is_narrowed else tensor

    with torch.autocast("npu", enabled=False):
        inputs, named = tree_map_only(torch.Tensor, cast, (inputs, named))
        return op(*inputs, **named)


def _register_ops():
    """As with torch_npu, an op that is not registered decomposes if torch knows how, and else meets the fallback."""
    everything, aten = libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend(libraries)
    everything.fallback(_run, _DEVICE_KEY)
    aten.impl("_to_copy", _to_copy, _DEVICE_KEY)
    has_kernel, known = torch._C._dispatch_has_kernel_for_dispatch_key, set(torch._C._dispatch_get_all_op_names())
    for name in costs.native_ops():
        full = f"aten::{name}"
        is_basic = full in known and has_kernel(full, "CPU") and not has_kernel(full, "CompositeImplicitAutograd")
        if is_basic or name in _NOT_DECOMPOSED:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(op, partial(_run, op), _DEVICE_KEY)
    everything.fallback(torch.library.fallthrough_kernel, _AUTOCAST_KEY)
    for name in _NARROWED:
        aten.impl(name, partial(_narrowed, getattr(torch.ops.aten, name).default), _AUTOCAST_KEY)


def _module(name, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    return module


def _nothing(*inputs, **named):
    return None


def _stand_in_for_torch_npu():
    npu = _module(
        "torch_npu.npu",
        Event=Event,
        current_device=lambda: 0,
        device=contextlib.nullcontext,
        device_count=lambda: 1,
        empty_cache=_nothing,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_device_capability=_nothing,
        get_device_name=lambda device=None: f"a stand-in for {ARCH}",
        get_rng_state=lambda device=None: torch.get_rng_state(),
        is_available=lambda: True,
        is_bf16_supported=lambda: True,
        is_current_stream_capturing=lambda: False,
        is_initialized=lambda: True,
        manual_seed_all=_nothing,
        set_device=_nothing,
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        synchronize=lambda device=None: _note(Cost.WAIT, "synchronize"),
        _is_in_bad_fork=lambda: False,
    )
    _module("torch_npu", npu=npu, __version__="2.7.1", **fused_ops.define())
    torch.Tensor.pin_memory = _pinned
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)


def _stand_in_for_triton_ascend():
    facts = {"num_aicore": VECTOR_CORES // 2, "num_vectorcore": VECTOR_CORES, "max_shared_mem": 1}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_target=lambda: GPUTarget("npu", ARCH, 0),
        utils=SimpleNamespace(get_device_properties=lambda index: facts),
    )
    triton.backends.backends["ascend"] = None
    triton.runtime.driver.set_active(driver)
    # The interpreter would copy the tensors to the host and back, but their addresses are the host's already.
    GridExecutor._init_args_hst = lambda self, inputs, named: (inputs, named)
    GridExecutor._restore_args_dev = _nothing


def install():
    """Makes the device, for the rest of the process."""
    _stand_in_for_torch_npu()
    _stand_in_for_triton_ascend()
    _register_ops()


@contextlib.contextmanager
def transfer_to_npu():
    """The parts of `torch_npu.contrib.transfer_to_npu` that mislead a test for CUDA, or for torch's own functions."""
    namespace = {"__name__": "torch_npu.contrib.transfer_to_npu", "wraps": wraps}
    wrapped = eval("lambda function: wraps(function)(lambda *inputs, **named: function(*inputs, **named))", namespace)
    makers = {name: wrapped(getattr(torch, name)) for name in ("arange", "empty", "ones", "tensor", "zeros")}
    with (
        mock.patch.object(torch.Tensor, "is_cuda", torch.Tensor.is_npu, create=True),
        mock.patch.object(torch.cuda, "get_device_capability", eval("lambda *device: None", namespace)),
        mock.patch.multiple(torch, **makers),
    ):
        yield
