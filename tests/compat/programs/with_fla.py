"""Qwen3.5 with our convolution and flash-linear-attention's delta rule: a packed batch trains as its sequences do."""

import copy
import sys

import torch
import triton

from liger_kernels import _runtime

DEVICE = _runtime.default_device()
_run = triton.runtime.Autotuner.run


def run_untuned(kernel, *arguments, **named):
    """Tuning takes minutes on a GPU, and the interpreter has no clock for it."""
    kernel.configs = kernel.configs[:1]
    return _run(kernel, *arguments, **named)


triton.runtime.Autotuner.run = run_untuned

from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening  # noqa: E402
from transformers.integrations import hub_kernels  # noqa: E402

if DEVICE.type == "cpu":  # its kernels run in Triton's interpreter
    hub_kernels._PACKAGE_SUPPORTED_DEVICES["fla"] += ("cpu",)

from transformers.models.qwen3_5 import modeling_qwen3_5  # noqa: E402

import liger_kernels  # noqa: E402
from liger_kernels._recognize.convolutions import written_function  # noqa: E402
from tests.oracle import recording  # noqa: E402
from tests.patching.models import HYBRID, TEXT, assert_same_gradients, outcome, step  # noqa: E402


class Counter(int):
    """fla's kernels widen their loops' counters, which in the interpreter are Python's integers."""

    def to(self, dtype):
        return self


if DEVICE.type == "cpu":
    for module in [module for name, module in sys.modules.items() if name.startswith("fla.ops.")]:
        module.range = lambda *bounds: [Counter(i) for i in range(*bounds)]

# On a GPU, fla's fp32 matmuls are TF32. Its tiles there are made for Qwen3.5's own size of head.
HEAD_SIZE, TOLERANCE = (16, 1e-4) if DEVICE.type == "cpu" else (128, 1e-2)
HEADS = {"linear_num_key_heads": 2, "linear_key_head_dim": HEAD_SIZE, "linear_value_head_dim": HEAD_SIZE}

torch.manual_seed(0)
plain = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **TEXT | HYBRID | HEADS))
with torch.no_grad():
    for name, parameter in plain.named_parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.15)
        if name.endswith("A_log"):  # a slow decay, so that a state that passed a boundary would show
            parameter.fill_(-3)
ours = copy.deepcopy(plain.to(DEVICE).train())
liger_kernels.patch(ours)

sequences = [torch.randint(3, 60, (length,)).tolist() for length in (70, 2, 9)]
collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
packed = collate([{"input_ids": ids} for ids in sequences])
packed = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in packed.items()}
results = []
for inputs in (packed, {key: value for key, value in packed.items() if key != "seq_idx"}):
    with recording() as launches:
        results.append(step(ours, inputs | {"use_cache": False}))
    assert launches.count("window_kernel") == 2 and outcome(ours, "causal_conv") == "ran", launches

# The oracle is the plain model on each sequence by itself, with the delta rule in PyTorch.
modeling_qwen3_5.torch_chunk_gated_delta_rule = written_function(modeling_qwen3_5.torch_chunk_gated_delta_rule)
alone = [torch.tensor([ids], device=DEVICE) for ids in sequences]
losses = [plain(ids, labels=ids, use_cache=False).loss * (ids.numel() - 1) for ids in alone]
loss = sum(losses) / sum(ids.numel() - 1 for ids in alone)
loss.backward()
for output, gradients in results:
    torch.testing.assert_close(output.loss, loss, rtol=TOLERANCE / 10, atol=0)
    assert_same_gradients(gradients, {name: p.grad for name, p in plain.named_parameters()}, TOLERANCE)
