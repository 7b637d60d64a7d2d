"""Times whole training steps: forward, backward and fused AdamW."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

import liger_kernels

from .architectures import MODELS
from .batches import Batch, full_rows, packed, padded_chats
from .case import BOTH, COMPILED, EAGER, OURS, PROFILED, REPLAYED, UNSLOTHS, Measured, Result, Settings, medians
from .models import available, built, dismiss, import_libraries, saved
from .processes import ask, in_turns, retire, tell
from .recipe import Recipe
from .timing import free_memory, kernels_us, wall_us

TIMED_STEPS = 3  # of a workload that has one batch
_MATMULS = "gemm|nvjet|cutlass|cublas|Cijk"
_ATTENTION = "cudnn|flash|fmha|attn|triton_tem_.*flex_attention"
_LINEAR_ATTENTION = "^chunk_|_wy_repr_|^recompute_w_u_|^merge_16x16_|^l2norm_"  # flash-linear-attention's delta rule
#: The names of the kernels of matmuls, attention and the optimizer.
FLOOR = re.compile(f"{_MATMULS}|{_ATTENTION}|{_LINEAR_ATTENTION}|FusedAdam|FusedOptimizer", re.IGNORECASE)


class Workload(NamedTuple):
    recipe: Recipe
    rows: int
    length: int | None = None  # of every row. Without it, the rows are padded conversations
    with_mask: bool = False  # full rows get a mask of ones too, as from a collator

    @property
    def padded(self) -> bool:
        return self.length is None


class Trainer(NamedTuple):
    net: Any
    train: Callable[[Sequence[Batch]], None]  # a step on each batch


@contextmanager
def trainer_of(name: str, recipe: Recipe, s: Settings) -> Iterator[Trainer]:
    """Afterwards only the weights stay on the card."""
    net = built(name, recipe, s).train()
    optimizer = torch.optim.AdamW([weight for weight in net.parameters() if weight.requires_grad], 1e-5, fused=True)
    mixed = recipe.lora or name in UNSLOTHS  # adapters are fp32, and Unsloth's trainers always use autocast

    def train(batches: Sequence[Batch]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(s.device.type, torch.bfloat16) if mixed else nullcontext():
                loss = net(**batch).loss
            loss.backward()
            optimizer.step()

    try:
        yield Trainer(net, train)
    finally:
        optimizer.zero_grad()
        optimizer.state.clear()
        free_memory(s.device)


def _batches(name: str, work: Workload, config: Any, s: Settings) -> list[Batch]:
    if work.length is None:
        chats = padded_chats(config.vocab_size, work.rows, s)
        return [packed(batch) for batch in chats] if name in UNSLOTHS else chats
    batch = full_rows(config, work.rows, work.length, s)
    if work.with_mask:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    return [batch]


def expected_kernels(name: str, work: Workload) -> list[str]:
    """What `last_step` has to show."""
    if name not in (OURS, REPLAYED):
        return []
    kernels = ["fused_linear_cross_entropy", "norm + projections", *MODELS[work.recipe.model].fusions]
    if work.padded:
        kernels.append("skip_padding")
    if name == REPLAYED:
        kernels.append("replay")
    return kernels


def require_kernels(net: torch.nn.Module, kernels: Sequence[str]) -> None:
    """A fallback is right but slow, and must not be published as our time."""
    for kernel in kernels:
        report = liger_kernels.last_step(net)
        reasons = sorted({str(part.reason) for part in report.not_run if part.kernel == kernel})
        if reasons or not any(part.kernel == kernel for part in report.ran):
            reason = "; ".join(reasons) or "no module noted it"
            raise RuntimeError(f"'{kernel}' did not run, because {reason}.\n{report}")


def _warm_up(name: str, work: Workload, s: Settings) -> None:
    """Compiles and captures. A shape's graph is captured in its first steps, which takes two passes."""
    with trainer_of(name, work.recipe, s) as trainer:
        batches = _batches(name, work, trainer.net.config, s)
        for batch in batches * (1 if s.device.type == "cpu" else 2):
            trainer.train([batch])
            if work.padded and s.device.type != "cpu":
                # Blocks cached for one length fit the next badly, and other contenders are warming up too.
                getattr(torch, s.device.type).empty_cache()


