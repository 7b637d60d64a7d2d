"""Specs for the check, of which each op but the last fails in its own way."""

import os
import signal
import subprocess
import time

import torch

from liger_kernels._check.specs import SPECS as REAL

GOOD = next(op for op in REAL if op.name == "swiglu")


def raises(*inputs):
    raise subprocess.CalledProcessError(1, "compiler", stderr=b"ub overflow")


def wrong_gradient(gate, up):
    return GOOD.ours(gate, up + (up - up.detach()) / 8)


def one_nan(*inputs):
    y = GOOD.ours(*inputs)
    return y.flatten().index_fill(0, torch.tensor([5], device=y.device), torch.nan).view_as(y)


FAULTS = {
    "raises": raises,
    "wrong_value": lambda *inputs: GOOD.ours(*inputs) * 1.05,
    "wrong_gradient": wrong_gradient,
    "wrong_dtype": lambda *inputs: GOOD.ours(*inputs).float(),
    "one_nan": one_nan,
    "no_kernel": GOOD.eager,
    "dies": lambda *inputs: os.kill(os.getpid(), signal.SIGKILL),
    "hangs": lambda *inputs: time.sleep(600),
}
SPECS = [*(GOOD._replace(name=name, ours=ours) for name, ours in FAULTS.items()), GOOD]
