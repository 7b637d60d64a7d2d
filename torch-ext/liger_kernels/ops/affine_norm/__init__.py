"""Modulated RMSNorm and DyT: a normalised or a squashed x, times a weight, plus a bias. One kernel has both."""
