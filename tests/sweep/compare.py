"""One model type, with and without the patch: the loss and every gradient, and what really ran."""

import copy
import re
import traceback
import warnings
import zlib
from typing import NamedTuple

import torch

import liger_kernels
from liger_kernels.patching.head.call import FUSED
from liger_kernels.patching.instance import patch_with
from liger_kernels.patching.subclass import swap_of
from liger_kernels.patching.switches import Switches

from ..patching.models import assert_same_gradients, with_lora
from .batches import batch, has_image
from .results import CANNOT_TRAIN, CRASHED, NOT_SHRUNK, RIGHT, WITH_LORA, WRONG, Result
from .tiny import build

#: Of a gradient's size, in fp32. That of the loss is a tenth of it.
TOLERANCE = 1e-3
#: Ends the reason of an op that was reached, on a device or in a run without kernels.
_FORMULA = "a tensor on cpu takes PyTorch's formula"


class Step(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor | None
    gradients: dict[str, torch.Tensor]


class Differs(Exception):
    pass


def _step(model, inputs):
    """Some models draw random numbers or change their inputs."""
    torch.manual_seed(0)
    model.zero_grad()
    output = model(**copy.deepcopy(inputs))
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(output.loss.detach(), getattr(output, "logits", None), gradients)


def _plain_step(model, inputs):
    """On a copy, since a step may change a model's state."""
    step = _step(copy.deepcopy(model), inputs)
    if not all(tensor.isfinite().all() for tensor in (step.loss, *step.gradients.values())):
        raise ValueError("its loss or a gradient is not finite")
    return step


def _compare(name, got, want):
    zeros = {key: torch.zeros_like(value) for key, value in (got.gradients | want.gradients).items()}  # None is as good
    try:
        torch.testing.assert_close(got.loss, want.loss, rtol=TOLERANCE / 10, atol=0)
        assert_same_gradients(zeros | got.gradients, zeros | want.gradients, TOLERANCE)
        if got.logits is not None:
            torch.testing.assert_close(got.logits + 0, want.logits, rtol=TOLERANCE, atol=TOLERANCE)
    except AssertionError as error:
        raise Differs(f"{name}: {_first_words(error)}") from error


def _first_words(error):
    return " ".join(str(error).split())[:160]


def _library(error):
    named = re.search(r"requires the (\S+) library", str(error))
    return named[1] if named else error.name


def _described(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}: {_first_words(error)}"


def _what_ran(model):
    """The parts, and the reason why the loss is not among them."""
    report = liger_kernels.last_step(model)
    ran = report.ran + [part for part in report.not_run if part.reason == _FORMULA]
    reasons = (part.reason for part in report.not_run if part.kernel == FUSED)
    return ran, "" if any(part.kernel == FUSED for part in ran) else next(reasons, "it has no head")


def _patched_step(result, name, plain, inputs, want):
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours)
    got = _step(ours, inputs)
    _compare(name, got, want)
    parts, why_loss_stays = _what_ran(ours)
    result.steps.append(name)
    if name != "LoRA":  # PEFT may put an adapter on the head
        if why_loss_stays and got.logits is None and want.logits is not None:
            raise Differs(f"{name}: there are no logits, though {why_loss_stays}")
        result.why_loss_stays = result.why_loss_stays or why_loss_stays
    for part in parts:
        swap = swap_of(ours.get_submodule(part.name))
        key = WITH_LORA if name == "LoRA" else "" if swap is None else swap.saved_as
        result.ran[key] = sorted({*result.ran.get(key, ()), part.kernel})


def _deferred_step(result, plain, inputs, want):
    ours = copy.deepcopy(plain)
    patch_with(ours, Switches(by_use_kernels=True))
    got = _step(ours, inputs)
    if got.logits is None and want.logits is not None:
        raise Differs("use_kernels: there are no logits")
    _compare("use_kernels", got, want)
    result.steps.append("use_kernels")
    result.is_deferred = not _what_ran(ours)[1]


def _if_it_trains(make_model, inputs):
    """A plain model and its step, or None where that has no such step."""
    try:
        model = make_model()
        return model, inputs, _plain_step(model, inputs)
    except Exception:
        return None


def _compared(model_type, kind, device, lora):
    try:
        plain = build(model_type, kind, experts=None)
    except ImportError as error:
        return Result(model_type, kind, NOT_SHRUNK, f"it needs a library that is not installed: {_library(error)}")
    except Exception as error:
        return Result(model_type, kind, NOT_SHRUNK, _described(error))
    try:
        whole, padded = batch(plain, device, padded=False), batch(plain, device)
        plain.to(device)
        want = _plain_step(plain, whole)
    except Exception as error:
        return Result(model_type, kind, CANNOT_TRAIN, _described(error))

    # A router's loss reads every position, so that it is left out where the padding is to be skipped.
    has_router_loss = getattr(plain.config.get_text_config(), "output_router_logits", False)
    as_trainer = padded | {"num_items_in_batch": torch.tensor(7, device=device)}
    steps = {
        "whole rows": (plain, whole, want),
        "padded": _if_it_trains(
            lambda: plain, as_trainer | ({"output_router_logits": False} if has_router_loss else {})
        )
        or _if_it_trains(lambda: plain, padded),
        "LoRA": _if_it_trains(lambda: with_lora(copy.deepcopy(plain)), padded) if lora else None,
    }
    result = Result(model_type, kind, RIGHT, has_image=has_image(whole))
    try:
        for name, step in steps.items():
            if step is not None:
                _patched_step(result, name, *step)
        _deferred_step(result, plain, whole, want)
    except Differs as error:
        result.verdict, result.detail = WRONG, str(error)
    except Exception as error:
        result.verdict, result.detail = CRASHED, _described(error)
    return result


def compare(model_type, kind, device, *, lora=False):
    torch.manual_seed(zlib.crc32(model_type.encode()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _compared(model_type, kind, device, lora)
