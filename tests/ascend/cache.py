"""Results on disk, under a hash of all that they depend on. Several processes can share it."""

import hashlib
import json
import os
from pathlib import Path

from .environments import ENVS, TRITON_ASCEND

DIRECTORY = ENVS / "cache" / "ascend"
_TOOLING = [TRITON_ASCEND, *(Path(__file__).with_name(name).read_text() for name in ("compiler.py", "ir.py"))]
_SALT = hashlib.sha256(repr(_TOOLING).encode()).hexdigest()


def cached_file(key, make):
    """The path of a file that holds the bytes `make()`, which is called only for a new key."""
    path = DIRECTORY / hashlib.sha256(repr((_SALT, key)).encode()).hexdigest()
    if not path.exists():
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(make())
        partial.replace(path)
    return path


def cached(key, compute):
    return json.loads(cached_file(key, lambda: json.dumps(compute()).encode()).read_bytes())
