"""A stand-in for all that lies below triton-ascend's launch: its compiler, CANN and torch_npu. No kernel runs."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import json
import re
import struct
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.ascend import driver as ascend

from liger_kernels._runtime import Launch, jit

_STRUCT_CODES = {"i1": "i", "i32": "i", "i64": "q", "fp32": "f"}
_RECORDER = "def launch(*arguments):\n    import torch_npu\n    torch_npu.npu.on_launcher(arguments)\n"


class Device(NamedTuple):
    """torch knows no device of type npu until torch_npu has named it."""

    type: str
    index: int


NPU = Device("npu", 1)


class StreamAskedFor(NamedTuple):
    """torch_npu waits for its task queue when it is."""

    device: int


class LauncherCalled(NamedTuple):
    device: int
    arguments: tuple  # with each tensor as a `Passed`


class Passed(NamedTuple):
    address: int
    shape: tuple
    dtype: torch.dtype


class TaskQueued(NamedTuple):
    name: str


class KernelLaunched(NamedTuple):
    device: int
    function: int
    blocks: int
    stream: int
    arguments: tuple  # as the kernel reads them


class Synchronized(NamedTuple):
    stream: int


class TensorProfiled(NamedTuple):
    shape: tuple


@functools.cache
def _build(directory, header, source):
    """triton-ascend's generated C++, as it is. Each header of CANN, ATen and torch_npu is an empty file."""
    folder = directory / hashlib.sha256((header + source).encode()).hexdigest()
    absent = re.findall(r'#include [<"]((?:runtime|ATen|acl|torch_npu)/.*)[>"]', header)
    for name, text in {"precompiled.h": header, "launcher.cpp": source, **dict.fromkeys(absent, "")}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    includes = [
        "-I.",
        f"-I{sysconfig.get_path('include')}",
        "-include",
        Path(__file__).with_name("launcher_stand_ins.h"),
    ]
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", *includes, "launcher.cpp", "-o", "launcher.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "launcher.so"


class Card:
    """A machine with two cards, of which `NPU` is current. `events` has all that reaches it.

    The launcher's C function only notes its arguments, until `build_in` names a folder to build the real one in.
    """

    def __init__(self, directory):
        self.directory, self.build_in = directory, None
        self.current, self.streams = NPU.index, [1000, 1001]
        self.events, self.through_triton = [], 0
        self.sources, self.debug_functions, self.libraries = {}, set(), []
        self._functions = itertools.count(2000)

    def install(self, patch):
        """Every `Launch` made from now on is for `NPU`, although its tensors are the CPU's."""
        plain_init, plain_run = Launch.__init__, triton.JITFunction.run
        own_copy = functools.cache(lambda kernel: jit(kernel.fn))  # a kernel keeps its compiler and its results

        def init(launch, kernel, device, *arguments, **named):
            plain_init(launch, own_copy(kernel), NPU, *arguments, **named)

        def run(*arguments, **named):
            self.through_triton += 1
            return plain_run(*arguments, **named)

        bindings = SimpleNamespace(_npu_getDevice=self.current_device, _npu_getCurrentRawStream=self.raw_stream)
        patch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=self, _C=bindings))
        patch.setitem(sys.modules, "torch_npu._C", bindings)
        patch.setattr(torch, "npu", self, raising=False)
        patch.setattr(ascend, "NPUUtils", lambda: self)
        patch.setattr(ascend, "make_npu_launcher_stub", self.make_launcher)
        patch.setattr(triton.runtime.driver, "active", ascend.NPUDriver())
        patch.setattr(triton.compiler, "compile", self.compile)
        patch.setattr(triton.JITFunction, "run", run)
        patch.setattr(Launch, "__init__", init)
        patch.setenv("TRITON_CACHE_DIR", str(self.directory))

    def events_of(self, function, *arguments):
        self.events.clear()
        function(*arguments)
        return list(self.events)

    @contextlib.contextmanager
    def profiling(self):
        for library in self.libraries:
            library.profile_shapes(True)
        try:
            yield
        finally:
            for library in self.libraries:
                library.profile_shapes(False)

    # torch_npu

    def current_device(self):
        return self.current

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def raw_stream(self, index):
        self.events.append(StreamAskedFor(index))
        return self.streams[index]

    # triton-ascend's compiler, and its helpers that need CANN

    def compile(self, source, target, options):
        function = next(self._functions)
        self.sources[function] = source
        if options["debug"]:
            self.debug_functions.add(function)
        facts = {"name": f"{source.name} aiv", "mix_mode": "aiv", "shared": 1, "tensor_kinds": []}
        metadata = options | facts | {"target": vars(target), "hash": source.hash()}
        files = {"kernel.json": json.dumps(metadata), "kernel.npubin": str(function)}
        for name, text in files.items():
            (self.directory / name).write_text(text)
        return triton.compiler.CompiledKernel(source, {name: self.directory / name for name in files}, source.hash())

    def make_launcher(self, header, source, debug):
        if self.build_in is None:
            path = self.directory / "launcher.py"
            path.write_text(_RECORDER)
        else:
            path = _build(self.build_in, header, source)
            self.libraries.append(ctypes.CDLL(path))
        return str(path)

    def load_binary(self, name, binary, shared, device):
        return "module", int(binary), 0, 0

    def get_arch(self):
        return "Ascend910B1"

    def get_aivector_core_num(self):
        return 48

    def get_device_properties(self, index):
        return {"max_shared_mem": 1, "num_aicore": 24, "num_vectorcore": 48}

    # What a launcher reports

    def on_launcher(self, arguments):
        passed = (Passed(a.data_ptr(), a.shape, a.dtype) if isinstance(a, torch.Tensor) else a for a in arguments)
        self.events.append(LauncherCalled(self.current, tuple(passed)))

    def on_task(self, name):
        self.events.append(TaskQueued(name))

    def on_kernel(self, function, blocks, stream, data):
        """`data` is three addresses of the runtime's, the arguments that were not compiled in, and the grid."""
        source = self.sources[function]
        types = [kind for name, kind in source.signature.items() if name not in source.constants]
        codes = "".join("P" if kind.startswith("*") else _STRUCT_CODES[kind] for kind in types)
        arguments = struct.unpack_from(f"{codes}iii", data, struct.calcsize("PPP"))
        self.events.append(KernelLaunched(self.current, function, blocks, stream, arguments))

    def on_synchronize(self, stream):
        self.events.append(Synchronized(stream))

    def on_profiled_tensor(self, *shape):
        self.events.append(TensorProfiled(tuple(filter(None, shape))))
