"""Liger-Kernel's forward and backward passes as separate calls, for callers that schedule them by hand.

RMSNorm's and RoPE's are in manual_passes.py. Those here run the ops, and overwrite nothing: a result is the value that
is returned. A backward runs its op's forward again. Tile sizes come back as 0, and are not read.
"""

# ruff: noqa: F403
from .activations import *
from .losses import *
from .mhc import *
from .norms import *
from .positions import *

__all__ = [name for name, value in globals().items() if name[0] != "_" and callable(value)]
