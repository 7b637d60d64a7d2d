"""The check's results as Markdown that also reads well in a terminal."""

import os
import platform
from collections.abc import Mapping, Sequence

import torch

from .. import __version__
from .._runtime import chip
from ..vendor.choices import BACKENDS, tuning_file
from . import backends, training
from .measure import DTYPES, TIMED, Result, sizes
from .stack import Finding, cann_version, version_of

_PACKAGES = ("torch", "torch_npu", "triton", "triton-ascend", "transformers")
_VARIABLES = (
    "LIGER_KERNELS_TARGET",
    "LIGER_KERNELS_UB_BYTES",
    "LIGER_KERNELS_NPU_BACKEND",
    "TRITON_INTERPRET",
    "ASCEND_HOME_PATH",
)


def software() -> str:
    versions = {"liger_kernels": __version__, "Python": platform.python_version(), "CANN": cann_version()}
    versions |= {package: version_of(package) for package in _PACKAGES}
    return "Software: " + ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def setting(device: torch.device, findings: Sequence[Finding] = ()) -> str:
    """What a bug report needs to say about the machine."""
    facts = chip(device)
    lines = [
        f"Device: {device}, {facts.name}, {facts.cores} cores, {facts.buffer} bytes on chip",
        software(),
        *map(str, findings),
        f"System: {platform.platform()}",
        *(f"{name}={os.path.realpath(v) if os.path.isabs(v) else v}" for name in _VARIABLES if (v := os.getenv(name))),
        *(f"Sizes in {dtype}: {sizes(device, dtype)}" for dtype in DTYPES),
    ]
    return _list(lines)


def _list(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)


def _where(device: torch.device) -> str:
    return "in Triton's interpreter, which says nothing of an accelerator" if device.type == "cpu" else f"on {device}"


def verdict(result: Result) -> str:
    if isinstance(result, training.TrainingResult) and result.skipped_because:
        return "skipped"
    return "FAILED" if result.failures else "ok"


def _ops_summary(results: Sequence[Result], device: torch.device) -> str:
    timed = [who for who in ("ours", "eager", "torch_npu") if any(who in result.times for result in results)]
    rows = [["Op", "Result", *DTYPES, *(f"{who} (us)" for who in timed)]]
    for result in results:
        errors = [f"{result.errors[dtype]:.2f}" if dtype in result.errors else "-" for dtype in DTYPES]
        times = [" / ".join(f"{time:.0f}" for time in result.times.get(who, ())) or "-" for who in timed]
        rows.append([result.name, verdict(result), *errors, *times])
    legend = "Under each dtype is the error as a share of what is allowed, so 1 is the limit."
    if timed:
        legend += f" Times are in {TIMED}: forward / forward and backward."
    passed = sum(not result.failures for result in results)
    return f"{_table(rows)}\n\n{legend}\n\n{passed} of {len(results)} passed {_where(device)}."


def _backends_summary(results: Sequence[Result]) -> str:
    rows = [["Job", "Result", *(f"{backend} (us)" for backend in BACKENDS), "Best", "In use"]]
    for result in results:
        times = [f"{result.times[backend][0]:.0f}" if backend in result.times else "-" for backend in BACKENDS]
        chosen = (result.best, result.in_use) if isinstance(result, backends.BackendsResult) else (None, None)
        rows.append([backends.NAMES[result.name], verdict(result), *times, *(name or "-" for name in chosen)])
    legend = f"Times are in {TIMED}. With --tune, the best is stored in {tuning_file()}."
    return f"{_table(rows)}\n\n{legend} LIGER_KERNELS_NPU_BACKEND=ours keeps all of torch_npu's ops out."


def _runs_table(runs: Mapping[str, training.Run]) -> str:
    costs = [run.cost for run in runs.values() if run.cost]
    rows = [["Training", *runs]]
    for step in range(training.STEPS):
        rows.append([f"loss at step {step + 1}", *(f"{run.losses[step]:.4f}" for run in runs.values())])
    if costs:
        rows.append(["ms for a step", *(f"{cost.step_seconds * 1e3:.1f}" for cost in costs)])
        rows.append(["peak MiB", *(f"{cost.peak_bytes / 2**20:.0f}" for cost in costs)])
    return _table(rows)


def _training_summary(result: Result, device: torch.device) -> str:
    outcome = f"The training {'FAILED' if result.failures else 'passed'} {_where(device)}."
    if not isinstance(result, training.TrainingResult):  # its process died or hung
        return outcome
    if result.skipped_because:
        return f"The training was skipped: {result.skipped_because}."
    recipe = training.recipe_for(device)
    lines = [f"Model: Qwen3 with random weights, in {recipe.sizes.dtype}: layers {recipe.layers}, {recipe.sizes}"]
    if plain := result.runs.get("plain"):
        lines.append(f"The losses may differ by {training.allowed_difference(plain):.4f}")
    if result.parts_ran:
        lines.append(f"Patched parts that ran: {', '.join(result.parts_ran)}")
    if result.launches:
        lines.append("Launches: " + ", ".join(f"{kernel} {count}" for kernel, count in result.launches.items()))
    table = [_runs_table(result.runs)] if result.runs else []
    return "\n\n".join([*table, _list(lines), outcome])


def summary(results: Sequence[Result], device: torch.device) -> str:
    jobs = [result for result in results if result.name in backends.NAMES]
    ops = [result for result in results if result.name != training.NAME and result.name not in backends.NAMES]
    sections = [_ops_summary(ops, device)] if ops else []
    sections += [_backends_summary(jobs)] if jobs else []
    sections += [_training_summary(result, device) for result in results if result.name == training.NAME]
    return "\n\n".join(sections)


def details(results: Sequence[Result]) -> list[str]:
    return [
        f"## {result.name}\n\n```\n" + "\n\n".join(result.failures + result.notes) + "\n```"
        for result in results
        if result.failures or result.notes
    ]
