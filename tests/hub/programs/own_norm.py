"""Run the example in argv with the arguments after it, and print each Triton launch with the shape of its input."""

import importlib
import os
import runpy
import sys

import kernels
from watch import launches

os.environ.pop("TRITON_INTERPRET", None)  # The example must turn the interpreter on by itself.
plain_kernelize = kernels.kernelize


def kernelize_and_watch(module, **options):
    plain_kernelize(module, **options)
    layer = module.forward
    package = importlib.import_module(layer.__func__.__globals__["__package__"])

    def watched(x):
        with launches(package) as record:
            y = layer(x)
        print(f"launched at {tuple(x.shape)} in {x.dtype}: {[op for op, _ in record]}")
        return y

    module.forward = watched
    print("package:", package.__file__)
    return module


kernels.kernelize = kernelize_and_watch
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
