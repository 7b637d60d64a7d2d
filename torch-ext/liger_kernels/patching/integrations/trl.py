"""TRL's log-probabilities from `linear_log_probs`.

TRL's trainers give a model a forward of their own, the "head" here, which calls a private autograd function. A
patched model gets a copy of it in which that one name is our stand-in's, once TRL's function has been seen to take the
same arguments and give the same results. Nothing else of TRL's is changed, but for the reference model, in
trl_reference.py.
"""

import functools
import inspect
import sys
from collections.abc import Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._recognize.premises import verdict
from ..._recognize.probe import Function, examine, module_of_code
from ..._runtime import PLAIN_TENSORS, autocast_dtype, is_dtensor, why_reference
from ...losses.labels import early_causal_labels
from ...losses.log_probs import linear_log_probs
from ...losses.shards import is_sharded_along, local
from ...ops.lm_head.chunks import MAX_BYTES
from ..head.weight import head_of as output_layer_of
from ..record import note_head
from ..stack.scoring import Scoring, scored_by
from ..subclass import plain_class
from ..switches import Switches
from ..wrappers import alias_for, replace_function, twin_of
from .parallel_head import parallel_head
from .trl_reference import keep_references_alike

_SEAM = "_ChunkedLogProbFunction"
_ALIAS = alias_for(_SEAM)
_SHARDED_ALIAS = alias_for(f"sharded{_SEAM}")
_GATHERED = "DTensor"  #: the class of the weights that TRL's head gathers
_GATHERED_ALIAS = alias_for(_GATHERED)
_INSIDE = "_liger_trl_head"
_METRICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
#: For a head that gets no gradient, whose chunks add nothing up. TRL's own are as large, so we never hold more than it.
_FROZEN_HEAD_BYTES = 2**28


class Arguments(NamedTuple):
    """Those of TRL's function, in its order."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None = None
    logit_scale: float = 1.0
    outputs: Sequence[str] = _METRICS
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None


class Results(NamedTuple):
    """Those of TRL's function, in its order."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


def _ours(call: Arguments) -> Results:
    hidden, weight = call.hidden, call.weight
    if autocast_dtype(hidden.device) is None:
        weight = weight.to(hidden.dtype)
    found = linear_log_probs(
        hidden,
        weight,
        call.targets,
        call.bias,
        temperature=call.temperature,
        softcap=call.final_logit_softcapping,
        logit_scale=call.logit_scale,
        return_entropy="entropy" in call.outputs,
        return_argmax="is_top1" in call.outputs,
        return_mean_logits="mean_logits" in call.outputs,
        return_log_sum_sq_probs="log_sum_sq_probs" in call.outputs,
        support_ids=call.support_ids,
        score_ids=call.score_ids,
        accum_dtype=torch.float32,  # as TRL sums
        max_bytes=MAX_BYTES if weight.requires_grad else _FROZEN_HEAD_BYTES,
        skip_ignored=False,  # TRL has left them out
    )
    mean_logits = getattr(found, "mean_logits", None)
    return Results(
        log_probs=found.log_probs,
        entropy=found.entropy,
        log_sum_sq_probs=getattr(found, "log_sum_sq_probs", None),
        mean_logits=None if mean_logits is None else mean_logits.detach(),
        is_top1=None if found.argmax is None else found.argmax == call.targets,
        score_log_probs=getattr(found, "score_log_probs", None),
    )


def _agree(call: Arguments, theirs: type[torch.autograd.Function]) -> bool:
    """In every result, and in the gradients of each result that has one."""
    leaves = [tensor for tensor in (call.hidden, call.weight, call.bias) if tensor is not None]

    def observed(result: Tensor) -> tuple[Tensor, ...]:
        if not result.requires_grad:
            return (result.float(),)
        upstream = torch.linspace(-1, 2, result.numel()).view(result.shape)
        return result, *torch.autograd.grad(result, leaves, upstream, retain_graph=True)

    for got, want in zip(_ours(call), theirs.apply(*call), strict=True):
        if got is None or want is None:
            if got is not want:
                return False
            continue
        pairs = zip(observed(got), observed(want), strict=True)
        if not all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in pairs):
            return False
    return True


