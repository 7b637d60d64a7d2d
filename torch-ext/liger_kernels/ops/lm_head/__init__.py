"""All that walks a head's logits a chunk of tokens at a time, so that they never exist together.

The matmuls are torch's, in chunks.py, and the kernels are those of `token_stats` and `divergence`. reference.py,
passes.py and op.py give each token's statistics. details.py adds chosen logits to these, objective.py differentiates a
PyTorch formula over them, scores.py a weighted sum of chosen log-probabilities, and distillation.py compares the logits
with a teacher's.
"""
