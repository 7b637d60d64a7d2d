"""The further norms."""

from .op import Op

OPS: list[Op] = []
