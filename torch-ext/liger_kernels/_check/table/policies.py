"""The preference and reinforcement losses."""

from .op import Op

OPS: list[Op] = []
