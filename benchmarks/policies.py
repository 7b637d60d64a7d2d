"""The preference and reinforcement losses."""

from .case import Case

CASES: list[Case] = []
