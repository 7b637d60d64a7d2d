"""Device facts, the tile planner, the launcher and the contract of an op: beside `vendor`, all that names a backend.

It imports nothing else of the package.
"""

from . import private
from .arguments import (
    FLOATS,
    check_choice,
    check_count,
    check_floats,
    check_number,
    check_shape,
    is_integer,
    not_a_tensor,
    require,
)
from .contract import Context, add_backend, op_pass, remove_backend
from .device import (
    Chip,
    autocast_dtype,
    chip,
    copy_to_device,
    copy_to_host,
    default_device,
    device_guard,
    from_random_state,
    leaves_checks_to_host,
    may_wait,
    random_state,
    reset,
)
from .dispatch import (
    AUTOGRAD,
    DIRECT,
    REFERENCE,
    Route,
    is_traced,
    route,
    wants_grad,
    why_intercepted,
    why_not_operands,
    why_reference,
)
from .dtensors import RowShards, is_dtensor, row_shards, why_reference_on_rows
from .functions import apply, first_order_only, keep_absent_grads
from .integers import ends_of, positions, sort_ids
from .language import jit, tl
from .launch import Launch, with_copies
from .layout import Layout, TensorLike, layout, planned, row_stride, uneven_rows, widest_itemsize
from .matmul import add_product, has_wide_product, row_alignment, wide_product, wide_sum
from .memory import PLAIN_TENSORS, has_shape, is_readable, plain, waited, why_unreadable
from .plan import MAX_GPU_GRID, Packed, Pattern, Tiles, ceil_div, ceil_pow2, plan_tiles
from .ranks import has_other_ranks, in_context_parallel
from .varlen import AttentionOptions, has_varlen_attention, varlen_attention

__all__ = [
    "AUTOGRAD",
    "DIRECT",
    "FLOATS",
    "MAX_GPU_GRID",
    "PLAIN_TENSORS",
    "REFERENCE",
    "AttentionOptions",
    "Chip",
    "Context",
    "Launch",
    "Layout",
    "Packed",
    "Pattern",
    "Route",
    "RowShards",
    "TensorLike",
    "Tiles",
    "add_backend",
    "add_product",
    "apply",
    "autocast_dtype",
    "ceil_div",
    "ceil_pow2",
    "check_choice",
    "check_count",
    "check_floats",
    "check_number",
    "check_shape",
    "chip",
    "copy_to_device",
    "copy_to_host",
    "default_device",
    "device_guard",
    "ends_of",
    "first_order_only",
    "from_random_state",
    "has_other_ranks",
    "has_shape",
    "has_varlen_attention",
    "has_wide_product",
    "in_context_parallel",
    "is_dtensor",
    "is_integer",
    "is_readable",
    "is_traced",
    "jit",
    "keep_absent_grads",
    "layout",
    "leaves_checks_to_host",
    "may_wait",
    "not_a_tensor",
    "op_pass",
    "plain",
    "plan_tiles",
    "planned",
    "positions",
    "private",
    "random_state",
    "remove_backend",
    "require",
    "reset",
    "route",
    "row_alignment",
    "row_shards",
    "row_stride",
    "sort_ids",
    "tl",
    "uneven_rows",
    "varlen_attention",
    "waited",
    "wants_grad",
    "why_intercepted",
    "why_not_operands",
    "why_reference",
    "why_reference_on_rows",
    "why_unreadable",
    "wide_product",
    "wide_sum",
    "widest_itemsize",
    "with_copies",
]
