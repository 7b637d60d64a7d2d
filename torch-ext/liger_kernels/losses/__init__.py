"""Losses, in plain PyTorch over the per-token statistics that `ops` finds."""
