"""Times liger_kernels beside eager PyTorch, torch.compile and whichever peers are installed."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from liger_kernels._runtime import default_device

from . import (
    across_cards,
    attention,
    charts,
    decoding,
    divergences,
    experts,
    finetuning,
    from_specs,
    losses,
    mlps,
    norm_variants,
    policies,
    report,
    sampled_losses,
    step_ops,
    streams,
    trainers,
    training,
)
from .case import Settings, installed
from .timing import free_memory

OPS = from_specs, step_ops, norm_variants, attention
LOSSES = losses, across_cards, divergences, policies, sampled_losses
AREAS = *OPS, mlps, experts, streams, *LOSSES, decoding, training, finetuning, trainers
# The `ops` suite comes last, since its profiler slows every later launch.
CASES = sorted((case for area in AREAS for case in area.CASES), key=lambda case: case.suite == "ops")
LIBRARIES = "torch", "triton", "triton-ascend", "transformers", "kernels", "trl", "peft", "bitsandbytes"
PEERS = "liger-kernel", "cut-cross-entropy", "unsloth"


def _machine(device: torch.device) -> dict[str, str]:
    facts = {"device": "CPU" if device.type == "cpu" else getattr(torch, device.type).get_device_name(device)}
    for name in (*LIBRARIES, *PEERS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    return facts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose 'suite: name' matches")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes (default: 5)")
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the harness; the default on a CPU")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where the results go")
    parser.add_argument("--charts", type=Path, metavar="DIR", help="draw ops.svg, steps.svg and finetunes.svg there")
    parser.add_argument("--load", action="store_true", help="time nothing: report the results already in --json")
    arguments = parser.parse_args()
    chosen = [case for case in CASES if re.search(arguments.only, f"{case.suite}: {case.name}")]
    if not chosen:
        parser.error("--only matches none of:\n" + "\n".join(f"{case.suite}: {case.name}" for case in CASES))
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    if arguments.load and not arguments.json.is_file():
        parser.error(f"--load finds no results in {arguments.json}")

    if not arguments.load:
        chosen = [case for case in chosen if all(map(installed, case.needs))]
        if not chosen:
            parser.error("--only matches no case whose packages are installed")
        device = default_device()
        settings = Settings(device, arguments.rounds, arguments.small or device.type == "cpu")
        run: dict[str, Any] = {"machine": _machine(device), "small": settings.small, "results": []}
        for number, case in enumerate(chosen, 1):
            print(f"[{number}/{len(chosen)}] {case.suite}: {case.name}", end="", file=sys.stderr, flush=True)
            torch.manual_seed(0)
            start, result = time.monotonic(), case.run(settings)
            free_memory(device)
            print(f" ({time.monotonic() - start:.0f} s)", file=sys.stderr)
            run["results"].append({"suite": case.suite, "name": case.name, **dataclasses.asdict(result)})
            arguments.json.write_text(json.dumps(run, indent=1) + "\n")
    run = json.loads(arguments.json.read_text())
    print(report.tables(run))
    if arguments.charts:
        charts.draw(run, arguments.charts)


if __name__ == "__main__":
    main()
