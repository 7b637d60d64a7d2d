"""One forward with labels: all that is known of it, from the head's input to the loss."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._recognize.scored_tokens import LOSS_KEYWORDS
from ..._runtime import PLAIN_TENSORS, autocast_dtype, is_readable, leaves_checks_to_host
from ..._runtime.private import parameters_of
from ...losses import wrapped
from ...losses.causal_lm import N_LIVE, LigerForCausalLMLoss
from ...losses.cross_entropy import Loss
from ...losses.labels import EarlyLabels, check_integers
from ...losses.shards import VocabShards, is_sharded_along, local
from ..integrations.parallel_head import ParallelHead, parallel_head
from ..record import ran, skipped
from .deferred import deferred_linear
from .lazy_logits import LazyLogits
from .weight import linear_of, with_whole_weight

FUSED, UNFUSED = "fused_linear_cross_entropy", "cross_entropy"
METRICS = ("token_accuracy", "predicted_tokens", "z_loss")
#: Keywords of a call that only our loss knows.
OUR_KEYWORDS = (
    *(f"return_{name}" for name in METRICS),
    *("use_token_scaling", "label_smoothing", "lse_square_scale", "ce_weight", "reduction"),
    *("accum_dtype", "max_bytes", "skip_ignored"),
)
_GATHERS_KEPT_LOGITS = (
    "a tensor-parallel head gathers the logits that a call returns. "
    "Pass skip_logits=True, or after use_kernels=True call liger_kernels.patch(model)"
)
Keywords = dict[str, Any]


def say_unfused(model: nn.Module, reason: str) -> None:
    skipped(model, FUSED, reason)
    if not torch.compiler.is_compiling():
        message = f"The loss is computed from all the logits, without fusing: {reason}."
        warnings.warn(message + wrapped.note_on_missed_wrapper(), stacklevel=1)


class Call:
    """The model's forward gets `lm_head` and `loss_function` from here.

    `source` is the head's input as long as `linear` is still to be fused, and else its output. With `defer`, the fused
    loss leaves logits that are computed when they are first read.
    """

    def __init__(
        self, model: Any, head: nn.Module, keywords: Keywords, labels: EarlyLabels | None, *, fuse: bool, defer: bool
    ) -> None:
        self.model, self.head, self.keywords, self.defer = model, head, keywords, defer
        self.metrics: dict[str, Tensor] = {}
        self.linear: nn.Linear | None = None
        self.parallel: ParallelHead | None = None
        self.early_labels = labels
        self.took_loss = self.was_read = False
        found = linear_of(head) if fuse else None
        if isinstance(found, str):
            say_unfused(model, found)
        elif found is not None:
            parallel = parallel_head(found)
            if parallel and defer:  # to read deferred logits on one rank alone would wait for the others for ever
                say_unfused(model, _GATHERS_KEPT_LOGITS)
            else:
                self.linear, self.parallel = found, parallel

    def lm_head(self, hidden: Tensor) -> LazyLogits:
        if self.parallel:
            hidden = self.parallel.whole_input(hidden)
        self.source: Tensor = hidden if self.linear is not None else self.head(hidden)
        if self.linear is None:
            self.classes = self.source.shape[-1]
        else:  # a resize can leave out_features stale, and a sharder can leave the weight flat
            weight = parameters_of(self.linear).get("weight")
            self.classes = weight.shape[0] if weight is not None and weight.dim() == 2 else self.linear.out_features
        return LazyLogits(self)

    def dtype(self) -> torch.dtype:
        """Of the head's output."""
        is_cast = self.linear is not None and self.source.dtype != torch.float64
        return (autocast_dtype(self.source.device) if is_cast else None) or self.source.dtype

    def head_output(self) -> Tensor:
        self.was_read = True
        if self.linear is not None:
            say_unfused(self.model, "the model's forward reads them")
            self.source, self.linear = self.head(self.source), None
        return self.source

    def loss_function(
        self, logits: Tensor | LazyLogits, labels: Tensor | None, vocab_size: int | None, *more: Any, **named: Any
    ) -> Tensor:
        """Stands for transformers' `ForCausalLMLoss`."""
        self.took_loss = True
        given = dict(zip(LOSS_KEYWORDS, more, strict=False)) | named
        keywords = {name: given[name] for name in LOSS_KEYWORDS if name in given} | self.keywords
        if not isinstance(logits, LazyLogits):
            return self._from_logits(logits, labels, keywords)
        if logits.is_whole():
            return self._loss(logits, labels, vocab_size, keywords)
        targets = keywords.get("shift_labels")
        if targets is None and labels is not None:
            targets = F.pad(labels, (0, 1), value=keywords.get("ignore_index", -100))[..., 1:]
        if targets is None or targets.numel() != logits.shape[:-1].numel():  # the loss names what is wrong
            return self._from_logits(logits.computed(), labels, keywords)
        return self._loss_of_chosen(logits, targets, keywords)

    def cross_entropy(self, logits: LazyLogits, labels: Tensor, options: Keywords) -> Tensor:
        """Stands for `F.cross_entropy`, in the forwards that shift and mask by themselves."""
        self.took_loss = True
        for name in options:
            if name in self.keywords and name != "ignore_index":
                raise ValueError(f"{name} cannot take effect: the model's forward sets its own")
        keywords = options | self.keywords
        if "shift_labels" in keywords:  # the caller's, for all the tokens
            return self._loss(logits, None, None, keywords)
        return self._loss_of_chosen(logits, labels, keywords)

    def _loss_of_chosen(self, logits: LazyLogits, labels: Tensor, keywords: Keywords) -> Tensor:
        """The tokens that the forward has left out are ignored."""
        check_integers("labels", labels)
        tokens = logits.tokens().flatten()
        targets = torch.full(self.source.shape[:-1], keywords.get("ignore_index", -100), device=self.source.device)
        targets.view(-1)[tokens] = labels.flatten().to(targets)
        loss = self._loss(logits, None, None, keywords | {"shift_labels": targets})
        return loss.flatten()[tokens] if keywords.get("reduction") == "none" else loss

    def _loss(self, logits: LazyLogits, labels: Tensor | None, vocab_size: int | None, keywords: Keywords) -> Tensor:
        scale, cap = logits.scale_and_cap()
        with_scale = {**keywords, "logit_scale": scale, "final_logit_softcapping": cap}
        classes = logits.classes if logits.classes < self.classes else None
        if self.linear is not None:
            if (loss := self._fused(self.linear, classes, labels, vocab_size, with_scale)) is not None:
                return loss
        if type(self.source) not in PLAIN_TENSORS:
            return self._from_logits(logits.whole().computed(), labels, keywords)
        scores = self.source if classes is None else self.source[..., :classes]
        ran(self.model, UNFUSED, scores)
        if leaves_checks_to_host(self.source.device):  # a GPU checks the labels by itself, with no wait at all
            with_scale |= self._without_waiting(labels, keywords, scores.shape[-1])
        return self._noted(LigerForCausalLMLoss(scores, labels, vocab_size, **with_scale))

    def _without_waiting(self, labels: Tensor | None, keywords: Keywords, classes: int) -> Keywords:
        """What the host knows of the labels already. To wait for them now would empty the device's queue."""
        early = self.early_labels
        count = None if early is None else early.counted(classes)
        if early is None or count is None:
            return {}
        shift_labels = keywords.get("shift_labels")
        given, alignment = (labels, "next") if shift_labels is None else (shift_labels, "own")
        is_same = given is early.given and (alignment, keywords.get("ignore_index", -100)) == (
            early.alignment,
            early.ignore_index,
        )
        known: Keywords = {N_LIVE: count.n_live} if is_same else {}  # some forwards make labels of their own from them
        return known | {"skip_ignored": keywords.get("skip_ignored", count.is_worth_skipping)}

    def _fused(
        self, linear: nn.Linear, classes: int | None, labels: Tensor | None, vocab_size: int | None, keywords: Keywords
    ) -> Tensor | None:
        """Over the first `classes`, or over all.

        None if the head turns out not to be plain once its weight is there. `source` is then its output.
        """

        def compute(hidden: Tensor) -> Any:
            weight: Tensor = linear.weight
            bias: Tensor | None = linear.bias
            if self.parallel:
                if not is_readable(local(hidden)) or not self.parallel.has_plain_shards(linear):
                    return self.parallel.logits(hidden)
                keywords["shards"] = VocabShards(vocab_size=classes)
            elif not is_readable(hidden) or type(weight) not in PLAIN_TENSORS:
                return F.linear(hidden, weight, bias)
            elif classes is not None:
                weight, bias = weight[:classes], None if bias is None else bias[:classes]
            keywords.update(self._without_waiting(labels, keywords, classes or weight.shape[0]))
            self.is_fused = True
            ran(self.model, FUSED, local(hidden), local(weight))
            head: Keywords = {"hidden_states": hidden, "lm_head_weight": weight, "lm_head_bias": bias}
            loss = self._noted(LigerForCausalLMLoss(None, labels, vocab_size, **head, **keywords))
            if not self.defer:
                return loss
            # After the loss, whose chunk of logits is free again by now. A sharder's hooks get both results.
            return loss, deferred_linear(hidden, weight, bias, weight_stays=_weight_stays(linear, weight))

        self.is_fused = False
        result = with_whole_weight(self.head, linear, self.source, compute, self.parallel)
        if not self.is_fused:
            say_unfused(self.model, "lm_head's weight or input is a tensor subclass")
            self.source, self.linear = result, None
            return None
        if not self.defer:
            return result
        loss, deferred = result
        self.source, self.linear = deferred, None
        return loss

    def _from_logits(self, logits: Tensor, labels: Tensor | None, keywords: Keywords) -> Tensor:
        if hasattr(logits, "full_tensor"):  # a DTensor: torch's `loss_parallel` works through F.cross_entropy
            options = (keywords.get(name) for name in OUR_KEYWORDS)
            if not any(isinstance(option, Tensor) or option for option in options):
                skipped(self.model, UNFUSED, "the logits are a DTensor")
                return self.model.loss_function(logits, labels, logits.shape[-1], **keywords)
            logits = logits if is_sharded_along(logits, -1) else logits.full_tensor()
        ran(self.model, UNFUSED, local(logits))
        return self._noted(LigerForCausalLMLoss(logits, labels, None, **keywords))

    def _noted(self, result: Loss) -> Tensor:
        if isinstance(result, Tensor):
            return result
        self.metrics = {name: getattr(result, name) for name in METRICS if getattr(result, name) is not None}
        return result.loss


def _weight_stays(linear: nn.Linear, weight: Tensor) -> bool:
    """Whether no optimizer, sharder or offloader will touch it."""
    sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (weight.requires_grad or sharded or "_hf_hook" in vars(linear))