def _settle(trainer: Trainer, batches: Sequence[Batch]) -> None:
    trainer.train(batches[:1])  # makes the optimizer's states
    trainer.train(batches)  # fills the allocator's pool


def _timed(batches: list[Batch], s: Settings) -> list[Batch]:
    return batches * TIMED_STEPS if len(batches) == 1 and not s.small else batches


def _measure(name: str, work: Workload, s: Settings) -> Measured:
    backend = None if s.device.type == "cpu" else getattr(torch, s.device.type)
    with trainer_of(name, work.recipe, s) as trainer:
        batches = _batches(name, work, trainer.net.config, s)
        timed = _timed(batches, s)
        if backend:
            _settle(trainer, batches)
            backend.reset_peak_memory_stats(s.device)
        with torch.compiler.set_stance("fail_on_recompile") if name == COMPILED else nullcontext():
            us = wall_us(lambda: trainer.train(timed), s.device, seconds=0) / len(timed)
        if not backend:
            return Measured(us, None)
        if not s.small:  # a toy has not every kind of layer
            require_kernels(trainer.net, expected_kernels(name, work))
        # What a graph uses of its pool does not count as allocated.
        gauge = backend.max_memory_reserved if name == REPLAYED else backend.max_memory_allocated
        return Measured(us, gauge(s.device))


def _round(name: str, work: Workload, s: Settings) -> Measured:
    if name != REPLAYED:
        return _measure(name, work, s)
    # Graphs hold their pool for as long as they live, which would leave eager too little of the card.
    # So each round has a new model, which captures before the clock starts.
    _warm_up(name, work, s)
    measured = _measure(name, work, s)
    dismiss(name, s)
    return measured


def _profile(name: str, work: Workload, s: Settings) -> dict[str, float]:
    with trainer_of(name, work.recipe, s) as trainer:
        batches = _batches(name, work, trainer.net.config, s)
        timed = _timed(batches, s)
        _settle(trainer, batches)
        kernels = kernels_us(lambda: trainer.train(timed), s.device, calls=1)
    return {kernel: us / len(timed) for kernel, us in kernels.items()}


def _warms_up_in_company(name: str, work: Workload) -> bool:
    """The card holds every LoRA step at once but eager's. Of full steps it holds two: those that compile longest."""
    return name != EAGER if work.recipe.lora else name in (COMPILED, BOTH, *UNSLOTHS)


def _prepare(name: str, work: Workload, s: Settings) -> None:
    built(name, work.recipe, s)
    if _warms_up_in_company(name, work):
        _warm_up(name, work, s)


def _ready(names: list[str], work: Workload, s: Settings) -> list[str]:
    """The contenders that could be built and warmed up. The replayed one does both in each round."""
    prepared = ask([name for name in names if name != REPLAYED], _prepare, work, s)
    for name in list(prepared):
        if not _warms_up_in_company(name, work) and not ask([name], _warm_up, work, s):
            del prepared[name]
    return [name for name in names if name in prepared or name == REPLAYED]


def training_step(work: Workload, names: tuple[str, ...], s: Settings, *, with_floor: bool = True) -> Result:
    everyone = available(s, *names)
    profilers = [PROFILED] if with_floor and s.device.type == "cuda" else []
    tell([*everyone, *profilers], import_libraries)
    if work.recipe.four_bit or any(name in UNSLOTHS for name in everyone):
        work = work._replace(recipe=work.recipe._replace(saved=saved(work.recipe.model, s)))
    ready = _ready(everyone, work, s)
    ask([*ready, *profilers], import_libraries)  # so that no process still takes the host from one that is timed
    rounds = in_turns(ready, _round, work, s)
    retire(UNSLOTHS)  # what it changes in transformers for one model would stay for the next
    ask([name for name in rounds if name not in UNSLOTHS], dismiss, s)
    result = medians(rounds)
    if profile := ask(profilers, _profile, work, s):
        ask(profilers, dismiss, s)
        result.kernels_us = profile[PROFILED]
        result.floor_us = sum(us for kernel, us in result.kernels_us.items() if FLOOR.search(kernel)) or None
    return result
