"""Prints the table of estimates. Arguments select the rows whose names hold one of them, such as `rope` or `2560`."""

import sys

import torch

from ..sweep import launches, planning_for
from .estimate import estimate, in_sequence, memory_time
from .workloads import TOKENS, WORKLOADS, Workload

_HEADING = f"""\
An unvalidated model of a 910B, for {TOKENS} tokens in bf16, forward and backward. It ranks versions and is no timing.
Figures are multiples of the memory time: that of reading each input and writing each result once in each pass.

| Op | Estimate | Of it, by launch | Vector unit | Copies | Burst, bytes | Target | Met |
| --- | --: | --- | --: | --: | --: | --- | --- |"""


def _name(workload: Workload) -> str:
    return f"{workload.case.name} {workload.size}"


def _row(workload: Workload) -> str:
    with planning_for("Ascend910B1"):
        costs = [estimate(call) for call in launches(workload.case, torch.bfloat16, workload.size, rows=TOKENS)]
    total, unit = in_sequence(costs), memory_time(workload.least_bytes)
    met = total.time / unit <= workload.target and total.burst >= workload.least_burst
    cells = (
        _name(workload),
        f"{total.time / unit:.2f}",
        " + ".join(f"{cost.time / unit:.2f}" for cost in costs),
        f"{total.vector / unit:.2f}",
        f"{total.memory / unit:.2f}",
        str(total.burst),
        f"{workload.target}" + (f", {workload.least_burst} bytes" if workload.least_burst else ""),
        "yes" if met else "no",
    )
    return f"| {' | '.join(cells)} |"


def main(words: list[str]) -> None:
    print(_HEADING)
    for workload in WORKLOADS:
        if not words or any(word in _name(workload) for word in words):
            print(_row(workload), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
