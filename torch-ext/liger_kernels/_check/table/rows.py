"""Softmax, its kin and the attention built on them."""

from .op import Op

OPS: list[Op] = []
