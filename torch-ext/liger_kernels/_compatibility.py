"""Imported first. The package's metadata has no bound on torch, so that pip never replaces an owner's."""

import torch

if torch.__version__ < "2.7.0.dev0":
    raise ImportError(f"liger_kernels needs torch 2.7 or later, not {torch.__version__}")
