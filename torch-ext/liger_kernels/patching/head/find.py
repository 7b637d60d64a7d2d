"""Whether the part of a model whose result its forward scores is a language model's head."""

from typing import Any

import torch
from torch import nn

from ..._recognize.hooks import attachment
from ..._recognize.loss_flow import LossFlow, loss_flow, only_scales
from ..._recognize.premises import is_as_shipped
from ..._runtime.private import submodules_of
from ...losses.causal_lm import LigerForCausalLMLoss
from ..subclass import plain_class
from ..switches import is_model
from .weight import head_of, linear_of


def has_causal_loss_function(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    loss_function: object = model.loss_function
    return loss_function is LigerForCausalLMLoss or (loss_function is ForCausalLMLoss and is_as_shipped(loss_function))


@torch.compiler.assume_constant_result
def _only_scales(cls: type[nn.Module]) -> bool:
    return only_scales(cls.forward)


def why_parts_need_logits(model: nn.Module, flow: LossFlow) -> str | None:
    """For those that the logits pass through on their way to the loss."""
    for name in flow.after_head:
        part = submodules_of(model).get(name)
        if part is None or not _only_scales(type(part)):
            return f"its forward gives the logits to {name}, which may do more than scale or cap them"
        if attached := attachment(part):
            return f"its forward gives the logits to {name}, which {attached}"
    return None


def _package(cls: type) -> str:
    package, _, _ = cls.__module__.rpartition(".")
    return package


def scored_head(model: nn.Module, flow: LossFlow) -> nn.Module | str:
    """The head whose logits go into this flow's loss, or the reason why it is none."""
    part, head = submodules_of(model).get(flow.part), head_of(model)
    if part is None:
        return f"its logits come from {flow.part}, which is no module"
    if flow.calls_loss_function and "_loss_function" not in vars(model) and not has_causal_loss_function(model):
        return "its loss_function is not that of a causal language model"
    if reason := why_parts_need_logits(model, flow):
        return reason
    if not flow.is_language_model:
        is_own_kind = _package(type(part)) == _package(plain_class(model))  # and no adapter, which may be merged later
        if head is None or part is not head or (is_own_kind and isinstance(linear_of(head), str)):
            return "its logits come from a module that is more than a linear layer over the vocabulary"
        return head
    inner = loss_flow(plain_class(part).forward) if is_model(part) else "it is no transformers model"
    if isinstance(inner, str):
        return f"its logits come from {flow.part}, where {inner}"
    is_plain = inner.is_next_token and not (
        inner.is_language_model or inner.after_head or inner.writes or inner.why_visible
    )
    if inner.part != "lm_head" or not is_plain:
        return f"its logits come from {flow.part}, whose forward does more than apply an lm_head"
    return scored_head(part, inner)
