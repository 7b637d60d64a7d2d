"""A step with hyper-connections on the stand-in."""

import pytest

from ..patching.models import batch_of, build
from .test_steps import PRECISIONS, WHOLE, assert_as_good_as_plain, patched


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_deepseek_v4(precision):
    dtype, _ = PRECISIONS[precision]
    plain = build("deepseek_v4", hc_sinkhorn_iters=3).to(dtype)
    launched = assert_as_good_as_plain(patched(plain), plain, batch_of(*WHOLE))
    assert {"mhc_project_backward_kernel", "mhc_post_backward_kernel"} <= launched
