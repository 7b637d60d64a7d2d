"""examples/trl_finetune.py, on its default model and a Hub build."""

import json
import re

import pytest
import torch

from .. import smollm2
from ..hub.harness import PROGRAMS, ROOT, build_project, python
from ..smollm2 import BLOCKS, NORMS
from .harness import packages

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "trl_finetune.py"
#: The second step's loss is the first that depends on the gradients.
STEPS = 2
#: TRL trains under bf16 autocast.
TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.exhaustive  # test_trainers.py and test_readme.py take the same way in
def test_it_runs_our_kernels_and_gives_the_plain_runs_losses(tmp_path):
    path = packages("trl-1.20", "datasets")
    smollm2.download()
    arguments = ("--build", build_project(ROOT, tmp_path / "build"), "--steps", STEPS)
    output = python(PROGRAMS / "demo.py", EXAMPLE, *arguments, path=path, cwd=tmp_path, OMP_NUM_THREADS=1)

    rows = re.findall(r"^ +\d+ +(\S+) +(\S+) +(\S+) +(\S+)$", output, re.MULTILINE)
    assert len(rows) == STEPS, output
    plain_losses, losses, plain_norms, norms = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    assert losses == pytest.approx(plain_losses, rel=TOLERANCE)
    assert norms[0] == pytest.approx(plain_norms[0], rel=TOLERANCE)  # Only the first is taken at the same weights.

    launches = json.loads(re.search(r"^launches: (.*)", output, re.MULTILINE)[1])
    for op, count in {"norm": NORMS, "rope": BLOCKS, "glu": BLOCKS}.items():
        assert launches[f"{op} forward"] == STEPS * count, launches
        assert launches[f"{op} backward"] >= STEPS * count, launches
    for phase in ("forward", "backward"):
        assert launches[f"token_stats {phase}"] >= STEPS, launches

    assert "The last training step:" in output
    for count, part in ((1, "ForCausalLM: log_probs"), (NORMS, "RMSNorm: rms_norm"), (BLOCKS, "MLP: glu")):
        assert f"\nran     {count:4} x Llama{part}\n" in output


@pytest.mark.parametrize(("flag", "value"), [("--steps", 0), ("--build", "nowhere")])
def test_a_bad_flag_is_an_error(flag, value, tmp_path):
    output = python(EXAMPLE, flag, value, path=packages("trl-1.20", "datasets"), cwd=tmp_path, fails=True)
    assert f"error: {flag}" in output
