"""Row norms: RMSNorm, with a residual or a gate, and LayerNorm."""
