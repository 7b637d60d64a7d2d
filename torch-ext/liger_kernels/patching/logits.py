"""A stand-in for the logits that notes what a model's forward does to them on the way to the loss."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ALL = slice(None)
_INDEX = operator.getitem


def _reshape(logits: Tensor, shape: Any) -> Tensor:
    return logits.reshape(*shape[:-1], logits.shape[-1])


def _tanh(logits: Tensor, _: None) -> Tensor:
    return torch.tanh(logits)


def _float(logits: Tensor, _: None) -> Tensor:
    return logits.float()


class Logits:
    """Scaling, a soft cap and a choice of tokens are noted as steps. Any other use computes the real logits.

    `call` is the `Call` that holds the head and its input.
    """

    def __init__(self, call: Any, steps: tuple[tuple[Any, Any], ...] = ()) -> None:
        self.call, self.steps = call, steps

    def _then(self, function: Any, argument: Any = None) -> "Logits":
        return Logits(self.call, (*self.steps, (function, argument)))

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
                scale = function(scale, argument)
        return (scale, None) if inner is None else (inner * scale, scale)

    def tokens(self) -> Tensor:
        """In the logits' place, with one class: the number of each token that is left."""
        lead = self.call.source.shape[:-1]
        tokens = torch.arange(lead.numel(), device=self.device).view(*lead, 1)
        for function, argument in self.steps:
            if function is _INDEX or function is _reshape:
                tokens = function(tokens, argument)
        return tokens

    def has(self, *functions: Any) -> bool:
        return len([step for step in self.steps if step[0] in functions]) > 0

    def is_whole(self) -> bool:
        return not self.has(_INDEX, _reshape)

    def _scaled(self, function: Any, number: Any) -> Any:
        if isinstance(number, (int, float)) and number > 0:
            return self._then(function, number)
        return function(self.computed(), number)

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(operator.truediv, divisor)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Tensor):
            chooses_tokens = index.dtype == torch.bool and index.dim() < len(self.shape)
        else:
            chooses_tokens = isinstance(index, tuple) and len(index) == 3 and index[0] is ... and index[2] == _ALL
            chooses_tokens = chooses_tokens and isinstance(index[1], slice)
        return self._then(_INDEX, index) if chooses_tokens else self.computed()[index]

    def view(self, *shape: Any) -> Any:
        return self._then(_reshape, shape) if shape[-1] == self.call.classes else self.computed().view(*shape)

    def float(self) -> "Logits":
        return self._then(_float)

    def contiguous(self) -> "Logits":
        return self

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.tokens().shape[:-1], self.call.classes))

    @property
    def device(self) -> torch.device:
        return self.call.source.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and not kwargs and not args[0].has(_tanh):
            return args[0]._then(_tanh)
        if function is F.cross_entropy and len(args) == 2 and _is_mean_over_labels(*args, **kwargs):
            return args[0].call.loss_of_chosen(*args, kwargs.get("ignore_index", -100))
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return function(*args, **kwargs)


def _on_computed(name: str) -> Any:
    return lambda self, *others: getattr(self.computed(), name)(*others)


for _name in "add radd sub rsub rtruediv pow neg matmul lt le gt ge len".split():  # operators bypass __getattr__
    setattr(Logits, f"__{_name}__", _on_computed(f"__{_name}__"))


def _is_mean_over_labels(logits: Any, labels: Any, reduction: str = "mean", ignore_index: int = 0, **rest: Any) -> bool:
    plain = reduction == "mean" and rest.pop("label_smoothing", 0) == 0 and all(v is None for v in rest.values())
    return plain and isinstance(logits, Logits) and len(logits.shape) == 2 and labels.shape == logits.shape[:1]
