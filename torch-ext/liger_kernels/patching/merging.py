"""Two steps of a vision-language model whose backward would wait for the device, in forms that do not.

Such a wait keeps the host from queueing the tower's short kernels while the language model's long ones still run.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _runtime as rt
from .record import ran_without_op, skipped

MERGED = "merge without a wait"
INDEXED = "index without a wait"


class _Merge(torch.autograd.Function):
    """torch's own forward. Its backward counts the mask's entries on the host, where the source's size tells enough."""

    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, mask: Tensor, features: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.set_materialize_grads(False)
        ctx.state = features.shape
        return embeddings.masked_scatter(mask, features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, Tensor | None]:
        if grad is None:
            return None, None, None
        (mask,), shape, width = ctx.saved_tensors, ctx.state, grad.shape[-1]
        n_rows = shape.numel() // width
        is_text, places = rt.sort_ids(mask[..., 0].logical_not().flatten().int(), 2)
        rows = grad.reshape(-1, width).index_select(0, places[:n_rows])
        of_features = rows.masked_fill(is_text[:n_rows, None].bool(), 0).view(shape)  # those past the last were unused
        return grad.masked_fill(mask, 0) if ctx.needs_input_grad[0] else None, None, of_features


def _is_plain(value: object) -> bool:
    return type(value) in rt.PLAIN_TENSORS and rt.has_shape(value) and getattr(value, "layout", None) == torch.strided


def _why_torchs_merge(embeddings: Tensor, mask: Tensor, features: Tensor) -> str | None:
    if rt.private.is_traced_or_dual():
        return "a tracer or forward-mode differentiation is active"
    if not all(map(_is_plain, (embeddings, mask, features))):
        return "one of its tensors is not a plain one"
    fits = mask.dim() == embeddings.dim() > 1 and mask.shape[:-1] == embeddings.shape[:-1]
    if not fits or mask.shape[-1] not in (1, embeddings.shape[-1]) or (mask.shape[-1] > 1 and mask.stride(-1)):
        return "the mask is not one value for each token"
    if not 0 < features.numel() <= embeddings.numel() or features.numel() % embeddings.shape[-1]:
        return "the features are not rows for these tokens"
    return rt.why_intercepted()


def merged(model: nn.Module, embeddings: Any, mask: Any, features: Any) -> Any:
    """`embeddings.masked_scatter(mask, features)`"""
    if torch.is_grad_enabled() and isinstance(features, Tensor) and features.requires_grad:
        reason = _why_torchs_merge(embeddings, mask, features)
        if reason is None:
            ran_without_op(model, MERGED)
            return _Merge.apply(embeddings, mask, features)
        skipped(model, MERGED, reason)
    return embeddings.masked_scatter(mask, features)


def index_for(model: nn.Module, rows: Any, index: Any) -> Any:
    """For `rows[index, :]`. torch copies an index from the host in each direction, and waits for the device then."""
    if not (_is_plain(rows) and _is_plain(index) and index.is_cpu and index.dtype == torch.int64 and index.dim()):
        return index
    if rows.is_cpu or not rt.may_wait(rows.device):
        return index
    ran_without_op(model, INDEXED)
    return rt.copy_to_device(index, rows.device)
