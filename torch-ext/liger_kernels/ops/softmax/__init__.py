"""Softmax and sparsemax over the last axis, plain or causal."""
