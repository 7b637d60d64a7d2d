"""Whether calling a module does more than its class's forward. A fusion that skips the call would lose that."""

from collections.abc import Iterable

from torch import nn

from .._runtime import has_other_ranks, private
from .._runtime.private import Hook

# Their hooks only fetch and release parameters. ZeRO-3 puts them on every module.
_MOVERS = (
    "torch.distributed.fsdp.",
    "deepspeed.runtime.zero.",
    "deepspeed.utils.nvtx",
    "trl.models.activation_offloading",
)
#: Its hooks stay once a call has asked for hidden states or the like. They only collect what a call asks for.
RECORDER = "transformers.utils.output_capturing"
#: Under context parallelism, its hook on attention puts `is_causal` in the mask's place, and reads nothing else.
MASK_DROPPER = "accelerate.big_modeling"


def origin(hook: Hook) -> str:
    """The Python module that it was written in."""
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""  # FSDP1's are partial functions


def only_moves_parameters(hook: Hook) -> bool:
    return origin(hook).startswith(_MOVERS)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook, its own or a global one, may read or change what the module computes."""
    if private.has_hooks(module):
        for hook in private.hooks_of(module):
            if not only_moves_parameters(hook):
                return True
    return private.has_global_hooks()


def may_call_other_ranks(modules: Iterable[nn.Module]) -> bool:
    """Whether a call of these, or of a part of them, may make a collective: by a sharder's hook, forward or wrapper."""
    if not has_other_ranks():
        return False
    parts = [part for module in modules for part in module.modules()]
    return any(not private.is_bare(part) or type(part).__module__.startswith(_MOVERS) for part in parts)


def attachment(module: nn.Module, *, harmless: str | tuple[str, ...] = ()) -> str | None:
    """What a call runs beside the class's forward, other than hooks from the Python modules that are `harmless`."""
    if private.has_hooks(module) and not all(origin(hook).startswith(harmless) for hook in private.hooks_of(module)):
        return "has a hook"
    own = module.__dict__
    if "forward" in own:
        return "has a hook of accelerate's" if "_hf_hook" in own else "has a forward of its own"
    if private.is_compiled_in_place(module):
        return "is compiled by itself"
    return "is seen by a global hook" if private.has_global_hooks() else None
