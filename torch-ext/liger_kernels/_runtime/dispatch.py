"""Which way a call goes: to the PyTorch reference, straight to the kernel, or through autograd."""

from typing import Final, Literal

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .device import KERNEL_DEVICES
from .memory import PLAIN_TENSORS, is_pending, why_unreadable
from .private import active_tracer, in_forward_mode, is_traced_or_dual, torch_function_modes

Route = Literal["reference", "direct", "autograd"]
REFERENCE: Final = "reference"
DIRECT: Final = "direct"
AUTOGRAD: Final = "autograd"
_KERNEL_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


def route(*tensors: Tensor | None) -> Route:
    """Kernels take plain memory of three dtypes. The reference takes the rest, such as fp64, and names what is bad.

    A pending tensor goes through autograd even if it wants no gradient, since `apply` is what waits for it.
    """
    is_eager, first = not is_dynamo_compiling(), tensors[0]
    if first is None or (is_traced_or_dual() if is_eager else in_forward_mode()):
        return REFERENCE
    way: Route = DIRECT
    may_differentiate = is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TENSORS:
            if not (is_eager and is_pending(tensor)):
                return REFERENCE
            way = AUTOGRAD
        if tensor.dtype not in _KERNEL_DTYPES or (is_eager and tensor.is_neg()):
            return REFERENCE
        if may_differentiate and tensor.requires_grad:
            way, may_differentiate = AUTOGRAD, False
    return way if not first.is_nested and (first.is_cuda or first.device.type in KERNEL_DEVICES) else REFERENCE


def why_reference(first: Tensor, *others: Tensor | None) -> str | None:
    """Why `route` gives these tensors to the reference, or None if it does not."""
    if route(first, *others) != REFERENCE:
        return None
    if tracer := not is_dynamo_compiling() and active_tracer():
        return f"{tracer} takes PyTorch's formula"
    for tensor in (first, *others):
        if tensor is not None and (kind := why_unreadable(tensor)):
            return f"{kind} takes PyTorch's formula"
        if tensor is not None and tensor.dtype not in _KERNEL_DTYPES:
            return f"{tensor.dtype} takes PyTorch's formula"
    if first.device.type not in KERNEL_DEVICES:
        return f"a tensor on {first.device.type} takes PyTorch's formula"
    return "forward-mode differentiation takes PyTorch's formula"


def why_not_operands(first: Tensor, *others: Tensor | None) -> str | None:
    """A quicker `why_reference` for tensors that only torch's own ops read, beside one that `route` is asked about."""
    for tensor in (first, *others):
        if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.dtype not in _KERNEL_DTYPES):
            return why_reference(first, *others)
    return None


def is_traced() -> bool:
    """Whether a tracer other than torch.compile is active. What the host reads now would be fixed in its graph."""
    return not is_dynamo_compiling() and active_tracer() is not None


def why_intercepted() -> str | None:
    """Whether somebody expects to see torch's functions called, from which a fusion would hide them."""
    for mode in torch_function_modes():
        if type(mode).__name__ != "DeviceContext":
            return "a TorchFunctionMode is active"
    return None


def wants_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
