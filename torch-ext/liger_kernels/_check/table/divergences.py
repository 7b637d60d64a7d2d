"""Divergences and distillation."""

from .op import Op

OPS: list[Op] = []