def _probe(theirs: type[torch.autograd.Function]) -> bool:
    """Each option on and off, on small CPU tensors."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (
        torch.normal(0.0, 1.0, shape, generator=generator, dtype=torch.float32).requires_grad_()
        for shape in ((3, 4), (10, 4), (10,))
    )
    targets = torch.tensor([int((weight @ hidden[0]).argmax()), 9, 2])
    ids = torch.stack((targets, (targets + 3) % 10, torch.tensor([-1, 5, -1])), 1)
    calls = (
        Arguments(hidden, weight, None, targets, 1.0, 8, outputs=("log_probs",)),
        Arguments(hidden, weight, None, targets, 0.7, 8, score_ids=ids),
        Arguments(hidden, weight, bias, targets, 1.3, 8, 2.5, 0.6, support_ids=ids, score_ids=ids[:, :2]),
    )
    return all(_agree(call, theirs) for call in calls)


@verdict
def _difference(theirs: type[torch.autograd.Function]) -> str | None:
    """How TRL's function differs from the one that we know."""
    forward = getattr(theirs, "forward", None)
    if not callable(forward) or tuple(inspect.signature(forward).parameters)[1:] != Arguments._fields:
        return "takes other arguments"
    return None if examine(_probe, theirs).formula else "gives other results"


def _trl() -> str:
    return f"TRL {sys.modules['trl'].__version__}"


class _StandIn:
    """Ours for the calls that were probed. The rest go to whatever has TRL's name by then.

    It `takes_shards` for a tensor-parallel head. Any other DTensor is FSDP's, whose ranks have different tokens.
    """

    def __init__(self, namespace: dict[str, Any], *, takes_shards: bool) -> None:
        self.namespace, self.verified, self.takes_shards = namespace, namespace[_SEAM], takes_shards

    def _obstacle(self, call: Arguments) -> str | None:
        if self.namespace[_SEAM] is not self.verified:
            return "another tool has replaced TRL's function"
        if unknown := [name for name in call.outputs if name not in ("log_probs", *_METRICS)]:
            return f"{_trl()} asks for {unknown[0]}, which we do not know"
        if type(call.weight) not in PLAIN_TENSORS or type(call.hidden) not in PLAIN_TENSORS:
            return "the head's weight or input is a tensor subclass"
        if hasattr(call.weight, "ds_id"):
            return "ZeRO-3 shards the head, which only TRL's backward gathers again"
        return None

    def apply(self, *arguments: Any) -> Sequence[Tensor | None]:
        call = Arguments(*arguments)
        is_sharded = self.takes_shards and is_dtensor(call.weight)
        own = call._replace(weight=local(call.weight)) if is_sharded else call
        obstacle = self._obstacle(own)
        note_head("log_probs", obstacle or why_reference(own.hidden, own.weight))
        if not obstacle:
            return _ours(call)
        if is_sharded:
            arguments = tuple(each.full_tensor() if is_dtensor(each) else each for each in arguments)
        return self.namespace[_SEAM].apply(*arguments)


class _StillToGather:
    """Stands for `DTensor` where TRL asks whether to gather a tensor-parallel head. Only FSDP on top makes it do so."""

    def __instancecheck__(self, tensor: object) -> bool:
        return is_dtensor(tensor) and not is_sharded_along(tensor, 0)


def _function_of_trl(forward: object) -> FunctionType | None:
    function = getattr(forward, "__func__", forward)
    if isinstance(function, FunctionType) and module_of_code(_bare(function)).startswith("trl."):
        return function
    return None


def _bare(head: FunctionType) -> FunctionType:
    """Without what `_with_scoring` of any copy of this package has put around it.

    It goes by the code's name, since `functools.wraps` copies everything else to accelerate's wrappers.
    """
    return vars(head)[_INSIDE] if head.__code__.co_name == "head_with_scoring" else head


