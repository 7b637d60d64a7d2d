"""Whether calling a module does more than its class's forward. A fusion that skips the call would lose that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ._runtime import is_checkpointed

# Their hooks only fetch and release parameters. ZeRO-3 puts them on every module.
_MOVERS = (
    "torch.distributed.fsdp.",
    "deepspeed.runtime.zero.",
    "deepspeed.utils.nvtx",
    "trl.models.activation_offloading",
)
_GLOBAL_HOOKS = tuple(
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
LINEAR_FORWARD = (
    nn.Linear.forward if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear) else None
)


def _origin(hook: Any) -> str | None:
    return getattr(hook, "__module__", None)


def hooks_of(module: nn.Module) -> list[Any]:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def has_global_hooks() -> bool:
    return bool(_GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1] or _GLOBAL_HOOKS[2] or _GLOBAL_HOOKS[3])


def only_moves_parameters(hook: Any) -> bool:
    return (_origin(getattr(hook, "func", hook)) or "").startswith(_MOVERS)  # FSDP1's are partial functions


def is_watched(module: nn.Module) -> bool:
    """Whether a hook may read or change what the module computes."""
    for hook in hooks_of(module):
        if not only_moves_parameters(hook):
            return True
    return False


def attachment(module: nn.Module, harmless: str = "") -> str | None:
    """What a call runs beside the class's forward, other than forward hooks from the `harmless` module."""
    own = module.__dict__
    if own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return "has a hook"
    if own["_forward_hooks"] and not all(_origin(hook) == harmless for hook in own["_forward_hooks"].values()):
        return "has a hook"
    if "forward" in own:
        return "has a hook of accelerate's" if "_hf_hook" in own else "has a forward of its own"
    if own.get("_compiled_call_impl") is not None:
        return "is compiled by itself"
    return "is seen by a global hook" if has_global_hooks() else None


def parameters_of(module: nn.Module, names: Sequence[str]) -> list[Any] | str:
    """The weight and the bias of each of these parts in turn, or why they are more than calls of `F.linear`."""
    found: list[Any] = []
    if torch.compiler.is_compiling():
        return "the compiler makes its own nodes"
    if torch._C._is_torch_function_mode_enabled():
        if any(type(mode).__name__ != "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack()):
            return "a TorchFunctionMode is active"
    if nn.Linear.forward is not LINEAR_FORWARD or nn.functional.linear is not torch._C._nn.linear:
        return "another tool has replaced torch's linear layer"
    for name in names:
        linear = module._modules.get(name)
        if type(linear) is not nn.Linear:
            return f"{name} is a {type(linear).__module__}.{type(linear).__name__}"
        if attached := attachment(linear):
            return f"{name} {attached}"
        own = linear._parameters  # FSDP1 replaces parameters with plain attributes
        found += (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (linear.weight, linear.bias)
    # A checkpoint keeps nothing anyway, and its second forward stops short of the last matmul if that is on its own.
    return "non-reentrant checkpointing is on" if is_checkpointed() else found
