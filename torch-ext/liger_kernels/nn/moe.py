"""Liger-Kernel's fused mixture of experts."""

import torch
from torch import Tensor

from .. import _runtime as rt
from ..fused.grouped_linear import GroupedLinear
from ..fused.routed_experts import Experts, Routing, routed_experts
from ..ops.expert_gate.reference import Gate

__all__ = ["LigerFusedMoEFunction"]

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _check_weights(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor) -> None:
    if x.dim() != 2:
        raise ValueError(f"x must have shape (tokens, hidden), not {tuple(x.shape)}")
    hidden, shape = x.shape[1], tuple(gate_up_proj.shape)
    if len(shape) != 3 or shape[1] % 2 or shape[2] != hidden or not gate_up_proj.numel():
        raise ValueError(f"gate_up_proj must have shape (experts, 2 * intermediate, {hidden}), not {shape}")
    rt.check_shape((shape[0], hidden, shape[1] // 2), down_proj=down_proj)
    if rt.autocast_dtype(x.device) is None:
        for name, weight in (("gate_up_proj", gate_up_proj), ("down_proj", down_proj)):
            if weight.dtype != x.dtype:
                raise TypeError(f"{name} must have x's dtype, {x.dtype}, outside autocast, not {weight.dtype}")


def _check_choices(x: Tensor, top_k_index: Tensor, n_experts: int) -> None:
    if not isinstance(top_k_index, Tensor) or top_k_index.dtype not in _INTEGERS:
        kind = getattr(top_k_index, "dtype", type(top_k_index).__name__)
        raise TypeError(f"top_k_index must be a tensor of integers, not {kind}")
    if top_k_index.dim() != 2 or top_k_index.shape[0] != x.shape[0] or top_k_index.shape[1] == 0:
        raise ValueError(f"top_k_index must have shape ({x.shape[0]}, k), not {tuple(top_k_index.shape)}")
    if top_k_index.device != x.device:
        raise ValueError(f"top_k_index is on {top_k_index.device}, but x is on {x.device}")
    ids = top_k_index if top_k_index.dtype.itemsize >= 4 else top_k_index.int()
    all_known = (ids.clamp(0, n_experts - 1) == ids).all()
    if not rt.leaves_checks_to_host(x.device):
        rt.private.assert_on_device(all_known, "top_k_index holds a number that is none of the experts")
    elif not all_known:
        raise ValueError(f"top_k_index must hold experts in [0, {n_experts})")


class LigerFusedMoEFunction:
    @staticmethod
    def apply(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each token's sum of `weight * down(silu(gate(x)) * up(x))` over its experts.

        x is (tokens, hidden), `gate_up_proj` (experts, 2 * intermediate, hidden) with the gate first, and `down_proj`
        (experts, hidden, intermediate). `top_k_index` and `top_k_weights` are (tokens, k). An index that is none of the
        experts raises, or on a GPU, where the host does not wait to see it, fails an assertion on the device.
        """
        rt.require(gate_up_proj=gate_up_proj, down_proj=down_proj, top_k_weights=top_k_weights)
        rt.check_floats(x=x, gate_up_proj=gate_up_proj, down_proj=down_proj)
        _check_weights(x, gate_up_proj, down_proj)
        _check_choices(x, top_k_index, len(gate_up_proj))
        rt.check_floats(x=x, top_k_weights=top_k_weights)
        rt.check_shape(top_k_index.shape, top_k_weights=top_k_weights)
        experts = Experts(GroupedLinear(gate_up_proj.mT), GroupedLinear(down_proj.mT), Gate("silu"))
        return routed_experts(x, experts, Routing(top_k_index, top_k_weights, all_local=True))
