"""A training step of SmolLM2-135M by each route that no example takes. The examples take `use_kernels=True`."""

from collections import Counter

import pytest
from kernels import LocalLayerRepository, Mode, get_local_kernel, kernelize, register_kernel_mapping

import liger_kernels

from .. import smollm2
from ..compat.conftest import site, wheel  # noqa: F401
from ..compat.harness import run
from ..hub.harness import ROOT, build_project
from ..hub.programs import watch
from ..patching.models import assert_same_gradients, assert_same_step, step
from ..smollm2 import BLOCKS, NORMS
from .stock import StockRMSNorm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory():
    return smollm2.download()


def test_from_pretrained_then_patch(directory, device, launches):
    inputs = smollm2.batch(directory, device)
    plain_loss, plain_gradients = smollm2.exact_step(smollm2.load(directory, device, use_kernels=False), inputs)
    assert not launches

    model = smollm2.load(directory, device, use_kernels=True)
    assert model.model.norm.forward.__func__ is StockRMSNorm.forward
    liger_kernels.patch(model)
    output, gradients = step(model.eval().train(), inputs)

    smollm2.assert_every_kernel_ran(launches)
    assert not liger_kernels.last_step(model).not_run
    assert output.loss.item() == pytest.approx(plain_loss, rel=1e-5)
    assert_same_gradients(gradients, plain_gradients)


def test_kernelize_with_a_mapping_to_a_build(directory, device, tmp_path):
    build = build_project(ROOT, tmp_path / "build")
    layers = {"RMSNorm": "LigerRMSNorm", "rotary_pos_emb": "liger_rotary_pos_emb_layer"}
    plain, model = (smollm2.load(directory, device, use_kernels=False) for _ in range(2))
    for hook, layer in layers.items():
        register_kernel_mapping({hook: {device.type: LocalLayerRepository(build, layer_name=layer)}})
    kernelize(model, mode=Mode.TRAINING)

    with watch.launches(get_local_kernel(build)) as record:
        assert_same_step(model, plain, smollm2.batch(directory, device))

    counts = Counter(record)
    assert counts["norm", "forward"] == NORMS <= counts["norm", "backward"]
    assert counts["rope", "forward"] == BLOCKS == counts["rope", "backward"]


def test_the_trainer_with_use_liger_kernel(directory, site, tmp_path):  # noqa: F811
    run("with_real_weights.py", tmp_path, site, arguments=[directory])
