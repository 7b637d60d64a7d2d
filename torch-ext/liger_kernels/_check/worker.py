"""Ops and the training run in a child process, since a fault on the device spoils the process that caused it."""

import faulthandler
import importlib
import multiprocessing
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from . import backends, training
from .measure import Result, measure


def _work(specs_module: str, names: Sequence[str], device: torch.device, pipe: Connection, tune: bool) -> None:
    faulthandler.enable()
    # NumPy remarks on every inf in a lane that the kernel goes on to discard.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    if device.type != "cpu":
        getattr(torch, device.type).set_device(device)
    ops = {op.name: op for op in importlib.import_module(specs_module).SPECS}
    for name in names:
        if name in backends.NAMES:
            pipe.send(backends.compare(name, device, tune=tune))
        else:
            pipe.send(training.compare(device) if name == training.NAME else measure(ops[name], device))


def results(
    specs_module: str, names: Sequence[str], device: torch.device, timeout: float, *, tune: bool = False
) -> Iterator[Result]:
    """Measures the named ops of that module, jobs and training in order. After trouble a new process takes the rest."""
    context, left = multiprocessing.get_context("spawn"), list(names)
    while left:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(specs_module, tuple(left), device, writer, tune))
        child.start()
        writer.close()
        try:
            while left:
                name = left.pop(0)
                try:
                    late = Result(name, failures=[f"no result after {timeout:g} s"])
                    result = reader.recv() if reader.poll(timeout) else late
                except EOFError:
                    child.join(timeout)
                    result = Result(name, failures=[f"the process died with exit code {child.exitcode}"])
                yield result
                if result.failures or result.notes:
                    break
            else:
                child.join(10)
        finally:
            child.kill()
            child.join()
            reader.close()
