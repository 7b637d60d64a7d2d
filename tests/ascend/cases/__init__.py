"""The sweep: a case for each op's spec, and further ones for the forms and sizes that compile to other code."""

from . import attention, divergences, experts, norms, policies
from .from_specs import FROM_SPECS
from .step import TRAINING_STEP

CASES = [*FROM_SPECS, *TRAINING_STEP, *norms.CASES, *attention.CASES, *divergences.CASES, *policies.CASES]
CASES += experts.CASES
