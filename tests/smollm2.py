"""The real model that the examples load by default, and a few tokens to train it on."""

from collections import Counter
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from transformers import AutoModelForCausalLM, AutoTokenizer

from .hub.harness import unavailable

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
NORMS, BLOCKS = 61, 30


def download():
    """The model's directory in the cache. With no Hub and no copy the test is unavailable; a refusal is an error."""
    try:
        paths = [hf_hub_download(SMOLLM2, name) for name in FILES]
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):
            raise
        unavailable(f"{SMOLLM2} cannot be downloaded")
    return Path(paths[0]).parent


def load(directory, device, **options):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, device_map=device, **options).train()


def batch(directory, device):
    """Each token costs the interpreter more than a second."""
    tokens = AutoTokenizer.from_pretrained(directory)("Paris is in France", return_tensors="pt").input_ids.to(device)
    return {"input_ids": tokens, "labels": tokens}


def gradients_of(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def exact_step(plain, inputs):
    """The plain model's loss and gradients, with the softmax in fp64.

    On a CPU, torch's fp32 softmax over 49,152 logits is itself off by more than the tolerance on a gradient.
    """
    tokens = inputs["input_ids"]
    loss = torch.nn.functional.cross_entropy(plain(tokens).logits[0, :-1].cpu().double(), tokens[0, 1:].cpu())
    loss.backward()
    return loss.item(), gradients_of(plain)


def assert_every_kernel_ran(launches):
    """In one training step. RoPE and the gated activation each have one kernel for both directions."""
    counts = Counter(launches)
    assert counts["norm_forward_kernel"] == counts["norm_backward_kernel"] == NORMS, counts
    assert counts["rope_kernel"] == counts["glu_kernel"] == 2 * BLOCKS, counts
    assert counts["token_kernel"] >= 1, counts
