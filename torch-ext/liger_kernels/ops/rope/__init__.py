"""Rotary position embedding of q and k: half-split or interleaved, whole or partial, complex or multimodal."""
