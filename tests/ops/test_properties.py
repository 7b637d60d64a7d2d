"""Every op's spec at drawn shapes, strides, dtypes and tile budgets.

The draws are the same on every run. `LIGER_KERNELS_EXAMPLES=200` makes a longer search.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from liger_kernels._check.inputs import Inputs
from liger_kernels._check.specs import SPECS

from ..oracle import DTYPES, LAYOUTS, as_tuple, check_spec, strided

widths = st.one_of(st.integers(8, 300), st.sampled_from([16, 63, 64, 65, 128, 129, 256, 257]))
sizes = st.builds(
    Inputs,
    batch=st.integers(1, 3).map(lambda pairs: 2 * pairs),
    tokens=st.integers(3, 6),
    hidden=widths,
    intermediate=widths,
    heads=st.integers(1, 6),
    kv_heads=st.integers(1, 3),
    head_size=st.integers(4, 40).map(lambda pairs: 2 * pairs),
    vocabulary=widths,
    dtype=st.sampled_from(DTYPES),
)
chips = st.one_of(
    st.tuples(st.just("Ascend910B1"), st.sampled_from([4096, 8192, 20000, 196608])),
    st.tuples(st.sampled_from(["", "sm90"]), st.none()),  # without a name, the device's own
)


@pytest.mark.slow
@pytest.mark.parametrize("op", SPECS, ids=lambda op: op.name)
@settings(
    max_examples=int(os.environ.get("LIGER_KERNELS_EXAMPLES", 5)),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # shrinking takes minutes in the interpreter
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(sizes=sizes, chip=chips, data=st.data())
def test_an_op_is_right_and_repeats(op, sizes, chip, data, device, target):
    def placed(value):
        if not isinstance(value, torch.Tensor):
            return value
        value = value.detach().to(device).requires_grad_(value.requires_grad)
        layout = data.draw(st.sampled_from([None, *LAYOUTS[:-1]]))  # "expanded" would change the values
        return strided(value, layout) if layout and value.dim() else value

    target(*chip)
    torch.manual_seed(0)
    inputs = [placed(value) for value in op.inputs(sizes)]
    first = check_spec(op, inputs, sizes.dtype)
    for again, before in zip(as_tuple(op.ours(*inputs)), first, strict=True):
        assert torch.equal(again, before), "a second call differs"
