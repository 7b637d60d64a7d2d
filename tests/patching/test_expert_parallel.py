"""Experts that transformers has shared out over two ranks. The checks are in expert_ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_two_ranks_over_gloo(tmp_path):
    pytest.importorskip("transformers", minversion="5.17")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "torch-ext"), *filter(None, sys.path)])}
    environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    logs, processes = [tmp_path / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                "tests.patching.expert_ranks",
                tmp_path / "store",
                str(rank),
                "2",
                tmp_path,
            ]
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file))
        codes = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    texts = [log.read_text() for log in logs]
    assert not any(codes) and all("passed\n" in text for text in texts), "\n".join(text[-4000:] for text in texts)
