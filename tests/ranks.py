"""Runs a program's checks on several ranks: `python -m PROGRAM STORE RANK WORLD DEVICE CHECK...`.

Starting a rank costs more than most checks, so one launch runs many.
"""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from . import fast_interpreter

ROOT = Path(__file__).parents[1]


def environment_of_ranks(device, path=()):
    directories = [ROOT / "torch-ext", *path, *filter(None, sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, directories))}
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return environment


def run_ranks(program, folder, world, device, checks, path=()):
    environment = environment_of_ranks(device, path)
    logs, processes = [folder / f"{rank}.log" for rank in range(world)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", program, folder / "store", str(rank), str(world), device, *checks]
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file))
        codes = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    texts = [log.read_text() for log in logs]
    assert not any(codes), "\n".join(text[-4000:] for text in texts)
    assert all(f"passed: {check}\n" in text for check in checks for text in texts)


def as_one_rank(namespace):
    """A program's main part. Each check is a function in `namespace` that takes the device's type."""
    store, rank, world, device, *checks = sys.argv[1:]
    os.environ.update(RANK=rank, WORLD_SIZE=world, LOCAL_RANK="0" if device == "cuda" else rank)
    torch.set_num_threads(1)
    fast_interpreter.install()
    if device == "cuda":
        torch.cuda.set_device(0)
    backend, timeout = "gloo" if device == "cpu" else "nccl", datetime.timedelta(seconds=200)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=int(world), rank=int(rank))
    for check in checks:
        torch.manual_seed(0)
        namespace[check](device)
        print("passed:", check, flush=True)
    dist.barrier()
    dist.destroy_process_group()
