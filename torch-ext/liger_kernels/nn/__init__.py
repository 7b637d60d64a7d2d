"""Modules with Liger-Kernel's constructors."""

from .losses import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss

__all__ = ["LigerCrossEntropyLoss", "LigerFusedLinearCrossEntropyLoss"]
