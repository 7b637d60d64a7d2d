"""Intercept Triton's launches, and have Triton bind their arguments for a device that is not there."""

import contextlib
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton

_run = triton.JITFunction.run


class Call(NamedTuple):
    kernel: Any
    grid: tuple
    arguments: tuple
    keywords: dict

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def named(self):
        return dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.keywords

    def __str__(self):
        constants = (f"{p.name}={self.named.get(p.name)}" for p in self.kernel.params if p.is_constexpr)
        return f"{self.name}({', '.join(constants)})"

    def warm_up(self, target):
        """Everything that Triton does for this launch on `target`, short of running it."""
        driver = SimpleNamespace(
            get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
        with mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)):
            return _run(self.kernel, *self.arguments, grid=self.grid, warmup=True, **self.keywords)


@contextlib.contextmanager
def intercepted(handle):
    """`kernel[grid](...)` calls `handle` with a `Call`, and does nothing else."""

    def run(kernel, *arguments, grid, warmup, **keywords):
        call = Call(kernel, grid, arguments, keywords)
        handle(call._replace(grid=tuple(grid(call.named) if callable(grid) else grid)))

    with mock.patch.object(triton.JITFunction, "run", run):
        yield


def calls_of(function, *arguments):
    calls = []
    with intercepted(calls.append):
        function(*arguments)
    return calls
