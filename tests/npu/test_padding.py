"""Skipped padding in stacks that are not Llama's, on the stand-in NPU."""

import pytest

from ..patching.models import batch_of, build, outcome
from .test_steps import ATTENTION, BF16, PADDED, assert_as_good_as_plain, patched

STACKS = {
    "deepseek_v3": {"first_k_dense_replace": 1},
    "qwen3_5_text": {},
    "gemma4_text": {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2},
}


@pytest.mark.parametrize("name", STACKS)
def test_attention_takes_the_real_tokens(backend, name):
    backend(None)
    ours = patched(plain := build(name, tie_word_embeddings=False, **STACKS[name]).to(BF16))
    assert assert_as_good_as_plain(ours, plain, batch_of(*PADDED, "..xXXX")) >= ATTENTION
    assert outcome(ours, "skip_padding") == "ran"
