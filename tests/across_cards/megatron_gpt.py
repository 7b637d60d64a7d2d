"""Checks for each rank: megatron-core's own GPT trains with our parts as it does without."""

import collections
import contextlib
import sys
import typing
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
import typing_extensions

from ..oracle import recording
from ..test_docs import blocks

WORDS, LENGTH, STEPS = 64, 6, 3


def start_megatron(device):
    """It takes a GPU and Python 3.12 for granted."""
    if sys.version_info < (3, 12):
        typing.override, warn = typing_extensions.override, warnings.warn
        warnings.warn = lambda *arguments, skip_file_prefixes=(), **named: warn(*arguments, **named)
    torch.compiler.set_stance("force_eager")  # its own fusions, which would take minutes to compile
    if device == "cpu":
        torch.cuda.current_device = lambda: "cpu"
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()  # there is no dropout


def config_with(**changes):
    from megatron.core.transformer.transformer_config import TransformerConfig

    return TransformerConfig(
        num_layers=1,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=2,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.3,
        use_cpu_initialization=True,
        tensor_model_parallel_size=dist.get_world_size(),
        **changes,
    )


class Run(typing.NamedTuple):
    losses: torch.Tensor
    weights: dict
    launches: collections.Counter


def train(device, **changes):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config_with(**changes), spec, WORDS, LENGTH).to(device)
    tokens = torch.randint(WORDS, (2, LENGTH + 1)).to(device)
    positions = torch.arange(LENGTH, device=device).expand(2, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    with recording() as launches:
        for _ in range(STEPS):
            losses.append(model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]))
            losses[-1].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1].mean() < losses[0].mean()
    return Run(torch.stack(losses).detach(), dict(model.named_parameters()), collections.Counter(launches))


def assert_same(ours, plain):
    torch.testing.assert_close(ours.losses, plain.losses, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.weights, plain.weights, rtol=1e-4, atol=1e-5)


def label_smoothing(device):
    """Megatron spreads it over each rank's own words, so the ranks' losses differ."""
    from liger_kernel.megatron import LigerMegatronCrossEntropy
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    target, upstream = torch.randint(9 * dist.get_world_size(), (3, 2)).to(device), torch.randn(3, 2).to(device)
    logits = torch.randn(dist.get_world_size(), 3, 2, 9)[dist.get_rank()].to(device).requires_grad_()
    want = vocab_parallel_cross_entropy(logits.clone(), target, 0.2)
    got = LigerMegatronCrossEntropy(label_smoothing=0.2)(logits, target, dist.group.WORLD)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, upstream) for loss in (got, want)))


def norm_that_megatron_builds(device):
    from megatron.core.ops.norm.liger_norm import LigerRMSNorm

    norm = LigerRMSNorm(config_with(layernorm_zero_centered_gamma=True, sequence_parallel=True), 16, 1e-5).to(device)
    assert norm.weight.sequence_parallel and not norm.weight.any() and list(norm.state_dict()) == ["weight"]
    x = torch.randn(3, 2, 16, device=device)
    torch.nn.init.normal_(norm.weight)
    with recording() as launches:
        torch.testing.assert_close(norm(x), F.rms_norm(x, (16,), 1 + norm.weight, 1e-5))
    assert launches == ["norm_forward_kernel"]


def gpt(device):
    """It comes last, since the patch stays."""
    from liger_kernel.megatron import apply_liger_kernel_to_megatron
    from megatron.core import tensor_parallel
    from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

    plain, gate_and_up = train(device), torch.randn(3, 8).to(device)
    clamped = bias_swiglu_impl(gate_and_up, None, clamp_value=0.5)
    assert not plain.launches

    by_config = train(device, cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="liger")
    assert_same(by_config, plain)
    assert by_config.launches == {"token_kernel": 2 * STEPS}

    own_loss = tensor_parallel.vocab_parallel_cross_entropy
    exec(blocks("across-cards.md")[-1], {})
    apply_liger_kernel_to_megatron(rms_norm=True, cross_entropy=True, swiglu=True)  # a second time
    assert tensor_parallel.vocab_parallel_cross_entropy.__wrapped__ is own_loss
    for fusion in (False, True):
        patched = train(device, cross_entropy_loss_fusion=fusion)
        assert_same(patched, plain)
        counts = [patched.launches[name] // STEPS for name in ("norm_forward_kernel", "glu_kernel", "token_kernel")]
        assert counts == [3, 2, 2], patched.launches

    assert torch.equal(bias_swiglu_impl(gate_and_up, None, clamp_value=0.5), clamped)  # it is left to Megatron

    logits, target = torch.randn(3, 2, 9).to(device), torch.randint(9 * dist.get_world_size(), (3, 2)).to(device)
    got = tensor_parallel.vocab_parallel_cross_entropy(logits, target, 0.1)  # over Megatron's default group
    torch.testing.assert_close(got, own_loss(logits, target, 0.1))
