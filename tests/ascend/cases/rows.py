"""Softmax, its kin and the attention built on them."""

CASES = []
