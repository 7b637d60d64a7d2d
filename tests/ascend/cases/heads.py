"""RoPE of one tensor, and latent attention's keys, at the sizes of the models that have them."""

from functools import partial

from liger_kernels.ops.latent_keys.op import latent_keys
from liger_kernels.ops.norm.reference import Norm, NormOptions
from liger_kernels.ops.norm_rope.op import norm_and_rotate_one
from liger_kernels.ops.rope.op import rotate_one
from liger_kernels.ops.rope.reference import RopeOptions

from .case import Case


def _inputs(new, rows, sizes, form):
    heads, size, width = sizes
    x, table = new(1, rows, heads, size), new(1, rows, width // 2 if form.get("per_pair") else width, grad=False)
    return x, table, RopeOptions(x.dtype, x.dtype, 2, width, **form)


def one_tensor(new, rows, sizes, **form):
    x, table, options = _inputs(new, rows, sizes, form)
    return rotate_one(x, table, table, options)


def with_norm(new, rows, sizes, weighted=True, **form):
    x, table, options = _inputs(new, rows, sizes, form)
    return norm_and_rotate_one(x, Norm(new(sizes[1]) if weighted else None, NormOptions(1e-6)), table, table, options)


def keys(new, rows, sizes):
    heads, own, shared, value = sizes
    return latent_keys(new(1, rows, heads, own + value), new(1, rows, shared), value)


CASES = [
    Case("rope_one", one_tensor, [(8, 256, 256), (12, 32, 32)]),
    Case("rope_one_trailing", partial(one_tensor, trailing=True), [(40, 96, 32)]),
    Case("rope_one_trailing_interleaved", partial(one_tensor, trailing=True, interleaved=True), [(64, 512, 64)]),
    Case(
        "rope_one_regrouped",
        partial(one_tensor, trailing=True, interleaved=True, per_pair=True, regroups=True),
        [(128, 192, 64), (1, 64, 64)],
    ),
    Case(
        "rope_one_regrouped_first",
        partial(one_tensor, trailing=True, interleaved=True, regroups=True),
        [(128, 192, 64)],
    ),
    Case("norm_rope_one", with_norm, [(8, 256, 256), (1, 512, 512)]),
    Case("norm_rope_one_interleaved", partial(with_norm, interleaved=True, per_pair=True), [(32, 128, 64)]),
    Case(
        "norm_rope_one_trailing", partial(with_norm, weighted=False, trailing=True, interleaved=True), [(64, 512, 64)]
    ),
    Case("latent_keys_sizes", keys, [(64, 192, 64, 256), (40, 64, 32, 64)]),
]
