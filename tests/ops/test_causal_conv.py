"""The causal convolution, against `F.conv1d` on each sequence by itself."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_kernels import causal_conv1d, causal_conv1d_update

from ..oracle import DTYPES, assert_accurate, check, randn

ACTIVATIONS = {None: lambda y: y, "silu": F.silu, "swish": F.silu, "gelu": F.gelu}
KERNEL_OF = {"last": "window_kernel", "slice": "window_kernel", "stepped": "window_kernel", "first": "taps_kernel"}


def eager(x, weight, bias=None, activation=None, dilation=1, lengths=None):
    """`lengths` has those of the sequences in each row."""

    def alone(part):
        padded = F.pad(part.to(weight.dtype), ((weight.shape[1] - 1) * dilation, 0))
        y = F.conv1d(padded, weight[:, None], bias, groups=len(weight), dilation=dilation)
        return ACTIVATIONS[activation](y).to(x.dtype)

    if lengths is None:
        return alone(x)
    rows = zip(x.split(1), lengths, strict=True)
    return torch.cat([torch.cat([alone(part) for part in row.split(sizes, 2)], 2) for row, sizes in rows])


def laid_out(order, batch, channels, tokens, **options):
    if order == "first":
        x = randn(batch, 2 * channels, tokens + 1, **options)[:, :channels, 1:]
    elif order == "stepped":
        x = randn(batch, channels, 2 * tokens, **options)[:, :, ::2]
    else:
        extra = 5 if order == "slice" else 0
        x = randn(batch, tokens, channels + extra, **options)[:, :, extra:].transpose(1, 2)
    return x.detach().requires_grad_(x.requires_grad)


def numbered(lengths, device):
    return torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in lengths]).to(device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", KERNEL_OF)
def test_each_layout_is_read(order, dtype, device, launches):
    new = {"dtype": dtype, "device": device}
    inputs = laid_out(order, 2, 3, 9, **new), randn(3, 4, **new), randn(3, **new)
    (y,) = check(partial(causal_conv1d, activation="silu"), partial(eager, activation="silu"), *inputs)
    assert launches[0] == KERNEL_OF[order]
    assert (y if order == "first" else y.transpose(1, 2)).is_contiguous()


@pytest.mark.slow
@pytest.mark.parametrize(("order", "channels", "tokens"), [("last", 70, 41), ("first", 2, 150)])
def test_many_tiles_with_boundaries(order, channels, tokens, device, tiling):
    lengths = [[1, 2, 3, 13, 1, tokens - 20]]
    inputs = laid_out(order, 1, channels, tokens, device=device), randn(channels, 4, device=device)
    ours = partial(causal_conv1d, activation="silu", seq_idx=numbered(lengths, device))
    check(ours, partial(eager, activation="silu", lengths=lengths), *inputs, randn(channels, device=device))


@pytest.mark.parametrize("order", ["last", "first"])
@pytest.mark.parametrize(
    ("width", "dilation", "activation"), [(1, 1, "swish"), (2, 1, None), (3, 2, "gelu"), (4, 3, "silu"), (7, 2, None)]
)
def test_widths_dilations_and_activations(order, width, dilation, activation, device):
    lengths, options = [[2, 15], [11, 6]], {"activation": activation, "dilation": dilation}
    inputs = laid_out(order, 2, 2, 17, device=device), randn(2, width, device=device)
    ours = partial(causal_conv1d, seq_idx=numbered(lengths, device), **options)
    check(ours, partial(eager, lengths=lengths, **options), *inputs)


@pytest.mark.parametrize("order", ["last", "first"])
@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_fewer_tokens_than_taps(order, tokens, device):
    check(causal_conv1d, eager, laid_out(order, 1, 3, tokens, device=device), randn(3, 4, device=device))


@pytest.mark.parametrize("order", ["last", "first"])
def test_frozen_parameters_and_fp32_weights(order, device):
    x = laid_out(order, 1, 3, 6, dtype=torch.bfloat16, device=device)
    for weight_grad, bias_grad in ((False, False), (True, False), (False, True)):
        weight, bias = randn(3, 4, device=device, grad=weight_grad), randn(3, device=device, grad=bias_grad)
        check(causal_conv1d, eager, x, weight, bias, precision=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("order", ["last", "first"])
def test_a_nan_stays_in_its_sequence(order, device):
    x = laid_out(order, 1, 2, 9, device=device)
    x.detach()[:, :, 3:6] = torch.nan
    y = causal_conv1d(x, randn(2, 4, device=device), activation="silu", seq_idx=numbered([[3, 3, 3]], device))
    for result in (y, *torch.autograd.grad(y.sum(), x)):
        assert result[0, 0].isnan().tolist() == [False] * 3 + [True] * 3 + [False] * 3


def test_silu_far_from_zero(device):
    x = torch.tensor([-1e4, -80, -20, 20, 80, 1e4], device=device).view(1, 6, 1).requires_grad_()
    weight = torch.ones(6, 1, device=device)
    check(partial(causal_conv1d, activation="silu"), partial(eager, activation="silu"), x, weight)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 3, 0)])
def test_nothing_gives_zero_gradients(shape, device):
    weight = randn(3, 4, device=device)
    y = causal_conv1d(randn(*shape, device=device), weight)
    assert y.shape == shape and not torch.autograd.grad(y.sum(), weight)[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("order", "channels"), [("last", 8192), ("slice", 1000), ("first", 300)])
@pytest.mark.parametrize("packed", [False, True])
def test_a_models_size(order, channels, packed, device):
    new = {"dtype": torch.bfloat16, "device": device}
    lengths = [[700, 1, 1348], [2049]] if packed else None
    inputs = laid_out(order, 2, channels, 2049, **new), randn(channels, 4, **new), randn(channels, **new)
    ours = partial(causal_conv1d, activation="silu", seq_idx=numbered(lengths, device) if packed else None)
    check(ours, partial(eager, activation="silu", lengths=lengths), *inputs)


@torch.no_grad()
@pytest.mark.parametrize(("width", "length"), [(4, 4), (4, 3), (2, 2), (3, 5), (7, 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_continue_a_sequence(width, length, dtype, device, launches, tiling):
    new = {"dtype": dtype, "device": device}
    x, weight, bias = laid_out("slice", 2, 19, 6, **new), randn(19, width, **new), randn(19, **new)
    state = torch.zeros(2, 19, length, **new)
    got = [causal_conv1d_update(x[:, :, t : t + 1], state, weight, bias, "silu") for t in range(5)]
    got.append(causal_conv1d_update(x[:, :, 5], state, weight, bias, "silu")[:, :, None])
    assert launches == ["update_kernel"] * 6
    exact = eager(*(t.cpu().double() for t in (x, weight, bias)), "silu")
    assert_accurate(torch.cat(got, 2), eager(x, weight, bias, "silu"), exact)
    assert torch.equal(state, F.pad(x, (length, 0))[:, :, -length:])


@pytest.mark.parametrize(("tokens", "transposed", "grad"), [(3, False, False), (1, True, False), (1, False, True)])
def test_updates_of_several_tokens_other_states_and_with_gradients(tokens, transposed, grad, device, launches):
    x, weight = randn(1, 2, tokens, device=device, grad=grad), randn(2, 4, device=device, grad=grad)
    state = laid_out("last" if transposed else "first", 1, 2, 4, device=device, grad=False)
    state = state if transposed else state.contiguous()
    whole = torch.cat([state, x], 2)
    got, want = causal_conv1d_update(x, state, weight), eager(whole, weight)[:, :, -tokens:]
    assert launches == ["update_kernel" if transposed else "taps_kernel"]
    torch.testing.assert_close(got, want)
    assert torch.equal(state, whole[:, :, -4:])
    if grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (got, want)))


def test_autograd_notices_an_update_of_what_it_saved(device):
    x, state = randn(1, 2, 4, device=device), randn(1, 2, 4, device=device, grad=False)
    product = (x * state).sum()
    causal_conv1d_update(x.detach()[:, :, 0], state, randn(2, 4, device=device, grad=False))
    with pytest.raises(RuntimeError, match="inplace operation"):
        product.backward()


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"x": torch.ones(3, 5)}, ValueError),
        ({"x": None}, TypeError),
        ({"weight": torch.ones(3, 1, 4)}, ValueError),
        ({"weight": torch.ones(4, 4)}, ValueError),
        ({"weight": torch.ones(3, 0)}, ValueError),
        ({"weight": None}, TypeError),
        ({"bias": torch.ones(2)}, ValueError),
        ({"activation": "tanh"}, ValueError),
        ({"dilation": 0}, ValueError),
        ({"seq_idx": torch.zeros(2, 4, dtype=torch.int32)}, ValueError),
        ({"seq_idx": torch.zeros(2, 5)}, TypeError),
        ({"conv_state": torch.ones(2, 3, 2)}, ValueError),
        ({"conv_state": torch.ones(1, 3, 4)}, ValueError),
        ({"conv_state": None}, TypeError),
    ],
)
def test_a_bad_argument_is_named(bad, error, device):
    (name,) = bad
    arguments = {"x": torch.ones(2, 3, 1 if name == "conv_state" else 5), "weight": torch.ones(3, 4)} | bad
    arguments = {key: value.to(device) if torch.is_tensor(value) else value for key, value in arguments.items()}
    with pytest.raises(error, match=f"^{name} "):
        (causal_conv1d_update if name == "conv_state" else causal_conv1d)(**arguments)
