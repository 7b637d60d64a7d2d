"""Every private name of torch and Triton that the package uses, each with the reason why no public one will do.

tests/runtime/test_private.py tests each, and fails if another file uses one. How Triton calls its launcher is private
too, though its names are not: short_cut.py and ascend_short_cut.py have that for each release.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# torch documents these for tensor subclasses and dispatch modes, but exports them from private modules alone.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.checkpoint import CheckpointFunction

Hook = Callable[..., object]

# Autograd


def in_forward_mode() -> bool:
    """The public way, `unpack_dual`, would have to be asked about each tensor."""
    return forward_ad._current_level >= 0


def apply_directly(function: Any, arguments: Sequence[object]) -> Any:
    """`function.apply`, whose Python half serves only torch.func, and costs a third of a node's time."""
    if torch._C._are_functorch_transforms_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)


def to_be_saved(ctx: Any) -> Sequence[Tensor | None]:
    """In a Function's forward: what it gave `save_for_backward`."""
    return ctx.to_save or ()


def in_backward() -> bool:
    """Whether autograd's engine has called this, as it does for a checkpoint's second forward."""
    return torch._C._current_graph_task_id() != -1


def has_saved_tensor_hooks() -> bool:
    """torch lets them be set, but not read."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def checkpoint_frame() -> object | None:
    """An object that is the same in both forwards of the non-reentrant checkpoint that runs this, and lives as long.

    torch 2.7 tells only whether anything packs saved tensors, so there all checkpoints share one object.
    """
    if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        return checkpoint_frame if has_saved_tensor_hooks() else None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents()
    return cells["frame"].cell_contents if "frame" in cells else None


def in_checkpoint() -> bool:
    """In either forward of either kind. A reentrant one's first is a Function's, which switches forward mode off."""
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return in_function or in_backward() or checkpoint_frame() is not None


def in_selective_checkpoint() -> bool:
    """Its two forwards run under dispatch modes whose classes are private."""
    if not has_dispatch_modes():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def reentrant_checkpoint_function() -> object | None:
    """The function that a reentrant checkpoint's backward is running now. Nothing tells that function."""
    node: Any = torch._C._current_autograd_node()
    return node.run_function if getattr(node, "_forward_cls", None) is CheckpointFunction else None


def retains_graph() -> bool:
    """For a backward: whether it may be run again. A Function is not told."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


# Tracers

# Bound once, since every call of an op asks.
_n_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_has_transforms = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def in_transform() -> bool:
    """Under one of torch.func, such as `grad` or `vmap`."""
    return torch._C._are_functorch_transforms_active()


def active_tracer() -> str | None:
    """The name of one that would not see a kernel, or that holds no memory for it. torch.compile is not among them."""
    if _n_dispatch_modes() or _has_function_modes():
        keys = torch._C._TorchDispatchModeKey
        if torch._C._get_dispatch_mode(keys.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
            return "make_fx"
        if torch._C._get_dispatch_mode(keys.FAKE):
            return "FakeTensorMode"
    if _has_transforms():
        return "a transform of torch.func"
    return "torch.jit.trace" if _is_jit_tracing() else None


def is_traced_or_dual() -> bool:
    """`active_tracer() or in_forward_mode()` as one call, for the path that bounds a decoding step."""
    if _n_dispatch_modes() or _has_function_modes():
        return active_tracer() is not None or in_forward_mode()
    return _has_transforms() or _is_jit_tracing() or forward_ad._current_level >= 0


# Tensors

#: What `Tensor.to` and `reshape` and `F.rms_norm` become for a dispatch mode.
TO_COPY = torch.ops.aten._to_copy.default
SMOOTH_OPS = ("_to_copy", "_unsafe_view", "_fused_rms_norm")
SOFTMAX_OPS = ("_softmax", "_log_softmax")
#: For a subclass that has `__torch_dispatch__`. Without it, torch would turn every result into that subclass.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_data(cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass that claims a device, and holds no memory there."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def async_tensor_type() -> type | None:
    """`AsyncCollectiveTensor`, or None while nobody has imported it, which takes long and fails in some builds."""
    return getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None)


def has_memory(tensor: Tensor) -> bool:
    """Not if it is sparse or batched, or the zeros that autograd gives as the gradient of `sgn`."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def is_batched(tensor: Tensor) -> bool:
    """As the gradients are under `is_grads_batched=True`, which is no transform of torch.func."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. Autograd checks it only for what it saves itself."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    """In autograd's sense, which forbids changing such a result of a Function in place."""
    return tensor._is_view()


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """With their casts, in one launch."""
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def assert_on_device(condition: Tensor, message: str) -> None:
    """The only assertion for which the host does not wait."""
    if in_transform():  # vmap has no rule for it
        condition = torch.func.debug_unwrap(condition).all()
    torch._assert_async(condition, message)


def softmax_backward(dy: Tensor, y: Tensor, axis: int) -> Tensor:
    """In one kernel, where the formula takes four."""
    return torch._softmax_backward_data(dy, y, axis, y.dtype)


def torch_function_modes() -> list[torch.overrides.TorchFunctionMode]:
    """Those that are active. A fusion would hide its matmuls from them."""
    return torch.overrides._get_current_function_mode_stack() if torch._C._is_torch_function_mode_enabled() else []


