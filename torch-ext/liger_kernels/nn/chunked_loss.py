"""The post-training losses, apart as in Liger: two of their names mean something else in the package above."""

# ruff: noqa: F401, F403
from .distillation import *
from .grpo import LigerFusedLinearGRPOFunction, LigerFusedLinearGRPOLoss, liger_fused_linear_grpo
from .loss_bases import *
from .policy_helpers import *
from .preference import *

__all__ = [name for name in dir() if name[0] != "_"]
