"""`liger_kernel.triton`. Liger's manager mends a race between processes, which Triton's own no longer has."""

import os

from triton.runtime.cache import FileCacheManager

LigerTritonFileCacheManager = FileCacheManager


def apply_liger_triton_cache_manager() -> None:
    os.environ["TRITON_CACHE_MANAGER"] = "liger_kernel.triton.monkey_patch:LigerTritonFileCacheManager"
