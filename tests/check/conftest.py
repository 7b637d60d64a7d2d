import os
import sys

import pytest

from liger_kernels.__main__ import main


@pytest.fixture
def run(monkeypatch, tmp_path):
    def check(*arguments):
        monkeypatch.setattr(sys, "argv", ["liger_kernels", "check", *arguments])
        return main()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", os.environ.get("TRITON_INTERPRET", "0"))  # the command sets it
    return check
