"""A step's ops and layers under torch.compile, with no graph break and no second compilation, and in a CUDA graph.

tests/ascend/on_torch_2_7.py compiles every op's spec as one graph.
"""

import types

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

import liger_kernels as lk
from liger_kernels import layers
from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS

from .layers.test_layers import carriers, norm_of, swapped
from .oracle import as_tuple, gradients, randn


def tensors(*shapes):
    """Shapes with 0 for the number of tokens."""
    return lambda n, device: [randn(*(size or n for size in shape), device=device) for shape in shapes]


def rotary(n, device):
    q, k = (randn(2, n, heads, 16, device=device, grad=False).transpose(1, 2).requires_grad_() for heads in (4, 3))
    return q, k, randn(1, n, 16, device=device, grad=False), randn(1, n, 16, device=device, grad=False)


def head(n, device):
    target = torch.randint(50, (n,), device=device)
    target[1] = -100
    return randn(n, 24, device=device), randn(50, 24, device=device), target


def logits(n, device):
    return randn(n, 50, device=device), head(n, device)[2]


def mlp(layer, device):
    config = types.SimpleNamespace(hidden_size=40, intermediate_size=24, hidden_act="silu", mlp_bias=False)
    return swapped(LlamaMLP(config).to(device).requires_grad_(False), layer)


def norm(hook, layer, device):
    return swapped(norm_of(carriers(hook)[0], device, torch.float32, 40).requires_grad_(False), layer)


X = (2, 0, 40)
OPS = {
    "rms_norm": (lk.rms_norm, tensors(X, (40,))),
    "add_rms_norm": (lk.add_rms_norm, tensors(X, X, (40,))),
    "one_tensor_twice": (lambda x: lk.add_rms_norm(x, x), tensors(X)),
    "head_norm": (lambda x: lk.rms_norm(x.transpose(1, 2)), tensors((2, 0, 3, 40))),
    "column_norm": (lambda x: lk.rms_norm(x.transpose(1, 2)), tensors((2, 40, 0))),
    "gated_rms_norm": (lk.gated_rms_norm, tensors(X, X)),
    "layer_norm": (lk.layer_norm, tensors(X, (40,), (40,))),
    "swiglu": (lk.swiglu, tensors(X, X)),
    "packed_geglu": (lk.geglu, tensors(X)),
    "rope": (lk.rope, rotary),
    "rms_norm_rope": (
        lambda q, k, cos, sin, *weights: lk.rms_norm_rope(q, k, *weights, cos, sin),
        lambda n, device: [*rotary(n, device), *tensors((16,), (16,))(n, device)],
    ),
    "cross_entropy": (lk.LigerCrossEntropyLoss(label_smoothing=0.1), logits),
    "fused_loss": (lambda *t: 3 * lk.liger_fused_linear_cross_entropy(*t, max_bytes=1024), head),
    "log_probs": (lambda *t: lk.linear_log_probs(*t, temperature=0.7, return_entropy=True)[:3], head),
    "causal_loss": (lambda x, w, y: layers.LigerForCausalLMLossLayer()(None, y, 50, 9, -100, None, x, w), head),
}
LAYERS = {
    "RMSNorm": (lambda d: norm("RMSNorm", layers.LigerRMSNorm, d), tensors(X)),
    "ZeroCentered": (lambda d: norm("RMSNormZeroCentered", layers.LigerRMSNormZeroCentered, d), tensors(X)),
    "Gated": (lambda d: norm("RMSNormGated", layers.LigerRMSNormGated, d), tensors(X, X)),
    "MLP": (lambda d: mlp(layers.LigerSwiGLUMLP, d), tensors(X)),
    "TiledMLP": (lambda d: mlp(layers.LigerTiledSwiGLUMLP, d), tensors(X)),
    "LongTiledMLP": (lambda d: mlp(layers.LigerTiledSwiGLUMLP, d), lambda n, d: [randn(11 * n, 40, device=d)]),
    "QuickGELU": (lambda d: layers.LigerQuickGELU(), tensors(X)),
    "rotary": (lambda d: layers.liger_rotary_pos_emb_layer(), rotary),
}
#: The specs have one size, so they serve the CUDA graphs alone.
FROM_SPECS = {
    f"spec {op.name}": (op.ours, lambda _, device, op=op: op.inputs(SMALL.on(str(device), torch.float32)))
    for op in SPECS
}


def case(name, device):
    return OPS[name] if name in OPS else (LAYERS[name][0](device), LAYERS[name][1])


def results(function, inputs):
    outputs = as_tuple(function(*inputs))
    return outputs + gradients(outputs, inputs, [y.detach().cos() for y in outputs])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # `gradients` retains the graph
        yield


def compiled(function, device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OPS, *LAYERS])
def test_fullgraph_with_dynamic_shapes(device, launches, name):
    function, make = case(name, device)
    fast = compiled(lambda *inputs: function(*inputs), device)
    for n, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = make(n, device)
        launches.clear()
        with torch.compiler.set_stance(stance):
            got = results(fast, inputs)
        assert launches
        torch.testing.assert_close(got, results(function, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["INFERENCE", "TRAINING"])
def test_a_kernelized_model(device, launches, mode):
    import kernels

    config = transformers.Qwen3Config(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        use_cache=False,
    )
    model = transformers.Qwen3ForCausalLM(config).to(device).train(mode == "TRAINING")
    ids = torch.randint(32, (2, 5), device=device)

    def step(forward):
        with torch.set_grad_enabled(model.training):
            loss = forward(ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, list(model.parameters())) if model.training else ()

    want, mode = step(model), kernels.Mode[mode] | kernels.Mode.TORCH_COMPILE
    hooks = {hook: {device.type: lk._register.repository_of(hook)} for hook in lk._register.LAYER_OF_HOOK}
    try:
        with kernels.use_kernel_mapping(hooks, inherit_mapping=False):
            kernels.kernelize(model, mode=mode, use_fallback=False)
        torch.testing.assert_close(step(compiled(model, device)), want)
    finally:  # kernels 0.16 swaps the rotary function for the whole process
        with kernels.use_kernel_mapping({}, inherit_mapping=False):
            kernels.kernelize(model, mode=mode)
    assert (launches.count("norm_forward_kernel"), launches.count("rope_kernel")) == (5, 1 + model.training)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*OPS, *LAYERS, *FROM_SPECS])
def test_cuda_graph(device, name):
    function, make = FROM_SPECS.get(name) or case(name, device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        inputs = make(6, device)
        results(function, inputs)
    with torch.cuda.graph(graph, stream=stream):
        got = results(function, inputs)
    fresh = make(6, device)
    for old, new in zip(inputs, fresh, strict=True):
        if isinstance(old, torch.Tensor):
            old.detach().copy_(new)
    graph.replay()
    torch.testing.assert_close(got, results(function, fresh))
