"""Softmax, its kin and the attention built on them."""

from .case import Case

CASES: list[Case] = []
