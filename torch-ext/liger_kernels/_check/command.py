"""Run every op on this machine's device against PyTorch, time it, train a small model, and write a report."""

import argparse
import importlib
import os
import sys
from pathlib import Path

import torch

from .._runtime import default_device
from . import report, stack, training, worker

SPECS_MODULE = f"{__package__}.specs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"an op, or {training.NAME}; default: all")
    parser.add_argument("--device", help="such as npu:1, cuda, or cpu for Triton's interpreter; default: the best here")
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


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    """0 if all pass, and 1 if an op or the training fails. Where the check cannot start, `parser` exits with 2."""
    try:
        if not 0 < options.timeout <= 86400:
            raise ValueError(f"--timeout must be more than 0 and at most 86400, not {options.timeout:g}")
        ops = [op.name for op in importlib.import_module(SPECS_MODULE).SPECS]
        names = _select([*ops, training.NAME], options.ops)
        device = _device(options.device)
        setting = report.setting(device, _findings(device))
        options.report.open("a").close()
    except (ValueError, ImportError, OSError) as error:
        parser.error(str(error))
    os.environ["TRITON_INTERPRET"] = "1" if device.type == "cpu" else "0"  # for the child
    print(setting, end="\n\n", flush=True)

    results: list[worker.Result] = []
    running = worker.results(SPECS_MODULE, names, device, options.timeout)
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
