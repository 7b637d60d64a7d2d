"""Run every op on this machine's device against PyTorch, time it, train a small model, and write a report."""

import argparse
import importlib
import os
import sys
from pathlib import Path

import torch

from .._runtime import chip, default_device
from ..vendor import choices
from . import backends, report, stack, training, worker

SPECS_MODULE = f"{__package__}.specs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"an op, backends or {training.NAME}; default: all")
    parser.add_argument("--device", help="such as npu:1, cuda, or cpu for Triton's interpreter; default: the best here")
    parser.add_argument("--tune", action="store_true", help="on an NPU, store which backend is faster at each job")
    parser.add_argument("--report", type=Path, default="liger_kernels_check.md", help="default: %(default)s")
    parser.add_argument(
        "--timeout", type=float, default=600, help="seconds for one op, or for the training; default: %(default)s"
    )


def _device(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    kind, colon, index = name.partition(":")
    if kind not in ("npu", "cuda", "xpu", "cpu") or (colon and not index.isdecimal()):
        raise ValueError(f"--device must be npu, cuda, xpu or cpu, with an optional :index, not {name!r}")
    if not hasattr(torch, kind) or int(index or 0) >= getattr(torch, kind).device_count():
        advice = ": install torch_npu, and source CANN's set_env.sh" if kind == "npu" else ""
        raise ValueError(f"torch finds no {name} here{advice}")
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, int(index or 0))


def _findings(device: torch.device) -> list[stack.Finding]:
    """A mismatch stops the check of an NPU. Beside another device it may be why torch finds no NPU, so it is shown."""
    installed = stack.installed()
    found = stack.findings(installed) if device.type == "npu" or installed.torch_npu else []
    if device.type == "npu" and stack.has_mismatch(found):
        raise ValueError(
            "\n- ".join(["this machine's software does not fit together", report.software(), *map(str, found)])
        )
    return found


def _select(names: list[str], wanted: list[str]) -> list[str]:
    matches = {word: [name for name in names if word in (name, name.partition("[")[0])] for word in wanted}
    if unknown := [word for word in wanted if not matches[word]]:
        raise ValueError(f"no op named {', '.join(unknown)}; choose from {', '.join(names)}")
    return [name for name in names if not wanted or any(name in found for found in matches.values())]


def _names(device: torch.device, options: argparse.Namespace) -> list[str]:
    """All that is to run. The backends come before the training, which so gets their new choice."""
    ops = [op.name for op in importlib.import_module(SPECS_MODULE).SPECS]
    jobs = list(backends.NAMES) if device.type == "npu" else []
    names = _select([*ops, *jobs, training.NAME], options.ops)
    if options.tune and not jobs:
        raise ValueError(f"--tune chooses between our kernels and torch_npu's ops, so it needs an NPU, not {device}")
    if options.tune and backends.NAMES.keys().isdisjoint(names):
        raise ValueError("--tune times the rows named backends, so name those too, or no op at all")
    return names


def _try_tuning_file(device: torch.device, *, tune: bool) -> None:
    """A file that cannot be read or written is to show now, and not in every row."""
    if device.type == "npu":
        choices.choices_for(device)
    if tune:
        choices.store(chip(device).name, {})


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    """0 if all pass, and 1 if an op or the training fails. Where the check cannot start, `parser` exits with 2."""
    try:
        if not 0 < options.timeout <= 86400:
            raise ValueError(f"--timeout must be more than 0 and at most 86400, not {options.timeout:g}")
        device = _device(options.device)
        names = _names(device, options)
        setting = report.setting(device, _findings(device))
        _try_tuning_file(device, tune=options.tune)
        options.report.open("a").close()
    except (ValueError, ImportError, OSError) as error:
        parser.error(str(error))
    os.environ["TRITON_INTERPRET"] = "1" if device.type == "cpu" else "0"  # for the child
    print(setting, end="\n\n", flush=True)

    results: list[worker.Result] = []
    running = worker.results(SPECS_MODULE, names, device, options.timeout, tune=options.tune)
    n_ops = sum(name != training.NAME for name in names)
    for number, name in enumerate(names, 1):
        counter = "" if name == training.NAME else f"[{number}/{n_ops}] "
        print(f"{counter}{name} ...", end=" ", file=sys.stderr, flush=True)
        results.append(next(running))
        print(report.verdict(results[-1]), file=sys.stderr, flush=True)
        sections = ["# liger_kernels check", setting, report.summary(results, device), *report.details(results)]
        options.report.write_text("\n\n".join(sections) + "\n", encoding="utf-8")  # kept if the run is interrupted
    next(running, None)  # lets the child exit in good order
    print("", report.summary(results, device), f"The report, with any tracebacks, is in {options.report}", sep="\n")
    return int(any(result.failures for result in results))
