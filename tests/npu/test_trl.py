"""TRL's trainers on the stand-in, with `use_kernels=True`: the CPU's figures, and no costly op beyond TRL's own."""

import importlib
from pathlib import Path

import pytest
import torch

import liger_kernels

from ..compat.harness import packages
from ..patching.models import outcome
from .costs import added, costly_ops


@pytest.fixture
def trainers(monkeypatch, tmp_path):
    """What the programs of tests/compat share. It keeps its model in the working directory."""
    for folder in *packages("trl-1.20", "datasets"), Path(__file__).parents[1] / "compat" / "programs":
        monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module("trl_trainers")
    module.save_model()
    return module


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_log_probabilities(trainers, name):
    method = getattr(trainers, name)

    def run(train, device, *, use_kernels=False):
        options = {"model_init_kwargs": {"use_kernels": use_kernels, "device_map": device}, "use_cpu": device == "cpu"}
        trainer = trainers.build(method, options=options)
        assert trainer.model.device.type == device
        with costly_ops() as costly:
            figures = train(method, trainer)
        return trainer.model, figures, costly

    _, exact, _ = run(trainers.train, "cpu")
    _, _, theirs = run(trainers.train, "npu")
    liger_kernels.register_layers()
    model, figures, ours = run(trainers.train_on_ours, "npu", use_kernels=True)
    torch.testing.assert_close(figures, exact, rtol=1e-4, atol=1e-5, check_device=False)
    assert outcome(model, "norm + projections") == "ran"
    assert not added(ours, theirs)
