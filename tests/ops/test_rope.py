from functools import partial

import pytest
import torch

import liger_kernels as lk

from ..oracle import DTYPES, LAYOUTS, check, randn, recording, strided


def eager(q, k, cos, sin, unsqueeze_dim=1, rotary_dim=None, interleaved=False, promote=False):
    """transformers' way: x * cos + (x turned by a right angle) * sin."""
    size = rotary_dim or cos.shape[-1]
    if size != cos.shape[-1]:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin))
    if cos.dim() == 2 and q.dim() == 4:
        cos, sin = cos[None], sin[None]

    def turn(x):
        x, rest = x[..., :size], x[..., size:]
        if interleaved:
            right = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        else:
            right = torch.cat((-x[..., size // 2 :], x[..., : size // 2]), -1)
        y = torch.cat((x * cos.unsqueeze(unsqueeze_dim) + right * sin.unsqueeze(unsqueeze_dim), rest), -1)
        return y if promote else y.to(x.dtype)

    return turn(q), turn(k)


def inputs(device, dtype=torch.float32, heads=(4, 2), size=16, width=None, batch=2, table=(2, 3), table_dtype=None):
    """q and k as attention makes them. The tables are noise, so that their two halves differ."""
    q, k = (randn(batch, 3, n, size, dtype=dtype, device=device).transpose(1, 2) for n in heads)
    cos, sin = (randn(*table, width or size, dtype=table_dtype or dtype, device=device, grad=False) for _ in range(2))
    return q, k, cos, sin


def compare(*tensors, kernels=True, **options):
    return check(partial(lk.rope, **options), partial(eager, **options), *tensors, kernels=kernels)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
def test_dtypes(device, dtype, interleaved):
    compare(*inputs(device, dtype), interleaved=interleaved)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "size"), [((1, 1), 2), ((9, 3), 64), ((5, 1), 70), ((2, 3), 300)])
def test_heads_and_sizes(device, tiling, heads, size, interleaved):
    compare(*inputs(device, heads=heads, size=size, batch=1, table=(1, 3)), interleaved=interleaved)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("table", [(2, 11), (1, 11)])
def test_tiles_of_several_tokens(device, target, table, heads_first):
    """Ascend's, in a buffer so small that a sequence takes several tiles, of which the last is short."""
    target("Ascend910B1", 32768)
    q, k = (randn(2, 11, n, 64, device=device).transpose(1, 2) for n in (6, 1))
    if heads_first:
        q = q.detach().contiguous().requires_grad_()
    compare(q, k, *(randn(*table, 64, device=device, grad=False) for _ in range(2)))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "width", "rotary_dim"), [(48, 12, None), (24, 12, 24), (35, 5, 10)])
def test_partial_and_per_pair(device, tiling, size, width, rotary_dim, interleaved):
    compare(*inputs(device, size=size, width=width), rotary_dim=rotary_dim, interleaved=interleaved)


@pytest.mark.parametrize("table", [(1, 3), (3,), (2, 1)])
def test_tables_broadcast(device, table):
    compare(*inputs(device, table=table))


@pytest.mark.parametrize("axis", [2, -2, 0])
def test_unsqueeze_dim(device, axis):
    q, k, cos, sin = inputs(device)
    compare(q.movedim(1, axis), k.movedim(1, axis), cos, sin, unsqueeze_dim=axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_no_batch_axis(device, axis):
    q, k, cos, sin = (t[0] for t in inputs(device))
    compare(q.movedim(0, axis), k.movedim(0, axis), cos, sin, unsqueeze_dim=axis)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    q, k, cos, sin = (strided(t, layout) for t in inputs(device))
    compare(q, k, cos, sin)
    got, want = (torch.autograd.grad(f(q, k, cos, sin), (q, k), (q, k)) for f in (lk.rope, eager))
    torch.testing.assert_close(got, want)


def test_views_of_a_packed_projection_are_read_in_place(device, monkeypatch):
    _, _, cos, sin = inputs(device)
    q, k, _ = (t.transpose(1, 2) for t in randn(2, 3, 8, 16, device=device).split((4, 2, 2), dim=2))
    monkeypatch.setattr(torch.Tensor, "contiguous", None)
    with recording() as names:
        outputs = lk.rope(q, k, cos, sin)
        grads = torch.autograd.grad(outputs, (q, k), [torch.ones(t.shape, device=device) for t in outputs])
    assert names == ["rope_kernel"] * 2
    assert all(t.transpose(1, 2).is_contiguous() for t in outputs + grads)  # what the next view needs


@pytest.mark.parametrize("promote", [False, True])
def test_fp32_tables_as_under_autocast(device, promote):
    compare(*inputs(device, torch.bfloat16, table_dtype=torch.float32), promote=promote)


@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"rotary_dim": 16}])
def test_learned_tables_get_gradients(device, options):
    q, k, cos, sin = inputs(device, width=8)
    compare(q, k, cos.requires_grad_(), sin.requires_grad_(), kernels=False, **options)


