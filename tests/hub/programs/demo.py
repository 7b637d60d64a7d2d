"""Run the demo in argv with the arguments after it, and print how many Triton launches it made."""

import os
import runpy
import sys
from pathlib import Path

from watch import launches

os.environ.pop("TRITON_INTERPRET", None)  # The demo must turn the interpreter on by itself.
del sys.argv[0]
demo = runpy.run_path(sys.argv[0])
with launches(demo["get_local_kernel"](Path(sys.argv[sys.argv.index("--build") + 1]))) as record:
    demo["main"]()
print(f"launches: {len(record)}")
