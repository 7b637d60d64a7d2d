"""Attention residuals: each token takes a softmax over the outputs of the earlier blocks, in place of their sum."""
