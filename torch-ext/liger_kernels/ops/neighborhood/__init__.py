"""Attention to the neighbours on both sides of a token. The scores are a band, (batch, heads, taps, tokens)."""
