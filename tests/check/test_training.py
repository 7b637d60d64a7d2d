"""The check's training. test_check.py runs it whole, as a user does."""

import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import liger_kernels as lk
from liger_kernels._check import measure, report, training, worker
from liger_kernels._check.training import Run

FALLING = [5.0, 4.5, 4.0, 3.5, 3.0, 2.5]


def failed_with(monkeypatch, device, patch):
    monkeypatch.setattr(training, "patch", patch)
    result = training.compare(device)
    assert "The training FAILED" in report.summary([result], device)
    return result


def test_a_wrong_gradient_shows_in_the_later_losses(monkeypatch, device):
    def patch(model):
        lk.patch(model)
        model.model.layers[0].mlp.down_proj.weight.register_hook(torch.neg)

    failures = failed_with(monkeypatch, device, patch).failures
    assert failures[-1].startswith(f"step {training.STEPS}: the loss is")
    assert not failures[0].startswith("step 1")


def test_equal_losses_without_our_kernels_fail(monkeypatch, device):
    result = failed_with(monkeypatch, device, lambda model: None)
    assert result.runs["patched"].losses == pytest.approx(result.runs["plain"].losses, rel=1e-3)
    (failure,) = result.failures
    assert "no Triton kernel ran" in failure


def test_a_part_that_does_not_run_is_named(monkeypatch, device):
    (failure,) = failed_with(monkeypatch, device, partial(lk.patch, rms_norm=False)).failures
    assert "not every part ran" in failure and "RMSNorm" in failure


def test_an_error_names_its_run_and_keeps_the_other(monkeypatch, device):
    result = failed_with(monkeypatch, device, lambda model: 1 / 0)
    assert list(result.runs) == ["plain"]
    (section,) = report.details([result])
    assert section.startswith("## training") and "patched: Traceback" in section and "ZeroDivisionError" in section


@pytest.mark.parametrize(
    ("plain", "patched", "expected"),
    [
        (FALLING, [loss + 0.03 for loss in FALLING], []),
        (FALLING, [5.05, *FALLING[1:]], ["step 1"]),
        (FALLING, [*FALLING[:-1], math.nan], ["step 6"]),
        ([5.0] * 6, [5.0] * 6, ["the plain model does not learn"]),
        ([math.nan] * 6, [math.nan] * 6, ["the plain model does not learn"]),
    ],
)
def test_losses_are_compared(plain, patched, expected):
    failures = training.loss_failures(plain=Run(plain, None), patched=Run(patched, None))
    assert [failure.partition(":")[0] for failure in failures] == expected


def test_without_transformers_it_says_so(monkeypatch, device):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = training.compare(device)
    assert (result.failures, report.verdict(result)) == ([], "skipped")
    assert report.summary([result], device) == "The training was skipped: transformers is not installed."


def test_with_transformers_4_it_says_so(monkeypatch, device):
    monkeypatch.setattr(training, "version_of", lambda name: "4.57.6")
    assert training.compare(device).skipped_because == "it needs transformers 5, not 4.57.6"


def test_a_training_that_dies_fails_the_check_and_keeps_the_ops(run, monkeypatch, tmp_path):
    died = measure.Result("training", failures=["the process died with exit code -9"])
    monkeypatch.setattr(worker, "results", lambda *_, tune: iter([measure.Result("rope"), died]))
    assert run("rope", "training") == 1
    written = (tmp_path / "liger_kernels_check.md").read_text()
    assert all(words in written for words in ("1 of 1 passed", "The training FAILED", "## training", "exit code -9"))


def test_time_and_memory_are_the_card_s(monkeypatch):
    """On CPU tensors, and an "npu" whose clock moves only while the host waits for it."""
    waits, events, npu = iter([9.0, 1.0, 0.002, 0.003, 0.005, 0.5]), [], SimpleNamespace(type="npu")
    card = SimpleNamespace(
        now=0.0,
        synchronize=lambda device: setattr(card, "now", card.now + next(waits)),
        reset_peak_memory_stats=lambda device: events.append(("reset", card.now)),
        max_memory_allocated=lambda device: 3 * 2**20,
    )
    monkeypatch.setattr(torch, "npu", card, raising=False)
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=lambda: card.now))
    recipe = training.recipe_for(torch.device("cpu"))
    run = training.train(training._model(recipe), recipe, npu)
    assert events == [("reset", 0.0)]
    text = " ".join(report.summary([training.TrainingResult("training", runs={"plain": run})], npu).split())
    assert "| ms for a step | 4.0 |" in text and "| peak MiB | 3 |" in text
