"""Reaching a linear layer's weight, whoever keeps it, so that the layer can be fused with its neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks import LINEAR_FORWARD, has_global_hooks, hooks_of, is_watched
from .swap import runs_class_forward

PLAIN = (Tensor, nn.Parameter)


def _inside(module: Any) -> Any:
    """The module that a wrapper only passes its input to."""
    name = type(module).__name__
    if name == "FullyShardedDataParallel":
        return module.module
    if name in ("ModulesToSaveWrapper", "FSDPModulesToSaveWrapper"):
        active = [] if module.disable_adapters else module.active_adapters
        if active and active[0] in module.modules_to_save:
            return module.modules_to_save[active[0]]
        return module.original_module
    return None


def linear_of(head: nn.Module) -> nn.Linear | str:
    """The `nn.Linear` that alone makes the logits, or the reason why there is none."""
    if is_watched(head) or has_global_hooks():
        return "a hook on lm_head may read or change the logits"
    if ("forward" in head.__dict__ and not runs_class_forward(head)) or _custom_placement(head):
        return "lm_head has been given a forward of its own"
    inner = _inside(head)
    if inner is not None:
        return linear_of(inner)
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"lm_head is a {type(head).__module__}.{type(head).__name__}, not a plain linear layer"
    if nn.Linear.forward is not LINEAR_FORWARD:
        return "nn.Linear has been given a forward of its own"
    return head


def _custom_placement(head: nn.Module) -> bool:
    hook = head.__dict__.get("_hf_hook")
    return hook is not None and type(hook).__name__ != "AlignDevicesHook"


def through(head: nn.Module, linear: nn.Linear, hidden: Tensor, compute: Callable[[Tensor], Any]) -> Any:
    """`compute(hidden)`, at a moment when `linear` has its whole weight."""
    if head is linear and not hooks_of(head) and "_hf_hook" not in head.__dict__:
        return compute(hidden)
    return _in_place_of_forward(head, linear, hidden, compute)


@torch.compiler.disable
def _in_place_of_forward(head: nn.Module, linear: nn.Linear, hidden: Tensor, compute: Callable[[Tensor], Any]) -> Any:
    own, slot = vars(linear), "_old_forward" if "_hf_hook" in vars(linear) else "forward"
    before, own[slot] = own.get(slot), compute
    try:
        return head(hidden)
    finally:
        if before is None:
            del own[slot]
        else:
            own[slot] = before
