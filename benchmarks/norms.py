"""The further norms."""

from .case import Case

CASES: list[Case] = []
