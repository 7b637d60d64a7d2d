"""The workers import this file, so it imports nothing that is slow."""

import os
import time
from pathlib import Path

from .results import CAUSAL, CRASHED, RIGHT, Result
from .workers import Limits, results_of


def misbehave(model_type, kind, options):
    if model_type == "dies":
        os._exit(3)
    held = b"x" * 2**28 if model_type == "eats" else b""
    if model_type == "hangs" or held:
        time.sleep(600)
    return Result(model_type, kind, RIGHT)


def outcomes(names, limits):
    found = results_of([(name, CAUSAL) for name in names], misbehave, None, jobs=2, limits=limits)
    return {result.model_type: (result.verdict, result.detail) for result in found}


def test_a_type_that_dies_or_eats_memory_costs_only_its_own_result():
    want = {"first": (RIGHT, ""), "dies": (CRASHED, "its process ended with 3"), "last": (RIGHT, "")}
    if Path("/proc/self/status").exists():
        want["eats"] = (CRASHED, "it took more than 0.2 GB")
    assert outcomes(want, Limits(seconds=60, gigabytes=0.2)) == want


def test_a_type_that_hangs_is_stopped():
    assert outcomes(["hangs"], Limits(seconds=0.5)) == {"hangs": (CRASHED, "it took more than 0.5 s")}
