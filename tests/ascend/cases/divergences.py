"""Divergences and distillation."""

CASES = []
