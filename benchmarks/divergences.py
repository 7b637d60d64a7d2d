"""Divergences and distillation."""

from .case import Case

CASES: list[Case] = []
