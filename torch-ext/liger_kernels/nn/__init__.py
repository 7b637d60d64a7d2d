"""Modules, functions and autograd Functions with the arguments, dtypes and `state_dict` keys of Liger-Kernel 0.8.7.

They are thin: each checks its arguments and calls `losses`, `fused` or `ops`. A saved module names its file here.
"""

# ruff: noqa: F401, F403
from . import chunked_loss
from .attention import *
from .attn_res import *
from .autograd_functions import *
from .causal_lm import *
from .ce_tvd import *
from .divergences import *
from .embedding import *
from .functional import *
from .grpo import GrpoLossFunction, fused_selective_log_softmax, triton_grpo_loss
from .losses import *
from .manual_passes import *
from .megatron import *
from .mhc import *
from .mlps import *
from .moe import *
from .norm_variants import *
from .norms import *
from .passes import *
from .relu_squared import *
from .rotary import *
from .score_centering import *
from .softmax import *
from .tiled import *
from .vocab_parallel import *

__all__ = ["chunked_loss"]
__all__ += [name for name, value in globals().items() if name[0] != "_" and callable(value)]
