"""Logits that are computed when they are first read, for a program that may or may not want them beside a fused loss.

They are a tensor in autograd's graph, so DDP, FSDP and custom functions treat them as any other. But they stand beside
the loss, not before it: only what a program computes from them sends a gradient through them.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._recognize.hooks import only_moves_parameters
from ..._runtime import Context, autocast_dtype, first_order_only, private
from ..._runtime.private import return_and_correct_aliasing, tree_map_only, version_of
from ...ops.lm_head.chunks import Linear, LinearWanted, wanted_of

aten = torch.ops.aten
#: What a model does to its logits, and what accelerate and DDP do to a model's output. None of these reads them.
_DEFERRED_OPS = (aten.mul.Tensor, aten.div.Tensor, aten.tanh.default, private.TO_COPY, aten.clone.default)


class _Value:
    """Shared by a tensor and its aliases. `compute` gives a new tensor each time."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute: Callable[[], Tensor] | None = compute
        self.tensor: Tensor

    def read(self) -> Tensor:
        if self.compute is not None:
            with torch.inference_mode(False), torch.no_grad():
                self.tensor, self.compute = self.compute(), None
        return self.tensor


def _reading(name: str) -> Callable[..., Any]:
    """For the methods that reach a tensor's memory without the dispatcher."""

    def method(self: "DeferredLogits", *arguments: object, **named: object) -> object:
        return getattr(self._value.read().detach().requires_grad_(self.requires_grad), name)(*arguments, **named)

    return method


def _warn_of_gradient() -> None:
    warnings.warn(
        "The fused loss sends no gradient through the logits. To see or change it there, pass skip_logits=False.",
        stacklevel=3,
    )


class DeferredLogits(Tensor):
    _value: _Value
    __torch_function__ = private.NO_TORCH_FUNCTION

    def __new__(cls, value: _Value, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "DeferredLogits":
        logits = private.tensor_without_data(cls, shape, dtype, device)
        logits._value = value
        return logits

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if function is aten.detach.default:
            return cls(first._value, first.shape, first.dtype, first.device)
        if function in _DEFERRED_OPS and isinstance(first, cls) and (compute := first._value.compute) is not None:
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
            by_numbers = all(isinstance(other, (int, float)) for other in args[1:])
            if keeps_layout and by_numbers and dtype.is_floating_point and device == first.device:
                return cls(_Value(lambda: function(compute(), *args[1:], **kwargs)), first.shape, dtype, device)
        plain_args, plain_kwargs = tree_map_only(cls, lambda logits: logits._value.read(), (args, kwargs))
        if torch.Tag.inplace_view in function.tags and isinstance(first, cls):  # its aliases keep their shape
            reshaped = function(plain_args[0].detach(), *plain_args[1:], **plain_kwargs)
            first._value = _Value(lambda: reshaped)
            first._value.read()
            return return_and_correct_aliasing(function, args, kwargs, first)
        return function(*plain_args, **plain_kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError("Deferred logits keep their shape, dtype and device. Pass skip_logits=False.")
        self._value = _Value(new.detach().clone)
        self._value.read()

    def register_hook(self, hook: private.Hook) -> torch.utils.hooks.RemovableHandle:
        if not only_moves_parameters(hook):
            _warn_of_gradient()
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        _warn_of_gradient()
        super().retain_grad()

    data_ptr = _reading("data_ptr")
    untyped_storage = _reading("untyped_storage")
    numpy = _reading("numpy")
    tolist = _reading("tolist")
    __dlpack__ = _reading("__dlpack__")
    __reduce_ex__ = _reading("__reduce_ex__")
    __deepcopy__ = _reading("__deepcopy__")
    __repr__ = _reading("__repr__")  # type: ignore[assignment]


class _State(NamedTuple):
    #: Gives the hidden states and the weight. They are not saved tensors, which hooks would offload.
    operands: Callable[[], tuple[Tensor, Tensor]]
    wanted: LinearWanted


class _DeferredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[_State], hidden: Tensor, weight: Tensor, bias: Tensor | None, copy_weight: bool) -> Tensor:
        dtype = (hidden.dtype != torch.float64 and autocast_dtype(hidden.device)) or hidden.dtype
        x, matrix = hidden.detach(), weight.detach().to(dtype, copy=True) if copy_weight else weight.detach()
        offsets = None if bias is None else bias.detach().to(dtype, copy=True)
        versions = None if torch.is_inference_mode_enabled() else (version_of(x), version_of(matrix))

        def operands() -> tuple[Tensor, Tensor]:
            if versions is not None and versions != (version_of(x), version_of(matrix)):
                raise RuntimeError(
                    "The logits were not read before the frozen lm_head or the hidden states were changed in place. "
                    "Read them sooner, or pass skip_logits=False."
                )
            return x.to(dtype), matrix.to(dtype)

        def compute() -> Tensor:
            with torch.autocast(x.device.type, enabled=False):
                return F.linear(*operands(), offsets)

        ctx.state = _State(operands, wanted_of(Linear(hidden, weight, bias)))
        ctx.set_materialize_grads(False)
        return DeferredLogits(_Value(compute), (*x.shape[:-1], len(matrix)), dtype, x.device)

    @staticmethod
    def backward(ctx: Context[_State], grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        first_order_only("deferred logits")
        x, matrix = ctx.state.operands()
        rows = grad.reshape(-1, grad.shape[-1])
        wanted = ctx.state.wanted
        return (
            torch.mm(rows, matrix).view(x.shape) if wanted.hidden else None,
            torch.mm(rows.T, x.reshape(-1, x.shape[-1])) if wanted.weight else None,
            rows.sum(0) if wanted.bias else None,
            None,
        )


def deferred_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, *, weight_stays: bool) -> Tensor:
    """`F.linear`, of the weight as it is now.

    Unless the weight stays, the result holds a copy: an optimizer or a sharder may change it before the first read.
    """
    return _DeferredLinear.apply(hidden, weight, bias, not weight_stays)
