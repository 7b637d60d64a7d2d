"""What torch_npu would make of each op on an Atlas A2 or A3. docs/ascend.md has the sources of these rules."""

import re
import sys
import zipfile
from collections import Counter
from enum import Enum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from packaging.version import Version

from .tally import Tally

_ENVIRONMENTS = Path(__file__).parents[2] / ".envs"
_OP_LIST = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_READ_VALUES = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_consecutive",
}
_16_BITS = torch.bfloat16, torch.float16
LARGE = 2**25  # elements, in a tensor whose copy counts


class Cost(Enum):
    FALLBACK = "falls back to the CPU"
    AI_CPU = "runs on the AI CPU"
    WAIT = "waits for the device"
    WIDENING = "makes fp32 copies"


class CostlyOp(NamedTuple):
    cost: Cost
    name: str
    caller: str  #: the innermost Python module that is neither torch's nor the stand-in's


@cache
def op_lists():
    """The text in which each release of torch_npu at hand declares its ops, the oldest first."""
    wheels = sorted(_ENVIRONMENTS.glob("torch-npu-*/*.whl"), key=lambda wheel: Version(wheel.name.split("-")[1]))
    assert wheels, "`make npu-environments` downloads torch_npu's wheels"
    return [zipfile.ZipFile(wheel).read(_OP_LIST).decode() for wheel in wheels]


def _aten_ops_in(text):
    sections = re.findall(r"^(?:supported|autograd):\n((?:[- ].*\n)*)", text, re.MULTILINE)
    return set(re.findall(r"^(?:- |[- ] func: )([\w.]+)(?:\(|$)", "".join(sections), re.MULTILINE))


@cache
def native_ops():
    """The aten ops that every release of torch_npu at hand registers, such as `sort.stable`."""
    return set.intersection(*map(_aten_ops_in, op_lists()))


def _waits(name, arguments):
    if name in ("index", "index_put_", "_index_put_impl_"):  # a mask's entries have to be counted
        return any(index is not None and index.is_npu and index.dtype == torch.bool for index in arguments["indices"])
    if name == "repeat_interleave":
        return arguments.get("output_size") is None
    if name == "copy_" and arguments["self"].device != arguments["src"].device:
        source = arguments["src"]
        return not (arguments.get("non_blocking") and (source.is_npu or hasattr(source.untyped_storage(), "pinned")))
    return name in _READ_VALUES


def cost_of(op, arguments):
    """None for an op that only joins the AI cores' queue. `arguments` are those that were passed, by name."""
    name, first = op.overloadpacket.__name__, next(iter(arguments.values()), None)
    if op.namespace == "aten" and op.name().removeprefix("aten::") not in native_ops():
        return Cost.FALLBACK
    if name in ("searchsorted", "bucketize") or (name in ("sort", "argsort") and not first.is_floating_point()):
        return Cost.AI_CPU
    if name in ("addmm", "addmm_") and arguments.get("beta", 1) and first.dtype.itemsize == 2:
        return Cost.WIDENING if first.dim() == 2 and len(first) > 1 else None  # one row goes in as the matmul's bias
    if name == "sum" and arguments.get("dtype") == torch.float32 and first.dtype in _16_BITS:
        return Cost.WIDENING if first.numel() > LARGE else None
    return Cost.WAIT if _waits(name, arguments) else None


_tally = Tally()
costly_ops = _tally.counting


def note(cost, name):
    frame = sys._getframe()
    while frame and re.match(r"torch(\.|$)|tests\.npu\.(costs|device|fused_ops)", frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    _tally.add(CostlyOp(cost, name, frame.f_globals.get("__name__", "") if frame else "autograd"))


def added(ours, plain):
    """What a patched model's run has beyond the plain one's. It may wait for other reasons, but not more often."""

    def totals(ops):
        return Counter((op.cost, "" if op.cost is Cost.WAIT else op.name) for op in ops.elements())

    more = totals(ours) - totals(plain)
    return {
        op: count
        for op, count in ours.items()
        if (op.cost, "" if op.cost is Cost.WAIT else op.name) in more
        or (op.caller.startswith("liger_kernels") and op.name != "Event.synchronize")
    }
