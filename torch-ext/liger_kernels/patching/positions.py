"""A vision-language model's positions, worked out on the host.

`get_rope_index` is a Python loop over rows and images that reads the device several times in each turn. Here it runs
as it is, on copies of its small arguments. So does a tower's loop over images for its patches' positions.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from .. import _runtime as rt
from .._recognize.probe import Function, ModuleClass
from .._recognize.vision import is_grid_positions, reads_only_config
from .record import ran_without_op, skipped

ON_HOST = "positions on the host"
_METHOD = "get_rope_index"


def _lists_tensors(value: object) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(each, Tensor) for each in value)


def grid_positions(tower: nn.Module, function: Function, grid: Any, /, *inputs: Any, **named: Any) -> Any:
    """`function(grid, ...)`, which may be `get_vision_position_ids`."""
    is_given = (named.get("kwargs") or {}).get("position_ids") is not None  # then it does not read the grid
    if is_given or type(grid) is not Tensor or grid.is_cpu or not rt.may_wait(grid.device):
        return function(grid, *inputs, **named)
    if not is_grid_positions(function):
        skipped(tower, ON_HOST, "the function for the patches' positions is not transformers' own")
        return function(grid, *inputs, **named)
    ran_without_op(tower, ON_HOST)
    return rt.copy_to_device(function(rt.copy_to_host(grid)(), *inputs, **named), grid.device)


def with_positions_on_host(base: ModuleClass) -> dict[str, Function]:
    """The method for a subclass, or nothing for a model without one that may run anywhere."""
    if not reads_only_config(base, _METHOD):
        return {}
    plain = getattr(base, _METHOD)
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def get_rope_index(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        current, ids = getattr(base, _METHOD), inputs[0] if inputs else named.get("input_ids")
        if current is not plain or not isinstance(ids, Tensor) or ids.is_cpu or not rt.may_wait(ids.device):
            return current(self, *inputs, **named)
        call = signature.bind(self, *inputs, **named)  # its `**kwargs`, where generation passes the images, stay
        if lists := [name for name, value in call.arguments.items() if _lists_tensors(value)]:
            skipped(self, ON_HOST, f"{lists[0]} is a list of tensors")
            return current(self, *inputs, **named)
        ran_without_op(self, ON_HOST)
        copies = {name: rt.copy_to_host(value) for name, value in call.arguments.items() if isinstance(value, Tensor)}
        call.arguments.update({name: copies[name]() for name in reversed(copies)})  # the last is the one to wait for
        return tuple(rt.copy_to_device(result, ids.device) for result in plain(*call.args, **call.kwargs))

    return {_METHOD: get_rope_index}
