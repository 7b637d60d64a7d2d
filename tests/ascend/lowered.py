"""Run triton-ascend's linalg form of each launch on the CPU, through upstream MLIR.

This checks what Ascend's front end made of the pointers, masks and loops. It checks neither the compiler's later
stages, nor the device's arithmetic, nor races: the programs run one after another.
"""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

from .cache import cached_file
from .capture import intercepted
from .compiler import bind, lower
from .environments import ENVS

LLVM = ENVS / "llvm-19"
_PASSES = [
    *("--convert-elementwise-to-linalg", "--empty-tensor-to-alloc-tensor"),
    *("--one-shot-bufferize=allow-return-allocs-from-loops=true", "--convert-linalg-to-loops"),
    *("--expand-strided-metadata", "--lower-affine", "--convert-scf-to-cf", "--arith-expand=include-bf16=true"),
    *(f"--convert-{step}" for step in ("math-to-llvm", "math-to-libm")),
    "--finalize-memref-to-llvm",
    *(f"--convert-{dialect}-to-llvm" for dialect in ("arith", "cf", "func")),
    "--reconcile-unrealized-casts",
]
_STEPS = [
    [LLVM / "bin" / "mlir-opt", *_PASSES],
    [LLVM / "bin" / "mlir-translate", "--mlir-to-llvmir"],
    [LLVM / "bin" / "llc", "-O0", "--relocation-model=pic"],
    [
        *("gcc", "-shared", "-x", "assembler", "-", "-o", "kernel.so", "-lm"),
        *(f"-L{LLVM}/lib", f"-Wl,-rpath,{LLVM}/lib", "-l:libmlir_c_runner_utils.so.19.1"),
    ],
]
_SCALARS = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "f32": ctypes.c_float}


def _build(text):
    with tempfile.TemporaryDirectory() as directory:
        for command in _STEPS:
            run = subprocess.run(command, input=text, cwd=directory, capture_output=True, text=True, check=False)
            assert run.returncode == 0, f"{command[0]}: {run.stderr[:1000]}"
            text = run.stdout
        return Path(directory, "kernel.so").read_bytes()


@functools.cache
def _library(linalg):
    text = re.sub(r"^\s*annotation\.mark .*\n", "", linalg, flags=re.M)  # hints for the Ascend compiler
    return ctypes.CDLL(cached_file((text, _STEPS), lambda: _build(text)))


def _launch(call):
    lowered, (source, _) = lower(call), bind(call)
    assert not lowered.error, f"{call}: {lowered.error}"
    assert not lowered.drops_mask, f"{call} would reach out of bounds"
    # The function takes a lock and a workspace, the kernel's run-time arguments, the grid and the program's ids.
    kinds = re.findall(r"%arg\d+: (\w+)", re.search(r"func\.func @\w+\(.*", lowered.linalg)[0])[:-6]
    values = [None, None, *(call.named[name] for name in call.kernel.arg_names if name not in source.constants)]
    arguments = []
    for kind, value in zip(kinds, values, strict=True):
        if kind == "memref":  # allocated and aligned pointers, offset, size, stride
            pointer = ctypes.c_void_p(None if value is None else value.data_ptr())
            arguments += [pointer, pointer, *map(ctypes.c_int64, (0, 0, 1))]
        else:
            arguments.append(_SCALARS[kind](value))
    function, grid = getattr(_library(lowered.linalg), call.name), (*call.grid, 1, 1)[:3]
    for program in itertools.product(*map(range, grid)):
        function(*arguments, *grid, *program)


def running_lowered():
    return intercepted(_launch)
