"""The check's results as Markdown that also reads well in a terminal."""

import os
import platform
from collections.abc import Sequence
from importlib import metadata

import torch

from .. import __version__
from .._runtime import chip
from .measure import DTYPES, TIMED, Result, sizes

_PACKAGES = ("torch", "torch_npu", "triton", "triton-ascend")
_VARIABLES = ("LIGER_KERNELS_TARGET", "LIGER_KERNELS_UB_BYTES", "TRITON_INTERPRET", "ASCEND_HOME_PATH")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def setting(device: torch.device) -> str:
    """What a bug report needs to say about the machine."""
    facts = chip(device)
    versions = {"liger_kernels": __version__, "Python": platform.python_version()} | {p: _version(p) for p in _PACKAGES}
    lines = [
        f"Device: {device}, {facts.name}, {facts.cores} cores, {facts.buffer} bytes on chip",
        "Software: " + ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        f"System: {platform.platform()}",
        *(f"{name}={os.path.realpath(v) if os.path.isabs(v) else v}" for name in _VARIABLES if (v := os.getenv(name))),
        *(f"Sizes in {dtype}: {sizes(device, dtype)}" for dtype in DTYPES),
    ]
    return "\n".join(f"- {line}" for line in lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)


def summary(results: Sequence[Result], device: torch.device) -> str:
    timed = [who for who in ("ours", "eager", "torch_npu") if any(who in result.times for result in results)]
    rows = [["Op", "Result", *DTYPES, *(f"{who} (us)" for who in timed)]]
    for result in results:
        errors = [f"{result.errors[dtype]:.2f}" if dtype in result.errors else "-" for dtype in DTYPES]
        times = [" / ".join(f"{time:.0f}" for time in result.times.get(who, ())) or "-" for who in timed]
        rows.append([result.name, "FAILED" if result.failures else "ok", *errors, *times])
    legend = "Under each dtype is the error as a share of what is allowed, so 1 is the limit."
    if timed:
        legend += f" Times are in {TIMED}: forward / forward and backward."
    where = "in Triton's interpreter, which says nothing of an accelerator" if device.type == "cpu" else f"on {device}"
    passed = sum(not result.failures for result in results)
    return f"{_table(rows)}\n\n{legend}\n\n{passed} of {len(results)} passed {where}."


def details(results: Sequence[Result]) -> list[str]:
    return [
        f"## {result.name}\n\n```\n" + "\n\n".join(result.failures + result.notes) + "\n```"
        for result in results
        if result.failures or result.notes
    ]
