"""A launch's HIVM, as text and as nested operations."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..cache import cached
from ..capture import Call
from ..compiler import TARGET, lower
from ..environments import ENVS

# 1.0.0 places its buffers in a random order, and with them the waits between the pipes.
_COMPILER = ENVS / "ascendnpu-ir-1.2.0" / "ascendnpuir" / "bin" / "bishengir-compile"
_FLAGS = (
    f"--target={TARGET.arch}",
    "--enable-auto-multi-buffer=true",
    *(f"--enable-{stage}-compile=true" for stage in ("hfusion", "hivm", "triton-kernel")),
    "--bishengir-print-ir-after=hivm-graph-sync-solver",
)


class Operation(NamedTuple):
    name: str  #: such as `hivm.hir.vadd`
    results: list[str]
    operands: list[str]  #: every value that the line names after the `=`
    text: str  #: the line after the name
    regions: list[list["Operation"]]


class Function(NamedTuple):
    parameters: list[str]  #: the launch's run-time arguments, then the grid's three sizes
    body: list[Operation]


def _compiler_log(linalg: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.mlir").write_text(linalg)
        command = [_COMPILER, "kernel.mlir", *_FLAGS, "-o", "kernel"]
        run = subprocess.run(command, cwd=directory, env={"PATH": directory}, capture_output=True, timeout=300)
    return run.stderr.decode(errors="replace")


def hivm_of(call: Call) -> str:
    lowered = lower(call)
    if lowered.error:
        raise RuntimeError(f"{call} does not compile: {lowered.error}")
    log = cached((lowered.linalg, _COMPILER.parts[-4], _FLAGS), lambda: _compiler_log(lowered.linalg))
    functions = re.findall(r"^func\.func .*\{\n(?: .*\n)*\}", log, re.M)
    if not functions:
        raise RuntimeError(f"{call} does not compile: {log[:500]}")
    return functions[-1]


def _regions(lines: Iterator[str]) -> list[list[Operation]]:
    """What follows an opening brace. An `if` with an `else` has two regions."""
    regions: list[list[Operation]] = [[]]
    for line in map(str.strip, lines):
        if line.startswith("} else"):
            regions.append([])
        elif line.startswith("}"):
            break
        else:
            result, count, name, text = re.match(r"(?:(%[\w-]+)(?::(\d+))? = )?([\w.]+)(.*)", line).groups()
            results = [f"{result}#{index}" for index in range(int(count))] if count else [result]
            inner = _regions(lines) if line.endswith("{") else []
            regions[-1].append(Operation(name, results, re.findall(r"%[\w#-]+", text), text, inner))
    return regions


def parse(hivm: str) -> Function:
    header, *lines = hivm.splitlines()
    declared = re.findall(r"(%arg\d+): ([^%]*)", header)
    parameters = [name for name, attributes in declared if "hacc.arg_type" not in attributes]
    return Function(parameters, _regions(iter(lines))[0])
