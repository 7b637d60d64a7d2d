"""The loss. A model's own forward runs on a view of the model in which the head is lazy and the loss is ours."""

import dataclasses
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks import hooks_of
from ..losses._inputs import foresee
from ..losses.causal_lm import LigerForCausalLMLoss
from .deferred import deferred_linear
from .families import MODELING_MODULES
from .linears import PLAIN, linear_of, through
from .logits import Logits
from .record import ran, skipped
from .swap import Forward, Left, Swap, View, plain_class, redecorated

_METRICS = ("token_accuracy", "predicted_tokens", "z_loss")
#: Keywords of a call that only our loss knows, and those that transformers' knows too.
_OURS = (
    *(f"return_{name}" for name in _METRICS),
    *("use_token_scaling", "label_smoothing", "lse_square_scale", "ce_weight", "reduction"),
    *("accum_dtype", "max_bytes", "skip_ignored"),
)
_SHARED = ("num_items_in_batch", "ignore_index", "shift_labels")
_WITH_METRICS: dict[type, type] = {}
FUSED, UNFUSED = "fused_linear_cross_entropy", "cross_entropy"


def _say_unfused(model: nn.Module, reason: str) -> None:
    skipped(model, FUSED, reason)
    if not torch.compiler.is_compiling():
        warnings.warn(f"The loss is computed from all the logits, without fusing: {reason}.", stacklevel=1)


class Call:
    """One forward with labels. `source` is the head's input if `linear` is to be fused, and else its output.

    With `defer`, the fused loss leaves logits that are computed when they are first read.
    """

    def __init__(self, model: Any, options: dict[str, Any], labels: Any, *, fuse: bool, defer: bool) -> None:
        self.model, self.options, self.defer = model, options, defer
        self.head, self.plain_loss = head_owner(model).lm_head, model.loss_function
        self.linear: Any = linear_of(self.head) if fuse else None
        self.metrics: dict[str, Tensor] = {}
        if isinstance(self.linear, str):
            _say_unfused(model, self.linear)
            self.linear = None
        self.worth_waiting: Any = None
        if self.linear is not None and not torch.compiler.is_compiling():
            self.worth_waiting = foresee(options.get("shift_labels", labels), options.get("ignore_index", -100))

    def lm_head(self, hidden: Tensor) -> Logits:
        self.source = hidden if self.linear is not None else self.head(hidden)
        if self.linear is None:
            self.classes = self.source.shape[-1]
        else:  # a resize can leave out_features stale, and a sharder can leave the weight flat
            weight = self.linear._parameters.get("weight")
            self.classes = weight.shape[0] if weight is not None and weight.dim() == 2 else self.linear.out_features
        return Logits(self)

    def head_output(self) -> Tensor:
        if self.linear is not None:
            _say_unfused(self.model, "the model's forward reads them")
            self.source, self.linear = self.head(self.source), None
        return self.source

    def loss_function(self, logits: Any, labels: Any, vocab_size: Any, **named: Any) -> Any:
        options = {name: named[name] for name in _SHARED if name in named} | self.options
        if isinstance(logits, Logits) and logits.is_whole():
            return self._loss(logits, labels, vocab_size, options)
        return self._from_logits(logits.computed() if isinstance(logits, Logits) else logits, labels, options)

    def loss_of_chosen(self, logits: Logits, labels: Tensor, ignore_index: int) -> Any:
        """For the forwards that shift and mask by themselves, and then call `F.cross_entropy`."""
        targets = torch.full(self.source.shape[:-1], ignore_index, device=self.source.device)
        targets.view(-1)[logits.tokens().flatten()] = labels.to(targets)
        return self._loss(logits, None, None, {"shift_labels": targets, "ignore_index": ignore_index} | self.options)

    def _loss(self, logits: Logits, labels: Any, vocab_size: Any, options: dict[str, Any]) -> Any:
        if self.linear is None and type(self.source) not in PLAIN and logits.is_whole():
            return self._from_logits(logits.computed(), labels, options)
        scale, cap = logits.scale_and_cap()
        options, linear = {**options, "logit_scale": scale, "final_logit_softcapping": cap}, self.linear
        if linear is None:
            ran(self.model, UNFUSED, self.source)
            return self._noted(LigerForCausalLMLoss(self.source, labels, vocab_size, **options))

        def fused(hidden: Tensor) -> Any:
            if type(hidden) not in PLAIN or type(linear.weight) not in PLAIN:
                return nn.Linear.forward(linear, hidden)
            head = {"hidden_states": hidden, "lm_head_weight": linear.weight, "lm_head_bias": linear.bias}
            if self.worth_waiting and not self.worth_waiting(self.classes):  # waiting would empty the device's queue
                options.setdefault("skip_ignored", False)
            self.fused = True
            ran(self.model, FUSED, hidden, linear.weight)
            loss = self._noted(LigerForCausalLMLoss(None, labels, vocab_size, **head, **options))
            if not self.defer:
                return loss
            # After the loss, whose chunk of logits is free again by now. A sharder's hooks get both results.
            return loss, deferred_linear(hidden, linear.weight, linear.bias, weight_stays=self._head_stays())

        self.fused = False
        result = through(self.head, linear, self.source, fused)
        if self.fused and self.defer:
            loss, self.source = result
            self.linear = None
            return loss
        if self.fused:
            return result
        _say_unfused(self.model, "lm_head's weight or input is a tensor subclass")
        self.source, self.linear = result, None
        del options["logit_scale"], options["final_logit_softcapping"]
        return self._loss(logits, labels, vocab_size, options)

    def _head_stays(self) -> bool:
        """Whether no optimizer, sharder or offloader will touch the head's weight."""
        sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
        return not (self.linear.weight.requires_grad or sharded or "_hf_hook" in vars(self.linear))

    def _from_logits(self, logits: Any, labels: Any, options: dict[str, Any]) -> Any:
        if hasattr(logits, "full_tensor"):  # a DTensor: torch's `loss_parallel` works through F.cross_entropy
            if not any(options.get(name) for name in _OURS):
                skipped(self.model, UNFUSED, "the logits are a DTensor")
                return self.plain_loss(logits, labels, logits.shape[-1], **options)
            logits = logits.full_tensor()
        ran(self.model, UNFUSED, logits)
        return self._noted(LigerForCausalLMLoss(logits, labels, None, **options))

    def _noted(self, result: Any) -> Tensor:
        if isinstance(result, Tensor):
            return result
        self.metrics = {name: getattr(result, name) for name in _METRICS if getattr(result, name) is not None}
        return result.loss


