"""A head that tensor parallelism has sharded by vocabulary, and whose logits it would gather on every rank.

transformers' `tp_plan` gives such a layer a forward of its own, and torch's `parallelize_module` two hooks. Both only
move tensors between the ranks, so a loss that takes the shards can do without them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._recognize.hooks import origin
from ..._recognize.probe import Function, module_of_code
from ..._runtime import PLAIN_TENSORS, is_dtensor, private
from ...losses.shards import is_sharded_along

_OF_TRANSFORMERS = "transformers.distributed.tensor_parallel"
_OF_TORCH = "torch.distributed.tensor."


class ParallelHead(NamedTuple):
    mesh: Any
    input_placement: Any  #: of a plain tensor that the head is given
    has_hooks: bool  #: whether it is torch's kind
    logits: Callable[[Tensor], Tensor]  #: all of them, without calling any other hook

    def whole_input(self, hidden: Tensor) -> Tensor:
        """With all the tokens, of which each rank may have brought some."""
        from torch.distributed.tensor import DTensor  # it is slow to import, and whoever has sharded a head has done so

        if is_dtensor(hidden) or self.input_placement.is_replicate():
            return hidden
        return DTensor.from_local(hidden, self.mesh, [self.input_placement], run_check=False)

    def has_plain_shards(self, linear: Any) -> bool:
        """Now: not while FSDP has sharded them further, and never if they are quantised."""
        return all(
            is_sharded_along(tensor, 0) and tensor.device_mesh == self.mesh and type(tensor.to_local()) in PLAIN_TENSORS
            for tensor in (linear.weight, linear.bias)
            if tensor is not None
        )


def _held_by(function: Function) -> dict[str, Any]:
    cells = function.__closure__ or ()
    return dict(zip(function.__code__.co_freevars, (cell.cell_contents for cell in cells), strict=True))


def _by_transformers(head: nn.Module) -> ParallelHead | None:
    forward = vars(head)["forward"]
    held = _held_by(forward)
    style: Any = held.get("self")
    if (type(style).__module__, type(style).__name__) != (_OF_TRANSFORMERS, "ColwiseParallel"):
        return None
    if getattr(held.get("original_forward"), "__func__", None) is not nn.Linear.forward or "mesh" not in held:
        return None
    if not (style.output_layouts.is_replicate() and style.use_local_output):
        return None
    return ParallelHead(held["mesh"], style.input_layouts, has_hooks=False, logits=forward)


def _by_torch(head: nn.Module) -> ParallelHead | None:
    """Its output hook would take a loss for logits, so the head is never called, and can have no other hook."""
    found = private.colwise_hooks([_held_by(hook) for hook in private.hooks_of(head)])
    if found is None or not (found.output_placement.is_replicate() and found.is_output_local):
        return None
    return ParallelHead(found.mesh, found.input_placement, has_hooks=True, logits=head)


def parallel_head(head: nn.Module) -> ParallelHead | None:
    if "forward" in head.__dict__:
        is_of_transformers = module_of_code(head.__dict__["forward"]) == _OF_TRANSFORMERS
        return _by_transformers(head) if is_of_transformers else None
    if private.has_hooks(head) and all(origin(hook).startswith(_OF_TORCH) for hook in private.hooks_of(head)):
        return _by_torch(head)
    return None
