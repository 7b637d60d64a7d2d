"""GroupNorm of (batch, channels, ...)."""
