"""Modules, functions and autograd Functions with the arguments, dtypes and `state_dict` keys of Liger-Kernel 0.8.7."""

# ruff: noqa: F401, F403
from . import chunked_loss
from .attention import *
from .causal_lm import *
from .divergences import *
from .functional import *
from .functions import *
from .grpo import GrpoLossFunction, fused_selective_log_softmax, triton_grpo_loss
from .losses import *
from .mlps import *
from .norm_variants import *
from .norms import *
from .passes import *
from .rotary import *
from .rows import *
from .tiled import *

__all__ = ["chunked_loss"]
__all__ += [name for name, value in globals().items() if name[0] != "_" and callable(value)]
