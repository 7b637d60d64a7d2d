"""One folder for each operation, with the same files in each:

- reference.py: its options, the check of its arguments, and the operation in PyTorch;
- kernels.py: its Triton kernels;
- passes.py: `forward` and `backward`, which plan and launch these;
- op.py: the autograd Function, and the function that chooses between it, the forward pass and the reference.

An op imports `_runtime`, `_shared` and other ops.
"""
