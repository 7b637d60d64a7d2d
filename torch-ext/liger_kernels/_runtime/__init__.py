"""Device facts, the tile planner and the launcher: the only place that names a backend."""

from .device import (
    Chip,
    autocast_dtype,
    chip,
    default_device,
    device_guard,
    may_wait,
    planned,
    positions,
    read_later,
    reset,
)
from .dispatch import (
    AUTOGRAD,
    DIRECT,
    FORMULA,
    apply,
    first_order_only,
    is_checkpointed,
    opaque,
    retains_graph,
    route,
    why_formula,
)
from .language import jit, tl
from .launch import Launch
from .matmul import add_product
from .plan import Pattern, Tiles, ceil_div, ceil_pow2, plan_tiles
from .specs import Spec, check_choice, check_count, check_floats, check_number, check_shape, require, row_stride, spec

__all__ = [
    "AUTOGRAD",
    "DIRECT",
    "FORMULA",
    "Chip",
    "Launch",
    "Pattern",
    "Spec",
    "Tiles",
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
    "default_device",
    "device_guard",
    "first_order_only",
    "is_checkpointed",
    "jit",
    "may_wait",
    "opaque",
    "plan_tiles",
    "planned",
    "positions",
    "read_later",
    "require",
    "reset",
    "retains_graph",
    "route",
    "row_stride",
    "spec",
    "tl",
    "why_formula",
]
