"""The sweep. Outside a training step, a slow path is allowed where `slow_because` says why."""

from . import divergences, norms, policies, rows
from .step import TRAINING_STEP

CASES = [*TRAINING_STEP, *norms.CASES, *rows.CASES, *divergences.CASES, *policies.CASES]
