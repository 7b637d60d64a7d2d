"""A program for one rank of tests/ranks.py, with the checks of three files: to import their libraries takes longest."""

from ..ranks import as_one_rank
from . import heads, megatron_gpt, parallel_models

if __name__ == "__main__":
    as_one_rank(vars(heads) | vars(parallel_models) | vars(megatron_gpt))
