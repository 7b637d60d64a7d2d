"""Every op has the same files, and another backend can stand behind its passes."""

from pathlib import Path

import pytest
import torch

import liger_kernels as lk
from liger_kernels import _runtime
from liger_kernels.ops.glu import passes, reference

from ..oracle import randn
from ..patching.models import assert_same_step, batch, pair


def test_every_op_has_the_same_files():
    folders = [path.parent for path in Path(lk.ops.__file__).parent.glob("[a-z]*/__init__.py")]
    assert len(folders) > 10
    for folder in folders:
        has_own_kernels = folder.name != "lm_head"
        expected = {"reference", "passes", "op"} | ({"kernels"} if has_own_kernels else set())
        assert expected <= {file.stem for file in folder.glob("*.py")}, folder.name


@pytest.fixture
def backend():
    """PyTorch behind `glu`'s forward, for SiLU alone. Gives the activations that it was asked for."""
    asked = []

    def forward(gate, up, activation, packed, limit=None):
        asked.append(activation)
        return reference.reference(gate, up, activation, packed=packed) if activation == "silu" else NotImplemented

    _runtime.add_backend(passes.forward, forward)
    yield asked
    _runtime.remove_backend(passes.forward, forward)


def test_a_backend_takes_the_calls_that_it_wants(device, launches, backend):
    x = randn(3, 8, device=device)
    torch.testing.assert_close(lk.swiglu(x, x), x * x * x.sigmoid())
    assert not launches
    lk.geglu(x, x)
    assert (backend, launches) == (["silu", "gelu_tanh"], ["glu_kernel"])


def test_a_fused_node_gets_the_backend_unchanged(device, launches, backend):
    plain, ours = pair("llama", device)
    assert_same_step(ours, plain, batch(device=device))
    assert backend == ["silu"] and launches.count("glu_kernel") == 1  # the backward's


@pytest.mark.slow
def test_compiled_code_gets_the_backend(device, launches, backend):
    x = randn(3, 8, device=device, grad=False)
    torch.testing.assert_close(torch.compile(lk.swiglu, fullgraph=True, backend="aot_eager")(x), lk.swiglu(x))
    assert backend == ["silu"] * 2 and not launches
