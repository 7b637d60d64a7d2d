"""RoPE of one tensor, with its heads' norm or without, in the forms of latent attention, Gemma 4 and DeepSeek V4."""

from functools import partial

import pytest
import torch

from liger_kernels.ops.norm.reference import Norm, NormOptions
from liger_kernels.ops.norm_rope.op import norm_and_rotate_one
from liger_kernels.ops.rope.op import rotate_one
from liger_kernels.ops.rope.reference import RopeOptions

from ..oracle import DTYPES, check, randn, recording

FORMS = {
    "halves": {},
    "trailing halves": {"trailing": True},
    "trailing neighbours": {"trailing": True, "interleaved": True},
    "leading pairs": {"interleaved": True, "per_pair": True},
    "regrouped": {"trailing": True, "interleaved": True, "per_pair": True, "regroups": True},
    "regrouped first": {"interleaved": True, "regroups": True},
}


def eager(x, cos, sin, *, width, trailing=False, interleaved=False, per_pair=False, regroups=False):
    start = x.shape[-1] - width if trailing else 0
    before, y, after = x.split([start, width, x.shape[-1] - start - width], -1)
    if regroups and not per_pair:
        y, interleaved, regroups = torch.cat((y[..., ::2], y[..., 1::2]), -1), False, False
    if per_pair:
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    if interleaved:
        right = torch.stack((-y[..., 1::2], y[..., ::2]), -1).flatten(-2)
    else:
        right = torch.cat((-y[..., width // 2 :], y[..., : width // 2]), -1)
    y = y * cos[:, None] + right * sin[:, None]
    return torch.cat((before, *((y[..., ::2], y[..., 1::2]) if regroups else (y,)), after), -1)


def inputs(device, dtype, heads, size, width, form):
    x = randn(2, 3, heads, size, dtype=dtype, device=device).transpose(1, 2)
    shape = 2, 3, width // 2 if form.get("per_pair") else width
    tables = [randn(*shape, dtype=dtype, device=device, grad=False) for _ in range(2)]
    return RopeOptions(dtype, dtype, 1, width, **form), x, *tables


@pytest.mark.parametrize(("heads", "size", "width"), [(5, 24, 10), (3, 64, 64), (17, 192, 64)])
@pytest.mark.parametrize("form", FORMS)
def test_forms(device, tiling, form, heads, size, width):
    options, *tensors = inputs(device, torch.float32, heads, size, width, FORMS[form])
    check(partial(rotate_one, options=options), partial(eager, width=width, **FORMS[form]), *tensors)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_narrow_dtypes(device, dtype):
    options, *tensors = inputs(device, dtype, 5, 24, 10, FORMS["regrouped"])
    check(partial(rotate_one, options=options), partial(eager, width=10, **FORMS["regrouped"]), *tensors)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("heads", "size", "width"), [(5, 24, 10), (3, 32, 32)])
@pytest.mark.parametrize("form", [name for name in FORMS if "regrouped" not in name])
def test_with_the_norm(device, tiling, form, heads, size, width, weighted):
    options, x, cos, sin = inputs(device, torch.float32, heads, size, width, FORMS[form])

    def ours(x, weight, cos, sin):
        return norm_and_rotate_one(x, Norm(weight, NormOptions(0.1)), cos, sin, options)

    def plain(x, weight, cos, sin):
        return eager(torch.nn.functional.rms_norm(x, (size,), weight, 0.1), cos, sin, width=width, **FORMS[form])

    with recording() as names:
        check(ours, plain, x, randn(size, device=device) if weighted else None, cos, sin)
    assert set(names) == {"norm_rope_kernel", *["sum_parts_kernel"] * weighted}


def test_bad_input_is_named(device):
    options, x, cos, sin = inputs(device, torch.float32, 2, 8, 4, {})
    with pytest.raises(ValueError, match=r"^unsqueeze_dim "):
        rotate_one(x, cos, sin, options._replace(head_axis=4))
    with pytest.raises(ValueError, match=r"^regroups "):
        rotate_one(x, cos, sin, options._replace(regroups=True))
