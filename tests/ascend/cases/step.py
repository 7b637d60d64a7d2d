"""What a training step runs, beyond the specs' cases. These stay on the vector unit, and no reason excuses them."""

import torch

import liger_kernels as lk
from liger_kernels._check.op_spec import HIDDEN, INTERMEDIATE
from liger_kernels.fused.gated_mlp import MLP, gated_mlp
from liger_kernels.fused.norm_qkv import norm_qkv
from liger_kernels.fused.projection import dense
from liger_kernels.ops.glu.op import activated
from liger_kernels.ops.norm.reference import Norm, NormOptions

from .case import Case

HEADS = [(32, 8, 128), (128, 128, 256), (128, 1, 32), (1, 1, 64), (71, 3, 80), (40, 8, 88)]  # of q, of k, their size


def attention(new, rows, size):
    return [new(1, rows, heads, size[2]) for heads in size[:2]]


def rope(new, rows, size, width=1.0, table_dtype=None, **options):
    q, k = (x.transpose(1, 2) for x in attention(new, rows, size))
    table = new(1, rows, int(size[2] * width), grad=False, dtype=table_dtype)
    return lk.rope(q, k, table, table, **options)


def rope_heads_first(new, rows, size):
    """q and k lie head by head, as attention's gradients often do."""
    table = new(1, rows, size[2], grad=False)
    return lk.rope(new(1, size[0], rows, size[2]), new(1, size[1], rows, size[2]), table, table)


def multimodal_rope(new, rows, size):
    table, pairs = new(3, 1, rows, size[2], grad=False), size[2] // 2
    sections = [pairs // 4, pairs // 3, pairs - pairs // 4 - pairs // 3]
    return lk.liger_multimodal_rotary_pos_emb(*attention(new, rows, size), table, table, sections, 2)


def llama4_rope(new, rows, size):
    frequencies = new(1, rows, size[2] // 2, dtype=torch.complex64, grad=False)
    return lk.liger_llama4_text_rotary_pos_emb(*attention(new, rows, size), frequencies)


def llama4_vision_rope(new, rows, size):
    frequencies = new(rows, 1, size[2] // 2, dtype=torch.complex64, grad=False)
    return lk.liger_llama4_vision_rotary_pos_emb(*attention(new, rows, size), frequencies)


def fp32_residual(new, m, n):
    return lk.add_rms_norm(new(m, n), new(m, n, dtype=torch.float32), new(n, dtype=torch.float32))


def norm_rope(new, rows, size, width=1.0):
    q, k = (x.transpose(1, 2) for x in attention(new, rows, size))
    table = new(1, rows, int(size[2] * width), grad=False)
    return lk.rms_norm_rope(q, k, new(size[2]), new(size[2]), table, table)


def projections(new, m, n):
    return norm_qkv(new(m, n), Norm(new(n), NormOptions(1e-6)), dense(new(16, n)))


def mlp(new, m, n):
    return gated_mlp(new(m, 16), MLP(dense(new(n, 16), new(n, 16)), dense(new(16, n)), "silu"))


def packed_mlp(new, m, n):
    return gated_mlp(new(m, 16), MLP(dense(new(2 * n, 16)), dense(new(16, n)), "gelu_tanh"))


def labels(new, rows):
    return new(rows, dtype=torch.int64)


def head(new, rows, vocabulary):
    return new(rows, 16), new(vocabulary, 16), labels(new, rows)  # no kernel sees the hidden size


def every_option(new, vocabulary, class_weight):
    options = {"label_smoothing": 0.1, "lse_square_scale": 1e-4, "softcap": 30.0, "return_token_accuracy": True}
    return {**options, class_weight: new(vocabulary, dtype=torch.float32, grad=False)}


def cross_entropy_options(new, m, n):
    return lk.liger_cross_entropy(new(m, n), labels(new, m), **every_option(new, n, "weight")).loss


def fused_loss_options(new, m, n):
    options = every_option(new, n, "ce_weight")
    return lk.liger_fused_linear_cross_entropy(*head(new, m, n), use_token_scaling=True, **options).loss


def log_probs_options(new, m, n):
    return lk.linear_log_probs(*head(new, m, n), temperature=0.7, softcap=30.0, return_entropy=True, return_argmax=True)


TRAINING_STEP = [
    Case("rms_norm_gemma", lambda new, m, n: lk.rms_norm(new(m, n), new(n), offset=1.0, rounding="gemma"), [2304]),
    Case("rms_norm_no_weight", lambda new, m, n: lk.rms_norm(new(m, n)), [128]),
    Case("add_rms_norm_fp32_residual", fp32_residual, [4096]),
    Case("glu_sigmoid", lambda new, m, n: lk.glu(new(m, n), new(m, n), activation="sigmoid"), [4096]),
    Case("quick_gelu", lambda new, m, n: activated(new(m, n), "quick_gelu"), [4096]),
    Case("rope_heads", rope, HEADS),
    Case("rope_heads_first", rope_heads_first, [(28, 4, 128), (128, 1, 64)]),
    Case("rope_fp32_tables", lambda *a: rope(*a, table_dtype=torch.float32, promote=True), HEADS[:2]),
    Case("rope_partial", lambda *a: rope(*a, width=0.5), HEADS[:3]),
    Case("rope_interleaved", lambda *a: rope(*a, interleaved=True), HEADS[:3]),
    Case("rope_per_pair", lambda *a: rope(*a, width=0.5, rotary_dim=a[2][2], interleaved=True), HEADS[:2]),
    Case("rope_multimodal", multimodal_rope, HEADS[:2]),
    Case("rope_llama4", llama4_rope, HEADS),
    Case("rope_llama4_vision", llama4_vision_rope, [(16, 16, 88)]),
    Case("norm_rope", norm_rope, [*HEADS, (8, 2, 512)]),
    Case("norm_rope_partial", lambda *a: norm_rope(*a, width=0.25), HEADS[:3]),
    Case("projections", projections, HIDDEN.values),
    Case("mlp", mlp, INTERMEDIATE.values),
    Case("mlp_packed", packed_mlp, [8192]),
    Case("cross_entropy_options", cross_entropy_options, [50257]),
    Case("fused_loss_softcap", lambda *a: lk.liger_fused_linear_cross_entropy(*head(*a), softcap=30.0), [256000]),
    Case("fused_loss_options", fused_loss_options, [50257]),
    Case("log_probs_options", log_probs_options, [50257]),
]
