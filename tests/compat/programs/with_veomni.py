"""The Liger backends of VeOmni's registry, and its hand-scheduled passes, match its eager ones or transformers'."""

import torch
import torch.nn.functional as F
from small import DEVICE, compare
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP
from veomni.distributed.sequence_parallel import op_wrappers
from veomni.ops import liger
from veomni.ops.kernels.cross_entropy.liger import fused_liger_kernel_cross_entropy

NORM = {"norm_forward_kernel", "norm_backward_kernel"}


def tensors(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def backends(ours):
    """The registry itself hands these out only on a GPU."""
    x, weight, head = inputs = tensors((5, 8), (8,), (11, 8))
    mlp = LlamaMLP(LlamaConfig(hidden_size=8, intermediate_size=12, num_attention_heads=2)).to(DEVICE)
    labels = torch.tensor([1, 4, -100, 0, 10], device=DEVICE)
    if ours:
        x = liger._liger_rms_norm_qwen3_5_factory()(liger._liger_rms_norm_factory()(x, weight, 0.1), weight, 0.1)
        hidden = liger._liger_swiglu_factory()(mlp, x)
        loss, _ = fused_liger_kernel_cross_entropy(labels=labels, hidden_states=hidden, weights=head)
    else:
        x = F.rms_norm(F.rms_norm(x, (8,), weight, 0.1), (8,), 1 + weight, 0.1)
        loss = F.cross_entropy(mlp(x) @ head.T, labels)
    return loss, torch.autograd.grad(loss, inputs)


@torch.no_grad()
def passes(ours):
    x, weight, dy, cos, sin = tensors((5, 2, 8), (8,), (5, 2, 8), (5, 4), (5, 4))
    norm = op_wrappers._build_rms_norm("qwen3_5", "liger_kernel" if ours else "eager")
    rotary = op_wrappers._LigerRotary() if ours else op_wrappers._EagerRotary()
    y, of_norm = norm.forward(x, weight, 0.1)
    y, of_rotary = rotary.forward(y, cos.repeat(1, 2), sin.repeat(1, 2))
    return y, norm.backward(*rotary.backward(dy, of_rotary), of_norm)


compare(backends, NORM | {"glu_kernel", "token_kernel"})
compare(passes, NORM | {"rope_kernel"})
