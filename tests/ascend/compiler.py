"""Compile a launch for Ascend with no NPU and no CANN: Python, Triton IR, linalg, then HIVM.

HIVM has its buffers placed and its synchronisation inserted. The step after it, `hivmc`, comes with CANN alone.
"""

import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from triton._C.libtriton import ir as mlir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget

from liger_kernels._runtime.launch import despite_crashes

from . import ir
from .cache import cached
from .chips import A2
from .environments import ENVS

TARGET = GPUTarget("npu", A2.name, 0)
_BACKEND = ascend.AscendBackend(TARGET)
_LAST_PASS = {"1.0.0": "hivm-inject-sync", "1.2.0": "hivm-graph-sync-solver"}
# What a stand-in for the 950's hivmc prints. With none there, the compiler does all its work five times.
_HANDED_OVER = "a finished module was handed over"


class Lowered(NamedTuple):
    linalg: str = ""
    drops_mask: bool = False
    error: str = ""


class Compiled(NamedTuple):
    buffer_bytes: int = 0
    slow: tuple = ()
    switched_off: tuple = ()  # what the compiler gave up to make the kernel fit
    error: str = ""


def bind(call, chip=A2):
    """The specialised source and the options that Triton would compile for this call."""
    if call.kernel.binder is None:
        call.kernel.create_binder(_BACKEND)
        call.kernel.compile = lambda source, target, options: (source, _BACKEND.parse_options(options))
    source, options = call.warm_up(TARGET)
    if chip.has_registers:  # triton-ascend 3.2.0 has this path, and never chooses it. Double buffering stays on.
        options = dataclasses.replace(
            options, compile_on_910_95=True, enable_select_analysis=True, enable_auto_bind_sub_block=False
        )
    return source, options


def _first_error(log):
    return next((line for line in log.splitlines() if re.search("error:|Assertion", line, re.I)), log[-500:])[:500]


def _drops_mask(ttir):
    """This pass turns a mask that is not a box into an access to the whole tile, and a select."""
    command = [ascend._get_triton_adapter_opt_path(), "--discrete-mask-access-conversion"]
    converted = subprocess.run(command, input=ttir, capture_output=True, text=True, check=True).stdout
    return converted.count("arith.select") > ttir.count("arith.select")


def _lower(source, options):
    context, metadata = mlir.context(), {**vars(options), "target": TARGET}
    mlir.load_dialects(context)
    try:
        module = source.make_ir(options, _BACKEND.get_codegen_implementation(), _BACKEND.get_module_map(), context)
        module = ascend.make_ttir(module, metadata, options)
        linalg = despite_crashes(ascend.ttir_to_linalg, module, metadata, options, named_ops=True)
    except subprocess.CalledProcessError as error:
        return Lowered(error=_first_error(error.stderr.decode()))
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        return Lowered(error=f"{type(error).__name__}: {error}")
    return Lowered(ascend._parse_linalg_metadata(linalg, metadata)[0], _drops_mask(str(module)))


def lower(call, chip=A2):
    """triton-ascend's half of the work, which is the same for every compiler version."""
    source, options = bind(call, chip)
    key = source.hash(), [(name, repr(value)) for (name, _), (value, _) in call.kernel.used_global_vals.items()]
    return Lowered(*cached((key, options.hash()), lambda: _lower(source, options)))


def _compile(linalg, version, flags):
    program = ENVS / f"ascendnpu-ir-{version}" / "ascendnpuir" / "bin" / "bishengir-compile"
    command = [program, "kernel.mlir", *flags, f"--bishengir-print-ir-after={_LAST_PASS[version]}", "-o", "kernel"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.mlir").write_text(linalg)
        Path(directory, "hivmc-a5").write_text(f"#!/bin/sh\necho {_HANDED_OVER} >&2\n")
        Path(directory, "hivmc-a5").chmod(0o755)
        # A bare environment keeps an installed CANN out of it, so that every machine gives the same result.
        variables = {"PATH": f"{directory}:{program.parent}"}
        run = subprocess.run(command, cwd=directory, env=variables, capture_output=True, timeout=300)
    log = run.stderr.decode(errors="replace")
    # Without hivmc the exit status says nothing. The compiler looks for hivmc once to ask its version, and a second
    # time only with a finished module to hand over.
    if log.count("Cannot find hivmc") < 2 and _HANDED_OVER not in log:
        if bits := re.findall(r"ub overflow, requires (\d+) bits", log):
            return Compiled(error=f"buffer overflow: needs {int(bits[-1]) // 8} bytes")
        return Compiled(error=f"compile error: {_first_error(log)}")
    hivm = "\n".join(re.findall(r"^func\.func .*\{\n(?: .*\n)*\}", log, re.M))
    if not hivm or "llvm.inline_asm" in hivm:
        return Compiled(error="compile error: " + ("inline assembly" if hivm else "the compiler printed no HIVM"))
    switched_off = re.findall(r"overflow detected; automatically set (\S+) to false", log)
    return Compiled(ir.buffer_bytes(hivm), sorted(ir.slow_accesses(linalg) | ir.slow_loops(hivm)), switched_off)


def compile_call(call, version, held_back=0, chip=A2):
    """`held_back` bytes of the buffer are kept from the kernel, and not counted as its use."""
    lowered, (_, options) = lower(call, chip), bind(call, chip)
    if lowered.error:
        return Compiled(error=f"compile error: {lowered.error}")
    flags = [
        f"--target={chip.name}",
        f"--enable-auto-multi-buffer={options.multibuffer}",
        f"--enable-auto-bind-sub-block={options.enable_auto_bind_sub_block}",
        *(f"--enable-{stage}-compile=true" for stage in ("hfusion", "hivm", "triton-kernel")),
    ]
    linalg = ir.holding(lowered.linalg, held_back) if held_back else lowered.linalg
    compiled = Compiled(*cached((linalg, version, flags), lambda: _compile(linalg, version, flags)))
    return compiled._replace(buffer_bytes=max(0, compiled.buffer_bytes - held_back))