def has_dispatch_modes() -> bool:
    """A graph would hide its operations from them."""
    return torch._C._len_torch_dispatch_stack() > 0


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    longest: int,
    *,
    scale: float | None,
    dropout: float,
    window: int | None,
    causal: bool,
) -> Tensor:
    """On (tokens, heads, size). The public `varlen_attn` has no dropout, and is in no torch before 2.10."""
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    longest = max(longest, 2)  # for 1, it takes a short cut that is meant for decoding
    flash = torch.ops.aten._flash_attention_forward.default
    return flash(q, k, v, bounds, bounds, longest, longest, dropout, causal, False, scale=scale, **sides)[0]


def is_builtin_attention(function: object) -> bool:
    """Whether `F.scaled_dot_product_attention` is still torch's. Context parallelism replaces it."""
    return function is torch._C._nn.scaled_dot_product_attention


def is_builtin_linear(function: object) -> bool:
    """Whether `F.linear` is still torch's. DeepSpeed replaces it, perhaps before this package is imported."""
    return function is torch._C._nn.linear


# Modules

_GLOBAL_HOOKS = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_backward_pre_hooks,
    nn.modules.module._global_backward_hooks,
)


def submodules_of(module: nn.Module) -> Mapping[str, Any]:
    """By name. `nn.Module.__getattr__` takes ten times as long, which shows in decoding."""
    return module._modules


def parameters_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """The module's own, by name, for the same reason."""
    return module._parameters


def has_global_hooks() -> bool:
    """torch lets hooks be added and removed, but not listed. A fusion would skip them."""
    before_forward, after_forward, before_backward, after_backward = _GLOBAL_HOOKS
    return bool(before_forward or after_forward or before_backward or after_backward)


def has_hooks(module: nn.Module) -> bool:
    own = module.__dict__
    return bool(
        own["_forward_pre_hooks"] or own["_forward_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"]
    )


def is_bare(module: nn.Module) -> bool:
    """Whether a call runs the class's forward and nothing else. It is asked a dozen times for each layer and token."""
    own, (before_forward, after_forward, before_backward, after_backward) = module.__dict__, _GLOBAL_HOOKS
    return not (
        own["_forward_pre_hooks"]
        or own["_forward_hooks"]
        or own["_backward_pre_hooks"]
        or own["_backward_hooks"]
        or "forward" in own
        or own.get("_compiled_call_impl") is not None
        or before_forward
        or after_forward
        or before_backward
        or after_backward
    )


def hooks_of(module: nn.Module) -> list[Hook]:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called, which leaves no other trace."""
    return module.__dict__.get("_compiled_call_impl") is not None


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` has made it, for one call."""
    return module.__dict__.get("_is_replica", False)


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` made this one. Its class is private too."""
    return "_orig_mod" in module._modules


# Launching. The public forms check the driver and build a Stream object, which takes as long as the launch itself.


def cuda_device_getter() -> Callable[[], int]:
    return torch._C._cuda_getDevice


def cuda_stream_getter() -> Callable[[int], int]:
    """From a device's index to the address of its current stream."""
    return torch._C._cuda_getCurrentRawStream


def npu_device_getter() -> Callable[[], int]:
    """triton-ascend's driver calls this and the next too, but runs its imports again each time."""
    return import_module("torch_npu._C")._npu_getDevice


def npu_stream_getter() -> Callable[[int], int]:
    """It also waits for torch_npu's task queue, which a launcher that bypasses the queue would otherwise overtake."""
    return import_module("torch_npu._C")._npu_getCurrentRawStream


# Triton's interpreter, which has no other place to be repaired in


def wrap_language_patch(wrap: Callable[[Any], object]) -> None:
    """Replaces the function that turns `triton.language` into NumPy for a kernel or a helper."""
    interpreter: Any = import_module("triton.runtime.interpreter")
    interpreter._patch_lang = wrap(interpreter._patch_lang)


def wrap_tensor_patch(wrap: Callable[[Any], object]) -> None:
    """Replaces the function that gives `tl.tensor` its conversions to Python's numbers."""
    interpreter: Any = import_module("triton.runtime.interpreter")
    interpreter._patch_lang_tensor = wrap(interpreter._patch_lang_tensor)


def all_gather(values: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    """Along the first axis. These collectives take a group's name, and can be traced. Only the stream waits."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(values, ranks, group))


def all_reduce(values: torch.Tensor, group: str) -> torch.Tensor:
    """The sum, which overwrites `values` unless the call is traced."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor((ops.all_reduce if torch.compiler.is_compiling() else ops.all_reduce_)(values, "sum", group))


class ColwiseHooks(NamedTuple):
    mesh: Any
    input_placement: Any
    output_placement: Any
    is_output_local: bool


def colwise_hooks(closures: Sequence[Mapping[str, Any]]) -> ColwiseHooks | None:
    """The settings of torch's `ColwiseParallel`, from what a module's hooks hold, if these are its two and no more."""
    from torch.distributed.tensor.parallel import ColwiseParallel

    if len(closures) != 2:
        return None
    before, after = closures[0].get("input_fn"), closures[1].get("output_fn")
    if not (isinstance(before, partial) and before.func is ColwiseParallel._prepare_input_fn):
        return None
    if not (isinstance(after, partial) and after.func is ColwiseParallel._prepare_output_fn):
        return None
    (input_placement,), _ = before.args
    (output_placement,), is_output_local = after.args
    return ColwiseHooks(closures[0]["device_mesh"], input_placement, output_placement, is_output_local)
