"""Ternary weights that are packed into bytes, and their matmul."""

import pytest
import torch
from liger_kernel.ops.experimental.mm_int8int2 import matmul, pack_weights, unpack_weights
from small import DEVICE


def the_first_rows_take_the_lowest_bits():
    weights = torch.tensor([-1, 0, 1, 2, 0, 0, 1], device=DEVICE)
    packed = pack_weights(weights)
    assert packed.dtype == torch.uint8 and packed.tolist() == [0b10_01_10_00, 0b00_01_11_01]
    assert weights.tolist() == [-1, 0, 1, 2, 0, 0, 1]
    assert unpack_weights(packed).tolist() == [*weights.tolist(), -1]


def every_byte_comes_back():
    packed = torch.arange(256, device=DEVICE).to(torch.uint8).view(8, 32).T
    for bits in (1, 2, 4, 8):
        weights = unpack_weights(packed, bits)
        assert weights.shape == (32 * 8 // bits, 8) and (weights.min(), weights.max()) == (-1, 2**bits - 2)
        assert torch.equal(pack_weights(weights, bits), packed)
        assert pack_weights(weights[:0], bits).shape == (0, 8)


def the_product_is_exact():
    """Also under autocast, and for an odd sum that is too large for fp32."""
    mixed = torch.randint(-128, 128, (5, 36)), torch.randint(-1, 3, (36, 7))
    large = torch.full((1, 80_000), 127), torch.full((80_000, 1), 2)
    large[1][0] = 1
    for a, weights in (mixed, large):
        with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
            product = matmul(a.to(DEVICE, torch.int8), pack_weights(weights.to(DEVICE)))
        assert product.dtype == torch.int32 and product.tolist() == (a @ weights).tolist()


def bad_arguments_are_named():
    a, b = torch.zeros(3, 8, dtype=torch.int8), torch.zeros(2, 5, dtype=torch.uint8)
    for call, error, name in (
        (lambda: pack_weights(torch.tensor([3])), ValueError, "intweights"),
        (lambda: pack_weights(torch.tensor([-2])), ValueError, "intweights"),
        (lambda: pack_weights(torch.tensor([0.5])), ValueError, "intweights"),
        (lambda: unpack_weights(b, bits=3), ValueError, "bits"),
        (lambda: unpack_weights(a), TypeError, "packed"),
        (lambda: matmul(a.float(), b), TypeError, "a"),
        (lambda: matmul(a, b.int()), TypeError, "b"),
        (lambda: matmul(a[:, :4], b), ValueError, "a and b"),
    ):
        with pytest.raises(error, match=f"^{name} must"):
            call()


the_first_rows_take_the_lowest_bits()
every_byte_comes_back()
the_product_is_exact()
bad_arguments_are_named()
