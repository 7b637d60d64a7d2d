"""Greedy decoding with Qwen3-0.6B's architecture and random weights, in wall time for each new token."""

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch

from .case import EAGER, LIGER, OURS, Case, Result, Settings, peer
from .timing import wall_us

QWEN3_0_6B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
PROMPT, NEW_TOKENS = 32, 32


@cache
def _generator(name: str, folder: str, s: Settings) -> Callable[[], Any]:
    from transformers import AutoModelForCausalLM

    if name == OURS:
        import liger_kernels

        liger_kernels.register_layers()
    elif name == LIGER:
        peer("liger_kernel.transformers", s).apply_liger_kernel_to_qwen3()
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=s.device, use_kernels=name == OURS
    )
    prompt, tokens = torch.arange(s.size(PROMPT), device=s.device)[None], s.size(NEW_TOKENS)
    return partial(model.generate, prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)


def _us_a_token(name: str, folder: str, s: Settings) -> float:
    return wall_us(_generator(name, folder, s), s.device, seconds=0) / s.size(NEW_TOKENS)


def decode(s: Settings) -> Result:
    """Each contender has a process of its own, since both Liger and kernels 0.16 change transformers for everyone."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    config = Qwen3Config(**{name: s.size(size) for name, size in QWEN3_0_6B.items()}, tie_word_embeddings=True)
    names = [OURS, EAGER, LIGER] if peer("liger_kernel.transformers", s) else [OURS, EAGER]
    with ExitStack() as stack:
        folder, spawn = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("spawn")
        with s.device:
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}

        def ask(name: str) -> Future[float]:
            return pools[name].submit(_us_a_token, name, folder, s)

        for loading in [ask(name) for name in names]:
            loading.result()
        rounds = [{name: ask(name).result() for name in names} for _ in range(1 + s.rounds)][1:]
    return Result({name: statistics.median(times[name] for times in rounds) for name in names})


CASES = [Case("decode", "Qwen3-0.6B", decode)]
