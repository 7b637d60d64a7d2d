"""A few steps of a small transformers model, plain and patched, from the same weights and on the same batch."""

import dataclasses
import gc
import statistics
import time
from collections import Counter
from importlib import util
from typing import NamedTuple

import torch
from torch import nn

from ..patching import last_step, patch
from .inputs import Inputs
from .measure import Result, describe, requiring_a_kernel
from .stack import version_of

NAME = "training"
STEPS = 6
WARM_UP = 2  # steps that are not timed: the first compiles, and the second is the first with the optimizer's state
DTYPE = torch.bfloat16
#: The plain loss must fall by this many times the difference allowed, or wrong gradients would not show.
LEAST_FALL = 10


class Recipe(NamedTuple):
    sizes: Inputs
    layers: int
    learning_rate: float


#: Layers of Qwen3-0.6B, with a smaller vocabulary.
ON_A_CARD = Recipe(
    Inputs(batch=2, tokens=1024, hidden=1024, intermediate=3072, heads=16, kv_heads=8, head_size=128, vocabulary=32768),
    layers=4,
    learning_rate=2e-4,
)
INTERPRETED = Recipe(
    Inputs(batch=2, tokens=5, hidden=64, intermediate=96, heads=2, kv_heads=1, head_size=16, vocabulary=128),
    layers=1,
    learning_rate=3e-3,
)


class Cost(NamedTuple):
    step_seconds: float  #: the median after the warm-up
    peak_bytes: int


class Run(NamedTuple):
    losses: list[float]
    cost: Cost | None  #: none in the interpreter


@dataclasses.dataclass
class TrainingResult(Result):
    skipped_because: str = ""
    runs: dict[str, Run] = dataclasses.field(default_factory=dict)  # "plain" and "patched", if they finished
    launches: Counter[str] = dataclasses.field(default_factory=Counter)  # by kernel, in the patched run
    parts_ran: list[str] = dataclasses.field(default_factory=list)  # its kernels and fusions, as `last_step` names them


def recipe_for(device: torch.device) -> Recipe:
    recipe = INTERPRETED if device.type == "cpu" else ON_A_CARD
    return recipe._replace(sizes=recipe.sizes.on(str(device), DTYPE))


def _model(recipe: Recipe) -> nn.Module:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = recipe.sizes
    config = Qwen3Config(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=recipe.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_size,
        use_cache=False,
    )
    torch.manual_seed(0)
    return Qwen3ForCausalLM(config).to(sizes.device, sizes.dtype).train()


def train(model: nn.Module, recipe: Recipe, device: torch.device) -> Run:
    """Every step takes the same random tokens, so that the loss falls as the model learns them. One row is padded."""
    sizes, backend, is_timed = recipe.sizes, getattr(torch, device.type), device.type != "cpu"
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(sizes.vocabulary, (sizes.batch, sizes.tokens), generator=generator).to(sizes.device)
    mask = torch.ones_like(tokens)
    mask[-1, sizes.tokens // 2 :] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=recipe.learning_rate)
    if is_timed:
        gc.collect()  # an earlier model is no part of this one's peak
        backend.reset_peak_memory_stats(device)
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        backend.synchronize(device)
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    cost = Cost(statistics.median(seconds[WARM_UP:]), backend.max_memory_allocated(device)) if is_timed else None
    return Run(losses, cost)


def allowed_difference(plain: Run) -> float:
    """The dtype's rounding of the first loss."""
    return torch.finfo(DTYPE).eps * plain.losses[0]


def loss_failures(*, plain: Run, patched: Run) -> list[str]:
    allowed = allowed_difference(plain)
    if not plain.losses[0] - plain.losses[-1] >= LEAST_FALL * allowed:
        return [f"the plain model does not learn: its loss goes from {plain.losses[0]:.4f} to {plain.losses[-1]:.4f}"]
    return [
        f"step {step}: the loss is {ours:.4f} patched and {theirs:.4f} plain, which may differ by {allowed:.4f}"
        for step, (ours, theirs) in enumerate(zip(patched.losses, plain.losses, strict=True), 1)
        if not abs(ours - theirs) <= allowed
    ]


def _run_plain(result: TrainingResult, recipe: Recipe, device: torch.device) -> None:
    result.runs["plain"] = train(_model(recipe), recipe, device)


def _run_patched(result: TrainingResult, recipe: Recipe, device: torch.device) -> None:
    model = _model(recipe)
    patch(model)
    with requiring_a_kernel() as result.launches:
        result.runs["patched"] = train(model, recipe, device)
    step = last_step(model)
    result.parts_ran = sorted({part.kernel for part in step.ran})
    if step.not_run or not step.ran:
        result.failures.append(f"patched: not every part ran our kernels. {step}")


def _obstacle() -> str:
    if util.find_spec("transformers") is None:
        return "transformers is not installed"
    version = version_of("transformers")
    return f"it needs transformers 5, not {version}" if version.startswith("4.") else ""


def compare(device: torch.device) -> TrainingResult:
    result = TrainingResult(NAME, skipped_because=_obstacle())
    if result.skipped_because:
        return result
    for name, run in (("plain", _run_plain), ("patched", _run_patched)):
        try:
            run(result, recipe_for(device), device)
        except Exception as error:
            result.failures.append(f"{name}: {describe(error)}")
    if result.runs.keys() == {"plain", "patched"}:
        result.failures += loss_failures(**result.runs)
    return result
