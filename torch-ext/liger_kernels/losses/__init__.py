"""Losses, in plain PyTorch over the per-token statistics that `ops` finds. This folder imports `ops` and `_runtime`."""
