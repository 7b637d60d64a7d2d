"""The preference and reinforcement losses."""

CASES = []