@torch.compiler.assume_constant_result
def _define_with_metrics(cls: type) -> None:
    """Real fields, because DDP, FSDP and accelerate rebuild an output from its fields."""
    if cls not in _WITH_METRICS:
        fields = [(name, Any, dataclasses.field(default=None)) for name in _METRICS]
        name = f"Liger{cls.__name__}"
        made = dataclasses.make_dataclass(name, fields, bases=(cls,), namespace={"__module__": __name__})
        made.__module__ = __name__
        _WITH_METRICS[cls] = globals()[name] = made  # where pickle looks for it


def _finished(output: Any, call: Call, skip_logits: bool) -> Any:
    """The stand-in never leaves the forward."""

    def real(value: Any) -> Any:
        if not isinstance(value, Logits):
            return value
        return None if skip_logits else value.computed()

    if isinstance(output, tuple):
        return (*map(real, output), *call.metrics.values())
    cls, fields = type(output), {name: real(value) for name, value in output.items()}
    if call.metrics:
        _define_with_metrics(cls)
        cls = _WITH_METRICS[cls]
    return cls(**fields, **call.metrics)


def head_owner(model: Any) -> Any:
    """The module that calls the head. Llama 4 with vision leaves that to a whole language model inside it."""
    inner = model if "lm_head" in model._modules else model._modules.get("language_model")
    return inner if inner is not None and inner._modules.get("lm_head") is not None else None


