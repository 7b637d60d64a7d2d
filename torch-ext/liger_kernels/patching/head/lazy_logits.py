"""A stand-in for the logits that notes what a model's forward does to them on the way to the loss."""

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


def _reshape(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    return logits.reshape(*shape[:-1], logits.shape[-1])


def _tanh(logits: Tensor, _: None) -> Tensor:
    return torch.tanh(logits)


def _float(logits: Tensor, _: None) -> Tensor:
    return logits.float()


def _chooses_tokens(index: object, n_axes: int) -> bool:
    if isinstance(index, Tensor):
        return index.dtype == torch.bool and index.dim() < n_axes
    if not isinstance(index, tuple) or len(index) != 3:
        return False
    batch, tokens, classes = index
    return batch is ... and isinstance(tokens, slice) and classes == _ALL


class LazyLogits:
    """Scaling, a soft cap and a choice of tokens are noted as steps. Any other use computes the real logits."""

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

    def _scaled(self, function: Operation, number: object) -> "Tensor | LazyLogits":
        if isinstance(number, (int, float)) and number > 0:
            return self._then(function, number)
        return function(self.computed(), number)

    def __mul__(self, factor: object) -> "Tensor | LazyLogits":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> "Tensor | LazyLogits":
        return self._scaled(operator.truediv, divisor)

    def __getitem__(self, index: Any) -> "Tensor | LazyLogits":
        n_axes = len(self.shape) if isinstance(index, Tensor) else 0
        return self._then(_INDEX, index) if _chooses_tokens(index, n_axes) else self.computed()[index]

    def view(self, *shape: int) -> "Tensor | LazyLogits":
        return self._then(_reshape, shape) if shape[-1] == self.call.classes else self.computed().view(*shape)

    def float(self) -> "LazyLogits":
        return self._then(_float)

    def contiguous(self) -> "LazyLogits":
        return self

    def size(self, axis: int | None = None) -> torch.Size | int:
        return self.shape if axis is None else self.shape[axis]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.tokens().shape[:-1], self.call.classes))

    @property
    def device(self) -> torch.device:
        return self.call.source.device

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
            (logits,) = args
            if not logits.has(_tanh):
                return logits._then(_tanh)
        if function is F.cross_entropy and len(args) == 2:
            logits, labels = args
            if _is_mean_over_labels(logits, labels, **kwargs):
                return logits.call.loss_of_chosen(logits, labels, kwargs.get("ignore_index", -100))
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return function(*args, **(kwargs or {}))


def _on_computed(name: str) -> Callable[..., object]:
    return lambda self, *others: getattr(self.computed(), name)(*others)


for _name in "add radd sub rsub rtruediv pow neg matmul lt le gt ge len".split():  # operators bypass __getattr__
    setattr(LazyLogits, f"__{_name}__", _on_computed(f"__{_name}__"))


def _is_mean_over_labels(
    logits: object, labels: Tensor, reduction: str = "mean", ignore_index: int = 0, **rest: object
) -> bool:
    plain = reduction == "mean" and rest.pop("label_smoothing", 0) == 0 and all(v is None for v in rest.values())
    return plain and isinstance(logits, LazyLogits) and len(logits.shape) == 2 and labels.shape == logits.shape[:1]
