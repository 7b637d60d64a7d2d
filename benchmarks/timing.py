"""Clocks and the memory gauge. Contenders take turns, round after round, and each figure is the median round."""

import gc
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import cache

import torch

Step = Callable[[], object]
Clock = Callable[[Step, torch.device], float]


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def free_memory(device: torch.device) -> None:
    """Leaves what is no longer in use to other processes."""
    gc.collect()
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


def shuffled(names: list[str], turn: int) -> list[str]:
    """The order of a round. A card at its power limit is faster after a contender that left it cool."""
    return random.Random(turn).sample(names, len(names))


def wall_us(step: Step, device: torch.device, seconds: float = 0.1) -> float:
    """Microseconds a call, over back-to-back calls that fill about `seconds`."""

    def timed(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    once = timed(1)
    return 1e6 * (once if once > seconds else timed(max(1, int(seconds / once))))


def kernels_us(step: Step, device: torch.device, calls: int) -> dict[str, float]:
    """Microseconds that each kernel takes in a call, on CUDA or ROCm."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            step()
        synchronize(device)
    return {e.key: e.self_device_time_total / calls for e in profile.key_averages() if e.self_device_time_total}


def device_us(step: Step, device: torch.device, calls: int = 10) -> float:
    """Microseconds that a call keeps the device busy: the sum of its kernels' times. Wall time off CUDA and ROCm."""
    if device.type != "cuda":
        return wall_us(step, device)
    return sum(kernels_us(step, device, calls).values())


def race(steps: Mapping[str, Step], clock: Clock, device: torch.device, rounds: int) -> dict[str, float]:
    """The first step must run. A peer that cannot, for want of memory or of a backend, is left out with a note."""
    names: list[str] = []
    for name, step in steps.items():
        try:
            step()  # compiles
            step()
            names.append(name)
        except Exception as error:
            if not names:
                raise
            print(f"\n  leaving out {name}: {error!r:.300}", file=sys.stderr)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in shuffled(names, turn):
            times[name].append(clock(steps[name], device))
    return {name: statistics.median(values) for name, values in times.items()}


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most memory that a call holds at once beyond what was held before it. None on a CPU."""
    if device.type == "cpu":
        return None
    backend = getattr(torch, device.type)
    backend.reset_peak_memory_stats(device)
    before = backend.memory_allocated(device)
    step()
    return backend.max_memory_allocated(device) - before


@cache
def bytes_per_us(device: torch.device, clock: Clock = device_us) -> float:
    """The bandwidth of a large copy, counting what it reads and what it writes."""
    source = torch.randn(2**24 if device.type == "cpu" else 2**28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / race({"copy": lambda: target.copy_(source)}, clock, device, 3)["copy"]
