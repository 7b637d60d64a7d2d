"""The sweep: a case for each op's spec, and further ones for the forms and sizes that compile to other code."""

from . import attention, causal_conv, divergences, experts, heads, norms, policies, shards, streams
from .from_specs import FROM_SPECS
from .step import TRAINING_STEP

CASES = [
    *FROM_SPECS,
    *TRAINING_STEP,
    *norms.CASES,
    *attention.CASES,
    *heads.CASES,
    *divergences.CASES,
    *policies.CASES,
    *shards.CASES,
    *streams.CASES,
    *causal_conv.CASES,
    *experts.CASES,
]
