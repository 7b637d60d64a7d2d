"""Finding a model's head and reaching its weight, whoever keeps it, so that the head can be fused with the loss."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..._recognize.hooks import is_watched
from ..._recognize.linears import is_torchs_linear
from ..._runtime.private import has_global_hooks, has_hooks, submodules_of
from ..integrations.parallel_head import ParallelHead, parallel_head
from ..switches import is_model
from ..wrappers import forward_slot, runs_class_forward

Result = TypeVar("Result")


def head_of(model: Any) -> nn.Module | None:
    """The module that makes a logit for each word. A classifier has none, and keeps its few logits."""
    parts = submodules_of(model)
    try:
        head = model.get_output_embeddings()
    except Exception:  # a model that has none may raise anything
        head = None
    if isinstance(head, nn.Module):
        return head
    words = getattr(getattr(model, "config", None), "vocab_size", -1)
    over_words = (part for part in parts.values() if isinstance(part, nn.Linear) and part.out_features == words)
    return parts["lm_head"] if "lm_head" in parts else next(over_words, None)


def head_owner(model: nn.Module) -> nn.Module | None:
    """The model that holds the head. Llama 4 with vision leaves that to a whole language model inside it."""
    if not is_model(model):
        return None
    parts, head = [part for part in submodules_of(model).values() if part is not None], head_of(model)
    if head is not None and any(head in part.modules() for part in parts if not is_model(part)):
        return model
    return next((owner for owner in map(head_owner, parts) if owner is not None), None)


def _inside(wrapper: Any) -> nn.Module | None:
    """The module that one of FSDP's or PEFT's wrappers only passes its input to."""
    name = type(wrapper).__name__
    if name == "FullyShardedDataParallel":
        return wrapper.module
    if name in ("ModulesToSaveWrapper", "FSDPModulesToSaveWrapper"):
        active = [] if wrapper.disable_adapters else wrapper.active_adapters
        if active and active[0] in wrapper.modules_to_save:
            return wrapper.modules_to_save[active[0]]
        return wrapper.original_module
    return None


def linear_of(head: nn.Module) -> nn.Linear | str:
    """The `nn.Linear` that alone makes the logits, or the reason why there is none."""
    parallel = parallel_head(head)
    if has_global_hooks() if parallel and parallel.has_hooks else is_watched(head):
        return "a hook on lm_head may read or change the logits"
    if ("forward" in head.__dict__ and not (parallel or runs_class_forward(head))) or _custom_placement(head):
        return "lm_head has been given a forward of its own"
    inner = None if parallel else _inside(head)
    if inner is not None:
        return "lm_head is tensor-parallel inside a wrapper" if parallel_head(inner) else linear_of(inner)
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"lm_head is a {type(head).__module__}.{type(head).__name__}, not a plain linear layer"
    if not is_torchs_linear():
        return "nn.Linear has been given a forward or a __call__ of its own"
    if type(head).__call__ is not nn.Module.__call__:
        return "lm_head's class has a __call__ of its own"
    return head


def _custom_placement(head: nn.Module) -> bool:
    hook = head.__dict__.get("_hf_hook")
    return hook is not None and type(hook).__name__ != "AlignDevicesHook"


def with_whole_weight(
    head: nn.Module,
    linear: nn.Linear,
    hidden: Tensor,
    compute: Callable[[Tensor], Result],
    parallel: ParallelHead | None,
) -> Result:
    """`compute(hidden)`, at a moment when `linear` has its whole weight, or this rank's words if it is `parallel`."""
    if parallel and parallel.has_hooks:
        return compute(hidden)
    if head is linear and not has_hooks(head) and "_hf_hook" not in head.__dict__:
        return compute(hidden)
    return _in_place_of_forward(head, _Detour(linear, compute), hidden)


def with_detour(
    call: Callable[[Tensor], Any], first: Tensor, linear: nn.Linear, compute: Callable[[Tensor], object]
) -> Any:
    """`call(first)`, during which `compute` stands for `linear`'s forward."""
    return _in_place_of_forward(call, _Detour(linear, compute), first)


class _Detour(NamedTuple):
    linear: nn.Linear
    compute: Callable[[Tensor], object]


#: This call's. The module only asks for it, so another thread that calls the head meanwhile gets its logits.
_detour: ContextVar[_Detour | None] = ContextVar("liger_kernels head", default=None)


class _Junction:
    """A linear layer's forward for as long as any thread's call is inside it."""

    __func__ = staticmethod(nn.Linear.forward)  #: what it is to every other call, and so to `runs_class_forward`

    def __init__(self, linear: nn.Linear, replaced: object) -> None:
        self.linear, self.replaced, self.n_calls = linear, replaced, 0

    def __call__(self, input: Tensor) -> object:
        detour = _detour.get()
        if detour and detour.linear is self.linear:
            return detour.compute(input)
        return nn.Linear.forward(self.linear, input)


_JUNCTIONS = threading.Lock()


@contextmanager
def _with_junction(linear: nn.Linear) -> Iterator[None]:
    own, slot = vars(linear), forward_slot(linear)
    with _JUNCTIONS:
        junction = own.get(slot)
        if not isinstance(junction, _Junction):
            junction = own[slot] = _Junction(linear, replaced=junction)
        junction.n_calls += 1
    try:
        yield
    finally:
        with _JUNCTIONS:
            junction.n_calls -= 1
            if not junction.n_calls and junction.replaced is None:
                del own[slot]
            elif not junction.n_calls:
                own[slot] = junction.replaced


@torch.compiler.disable
def _in_place_of_forward(head: Callable[[Tensor], Any], detour: _Detour, hidden: Tensor) -> Any:
    """Sharders and offloaders fetch the weight in hooks around the forward, so the head is called as usual."""
    token = _detour.set(detour)
    try:
        with _with_junction(detour.linear):
            return head(hidden)
    finally:
        _detour.reset(token)
