"""A model class's forward with our loss as a plain function, for a program that assigns it to a class by itself."""

from typing import Any

from torch import Tensor, nn

from ..._recognize.loss_flow import loss_flow
from ..._recognize.probe import Function, ModuleClass
from ...losses.cross_entropy import Loss
from ...nn.causal_lm import LigerForCausalLMLoss
from ..integrations.parallel_head import parallel_head
from ..own_code import OwnCode
from .forward import forward_with_loss
from .weight import linear_of, with_whole_weight


def fused_forward(cls: ModuleClass) -> Function:
    """It runs the code that `cls.forward` has now, so it may then take that one's place."""
    flow = loss_flow(cls.forward)
    if isinstance(flow, str):
        raise ValueError(f"the loss of {cls.__name__} cannot be fused: {flow}")
    as_it_is_now = type(cls.__name__, (nn.Module,), {"forward": cls.forward})
    return forward_with_loss(as_it_is_now, OwnCode(as_it_is_now, edit=False), flow, fuse=True, keep_logits=False)


def lce_maybe_trainable_lm_head(
    self: Any,
    hidden_states: Tensor,
    hidden_size: int,
    labels: Tensor | None,
    shift_labels: Tensor | None,
    **loss_kwargs: Any,
) -> Loss:
    """`LigerForCausalLMLoss` with the model's `lm_head`, which PEFT or FSDP may have wrapped."""
    linear = linear_of(self.lm_head)
    if isinstance(linear, str):
        raise ValueError(f"the loss cannot be fused: {linear}")
    if parallel_head(linear):
        raise ValueError("lm_head is tensor-parallel, and needs the loss that `patch` gives a model")

    def loss(hidden: Tensor) -> Loss:
        options = {"shift_labels": shift_labels, "bias": linear.bias, **loss_kwargs}
        return LigerForCausalLMLoss(hidden, linear.weight, labels, hidden_size, **options)

    return with_whole_weight(self.lm_head, linear, hidden_states, loss, parallel=None)