def _with_scoring(head: FunctionType) -> Function:
    """TRL's head calls the backbone by itself, and returns nothing of a position that has no label."""
    if not {"fused_lm_head", "labels", "shift_labels"}.issubset(head.__kwdefaults__ or ()):
        return head

    @functools.wraps(head)
    def head_with_scoring(self: nn.Module, *inputs: object, **named: Any) -> object:
        if not named.get("fused_lm_head") or torch.compiler.is_compiling():
            return head(self, *inputs, **named)
        labels = early_causal_labels(named.get("labels"), named.get("shift_labels"), ignore_index=-100)
        with scored_by(Scoring(self, labels, why_visible=None)):
            return head(self, *inputs, **named)

    vars(head_with_scoring).update(vars(head), **{_INSIDE: head})  # with its `__wrapped__`, which gives TRL's signature
    return head_with_scoring


def is_head(forward: object) -> bool:
    return _function_of_trl(forward) is not None


def _installed_head(model: nn.Module) -> FunctionType | None:
    slots = (vars(model).get(slot) for slot in ("forward", "_original_forward", "_old_forward"))
    return next(filter(None, map(_function_of_trl, slots)), None)


def head_of(model: nn.Module) -> FunctionType | None:
    """The forward that TRL has given the model, also under accelerate's wrappers."""
    installed = _installed_head(model)
    return installed and _bare(installed)


def _redirect(model: nn.Module, head: FunctionType, name: str, *, scoring: bool) -> None:
    """Whatever the head calls in the place of TRL's function, be it another copy's stand-in, becomes `name`.

    The head itself stays as it is, since a deep copy of the model shares it.
    """

    def with_current_forward(cell: CellType) -> CellType:
        """The head passes ordinary calls on to the forward that the model had when it met TRL."""
        is_plain_forward = getattr(cell.cell_contents, "__func__", None) is plain_class(model).forward
        return CellType(MethodType(type(model).forward, model)) if is_plain_forward else cell

    def renamed(old: str) -> str:
        if old.startswith("_liger_") and old.endswith(f"_{_GATHERED}"):
            old = _GATHERED
        if old == _GATHERED and name == _SHARDED_ALIAS:
            return _GATHERED_ALIAS
        return name if old.endswith(_SEAM) else old

    names = tuple(map(renamed, head.__code__.co_names))
    closure = tuple(map(with_current_forward, head.__closure__ or ()))
    twin = twin_of(head, head.__code__.replace(co_names=names), closure)
    replace_function(model, _installed_head(model) or head, _with_scoring(twin) if scoring else twin)


def _has_seam(head: FunctionType) -> bool:
    return _SEAM in head.__globals__ and any(name.endswith(_SEAM) for name in head.__code__.co_names)


def obstacle(model: nn.Module, switches: Switches) -> str | None:
    """Why the model's head stays TRL's own."""
    head = head_of(model)
    if not switches.log_probs:
        return "log_probs is off"
    if head is None or not _has_seam(head):
        return f"{_trl()} computes its loss in a way that we do not know"
    difference = _difference(head.__globals__[_SEAM])
    return difference and f"the log-probability function of {_trl()} {difference}"


def _new_stand_in(model: nn.Module, namespace: dict[str, Any]) -> str:
    """Puts it in TRL's namespace, and gives its name."""
    linear = output_layer_of(model)
    takes_shards = linear is not None and parallel_head(linear) is not None
    name = _SHARDED_ALIAS if takes_shards else _ALIAS
    namespace.update({name: _StandIn(namespace, takes_shards=takes_shards), _GATHERED_ALIAS: _StillToGather()})
    return name


def take_over(model: nn.Module, switches: Switches) -> str | None:
    """For a patched model that has TRL's head. Returns the `obstacle`, if there is one."""
    keep_references_alike()
    head, reason = head_of(model), obstacle(model, switches)
    if head is not None:
        _redirect(model, head, _SEAM if reason else _new_stand_in(model, head.__globals__), scoring=_has_seam(head))
    return reason


def give_back(model: nn.Module) -> None:
    head = head_of(model)
    if (
        head is not None
        and _has_seam(head)
        and (head is not _installed_head(model) or _SEAM not in head.__code__.co_names)
    ):
        _redirect(model, head, _SEAM, scoring=False)
