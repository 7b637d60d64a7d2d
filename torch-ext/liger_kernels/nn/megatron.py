"""The modules that a megatron-core model is built from. None of them imports Megatron."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime import check_choice, check_floats
from ..ops.glu.op import swiglu
from .functional import liger_rms_norm
from .vocab_parallel import LigerVocabParallelCrossEntropy

__all__ = ["LigerMegatronCrossEntropy", "LigerMegatronRMSNorm", "LigerMegatronSwiGLU"]
logger = logging.getLogger(__name__)


class LigerMegatronCrossEntropy(LigerVocabParallelCrossEntropy):
    """With Megatron's own label smoothing by default."""

    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "none",
        label_smoothing_formula: str = "megatron",
        label_smoothing_mode: str = "partition",
    ) -> None:
        super().__init__(ignore_index, label_smoothing, reduction, label_smoothing_formula, label_smoothing_mode)


class LigerMegatronRMSNorm(nn.Module):
    """For a norm's place in a layer's spec. `config` is a `TransformerConfig`.

    `persist_layer_norm` chooses among Apex's kernels, and `normalization` is overruled by the config, as in Megatron.
    """

    returns_residual = False  #: Megatron's layers ask

    def __init__(
        self,
        config: Any,
        hidden_size: int | Sequence[int],
        eps: float = 1e-5,
        persist_layer_norm: bool = False,
        zero_centered_gamma: bool = False,
        normalization: str = "RMSNorm",
    ) -> None:
        super().__init__()
        check_choice(("RMSNorm",), **{"config.normalization": getattr(config, "normalization", "RMSNorm")})
        self.config, self.eps = config, eps
        self.zero_centered_gamma = bool(zero_centered_gamma or getattr(config, "layernorm_zero_centered_gamma", False))
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.hidden_size = self.weight.shape
        if len(self.hidden_size) != 1:
            raise ValueError(f"hidden_size must be the size of one axis, not {hidden_size!r}")
        # By these marks Megatron sums the gradient over the ranks that share a sequence, and chooses the weight decay.
        is_split = bool(getattr(config, "sequence_parallel", False))
        vars(self.weight).update(sequence_parallel=is_split, is_rmsnorm_weight=True)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_gamma else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return liger_rms_norm(x, self.weight, self.eps, offset=float(self.zero_centered_gamma))

    def extra_repr(self) -> str:
        return f"hidden_size={tuple(self.hidden_size)}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LigerMegatronSwiGLU(nn.Module):
    """Called as Megatron's `bias_swiglu_impl` is, on gate and up side by side.

    A call with a bias, or one that stores its input in fp8 or on the host, goes to `fallback_impl`. `in_place` permits
    overwriting the input, which is never done.
    """

    _logged: frozenset[str] = frozenset()  #: the options for which it has said so

    def __init__(self, fallback_impl: Callable[..., Tensor] | None = None, in_place: bool = False) -> None:
        super().__init__()
        self.fallback_impl, self.in_place = fallback_impl, in_place

    def forward(
        self, input: Tensor, bias: Tensor | None = None, fp8_input_store: bool = False, cpu_offload_input: bool = False
    ) -> Tensor:
        asked = {"bias": bias is not None, "fp8_input_store": fp8_input_store, "cpu_offload_input": cpu_offload_input}
        if unserved := [name for name, is_asked in asked.items() if is_asked]:
            if self.fallback_impl is None:
                raise RuntimeError(
                    f"{unserved[0]} needs a fallback_impl, such as Megatron's bias_swiglu_impl. "
                    "apply_liger_kernel_to_megatron(swiglu=True) leaves such calls to Megatron by itself."
                )
            if not torch.compiler.is_compiling() and unserved[0] not in self._logged:
                self._logged |= {unserved[0]}
                logger.warning("LigerMegatronSwiGLU has no kernel for %s, and is falling back.", unserved[0])
            return self.fallback_impl(input, bias, fp8_input_store, cpu_offload_input)
        check_floats(input=input)
        if input.dim() not in (2, 3) or input.shape[-1] % 2:
            raise ValueError(f"input must be 2D or 3D with an even last axis, gate then up, not {tuple(input.shape)}")
        return swiglu(input)
