"""Whole training steps: forward, backward and fused AdamW, with weights and optimizer states in bf16."""

import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .case import COMPILED, EAGER, LIGER, OURS, Case, Result, Settings
from .models import BOTH, HUB, LOADED, PROFILED, ask, available, built, dismiss, in_turns
from .timing import free_memory, kernels_us, wall_us

BATCH, LENGTH, STEPS = 4, 2048, 3
IMAGE_SIDE = 32  # patches, which makes 448 pixels and 256 tokens
GRAIN = 256  # of the search for the longest sequence
#: The names of the kernels of matmuls, attention and the optimizer.
FLOOR = re.compile(r"gemm|nvjet|cutlass|cublas|Cijk|cudnn|flash|fmha|attn|FusedAdam|FusedOptimizer", re.IGNORECASE)


def _batch(config: Any, rows: int, length: int, s: Settings) -> dict[str, Any]:
    ids = torch.randint(4, config.get_text_config().vocab_size, (rows, length), device=s.device)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    if hasattr(config, "vision_config"):  # an image in each row
        side = s.size(IMAGE_SIDE)
        ids[:, 1 : 1 + side**2 // 4] = config.image_token_id
        marks = ids == config.image_token_id
        batch["pixel_values"] = torch.randn(rows * side**2, 1176, dtype=torch.bfloat16, device=s.device)
        batch["image_grid_thw"] = torch.tensor([[1, side, side]] * rows, device=s.device)
        batch |= {"mm_token_type_ids": marks.long(), "labels": ids.masked_fill(marks, -100)}
    return batch


@contextmanager
def _trainer(name: str, model: str, s: Settings) -> Iterator[Callable[..., Callable[[], None]]]:
    """Gives a function from a batch's shape to a step. Afterwards only the weights stay on the card."""
    net = built(name, model, s).train()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5, fused=True)

    def step(batch: dict[str, Any]) -> None:
        optimizer.zero_grad()
        net(**batch).loss.backward()
        optimizer.step()

    try:
        yield lambda rows=BATCH, length=LENGTH: partial(step, _batch(net.config, s.size(rows), s.size(length), s))
    finally:
        optimizer.zero_grad()
        optimizer.state.clear()
        free_memory(s.device)


def _build(name: str, model: str, s: Settings) -> None:
    built(name, model, s)


def _warm_up(name: str, model: str, s: Settings) -> None:
    with _trainer(name, model, s) as steps:
        steps()()


def _round(name: str, model: str, s: Settings) -> tuple[float, int | None]:
    backend = None if s.device.type == "cpu" else getattr(torch, s.device.type)
    with _trainer(name, model, s) as steps:
        step, count = steps(), 1 if s.small else STEPS
        if backend:
            step()  # makes the optimizer's states
            step()  # fills the allocator's pool
            backend.reset_peak_memory_stats(s.device)
        us = wall_us(lambda: [step() for _ in range(count)], s.device, seconds=0) / count
        return us, backend and backend.max_memory_allocated(s.device)


def _profile(name: str, model: str, s: Settings) -> dict[str, float]:
    with _trainer(name, model, s) as steps:
        step = steps()
        step()
        step()
        kernels = kernels_us(step, s.device, STEPS)
    dismiss(name, s)
    return kernels


def training_step(model: str, names: tuple[str, ...], s: Settings, *, with_floor: bool = True) -> Result:
    everyone = available(s, *names)
    ready = list(ask(everyone, _build, model, s))
    groups = [[name for name in ready if name in (COMPILED, BOTH)]]  # compiling takes the longest
    groups += [[name] for name in ready if name not in groups[0]]
    warm = [name for group in groups for name in ask(group, _warm_up, model, s)]
    rounds = in_turns([name for name in ready if name in warm], _round, model, s)
    ask(everyone, dismiss, s)
    kernels = ask([PROFILED], _profile, model, s).get(PROFILED, {}) if with_floor and s.device.type == "cuda" else {}
    return Result(
        {name: statistics.median(us for us, _ in each) for name, each in rounds.items()},
        sum(us for kernel, us in kernels.items() if FLOOR.search(kernel)) or None,
        {name: each[-1][1] for name, each in rounds.items()},
        kernels_us=kernels,
    )


def _compilations(name: str, model: str, s: Settings) -> int:
    import triton

    compiled: list[Any] = []
    with _trainer(name, model, s) as steps:
        for number, length in enumerate((2048, 777, 1234, 1001, 512, 1999, 360, 65, 1530)[: 4 if s.small else None]):
            if number == 3:
                triton.knobs.runtime.jit_post_compile_hook = lambda **facts: compiled.append(facts["key"])
            steps(BATCH, length)()
    triton.knobs.runtime.jit_post_compile_hook = None
    dismiss(name, s)
    return len(compiled)


def changing_lengths(model: str, s: Settings) -> Result:
    return Result({}, values=ask(available(s, OURS, LIGER), _compilations, model, s))


def _longest(name: str, model: str, s: Settings) -> int:
    with _trainer(name, model, s) as steps:

        def fits(length: int) -> bool:
            try:
                steps(1, length)()
                return True
            except torch.OutOfMemoryError:
                return False
            finally:
                free_memory(s.device)

        low, high = 0, LENGTH
        fits(GRAIN)  # makes the optimizer's states
        while fits(high):
            if s.small:
                return s.size(high)
            low, high = high, 2 * high
        while high - low > GRAIN:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def longest_sequence(model: str, s: Settings) -> Result:
    values: dict[str, float] = {}
    for name in available(s, OURS, EAGER, COMPILED, LIGER):
        values |= ask([name], _longest, model, s)
        ask([name], dismiss, s)
    return Result({}, values=values)


PLAIN, ROUTES = (OURS, EAGER, LIGER), (OURS, LOADED, HUB)
DENSE = "Qwen3-0.6B", "Llama-3.2-1B", "Llama-3-8B, 8 layers"
CASES = [
    *(Case("step", model, partial(training_step, model, (OURS, EAGER, COMPILED, LIGER, BOTH))) for model in DENSE),
    *(Case("routes", model, partial(training_step, model, ROUTES, with_floor=False)) for model in DENSE),
    *(
        Case("step", model, partial(training_step, model, PLAIN))
        for model in ("Qwen3-30B-A3B, 4 layers", "Qwen2.5-VL-3B, 8 + 8 layers")
    ),
    Case("lengths", "Qwen3-0.6B", partial(changing_lengths, "Qwen3-0.6B")),
    Case("longest", "Llama-3-8B", partial(longest_sequence, "Llama-3-8B")),
]
