"""Whether this process is one of several, and whether its tokens are only a part of their sequences."""

import torch.distributed as dist
import torch.nn.functional as F

from .private import is_builtin_attention


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def in_context_parallel() -> bool:
    """Inside torch's `context_parallel`, which accelerate uses too. Its own attention is the only trace it leaves."""
    if is_builtin_attention(F.scaled_dot_product_attention):  # whose module torch.compile cannot read
        return False
    home = getattr(F.scaled_dot_product_attention, "__module__", None) or ""
    return home.startswith("torch.distributed.") and has_other_ranks()
