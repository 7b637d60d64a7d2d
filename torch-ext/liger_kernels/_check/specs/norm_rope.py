"""The heads' norms with RoPE."""

from torch import Tensor

from ...ops.norm_rope.op import rms_norm_rope
from ..inputs import Inputs
from ..op_spec import LLAMA_HEAD_SIZE, OpSpec
from .norms import eager_rms_norm
from .rope import eager_rope, rope_inputs


def _norm_rope_inputs(new: Inputs) -> tuple[Tensor, ...]:
    q, k, cos, sin = rope_inputs(new)
    return q, k, new(new.head_size), new(new.head_size), cos, sin


def _norm_rope(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return eager_rope(eager_rms_norm(q, q_weight), eager_rms_norm(k, k_weight), cos, sin)


SPECS = [OpSpec("rms_norm_rope", _norm_rope_inputs, rms_norm_rope, _norm_rope, sweep=LLAMA_HEAD_SIZE, benchmarks=())]