def test_one_output_unused(device):
    check(lambda *t: lk.rope(*t)[0] + 0 * t[1].sum(), lambda *t: eager(*t)[0] + 0 * t[1].sum(), *inputs(device))


def test_empty(device):
    q, k, cos, sin = inputs(device)
    compare(q[:, :, :0], k[:, :, :0], cos[:, :0], sin[:, :0], kernels=False)
    compare(q[:0], k[:0], cos[:1], sin[:1], kernels=False)
    compare(q, k[:, :0], cos, sin)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("sections", [[2, 3, 3], [30, 0, 50]])
def test_multimodal(device, tiling, sections, dtype):
    def qwen2_vl(q, k, *tables):
        picked = (torch.cat([m[i % 3] for i, m in enumerate(t.split(sections * 2, -1))], -1) for t in tables)
        return eager(q, k, *picked)

    tensors = inputs("cpu" if dtype == torch.float64 else device, dtype, size=2 * sum(sections), table=(3, 2, 3))
    ours = partial(lk.liger_multimodal_rotary_pos_emb, mrope_section=sections)
    check(ours, qwen2_vl, *tensors, kernels=dtype != torch.float64)


def complex_product(q, k, frequencies):
    def turn(x):
        pairs = torch.view_as_complex(x.to(frequencies.real.dtype).unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * frequencies.view(-1, x.shape[1], 1, pairs.shape[-1])).flatten(3).to(x.dtype)

    return turn(q), turn(k)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "lead"), [(16, (2, 3)), (6, (1, 3)), (88, (3, 1)), (300, (3,))])
def test_llama4(device, tiling, size, lead, dtype):
    q, k = (randn(2, 3, heads, size, dtype=dtype, device=device) for heads in (5, 2))
    frequencies = torch.polar(torch.ones(*lead, size // 2), torch.randn(*lead, size // 2)).to(device)
    ours = lk.liger_llama4_vision_rotary_pos_emb if lead == (3, 1) else lk.liger_llama4_text_rotary_pos_emb
    check(ours, complex_product, q, k, frequencies)


def test_llama4_with_conjugate_and_learned_frequencies(device):
    q, k = (randn(2, 3, 2, 8, device=device) for _ in range(2))
    frequencies = torch.randn(2, 3, 4, dtype=torch.complex64).to(device)
    check(lk.liger_llama4_text_rotary_pos_emb, complex_product, q, k, frequencies.conj())
    frequencies.requires_grad_()
    forms = lk.liger_llama4_text_rotary_pos_emb, complex_product
    torch.testing.assert_close(*(torch.autograd.grad(f(q, k, frequencies), frequencies, (k, q)) for f in forms))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("q", lambda q, k, c, s: lk.rope(q.long(), k, c, s)),
        ("q", lambda q, k, c, s: lk.rope(q[0, 0], k[0, 0], c, s)),
        ("k", lambda q, k, c, s: lk.rope(q, None, c, s)),
        ("k", lambda q, k, c, s: lk.rope(q, k[:, :, :2], c, s)),
        ("k", lambda q, k, c, s: lk.rope(q, k[..., :8], c, s)),
        ("k", lambda q, k, c, s: lk.rope(q, k, c, s, 2)),
        ("cos", lambda q, k, c, s: lk.rope(q, k, c[:, :2], s[:, :2])),
        ("cos", lambda q, k, c, s: lk.rope(q, k, c.to("meta"), s)),
        ("cos", lambda q, k, c, s: lk.rope(q, k, c, s, rotary_dim=12)),
        ("sin", lambda q, k, c, s: lk.rope(q, k, c, s[:1])),
        ("sin", lambda q, k, c, s: lk.rope(q, k, c, None)),
        ("rotary_dim", lambda q, k, c, s: lk.rope(q, k, c[..., :7], s[..., :7])),
        ("rotary_dim", lambda q, k, c, s: lk.rope(q, k, c, s, rotary_dim=32)),
        ("unsqueeze_dim", lambda q, k, c, s: lk.rope(q, k, c, s, 3)),
        ("mrope_section", lambda q, k, c, s: lk.liger_multimodal_rotary_pos_emb(q, k, c, s, [2, 2, 2])),
        ("cos", lambda q, k, c, s: lk.liger_multimodal_rotary_pos_emb(q, k, c, s, [2, 2, 4])),
        ("freqs_cis", lambda q, k, c, s: lk.liger_llama4_text_rotary_pos_emb(q, q, c)),
        ("freqs_cis", lambda q, k, c, s: lk.liger_llama4_text_rotary_pos_emb(q, q, torch.complex(c, s))),
        ("query", lambda q, k, c, s: lk.liger_llama4_vision_rotary_pos_emb(q[..., :7], k, c)),
    ],
)
def test_bad_input_is_named(device, name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(*inputs(device))
