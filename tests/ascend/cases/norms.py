"""The further norms."""

CASES = []
