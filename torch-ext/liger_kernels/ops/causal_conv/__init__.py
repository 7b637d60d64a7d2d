"""The depthwise causal convolution of Mamba, linear attention and LFM2, and its update for one more token."""
