"""Autograd wants a node's tensors as flat arguments. This flattens them, so that no node counts positions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _runtime as rt
from ..ops.norm.reference import NormOptions
from .projection import ParameterGrads, Prepared, Projection

#: Records whose fields are tensors, None or projections.
Inputs = TypeVar("Inputs", bound=NamedTuple)
Saved = TypeVar("Saved", bound=NamedTuple)


class Late(NamedTuple):
    """An output that is written after autograd has saved the node's tensors.

    A non-reentrant checkpoint ends its second forward with the last tensor that is saved, and so skips `write`.
    """

    output: Tensor
    write: Callable[[], object]
    others: tuple[Tensor, ...] = ()  #: the node's further outputs, which are complete


class Node(ABC, Generic[Inputs, Saved]):
    """One call of a fusion. Its attributes are that call's options, and hold no tensor."""

    _function: ClassVar[type[torch.autograd.Function]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._function = type(cls.__name__, (_Flattened,), {})  # a profile then shows the node's own name

    @abstractmethod
    def forward(self, inputs: Inputs) -> tuple[Tensor | tuple[Tensor, ...] | Late, Saved]:
        """The outputs, and what the backward reads."""

    @abstractmethod
    def backward(self, saved: Saved, output_grads: tuple[Any, ...]) -> NamedTuple:
        """A record with the inputs' field names: a tensor's gradient, or a projection's `parameter_grads`.

        An output that nothing used has None for its gradient, but at least one has a tensor.
        """

    def __call__(self, inputs: Inputs, *, unread: bool = False) -> Any:
        """With `unread`, a `Late` output only takes a gradient, and is never written."""
        late: list[Late] = []
        outputs = rt.apply(self._function, self, inputs, late, *_tensors_of(inputs))
        if late and not unread:
            with torch.no_grad():
                late[0].write()
        return outputs


def _tensors_of(record: tuple[Any, ...]) -> list[Tensor | None]:
    tensors: list[Tensor | None] = []
    for field in record:
        if field is None or isinstance(field, Tensor):
            tensors.append(field)
        else:
            tensors += field.parameters()
    return tensors


class _State(NamedTuple):
    node: Node[Any, Any]
    input_names: tuple[str, ...]
    saved_record: Callable[..., NamedTuple]
    #: For each of its fields, what takes that from the saved tensors.
    builders: list[Callable[[Iterator[Any]], object]]


class _Flattened(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State], node: Node[Any, Any], inputs: NamedTuple, late: list[Late], *_: Tensor | None
    ) -> object:
        outputs, saved = node.forward(inputs)
        if isinstance(outputs, Late):
            late.append(outputs)
            outputs = (outputs.output, *outputs.others) if outputs.others else outputs.output
        ctx.save_for_backward(*_tensors_of(saved))
        builders = [next if field is None or isinstance(field, Tensor) else field.builder() for field in saved]
        ctx.state = _State(node, inputs._fields, type(saved), builders)
        rt.keep_absent_grads(ctx)
        return outputs

    @staticmethod
    def backward(ctx: rt.Context[_State], *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        rt.first_order_only("a fused layer")
        state, tensors = ctx.state, iter(ctx.saved_tensors)
        saved = state.saved_record(*[build(tensors) for build in state.builders])
        grads = state.node.backward(saved, output_grads)
        flat: list[Tensor | None] = [None, None, None]  # for the arguments before the tensors
        for name in state.input_names:
            grad = getattr(grads, name)
            flat += (grad,) if grad is None or isinstance(grad, Tensor) else grad
        return tuple(flat)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def rows_or_zeros(layers: Prepared, output_grads: Sequence[Tensor | None]) -> list[Tensor]:
    """The layers' gradients as matrices, with zeros for each layer whose output nothing used. One was used."""
    rows = [as_rows(grad) for grad in output_grads if grad is not None]
    for layer, grad in enumerate(output_grads):
        if grad is None:
            rows.insert(layer, rows[0].new_zeros(len(rows[0]), layers.width(layer)))
    return rows


def of_used_layers(layers: Prepared, output_grads: Sequence[Tensor | None], grads: ParameterGrads) -> ParameterGrads:
    """Without the gradients that came from those zeros."""
    for output_grad in output_grads:
        if output_grad is None:
            pairs = zip(grads, layers.parameter_layers(), strict=True)
            return [None if output_grads[layer] is None else grad for grad, layer in pairs]
    return grads


def no_grads(layers: Prepared) -> ParameterGrads:
    return [None] * len(layers.parameter_layers())


def gains_from_node(x: Tensor, others: tuple[Tensor | None, ...], projections: tuple[Projection, ...]) -> bool:
    """A compiler makes its own nodes, and where only the projections want gradients, autograd keeps less."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return rt.route(x, *others) == rt.AUTOGRAD and not any(each.why_reference() for each in projections)


def feeding_matmuls(options: NormOptions, autocast_dtype: torch.dtype | None) -> NormOptions:
    """Under autocast, a norm writes the matmuls' dtype at once."""
    return options if autocast_dtype is None else options._replace(out_dtype=autocast_dtype)
