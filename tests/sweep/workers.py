"""Compares model types in other processes, so that one that hangs, eats memory or dies costs only its own result."""

import gc
import multiprocessing
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from .results import CRASHED, Result


class Limits(NamedTuple):
    """For one type. The time includes the compilation of kernels."""

    seconds: float = 600.0
    gigabytes: float = 8.0


def _work(connection, options, compare):
    gc.set_threshold(100_000)
    while task := connection.recv():
        connection.send(compare(*task, options))


class _Worker:
    def __init__(self, options, compare):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, options, compare), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, task):
        self.task, self.started = task, time.monotonic()
        self.connection.send(task)

    def _gigabytes(self):
        """Those that it has allocated, without the libraries that it maps. 0 where the system does not tell."""
        try:
            status = Path(f"/proc/{self.process.pid}/status").read_text()
        except OSError:
            return 0
        return sum(int(line.split()[1]) for line in status.splitlines() if line.startswith("RssAnon:")) / 2**20

    def result(self, limits):
        """None while it is at work."""
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join(10)
                return Result(*self.task, CRASHED, f"its process ended with {self.process.exitcode}")
        if time.monotonic() - self.started > limits.seconds:
            return Result(*self.task, CRASHED, f"it took more than {limits.seconds:g} s")
        if self._gigabytes() > limits.gigabytes:
            return Result(*self.task, CRASHED, f"it took more than {limits.gigabytes:g} GB")
        return None

    def stop(self):
        self.process.kill()
        self.process.join()


def results_of(tasks, compare, options, *, jobs, limits):
    """`compare(model_type, kind, options)` for each task, as they end."""
    waiting, busy = list(reversed(tasks)), []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(_Worker(options, compare))
                busy[-1].give(waiting.pop())
            wait([worker.connection for worker in busy], timeout=0.5)
            for worker in list(busy):
                if (result := worker.result(limits)) is None:
                    continue
                if waiting and result.verdict != CRASHED and not result.broke_device:
                    worker.give(waiting.pop())
                else:
                    worker.stop()
                    busy.remove(worker)
                yield result
    finally:
        for worker in busy:
            worker.stop()
