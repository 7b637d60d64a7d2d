"""A stand-in for the logits that notes what a model's forward does to them on the way to the loss."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.private import tree_map_only

if TYPE_CHECKING:
    from .call import Call

_ALL = slice(None)
_INDEX = operator.getitem
Operation = Callable[[Tensor, Any], Tensor]


class _Step(NamedTuple):
    operation: Operation
    argument: Any


def _reshape(logits: Tensor, tokens: tuple[int, ...]) -> Tensor:
    return logits.reshape(*tokens, logits.shape[-1])


def _tanh(logits: Tensor, _: None) -> Tensor:
    return torch.tanh(logits)


def _float(logits: Tensor, _: None) -> Tensor:
    return logits.float()


def _first_classes(logits: Tensor, count: int) -> Tensor:
    return logits if logits.shape[-1] == count else logits[..., :count]


def _classes_kept(index: object) -> int | None:
    """For `[..., :count]`, which cuts off a vocabulary's padding."""
    if isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(last := index[1], slice):
        is_start = last.start is None and last.step is None and isinstance(last.stop, int) and last.stop > 0
        return last.stop if is_start else None
    return None


def _chooses_tokens(index: object, n_axes: int) -> bool:
    """Whether it is a mask or slices, and leaves the classes alone."""
    if isinstance(index, Tensor):
        return index.dtype == torch.bool and 0 < index.dim() < n_axes
    parts = index if isinstance(index, tuple) else (index,)
    slices = [part for part in parts if isinstance(part, slice)]
    if not slices or len(slices) < len(parts) - (parts[0] is ...):
        return False
    return slices[-1] == _ALL or (parts[0] is not ... and len(parts) < n_axes)


class LazyLogits:
    """Scaling, a soft cap and a choice of tokens or of the first classes are noted. Other uses compute the logits.

    `_recognize/logits_uses.py` lets only those forwards have one that do nothing else than is served here.
    """

    __array_ufunc__ = None  # so that one of NumPy's numbers leaves a product to us

    def __init__(self, call: "Call", steps: tuple[_Step, ...] = ()) -> None:
        self.call, self.steps = call, steps

    def _then(self, operation: Operation, argument: object = None) -> "LazyLogits":
        return LazyLogits(self.call, (*self.steps, _Step(operation, argument)))

    def computed(self) -> Tensor:
        logits = self.call.head_output()
        for function, argument in self.steps:
            logits = function(logits, argument)
        return logits

    def scale_and_cap(self) -> tuple[float, float | None]:
        """`cap * tanh(scale * z / cap)`, or `scale * z` without a cap."""
        scale, inner = 1.0, None
        for function, argument in self.steps:
            if function is _tanh:
                scale, inner = 1.0, scale
            elif function is operator.mul or function is operator.truediv:
                scale = scale * argument if function is operator.mul else scale / argument
        return (scale, None) if inner is None else (inner * scale, scale)

    def tokens(self) -> Tensor:
        """In the logits' place, with one class: the number of each token that is left."""
        lead = self.call.source.shape[:-1]
        tokens = torch.arange(lead.numel(), device=self.device).view(*lead, 1)
        for function, argument in self.steps:
            if function is _INDEX or function is _reshape:
                tokens = function(tokens, argument)
        return tokens

    def has(self, *operations: Operation) -> bool:
        return len([step for step in self.steps if step.operation in operations]) > 0

    def is_whole(self) -> bool:
        return not self.has(_INDEX, _reshape)

    def whole(self) -> "LazyLogits":
        """With the same values, for all the tokens."""
        steps = [step for step in self.steps if step.operation is not _INDEX and step.operation is not _reshape]
        return LazyLogits(self.call, tuple(steps))

    def _scaled(self, function: Operation, number: object) -> "Tensor | LazyLogits":
        if isinstance(number, (int, float)) and number > 0:
            return self._then(function, number)
        return function(self.computed(), number)

    def __mul__(self, factor: object) -> "Tensor | LazyLogits":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> "Tensor | LazyLogits":
        return self._scaled(operator.truediv, divisor)

    def tanh(self) -> "Tensor | LazyLogits":
        return self.computed().tanh() if self.has(_tanh) else self._then(_tanh)

    def __getitem__(self, index: Any) -> "Tensor | LazyLogits":
        if (count := _classes_kept(index)) is not None:
            return self._then(_first_classes, min(count, self.classes))
        return self._then(_INDEX, index) if _chooses_tokens(index, self.ndim) else self.computed()[index]

    def reshape(self, *sizes: Any) -> "Tensor | LazyLogits":
        *tokens, last = sizes[0] if isinstance(sizes[0], (tuple, list)) else sizes
        keeps_classes = last == self.classes or (last == -1 and math.prod(tokens) == self.shape[:-1].numel())
        return self._then(_reshape, tuple(tokens)) if keeps_classes and tokens else self.computed().reshape(*sizes)

    def view(self, *sizes: Any) -> "Tensor | LazyLogits":
        return self.computed().view(*sizes) if isinstance(sizes[0], torch.dtype) else self.reshape(*sizes)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Tensor | LazyLogits":
        if start_dim == 0 and end_dim in (-2, self.ndim - 2):
            return self._then(_reshape, (-1,))
        return self.computed().flatten(start_dim, end_dim)

    def float(self) -> "LazyLogits":
        return self._then(_float)

    def to(self, *arguments: Any, **named: Any) -> "Tensor | LazyLogits":
        wanted = [*arguments, *named.values()]
        if len(wanted) == 1 and wanted[0] is torch.float32:
            return self.float()
        if len(wanted) == 1 and isinstance(wanted[0], (torch.dtype, torch.device)):
            if wanted[0] == (self.dtype if isinstance(wanted[0], torch.dtype) else self.device):
                return self
        return self.computed().to(*arguments, **named)

    def contiguous(self) -> "LazyLogits":
        return self

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    @property
    def classes(self) -> int:
        return min([self.call.classes] + [step.argument for step in self.steps if step.operation is _first_classes])

    @property
    def shape(self) -> torch.Size:
        like = self.call.source if self.is_whole() else self.tokens()
        return torch.Size((*like.shape[:-1], self.classes))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.call.source.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.has(_float) else self.call.dtype()

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function is F.cross_entropy and len(args) == 2:
            logits, labels = args
            if _has_one_label_each(logits, labels) and (options := _loss_options(**kwargs)) is not None:
                return logits.call.cross_entropy(logits, labels, options)
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return function(*args, **(kwargs or {}))


def _on_computed(name: str) -> Callable[..., object]:
    return lambda self, *others: getattr(self.computed(), name)(*others)


for _name in "add radd sub rsub rtruediv pow rpow neg matmul lt le gt ge len".split():  # operators bypass __getattr__
    setattr(LazyLogits, f"__{_name}__", _on_computed(f"__{_name}__"))


def _has_one_label_each(logits: object, labels: Tensor) -> bool:
    if not isinstance(logits, LazyLogits) or labels.is_floating_point():
        return False
    shape = logits.shape
    return len(shape) == 2 and labels.shape == shape[:1]


def _loss_options(
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: object,
) -> dict[str, Any] | None:
    """The arguments that `F.cross_entropy` was given, under the names of our loss. None if that lacks one."""
    if reduction not in ("mean", "sum", "none") or any(value is not None for value in others.values()):
        return None
    options: dict[str, Any] = {"ignore_index": ignore_index}
    options |= {} if weight is None else {"ce_weight": weight}
    options |= {} if reduction == "mean" else {"reduction": reduction}
    return options | ({"label_smoothing": label_smoothing} if label_smoothing else {})
