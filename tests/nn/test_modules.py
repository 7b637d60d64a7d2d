"""`liger_kernels.nn`, against transformers' modules and PyTorch."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from liger_kernels import nn

from ..oracle import check, randn

WIDTH = 24
SIZES = {"hidden_size": WIDTH, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 2}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def stock(path):
    family, name = path.split(".")
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


def check_module(ours, theirs, *inputs):
    """The same `state_dict`, and with random parameters the same result and gradients."""
    shapes = {name: value.shape for name, value in theirs.state_dict().items()}
    assert {name: value.shape for name, value in ours.state_dict().items()} == shapes
    parameters = [(0.3 * torch.randn(shape)).to(inputs[0]).requires_grad_() for shape in shapes.values()]

    def call(module, *tensors):
        named = dict(zip(shapes, tensors[len(inputs) :], strict=True))
        return torch.func.functional_call(module, named, tensors[: len(inputs)])

    check(partial(call, ours), partial(call, theirs), *inputs, *parameters)


def rms(x, weight, offset=0.0):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + offset, 1e-3)


@dtypes
@pytest.mark.parametrize(
    "name, path, options",
    [
        ("LigerRMSNorm", "llama.LlamaRMSNorm", {}),
        ("LigerRMSNormForGemma", "gemma.GemmaRMSNorm", {}),
        ("LigerRMSNormForGemma2", "gemma2.Gemma2RMSNorm", {}),
        ("LigerRMSNormForGemma3", "gemma3.Gemma3RMSNorm", {}),
        ("LigerRMSNormForGemma4", "gemma4.Gemma4RMSNorm", {}),
        ("LigerRMSNormForGemma4", "gemma4.Gemma4RMSNorm", {"with_scale": False}),
        ("LigerRMSNormForGlm4", "glm4.Glm4RMSNorm", {}),
        ("LigerRMSNormForMuseGlimmer", "muse_glimmer.MuseGlimmerRMSNorm", {}),
        ("LigerRMSNormForMuseGlimmerTextCentered", "muse_glimmer.MuseGlimmerTextCenteredRMSNorm", {}),
        ("LigerRMSNormForOlmo2", "olmo2.Olmo2RMSNorm", {}),
        ("LigerRMSNormForQwen3Next", "qwen3_next.Qwen3NextRMSNorm", {}),
    ],
)
def test_rms_norms(name, path, options, dtype, device):
    ours, theirs = (kind(WIDTH, eps=0.1, **options) for kind in (getattr(nn, name), stock(path)))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    check_module(ours, theirs, randn(2, 3, WIDTH, dtype=dtype, device=device))


@dtypes
def test_layer_norm(dtype, device):
    ours, theirs = nn.LigerLayerNorm(WIDTH, 0.1), torch.nn.LayerNorm(WIDTH, 0.1)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    check_module(ours, theirs, randn(2, 3, WIDTH, dtype=dtype, device=device))
    other = nn.LigerLayerNorm(WIDTH, bias=True, init_fn="zeros")
    assert other.bias.all() and not other.weight.any()


def test_fused_add_rms_norm(device):
    module = nn.LigerFusedAddRMSNorm(WIDTH, 1e-3, 1.0, "gemma")
    inputs = randn(3, WIDTH, device=device), randn(3, WIDTH, device=device), randn(WIDTH, device=device)
    for ours in (
        lambda x, r, w: torch.func.functional_call(module, {"weight": w}, (x, r), strict=True),
        lambda x, r, w: nn.LigerFusedAddRMSNormFunction.apply(x, r, w, 1e-3, 1.0, "gemma", False),
    ):
        check(ours, lambda x, r, w: (rms(x + r, w, 1.0), x + r), *inputs)


@pytest.mark.parametrize("mode, rounds_first", [("llama", True), ("none", True), ("gemma", False)])
def test_casting_mode_says_where_to_round(mode, rounds_first, device):
    x, weight = randn(8, 64, dtype=torch.bfloat16, device=device), randn(64, dtype=torch.bfloat16, device=device)
    unit = rms(x.float(), None)
    expected = ((unit.to(x.dtype) if rounds_first else unit) * weight).to(x.dtype)
    got = nn.LigerRMSNormFunction.apply(x, weight, 1e-3, 0.0, mode, False, None)
    assert (got == expected).float().mean() > 0.99  # the other way agrees in three of four


def test_no_weight_has_no_offset(device):
    module = nn.LigerRMSNorm(WIDTH, 1e-3, offset=1.0, elementwise_affine=False)
    assert not module.state_dict()
    check(module, lambda x: rms(x, None), randn(3, WIDTH, device=device))


def test_results_have_the_dtype_of_the_input(device):
    x, wide = randn(1, 2, 3, WIDTH, dtype=torch.bfloat16, device=device), randn(1, 2, 3, WIDTH, device=device)
    results = [
        nn.LigerRMSNorm(WIDTH).to(device)(x),
        nn.LigerLayerNorm(WIDTH).to(device)(x),
        *nn.LigerFusedAddRMSNorm(WIDTH).to(device)(x, wide),
        nn.LigerSiLUMulFunction.apply(x, wide),
        nn.LigerGELUMulFunction.apply(x, wide),
        *nn.liger_rotary_pos_emb(x, x, wide[:, 0].detach(), wide[:, 1].detach()),
    ]
    assert {y.dtype for y in results} == {torch.bfloat16}


def test_a_dtensor_with_a_plain_weight_is_gathered(device):
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        x, weight = randn(3, WIDTH, device=device, grad=False), randn(WIDTH, device=device)
        sharded = distribute_tensor(x, torch.distributed.init_device_mesh(device.type, (1,)), [Shard(1)])
        torch.testing.assert_close(nn.liger_rms_norm(sharded, weight, 1e-3), rms(x, weight))
    finally:
        torch.distributed.destroy_process_group()


GEMMA4 = {
    "use_double_wide_mlp": True,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["full_attention"] * 4,
}


@dtypes
@pytest.mark.parametrize(
    "name, path, config, settings, arguments",
    [
        ("LigerSwiGLUMLP", "llama.LlamaMLP", "Llama", {}, ()),
        ("LigerSwiGLUMLP", "llama.LlamaMLP", "Llama", {"mlp_bias": True}, ()),
        ("LigerSwiGLUMLPForMuseGlimmer", "muse_glimmer.MuseGlimmerTextMLP", "MuseGlimmerText", {}, ()),
        ("LigerQwen3MoeSwiGLUMLP", "qwen3_moe.Qwen3MoeMLP", "Qwen3Moe", {}, (16,)),
        ("LigerHunyuanV1SwiGLUMLP", "hunyuan_v1_dense.HunYuanDenseV1MLP", "HunYuanDenseV1", {}, ()),
        (
            "LigerFalconH1SwiGLUMLP",
            "falcon_h1.FalconH1MLP",
            "FalconH1",
            {"mlp_multipliers": [0.7, 1.3], "mlp_bias": True},
            (),
        ),
        ("LigerPhi3SwiGLUMLP", "phi3.Phi3MLP", "Phi3", {}, ()),
        ("LigerGEGLUMLP", "gemma2.Gemma2MLP", "Gemma2", {}, ()),
        ("LigerGEGLUMLPForGemma4", "gemma4.Gemma4TextMLP", "Gemma4Text", GEMMA4, (1,)),
        ("LigerGEGLUMLPForGemma4", "gemma4.Gemma4TextMLP", "Gemma4Text", GEMMA4, (2,)),
    ],
)
def test_mlps(name, path, config, settings, arguments, dtype, device):
    config = getattr(transformers, f"{config}Config")(**SIZES, **settings)
    ours, theirs = (kind(config, *arguments) for kind in (getattr(nn, name), stock(path)))
    check_module(ours, theirs, randn(2, 8, WIDTH, dtype=dtype, device=device))


def test_one_expert_of_mixtral(device):
    module, x = (
        nn.LigerBlockSparseTop2MLP(transformers.MixtralConfig(**SIZES)).to(device),
        randn(3, WIDTH, device=device),
    )
    assert list(module.state_dict()) == ["w1.weight", "w2.weight", "w3.weight"]
    torch.testing.assert_close(module(x), module.w2(F.silu(module.w1(x)) * module.w3(x)))


@dtypes
def test_experts(dtype, device):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=5, experts_implementation="eager")
    chosen = torch.rand(9, 4).topk(2).indices.to(device)  # the last expert gets no token
    x, shares = randn(9, WIDTH, dtype=dtype, device=device), randn(9, 2, dtype=dtype, device=device)
    ours = nn.LigerExperts(config)
    check_module(ours, stock("mixtral.MixtralExperts")(config), x, chosen, shares)
    with pytest.raises(ValueError, match="top_k_index"):  # a GPU would assert it, and be lost to the other tests
        nn.LigerExperts(config).to(dtype)(x.cpu(), chosen.cpu() + 3, shares.cpu())


@pytest.mark.parametrize(
    "ours, eager",
    [
        (nn.LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b),
        (lambda a, b: nn.LigerSiLUMulFunction.apply(a, b, 0.7, 1.3), lambda a, b: F.silu(0.7 * a) * b * 1.3),
        (nn.LigerGELUMulFunction.apply, lambda a, b: F.gelu(a, approximate="tanh") * b),
        (
            lambda a, b: nn.LigerFusedGateUpSiLUMulFunction.apply(torch.cat((a, b), -1), True),
            lambda a, b: F.silu(a) * b,
        ),
        (
            lambda a, b: nn.LigerRMSNormFunction.apply(a, b[0], 1e-3, 1.0, "gemma", False, None),
            lambda a, b: rms(a, b[0], 1),
        ),
        (
            lambda a, b: nn.LigerLayerNormFunction.apply(a, b[0], b[1], 0.1),
            lambda a, b: F.layer_norm(a, (WIDTH,), b[0], b[1], 0.1),
        ),
    ],
)
def test_functions_by_position(ours, eager, device):
    check(ours, eager, randn(3, WIDTH, device=device), randn(3, WIDTH, device=device))


def rotary_inputs(device, width=8):
    """The halves of the tables differ, so that a backward which swaps them is wrong."""
    tables = (randn(2, 5, width, device=device, grad=False) for _ in range(2))
    return randn(2, 3, 5, 8, device=device), randn(2, 1, 5, 8, device=device), *tables


def turn_first(channels):
    def eager(q, k, cos, sin):
        cos, sin = (table[..., : channels // 2].repeat(1, 1, 2) for table in (cos, sin))
        turned = apply_rotary_pos_emb(q[..., :channels], k[..., :channels], cos, sin)
        return [torch.cat((y, x[..., channels:]), -1) for y, x in zip(turned, (q, k), strict=True)]

    return eager


ROTARY = [(8, None, apply_rotary_pos_emb), (4, 8, turn_first(8)), (8, 4, turn_first(4)), (12, None, turn_first(8))]


@pytest.mark.parametrize("width, rotary_dim, eager", ROTARY)
def test_rope(width, rotary_dim, eager, device):
    positions = torch.arange(5, device=device)[None]
    check(lambda *x: nn.LigerRopeFunction.apply(*x, positions, 1, rotary_dim), eager, *rotary_inputs(device, width))


def test_other_forms_of_rope(device):
    q, k, cos, sin = inputs = rotary_inputs(device)
    check(lambda q, k, c, s: nn.liger_rotary_pos_emb(q, k, c[:, None], s[:, None]), apply_rotary_pos_emb, *inputs)
    check(nn.liger_rotary_pos_emb_gpt_oss, stock("gpt_oss.apply_rotary_pos_emb"), *rotary_inputs(device, 4))
    vision = randn(5, 3, 8, device=device), randn(5, 3, 8, device=device), cos[0], sin[0]
    check(nn.liger_rotary_pos_emb_vision, stock("qwen2_vl.apply_rotary_pos_emb_vision"), *vision)

    def multimodal(q, k, *tables):
        axes = [0, 1, 2, 2] * 2
        return apply_rotary_pos_emb(
            q, k, *(torch.stack([t[a, ..., i] for i, a in enumerate(axes)], -1) for t in tables)
        )

    tables = (randn(3, 2, 5, 8, device=device, grad=False) for _ in range(2))
    check(lambda *x: nn.LigerQwen2VLMRopeFunction.apply(*x, [1, 1, 2], 1), multimodal, q, k, *tables)
    llama4 = q.transpose(1, 2), k.transpose(1, 2), torch.complex(cos[..., :4], sin[..., :4])
    torch.testing.assert_close(nn.LigerLlama4RopeFunction.apply(*llama4), stock("llama4.apply_rotary_emb")(*llama4))


@pytest.mark.parametrize("width, rotary_dim, eager", ROTARY)
def test_rope_as_two_passes(width, rotary_dim, eager, launches, device):
    q, k, cos, sin = rotary_inputs(device, width)
    expected, upstream = eager(q, k, cos, sin), (torch.randn_like(q), torch.randn_like(k))
    *turned, cos, sin = nn.rope_forward(q, k, cos, sin, rotary_dim=rotary_dim)
    torch.testing.assert_close(turned, expected)
    gradients = nn.rope_backward(*upstream, cos, sin, rotary_dim=rotary_dim)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (q, k), upstream))
    assert launches == ["rope_kernel"] * 2


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "formula"])
def test_rms_norm_as_two_passes(dtype, weighted, launches, device):
    like = {"dtype": dtype, "device": device if dtype == torch.float32 else "cpu"}
    x, weight = randn(2, 3, WIDTH, **like), randn(WIDTH, **like) if weighted else None
    expected, dy = rms(x, weight, 1.0), torch.randn_like(x)
    expected.backward(dy)
    y, rows, rstd, block_size, num_warps, mode = nn.rms_norm_forward(x, weight, 1e-3, 1.0, "gemma", None)
    arguments = rows, weight, rstd, 1.0, mode, block_size, num_warps, True, None
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(nn.rms_norm_backward(dy, *arguments), (x.grad, weight.grad if weighted else None))
    torch.testing.assert_close(nn.rms_norm_backward(dy, *arguments, needs_dw=False), (x.grad, None))
    assert ({"norm_forward_kernel", "norm_backward_kernel"} <= set(launches)) == (dtype == torch.float32)
    with pytest.raises(ValueError, match="dY"):
        nn.rms_norm_backward(dy[0], *arguments)


def head_inputs(device):
    target = torch.tensor([3, 0, 5, 10, 5, 1], device=device)
    return randn(6, 8, device=device), randn(11, 8, device=device), target


def test_cross_entropy_functions_by_position(device):
    x, weight, target = head_inputs(device)
    bias, classes = randn(11, device=device), torch.rand(11, device=device)
    options = 5, 0.01, 0.1, "sum", 4.0, True
    raw, live = F.linear(x, weight, bias), target != 5
    logits = 4 * torch.tanh(raw / 4)
    z_loss, predicted = 0.01 * logits.logsumexp(-1)[live].square().sum(), logits.argmax(-1).where(live, -1)
    loss = F.cross_entropy(logits, target, classes, ignore_index=5, reduction="sum", label_smoothing=0.1) + z_loss
    expected = loss, z_loss, (predicted == target)[live].float().mean(), predicted
    fused = partial(nn.LigerFusedLinearCrossEntropyFunction.apply, x, weight, target, bias, classes)
    torch.testing.assert_close(fused(*options, None, False, True, True, None, None, 1), expected)
    torch.testing.assert_close(nn.LigerCrossEntropyFunction.apply(raw, target, classes, *options, True, True), expected)
    torch.testing.assert_close(fused(), (F.cross_entropy(raw, target, classes), None, None, None))


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("selected", [None, (3,), (6, 2)])
def test_scaled_cross_entropy(entropy, selected, device):
    ids = selected and torch.randint(11, selected, device=device)

    def eager(x, weight, target):
        log_p, live = (x @ weight.T / 0.7).log_softmax(-1), target != 5
        results = [F.nll_loss(log_p, target, ignore_index=5, reduction="none")]
        results += [-(log_p.exp() * log_p).sum(-1) * live] if entropy else []
        return results + ([log_p.gather(1, ids.to(x.device).expand(6, -1)) * live[:, None]] if selected else [])

    def ours(*inputs):
        return nn.LigerFusedLinearScaledCrossEntropyFunction.apply(*inputs, 0.7, 5, 1, entropy, ids)

    check(ours, eager, *head_inputs(device))
    assert isinstance(ours(*head_inputs(device)), tuple) == bool(entropy or selected)


@pytest.mark.parametrize("count", [None, 9])
@pytest.mark.parametrize("shifted", [False, True])
def test_causal_lm_loss(count, shifted, device):
    hidden, weight, labels = (
        randn(2, 3, 8, device=device),
        randn(11, 8, device=device),
        head_inputs(device)[2].view(2, 3),
    )

    def eager(hidden, weight, labels):
        logits = 4 * torch.tanh(hidden @ weight.T / 4)
        logits, labels = (logits, labels) if shifted else (logits[:, :-1], labels[:, 1:])
        total = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum", label_smoothing=0.1)
        return total / (count or labels.numel())

    def ours(hidden, weight, labels, **more):
        arguments = hidden, weight, labels, 8, count, -100, labels if shifted else None, 4.0
        return nn.LigerForCausalLMLoss(*arguments, label_smoothing=0.1, max_length_q=3, **more)

    (loss,) = check(ours, eager, hidden, weight, labels)
    reported = ours(hidden, weight, labels, return_token_accuracy=True)
    torch.testing.assert_close(reported.loss, loss)
    assert 0 <= reported.token_accuracy <= 1
    torch.testing.assert_close(ours(hidden.flatten(0, 1), weight, labels), loss)


def test_the_causal_loss_of_a_batch_without_items_is_zero(device):
    hidden, weight = (torch.ones(n, 8, device=device, requires_grad=True) for n in (6, 5))
    labels, items = torch.full((2, 3), -100, device=device), torch.tensor(0, device=device)
    loss = nn.LigerForCausalLMLoss(hidden, weight, labels, 8, items)
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, weight)))


X, IDS = torch.ones(1, 2, 2, 4), torch.zeros(2, dtype=torch.long)
SCALED = partial(nn.LigerFusedLinearScaledCrossEntropyFunction.apply, X[0, 0], X[0, 0], IDS)


@pytest.mark.parametrize(
    "argument, call",
    [
        ("init_fn", lambda: nn.LigerRMSNorm(4, init_fn="random")),
        ("casting_mode", lambda: nn.LigerRMSNorm(4, casting_mode="olmo")),
        ("dim", lambda: nn.LigerRMSNormForGemma4()),
        ("backend", lambda: nn.LigerLayerNorm(4, backend="cutile")),
        ("hidden_act", lambda: nn.LigerSwiGLUMLP(transformers.LlamaConfig(**SIZES, hidden_act="gelu"))),
        ("b must", lambda: nn.liger_swiglu(X, None)),
        ("position_ids", lambda: nn.liger_rotary_pos_emb(X, X, X[0, :1], X[0, :1], 2)),
        ("rotary_dim", lambda: nn.liger_rotary_pos_emb(X, X, X[0, :1], X[0, :1], rotary_dim=3)),
        ("ce_impl", lambda: nn.LigerFusedLinearCrossEntropyFunction.apply(X, X, IDS, ce_impl="cutile")),
        ("selected_token_ids", lambda: SCALED(selected_token_ids=IDS - 1)),
        ("selected_token_ids", lambda: SCALED(selected_token_ids=IDS[None])),
        ("hidden_size", lambda: nn.LigerForCausalLMLoss(X[0], X[0, 0], IDS, 8)),
        ("labels", lambda: nn.LigerForCausalLMLoss(X[0], X[0, 0], IDS.repeat(3), 4)),
    ],
)
def test_bad_input_is_named(argument, call):
    with pytest.raises((ValueError, TypeError), match=argument):
        call()


@dtypes
@pytest.mark.parametrize("seq_dim", [0, 1])
@pytest.mark.parametrize("width, rotary_dim", [(8, None), (4, None), (16, None), (8, 8)])
def test_rope_on_views_of_one_projection(width, rotary_dim, seq_dim, dtype, device):
    half = (rotary_dim or min(2 * width, 16)) // 2

    def eager(qkv, cos, sin):
        cos, sin = (t[:, None, :half].unsqueeze(1 - seq_dim) for t in (cos, sin))
        a, b, rest = qkv.tensor_split((half, 2 * half), -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), -1).split((4, 2, 2), 2)[:2]

    def ours(qkv, cos, sin):
        return nn.LigerStridedRopeFunction.apply(qkv[:, :, :4], qkv[:, :, 4:6], cos, sin, rotary_dim, seq_dim)

    qkv = randn(3, 5, 8, 16, dtype=dtype, device=device)
    cos, sin = randn(2, qkv.shape[seq_dim], width, dtype=dtype, device=device, grad=False)
    assert all(y.is_contiguous() for y in check(ours, eager, qkv, cos, sin))
    with pytest.raises(ValueError, match=r"^cos"):
        ours(qkv, cos[:1], sin[:1])
