"""Full fine-tunes on unpadded batches, with weights and optimizer states in bf16."""

from functools import partial
from typing import Any

import torch

from .batches import full_rows
from .case import BOTH, COMPILED, EAGER, HUB, LIGER, LOADED, OURS, REPLAYED, Case, Result, Settings
from .models import available, dismiss
from .processes import ask
from .recipe import Recipe
from .steps import Workload, trainer_of, training_step
from .timing import free_memory

BATCH, LENGTH = 4, 2048
GRAIN = 256  # of the search for the longest sequence


def _compilations(name: str, model: str, s: Settings) -> int:
    import triton

    compiled: list[Any] = []
    with trainer_of(name, Recipe(model), s) as trainer:
        for number, length in enumerate((2048, 777, 1234, 1001, 512, 1999, 360, 65, 1530)[: 4 if s.small else None]):
            if number == 3:
                triton.knobs.runtime.jit_post_compile_hook = lambda **facts: compiled.append(facts["key"])
            trainer.train([full_rows(trainer.net.config, BATCH, length, s)])
    triton.knobs.runtime.jit_post_compile_hook = None
    dismiss(name, s)
    return len(compiled)


def changing_lengths(model: str, s: Settings) -> Result:
    return Result({}, values=ask(available(s, OURS, LIGER), _compilations, model, s))


def _longest(name: str, model: str, s: Settings) -> int:
    with trainer_of(name, Recipe(model), s) as trainer:

        def fits(length: int) -> bool:
            try:
                trainer.train([full_rows(trainer.net.config, 1, length, s)])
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


def _step_case(suite: str, model: str, names: tuple[str, ...], *, with_floor: bool = True) -> Case:
    work = Workload(Recipe(model), BATCH, LENGTH)
    return Case(suite, model, partial(training_step, work, names, with_floor=with_floor))


PLAIN, ROUTES = (OURS, EAGER, LIGER), (OURS, LOADED, HUB)
DENSE = "Qwen3-0.6B", "Llama-3.2-1B", "Llama-3-8B, 8 layers"
RECENT = (
    "Qwen3-30B-A3B, 4 layers",
    "gpt-oss-20b, 2 layers",
    "Qwen3.5-2B, 12 layers",
    "Gemma 4, 12 layers",
    "DeepSeek-V3, 2 layers, 16 experts",
)
CASES = [
    *(_step_case("step", model, (OURS, EAGER, COMPILED, LIGER, BOTH, REPLAYED)) for model in DENSE),
    *(_step_case("routes", model, ROUTES, with_floor=False) for model in DENSE),
    *(_step_case("step", model, (*PLAIN, COMPILED)) for model in RECENT),
    _step_case("step", "Qwen2.5-VL-3B, 8 + 8 layers", PLAIN),
    Case("lengths", "Qwen3-0.6B", partial(changing_lengths, "Qwen3-0.6B")),
    Case("longest", "Llama-3-8B", partial(longest_sequence, "Llama-3-8B")),
]
