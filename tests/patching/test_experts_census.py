"""Every class behind transformers' experts interface, by itself, against its own forward."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

import liger_kernels

from ..oracle import randn, recording

#: Their gate is called as it is, inside our routing: it branches and clamps after the activation, or caps softly.
OWN_GATE = {"BailingHybridExperts", "Step3p7Experts", "Inkling2Experts", "Inkling2LoopExperts"}


def classes():
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", path.read_text("utf-8"), re.MULTILINE):
            yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


class Config:
    """Answers whatever a class of experts asks, by the end of the name."""

    _experts_implementation = "grouped_mm"

    def __getattr__(self, name):
        answers = {
            "(hidden_act|activation|activation_function)": "relu2" if name == "mlp_hidden_act" else "silu",
            "experts": 4,
            "(intermediate_size|ffn_hidden_size)": 8,
            "(hidden_size|latent_size)": 16,
            "(limit|softcap)": 0.75,
            "limits": [0.75],
            "limit_after_act": True,
            "alpha": 1.702,
            "eps": 1e-5,
        }
        for ending, answer in answers.items():
            if re.search(f"{ending}$", name):
                return answer
        raise AttributeError(name)


@pytest.mark.slow
@pytest.mark.parametrize(("home", "name"), list(classes()))
def test_it_is_fused_and_right(device, home, name):
    cls = getattr(importlib.import_module(home), name)
    plain = cls(Config(), 0) if "layer_idx" in inspect.signature(cls).parameters else cls(Config())
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ours = copy.deepcopy(plain.to(device))
    note = liger_kernels.patch(ours).swapped[""]
    assert note.startswith("glu, routing alone" if name in OWN_GATE else "glu, with routing"), note

    x, shares, choices = (
        randn(3, 16, device=device),
        randn(3, 2, device=device),
        torch.randint(4, (3, 2), device=device),
    )

    def results(module):
        y = module(x, choices, shares)
        return y, *torch.autograd.grad(y, (x, shares, *module.parameters()), y.detach().cos())

    with recording() as launches:
        got = results(ours)
    assert "expert_gate_kernel" in launches and "place_choices_kernel" in launches
    torch.testing.assert_close(got, results(plain), rtol=1e-4, atol=1e-4)
