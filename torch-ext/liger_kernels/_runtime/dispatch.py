"""Which way a call goes: to the formula, straight to the kernel, or through autograd and torch.compile."""

import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .device import KERNEL_DEVICES

F = TypeVar("F", bound=Callable[..., Any])
FORMULA, DIRECT, AUTOGRAD = range(3)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_KERNEL_DTYPES = (torch.bfloat16, torch.float32, torch.float16)

if importlib.util.find_spec(".._ops", __package__):  # a Hub build has one, so that two builds can share a process
    _qualify = importlib.import_module(".._ops", __package__).add_op_namespace_prefix
else:
    _qualify = "liger_kernels::{}".format


def route(first: Any, *others: Any) -> int:
    """Kernels take plain tensors of three dtypes. The formula takes the rest, such as fp64, and names what is bad."""
    if type(first) not in _PLAIN or first.dtype not in _KERNEL_DTYPES:
        return FORMULA
    if not (first.is_cuda or first.device.type in KERNEL_DEVICES) or forward_ad._current_level >= 0:
        return FORMULA
    differentiable = first.requires_grad
    for tensor in others:
        if tensor is not None:
            if type(tensor) not in _PLAIN or tensor.dtype not in _KERNEL_DTYPES:
                return FORMULA
            differentiable = differentiable or tensor.requires_grad
    return AUTOGRAD if differentiable and torch.is_grad_enabled() else DIRECT


def why_formula(first: Any, *others: Any) -> str | None:
    """Why `route` gives these tensors to the formula, or None if it does not."""
    if route(first, *others) != FORMULA:
        return None
    for tensor in (first, *others):
        if tensor is not None and type(tensor) not in _PLAIN:
            return f"a {type(tensor).__name__} takes PyTorch's formula"
        if tensor is not None and tensor.dtype not in _KERNEL_DTYPES:
            return f"{tensor.dtype} takes PyTorch's formula"
    if first.device.type not in KERNEL_DEVICES:
        return f"a tensor on {first.device.type} takes PyTorch's formula"
    return "forward-mode differentiation takes PyTorch's formula"


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`. torch.compile refuses a tensor that is passed twice, so there a repeat becomes a view."""
    if not is_compiling():
        if torch._C._are_functorch_transforms_active():
            return function.apply(*arguments)
        # Function.apply's Python half serves only torch.func, and costs a third of a node's time.
        return super(torch.autograd.Function, function).apply(*arguments)
    distinct: list[Any] = []
    for value in arguments:
        for earlier in distinct:
            if isinstance(value, torch.Tensor) and isinstance(earlier, torch.Tensor) and value is earlier:
                value = value.view_as(value)
        distinct.append(value)
    return function.apply(*distinct)


def is_checkpointed() -> bool:
    """Whether this runs under non-reentrant checkpointing. torch 2.7 tells only if anything packs saved tensors."""
    if hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def retains_graph() -> bool:
    """For a backward: whether it may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def first_order_only(name: str) -> None:
    """For a backward: under create_graph=True its result would pass for a constant, and give a wrong derivative."""
    if not is_compiling() and torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative: create_graph=True is not supported")


def opaque(schema: str, fake: Callable[..., Any]) -> Callable[[F], F]:
    """Makes a launcher a custom op while compiling, and leaves it a plain call otherwise, which is quicker.

    `fake` takes the launcher's arguments and returns empty outputs.
    """
    name = schema[: schema.index("(")]

    def decorate(launcher: F) -> F:
        qualified = _qualify(name)
        namespace = getattr(torch.ops, qualified.split("::")[0])
        if not hasattr(namespace, name):  # one build may be imported twice
            # torch.library.custom_op would put several layers of Python around every call.
            torch.library.define(qualified, schema[len(name) :], tags=torch.Tag.pt2_compliant_tag)
            torch.library.impl(qualified, "CompositeExplicitAutograd", launcher)
            torch.library.register_fake(qualified, fake)
        overload = getattr(namespace, name).default

        def call(*arguments: Any) -> Any:
            return overload(*arguments) if is_compiling() else launcher(*arguments)

        return cast(F, call)

    return decorate
