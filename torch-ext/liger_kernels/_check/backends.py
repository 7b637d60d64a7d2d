"""One job on an NPU by both backends: whether they agree, and which is faster."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import chip
from ..vendor import choices
from ..vendor.choices import BACKENDS, JOBS, OURS, Backend, Job
from .job_work import OTHER_FORMS, WORK
from .measure import DTYPES, TIMED, Result, describe, microseconds, sizes

#: The jobs, by their names in the check.
NAMES: dict[str, Job] = {f"backends[{job}]": job for job in JOBS}
#: Of a result's size. Both round a few times on their way.
_ALLOWED = 4 * torch.finfo(DTYPES[TIMED]).eps


@dataclasses.dataclass
class BackendsResult(Result):
    best: Backend | None = None  #: the faster of those that worked; ours if they disagree
    in_use: Backend | None = None  #: from now on


def _difference(ours: Sequence[Tensor | None], theirs: Sequence[Tensor | None]) -> str | None:
    for number, (got, want) in enumerate(zip(theirs, ours, strict=True)):
        if got is None and want is None:
            continue
        if got is None or want is None or (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"the backends' result {number} differs in its shape or dtype"
        share = ((got.float() - want.float()).norm() / want.float().norm()).item()
        if not share <= _ALLOWED:
            return f"the backends' result {number} differs by {share:.1%}"
    return None


def compare(name: str, device: torch.device, *, tune: bool) -> BackendsResult:
    """With `tune`, the best is stored. A fault of torch_npu's op is a failure only while that op is in use."""
    job, result = NAMES[name], BackendsResult(name)
    results: dict[Backend, Sequence[Tensor | None]] = {}
    faults: dict[Backend, str] = {}
    for backend in BACKENDS:
        try:
            torch.manual_seed(0)
            with choices.forced(backend):
                timed, *others = (make(sizes(device, TIMED)) for make in (WORK[job], *OTHER_FORMS.get(job, ())))
                outputs = [output for work in (timed, *others) for output in work()]
                result.times[backend] = [microseconds(timed, device)]
            results[backend] = outputs
        except Exception as error:
            faults[backend] = describe(error)
        if tune and backend == OURS and not faults:  # which stays if torch_npu's op kills this process, or hangs
            choices.store(chip(device).name, {job: OURS})
    if not faults and (difference := _difference(results[OURS], results[choices.VENDOR])):
        faults[choices.VENDOR] = difference  # the other rows hold ours to PyTorch
    sound = [backend for backend in BACKENDS if backend not in faults]
    result.best = min(sound, key=lambda backend: result.times[backend], default=None)
    if tune and result.best:
        choices.store(chip(device).name, {job: result.best})
    result.in_use = choices.choices_for(device)[job]
    for backend, fault in faults.items():
        (result.failures if backend in (OURS, result.in_use) else result.notes).append(f"{backend}: {fault}")
    return result
