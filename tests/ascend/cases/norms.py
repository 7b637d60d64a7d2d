"""Modulated RMSNorm, DyT, PolyNorm and GroupNorm."""

from liger_kernels.ops.affine_norm.op import liger_dyt, modulated_rms_norm
from liger_kernels.ops.group_norm.op import liger_group_norm
from liger_kernels.ops.poly_norm.op import liger_poly_norm

from .case import Case

# Channels, groups and positions: a UNet's outer and inner levels, a VAE's last, and odd ones.
GROUPS = [(320, 32, 4096), (1280, 32, 64), (8, 2, 512 * 512), (21, 3, 577), (6, 2, 1)]


def modulated(new, rows, width):
    samples, tokens = (2, rows) if rows < 65536 else (rows, 2)
    return modulated_rms_norm(new(samples, tokens, width), new(width), new(samples, width), new(samples, width))


def grouped(new, rows, size):
    channels, groups, length = size
    x = new(rows, channels, length if rows < 65536 else 16)
    return liger_group_norm(x, new(channels), new(channels), channels, groups, 1e-6)


CASES = [
    Case("modulated_rms_norm_samples", modulated, [3072, 1, 128, 577]),
    Case("modulated_rms_norm_bare", lambda new, m, n: modulated_rms_norm(new(m, n), None, new(n)), [1152]),
    Case("dyt", lambda new, m, n: liger_dyt(new(m, n), new(1), new(n), new(n)), [4096, 1, 128, 577]),
    Case("poly_norm", lambda new, m, n: liger_poly_norm(new(m, n), new(3), new(1)), [8192, 1, 128, 577]),
    Case("group_norm", grouped, GROUPS),
]
