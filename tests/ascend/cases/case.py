"""An entry of the sweep. Each op's spec gives one, and the files here add the forms that compile to other code.

A case's function takes `(new, rows, size)` and returns what the op returns; the sweep runs the backward.
`new(*shape)` is a tensor of the dtype under test that wants a gradient; `grad=False` and `dtype=` change that, and an
integer dtype gives zeros. No kernel and no matmul really runs, so sizes cost little.

Put a model's size first: that one also runs without gradients, for the GPUs, and with more than 65535 rows.
Where sizes are plain widths, the sweep adds those at which the planner goes from whole rows to column tiles.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Case(NamedTuple):
    name: str
    run: Callable
    sizes: Sequence
    slow_because: str = ""  # allows scalar loops and gathers, and is printed in docs/ascend.md
    forward_kernel: bool = True
