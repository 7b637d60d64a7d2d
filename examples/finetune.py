"""Fine-tune a language model twice, plain and patched, on the same batches, and plot both loss curves.

The weights are fp32 and the passes run under bf16 autocast, as in `Trainer(bf16=True)`. The text is made here.
"""

import argparse
import copy
import json
import random
import time
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import liger_kernels

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
    "tie_word_embeddings": True,
}
NAMES = ("Ada", "Bo", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
GOODS = ("apples", "bolts", "candles", "drums", "eggs", "fans", "gloves", "hats")
PLACES = ("harbour", "market", "station", "mill", "school", "bridge")


def story(draw: random.Random) -> str:
    """Its wording can be learnt at once, what it repeats a little later, and its sum last."""
    name, goods, place = draw.choice(NAMES), draw.choice(GOODS), draw.choice(PLACES)
    had, got = draw.randint(2, 9), draw.randint(2, 9)
    return f"{name} took {had} {goods} to the {place} and got {got} more. {name} left the {place} with {had + got}.\n"


def is_offline(model: str) -> bool:
    try:
        hf_hub_download(model, "config.json", etag_timeout=3)
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):  # The Hub answered, with a refusal.
            raise error.__cause__ from None
        return True
    return False


def load(name: str, random_weights: bool) -> tuple[Any, Any]:
    """The model, and a function from text to tokens."""
    torch.manual_seed(0)
    if random_weights:
        return AutoModelForCausalLM.from_config(LlamaConfig(**ARCHITECTURE)), lambda text: list(text.encode())
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, lambda text: tokenizer.encode(text, add_special_tokens=False)


def make_batches(encode: Any, *shape: int) -> torch.Tensor:
    draw, count = random.Random(0), torch.Size(shape).numel()
    tokens: list[int] = []
    while len(tokens) < count:
        tokens += encode(story(draw))
    return torch.tensor(tokens[:count], device=DEVICE).view(shape)


def train(model: Any, batches: torch.Tensor, learning_rate: float) -> dict[str, Any]:
    """The rate rises over the first tenth of the steps and then falls to zero."""
    steps, losses = len(batches), []
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate, (0.9, 0.95), fused=DEVICE.type == "cuda")
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(10 * (i + 1) / steps, 1 - i / steps))
    start = time.perf_counter()
    for tokens in batches:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return {"losses": torch.stack(losses).tolist(), "seconds": time.perf_counter() - start}


def plot(runs: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
        axes.plot(range(1, len(run["losses"]) + 1), run["losses"], style, label=name)
    axes.set(title=title, xlabel="step", ylabel="loss", yscale="log")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help=f"a Hub id or a directory; by default {SMOLLM2}")
    source.add_argument("--random", action="store_true", help="SmolLM2's architecture with random weights, as offline")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--batch", type=positive, default=8, help="sequences in a step")
    parser.add_argument("--length", type=positive, default=256, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--out", type=Path, default=Path(), help="the directory for finetune.json and finetune.svg")
    options = parser.parse_args()
    if options.length < 2:
        parser.error("--length must be at least 2, so that there is a next token")
    options.out.mkdir(parents=True, exist_ok=True)

    name = options.model or SMOLLM2
    random_weights = options.random or (options.model is None and is_offline(name))
    plain, encode = load(name, random_weights)
    patched = copy.deepcopy(plain.to(DEVICE))
    print(liger_kernels.patch(patched))
    batches = make_batches(encode, options.steps, options.batch, options.length)
    runs = {
        key: train(model, batches, options.learning_rate) for key, model in (("plain", plain), ("patched", patched))
    }

    title = f"{name}, random weights" if random_weights else name
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
    facts = {"model": title, "device": device, "batch": options.batch, "length": options.length}
    (options.out / "finetune.json").write_text(json.dumps(facts | runs) + "\n")
    plot(runs, f"{title}, bf16, {device}", options.out / "finetune.svg")
    for key, run in runs.items():
        print(f"{key}: loss {run['losses'][0]:.4f} to {run['losses'][-1]:.4f} in {run['seconds']:.1f} s")
    gap = max(abs(a - b) / a for a, b in zip(runs["plain"]["losses"], runs["patched"]["losses"], strict=True))
    print(f"The losses differ by at most {gap:.2%}.")


if __name__ == "__main__":
    main()
