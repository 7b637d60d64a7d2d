"""Real architectures with random weights, and a process for each contender, since some change transformers for all."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

import torch

import liger_kernels

from .case import COMPILED, LIGER, OURS, Settings, peer
from .timing import free_memory, shuffled

BOTH, HUB, LOADED = "liger_kernels, compiled", "use_kernels=True", "from_pretrained, patch"
PROFILED = "liger_kernels, profiled"  # a process launches more slowly ever after it has run the profiler
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"


def _text(*sizes: int, tied: bool = False, **rest: Any) -> dict[str, Any]:
    return dict(zip(_SIZES.split(), sizes, strict=True), tie_word_embeddings=tied, **rest)


MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-0.6B": ("qwen3", _text(151936, 1024, 3072, 28, 16, 8, 128, tied=True)),
    "Llama-3.2-1B": ("llama", _text(128256, 2048, 8192, 16, 32, 8, 64, tied=True)),
    "Llama-3-8B, 8 layers": ("llama", _text(128256, 4096, 14336, 8, 32, 8, 128)),
    "Llama-3-8B": ("llama", _text(128256, 4096, 14336, 32, 32, 8, 128)),
    "Qwen3-30B-A3B, 4 layers": (
        "qwen3_moe",
        _text(151936, 2048, 6144, 4, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    ),
    "Qwen2.5-VL-3B, 8 + 8 layers": ("qwen2_5_vl", _text(151936, 2048, 11008, 8, 16, 2, 128, tied=True)),
}
_TOY = _text(64, 32, 16, 1, 2, 1, 16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)


def _config(model: str, s: Settings) -> Any:
    from transformers import AutoConfig

    kind, sizes = MODELS[model]
    if s.small:
        sizes = {name: _TOY[name] for name in sizes}
    if kind != "qwen2_5_vl":
        return AutoConfig.for_model(kind, **sizes)
    eighth = sizes["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [eighth, 3 * eighth // 2, 3 * eighth // 2]}
    tower = {"depth": 8, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "fullatt_block_indexes": [7]}
    if s.small:
        tower |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    return AutoConfig.for_model(
        kind,
        text_config=sizes | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": sizes["hidden_size"]},
        image_token_id=3,
        tie_word_embeddings=True,
    )


@cache
def built(name: str, model: str, s: Settings) -> Any:
    """The model as that contender runs it."""
    import transformers

    config, auto = _config(model, s), transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        auto = transformers.AutoModelForImageTextToText
    if name == LIGER:
        getattr(peer("liger_kernel.transformers", s), f"apply_liger_kernel_to_{config.model_type}")()
    torch.manual_seed(0)
    with s.device:
        net = auto.from_config(config, dtype=torch.bfloat16)
    if name in (HUB, LOADED):
        liger_kernels.register_layers(hooks_only=name == LOADED)  # so `patch` finds norms that are already mapped
        transformers.logging.disable_progress_bar()
        with tempfile.TemporaryDirectory() as folder:
            net.save_pretrained(folder)
            net = auto.from_pretrained(folder, dtype=torch.bfloat16, device_map=s.device, use_kernels=True)
    if name in (OURS, BOTH, PROFILED, LOADED):
        liger_kernels.patch(net)
    if name in (COMPILED, BOTH):
        for module in (*net.model.layers, net.model.norm):
            module.compile(fullgraph=True)
    if name == COMPILED:
        net.loss_function = torch.compile(net.loss_function, fullgraph=True)
    return net


def dismiss(name: str, s: Settings) -> None:
    """Drops this process's models."""
    built.cache_clear()
    torch.compiler.reset()
    free_memory(s.device)


@cache
def _process(name: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def ask(names: Iterable[str], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """`function(name, *arguments)` in these contenders' processes at once. A peer that fails is left out."""
    futures, answers = {name: _process(name).submit(function, name, *arguments) for name in names}, {}
    for name, future in futures.items():
        try:
            answers[name] = future.result()
        except Exception as error:
            if name == OURS:
                raise
            print(f"\n  leaving out {name}: {error!r:.300}", file=sys.stderr)
    return answers


def in_turns(names: Iterable[str], function: Callable[..., Any], model: str, s: Settings) -> dict[str, list[Any]]:
    """`function(name, model, s)` for each round, one contender at a time."""
    answers: dict[str, list[Any]] = {name: [] for name in names}
    for turn in range(s.rounds):
        for name in shuffled(list(answers), turn):
            if answer := ask([name], function, model, s):
                answers[name].append(answer[name])
            else:
                del answers[name]
    return answers


def available(s: Settings, *names: str) -> list[str]:
    absent = [] if peer("liger_kernel.transformers", s) else [LIGER]
    return [name for name in names if name not in absent and not (s.small and name in (COMPILED, BOTH))]
