"""One op on one device: its error in each dtype, then its speed."""

import contextlib
import dataclasses
import importlib
import math
import os
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import Launch
from ..vendor.choices import OURS, forced
from .inputs import MODEL, ODD, SMALL, Inputs
from .op_spec import OpFunction, OpSpec

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TIMED = "bf16"


@dataclasses.dataclass
class Result:
    name: str
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # by dtype, as a share of the error allowed
    times: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # µs forward, then with the backward
    failures: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


class Operands(NamedTuple):
    inputs: Sequence[object]
    upstream: Sequence[Tensor]  #: a gradient for each output


def sizes(device: torch.device, dtype: str) -> Inputs:
    return (SMALL if device.type == "cpu" else MODEL if dtype == TIMED else ODD).on(str(device), DTYPES[dtype])


def _forward(function: OpFunction, inputs: Sequence[object]) -> list[Tensor]:
    outputs = function(*inputs)
    return [outputs] if isinstance(outputs, Tensor) else [y for y in outputs if y is not None]


def _step(function: OpFunction, operands: Operands) -> list[Tensor]:
    """The outputs, then the gradients."""
    inputs, upstream = operands
    outputs = _forward(function, inputs)
    pairs = [(y, dy.to(y)) for y, dy in zip(outputs, upstream, strict=True) if y.requires_grad]
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    gradients = torch.autograd.grad([y for y, _ in pairs], leaves, [dy for _, dy in pairs]) if leaves else ()
    return [t.detach() for t in (*outputs, *gradients)]


def _widened(x: object, dtype: torch.dtype) -> object:
    """An input for the reference: fp32 on the device for 16 bits, and for fp32, as Ascend has no fp64, the CPU's."""
    if not isinstance(x, Tensor):
        return x
    copy, wide = (x.detach().cpu(), torch.float64) if dtype == torch.float32 else (x.detach(), torch.float32)
    if x.is_floating_point() or x.is_complex():
        copy = copy.to(torch.promote_types(x.dtype, wide))
    return copy.requires_grad_(x.requires_grad)


def error_share(got: Tensor, eager: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """Our error over the larger of twice eager's and `dtype`'s own rounding. The worst element is allowed double."""
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        raise ValueError(f"got {got.dtype} {tuple(got.shape)} where PyTorch gives {eager.dtype} {tuple(eager.shape)}")
    if not got.is_floating_point():
        return 0.0 if torch.equal(got, eager) else math.inf
    floor = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1)  # 16 bits round once, fp32 at each step
    differences, shares = (got.to(exact) - exact, eager.to(exact) - exact, exact), []
    for order, slack in ((2, 1), (math.inf, 2)):
        ours, theirs, size = (torch.linalg.vector_norm(t, order).item() for t in differences)
        shares.append(ours / (slack * max(2 * theirs, floor * size, 1e-300)))
    return math.inf if any(map(math.isnan, shares)) else max(shares)


@contextlib.contextmanager
def requiring_a_kernel() -> Iterator[Counter[str]]:
    """Gives the number of launches of each kernel, and raises at the end if there were none."""
    plain, launched = Launch.__call__, Counter[str]()

    def call(self: Launch, *tensors: Tensor | None) -> None:
        if self.programs:
            launched[self.kernel.fn.__name__] += 1
        plain(self, *tensors)

    Launch.__call__ = call  # type: ignore[method-assign]
    try:
        yield launched
    finally:
        Launch.__call__ = plain  # type: ignore[method-assign]
    if not launched:
        raise RuntimeError("no Triton kernel ran")


def microseconds(work: Callable[[], object], device: torch.device) -> float:
    """Wall time for one call, the host's share included: the median of five batches of about 10 ms."""
    synchronize = getattr(torch, device.type).synchronize

    def batch(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = math.ceil(0.01 / batch(1))
    return 1e6 * statistics.median(batch(calls) for _ in range(5))


def _time(result: Result, who: str, function: OpFunction, operands: Operands, device: torch.device) -> None:
    with torch.no_grad():
        result.times[who] = [microseconds(partial(_forward, function, operands.inputs), device)]
    result.times[who].append(microseconds(partial(_step, function, operands), device))


def time_op(result: Result, op: OpSpec, operands: Operands, device: torch.device) -> None:
    _time(result, "ours", op.ours, operands, device)
    _time(result, "eager", op.eager, operands, device)
    if op.on_npu is None or device.type != "npu":
        return
    try:
        fused = partial(op.on_npu, importlib.import_module("torch_npu"))
        with torch.no_grad():
            for theirs, eager in zip(
                _forward(fused, operands.inputs), _forward(op.eager, operands.inputs), strict=True
            ):
                if not (theirs.float() - eager.float()).norm() <= 0.05 * eager.float().norm():
                    raise ValueError("it computes something else")
        _time(result, "torch_npu", fused, operands, device)
    except Exception as error:  # it is there for comparison alone, and some of these ops have no backward
        result.notes.append(f"torch_npu's op: {type(error).__name__}: {error}")


def _measure_dtype(result: Result, op: OpSpec, dtype: str, device: torch.device) -> None:
    torch.manual_seed(0)
    inputs = op.inputs(sizes(device, dtype))
    with torch.no_grad():
        upstream = [torch.randn(y.shape, device=device).to(y.dtype) for y in _forward(op.eager, inputs)]
    exact = _step(op.eager, Operands([_widened(x, DTYPES[dtype]) for x in inputs], upstream))
    operands = Operands(inputs, upstream)
    eager = _step(op.eager, operands)
    with requiring_a_kernel():
        got = _step(op.ours, operands)
    shares = [error_share(*triple, DTYPES[dtype]) for triple in zip(got, eager, exact, strict=True)]
    result.errors[dtype] = max(shares)
    for i, share in enumerate(shares):
        if share > 1:
            what = f"output {i}" if i < len(upstream) else f"gradient {i - len(upstream)}"
            result.failures.append(f"{dtype}: {what} has {share:.3g} times the error allowed")
    if dtype == TIMED and device.type != "cpu":
        del got, eager, exact
        time_op(result, op, operands, device)


def describe(error: Exception) -> str:
    log = os.fsdecode(getattr(error, "stderr", None) or "")  # a failed compiler's, which the message lacks
    return ("".join(traceback.format_exception(error, limit=-6)) + log[-2000:]).strip()


def measure(op: OpSpec, device: torch.device) -> Result:
    result = Result(op.name)
    for dtype in DTYPES:
        try:
            with forced(OURS):
                _measure_dtype(result, op, dtype, device)
        except Exception as error:
            result.failures.append(f"{dtype}: {describe(error)}")
    return result
