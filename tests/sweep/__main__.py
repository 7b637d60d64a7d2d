"""Compares every causal and image-text model type with its plain model, and writes the page of supported models."""

import argparse
import os
import re
import sys
from pathlib import Path

from . import results, table
from .in_process import compare_here
from .results import CRASHED, RIGHT, WRONG, Options
from .workers import Limits, results_of

ROOT = Path(__file__).parents[2]


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    add, limits = parser.add_argument, Limits()
    add("--only", metavar="REGEX", type=re.compile, help="the types whose whole name matches; the page is not written")
    add("--jobs", type=int, default=1, help="processes, which share the accelerator if there is one")
    add("--formulas", action="store_true", help="on a CPU, PyTorch's formulas instead of the interpreted kernels")
    add("--lora", action="store_true", help="also compare a step with PEFT's LoRA")
    add("--results", type=Path, help="a file with a line of JSON for each type; those that it has are not run again")
    add("--retry", action="store_true", help="run the types again that are not right in --results")
    add("--page", type=Path, default=ROOT / "docs" / "supported-models.md", help="default: docs/supported-models.md")
    add("--seconds", type=float, default=limits.seconds, help="the most for one type (default: %(default)s)")
    add("--gigabytes", type=float, default=limits.gigabytes, help="the most for one process (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


def main():
    arguments = _arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers is imported: some configs would download another
    from .tiny import TYPES

    tasks = [
        (name, kind) for kind in TYPES for name in TYPES[kind] if not arguments.only or arguments.only.fullmatch(name)
    ]
    if not tasks:
        sys.exit(f"--only {arguments.only.pattern} matches no model type")
    found = results.read(arguments.results) if arguments.results else {}
    todo = [task for task in tasks if task not in found or (arguments.retry and found[task].verdict != RIGHT)]
    options, limits = Options(arguments.formulas, arguments.lora), Limits(arguments.seconds, arguments.gigabytes)
    for result in results_of(todo, compare_here, options, jobs=arguments.jobs, limits=limits):
        found[result.model_type, result.kind] = result
        if arguments.results:
            results.append(arguments.results, result)
        ran = [name for name, (_, has) in table.COLUMNS.items() if result.verdict == RIGHT and has(result)]
        print(f"{result.model_type} ({result.kind}): {result.verdict}: {result.detail or ', '.join(ran)}", flush=True)

    wanted = [found[task] for task in tasks]
    print(table.summary(wanted))
    if not arguments.only:
        arguments.page.write_text(table.page(wanted), encoding="utf-8")
    return any(result.verdict in (WRONG, CRASHED) for result in wanted)


if __name__ == "__main__":
    sys.exit(main())