def _viewed(model: Any, call: Call) -> View:
    owner = head_owner(model)
    if owner is model:
        return View(model, {"lm_head": call.lm_head, "loss_function": call.loss_function})
    inner = View(owner, {"lm_head": call.lm_head})

    def language_model(*inputs: Any, shift_labels: Any = None, **named: Any) -> Any:  # the loss is the outer model's
        return type(owner).forward(inner, *inputs, **named)

    return View(model, {"language_model": language_model, "loss_function": call.loss_function})


def _loss_forward(base: Any, fuse: bool, keep_logits: bool = False) -> Forward:
    """With `keep_logits`, a call that does not ask to skip them gets its logits, deferred if the loss is fused."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    plain, signature = base.forward, inspect.signature(base.forward)
    position = list(signature.parameters).index("labels") - 1
    source, kernel = inspect.unwrap(plain), FUSED if fuse else UNFUSED

    def on_view(_: Any, *inputs: Any, _liger_view: View, **named: Any) -> Any:
        return source(_liger_view, *inputs, **named)

    viewing = redecorated(plain, on_view)  # the decorators still get the model itself

    def forward(self: Any, *inputs: Any, skip_logits: bool | None = None, **named: Any) -> Any:
        ours = {name: named.pop(name) for name in _OURS if name in named}
        labels = inputs[position] if len(inputs) > position else named.get("labels")
        if labels is None and named.get("shift_labels") is None:
            if skip_logits:
                raise ValueError("skip_logits is True, but neither labels nor shift_labels is given")
            skipped(self, kernel, "the call had no labels")
            return base.forward(self, *inputs, **named)
        # A compiler cannot make deferred logits, so there they are computed.
        defer = keep_logits and skip_logits is None and fuse and self.training and not torch.compiler.is_compiling()
        if skip_logits is None:
            skip_logits = fuse and self.training and not keep_logits
        fusing = fuse and (skip_logits or defer)
        if fuse and not fusing:
            skipped(self, FUSED, "skip_logits is False" if self.training else "evaluation keeps the logits")

        owner, plain_loss = head_owner(self), self.loss_function
        obstacle = None
        if base.forward is not plain or owner is None:
            obstacle = "the model's forward has been replaced"
        elif plain_loss is not ForCausalLMLoss and plain_loss is not LigerForCausalLMLoss:
            obstacle = "the model has a loss_function of its own"
        elif owner is not self and (hooks_of(owner) or "forward" in owner.__dict__):
            obstacle = "language_model has a hook"
        if obstacle:
            if ours.get("use_token_scaling"):  # nobody else's loss knows it, so another objective would be trained
                raise ValueError(f"use_token_scaling cannot take effect: {obstacle}")
            if ours or fusing:
                _say_unfused(self, f"{obstacle}, which may ignore {', '.join(ours)}" if ours else obstacle)
            skipped(self, kernel, obstacle)
            return base.forward(self, *inputs, **named, **ours)

        if labels is None and len(inputs) > position:
            inputs = (*inputs[:position], named["shift_labels"], *inputs[position + 1 :])
        elif labels is None:  # the forward computes a loss only if it has labels
            named["labels"] = named["shift_labels"]
        options = {name: named[name] for name in _SHARED if named.get(name) is not None} | ours
        call = Call(self, options, labels, fuse=fusing, defer=defer)
        return _finished(viewing(self, *inputs, **named, _liger_view=_viewed(self, call)), call, skip_logits)

    parameters = list(signature.parameters.values())
    parameters.insert(-1, inspect.Parameter("skip_logits", inspect.Parameter.KEYWORD_ONLY, default=None))
    forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return forward


def loss_swap(module: nn.Module, fuse: bool) -> Swap | Left | None:
    owner = head_owner(module)
    if owner is None:
        return None
    forward = plain_class(module).forward
    source = inspect.unwrap(forward)
    if getattr(source, "__globals__", {}).get("__name__") not in MODELING_MODULES:
        return Left("its forward is not that of a listed family, so its loss stays")
    if redecorated(forward, source) is None:
        return Left("a decorator hides its forward")
    if not fuse:
        return Swap(UNFUSED, _loss_forward, (False,))
    linear = linear_of(owner.lm_head)
    note = f"unfused while {linear}" if isinstance(linear, str) else ""
    return Swap(FUSED, _loss_forward, (True,), note)
