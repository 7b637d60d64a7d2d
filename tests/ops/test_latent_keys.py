import pytest
import torch

from liger_kernels.ops.latent_keys.op import latent_keys

from ..oracle import DTYPES, LAYOUTS, check, randn, strided


def eager(kv, shared, value_size):
    """transformers' way."""
    own = kv.shape[-1] - value_size
    keys = kv.new_empty(*kv.shape[:-1], own + shared.shape[-1])
    keys[..., :own].copy_(kv[..., :own])
    keys[..., own:].copy_(shared[:, :, None])
    return keys, kv[..., own:]


def inputs(device, dtype=torch.float32, heads=3, own=8, shared=4, value=6):
    return randn(2, 3, heads, own + value, dtype=dtype, device=device), randn(2, 3, shared, dtype=dtype, device=device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, dtype):
    check(latent_keys, eager, *inputs(device, dtype), 6)


def test_wider_shared_channels_are_rounded(device):
    kv, _ = inputs(device, torch.bfloat16)
    check(latent_keys, eager, kv, randn(2, 3, 4, device=device), 6, precision=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize(("heads", "own", "shared", "value"), [(1, 1, 1, 1), (37, 128, 64, 128), (5, 96, 300, 70)])
def test_sizes(device, tiling, heads, own, shared, value):
    check(latent_keys, eager, *inputs(device, torch.float32, heads, own, shared, value), value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    tensors = inputs(device)
    check(latent_keys, eager, *(strided(tensor, layout) for tensor in tensors), 6)
    upstream = [strided(randn(2, 3, 3, size, device=device), layout) for size in (12, 6)]
    got, want = (torch.autograd.grad(function(*tensors, 6), tensors, upstream) for function in (latent_keys, eager))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("position", "bad", "name"),
    [
        (0, lambda kv: kv[0], "kv"),
        (0, lambda kv: kv.long(), "kv"),
        (1, lambda shared: shared[:, :2], "shared"),
        (2, lambda size: 15, "value_size"),
        (2, lambda size: -1, "value_size"),
    ],
)
def test_bad_input_is_named(device, position, bad, name):
    arguments = [*inputs(device), 6]
    arguments[position] = bad(arguments[position])
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        latent_keys(*arguments)
