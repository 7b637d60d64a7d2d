"""What a layer fuses, what that saves, and what makes it step aside."""

import pytest
import torch
from torch import nn

import liger_kernels
from liger_kernels._runtime import Launch

from .models import assert_same_step, batch, build, pair

ALL = "fuse_layers, norm + projections, residual + norm + MLP"
SANDWICH = "fuse_layers, norm + projections, norm + residual, norm + MLP"
SCALED = "fuse_layers, norm + projections, scale + residual, norm + MLP"
PARTS = ["input_layernorm", "post_attention_layernorm", "self_attn", "mlp"]
PARTS += ["self_attn.k_proj", "self_attn.q_norm", "mlp.gate_proj", "mlp.down_proj", "mlp.act_fn"]


def our_nodes(tensor):
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return sorted(node._forward_cls.__name__.lstrip("_") for node in seen if hasattr(node, "_forward_cls"))


@pytest.mark.parametrize(
    ("name", "layer", "attention", "nodes"),
    [
        ("llama", ALL, "rope", "ResidualNormMLP NormQKV Rope"),
        ("qwen2", ALL, "rope", "ResidualNormMLP NormQKV Rope"),
        ("phi3", ALL, "rope", "ResidualNormMLP NormQKV Rope"),
        ("qwen3", ALL, "rope, with q_norm and k_norm", "ResidualNormMLP NormQKV NormRope"),
        ("gemma3_text", SANDWICH, "rope, with q_norm and k_norm", "ResidualNormMLP NormQKV NormRope NormAdd NormAdd"),
        ("qwen3_moe", ALL[:-6], "rope, with q_norm and k_norm", "Norm NormQKV NormRope"),
        ("granite", SCALED, "rope", "ResidualNormMLP NormQKV Rope"),
    ],
)
def test_the_report_says_what_was_fused(device, name, layer, attention, nodes):
    model = build(name, device)
    swapped = liger_kernels.patch(model).swapped
    assert (swapped.get("model.layers.0"), swapped["model.layers.0.self_attn"]) == (layer, attention)
    for _ in range(2):  # recording outputs leaves hooks behind
        assert our_nodes(model(**batch(device=device)).loss) == sorted([*nodes.split(), "Norm", "Precomputed"])
        model(**batch(device=device), output_hidden_states=True)


def test_the_switch_keeps_every_module_apart(device):
    (plain, ours), inputs = pair("qwen3", device), batch(device=device)
    assert liger_kernels.patch(ours, fuse_layers=False).left == {"model.layers.0": "fuse_layers is off"}
    assert our_nodes(ours(**inputs).loss) == ["GLU", *["Norm"] * 5, "Precomputed", "Rope"]
    assert_same_step(ours, plain, inputs)


def test_neither_a_norms_output_nor_the_gated_product_is_kept(device):
    model, inputs, sizes = build("llama", device), batch(device=device), []
    for fuse in (False, True):
        liger_kernels.patch(model, fuse_layers=fuse, skip_padding=False)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t) or t, lambda t: t):
            model(**inputs)
        sizes.append(sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept}.values()))
    widths = 2 * model.config.hidden_size + model.config.intermediate_size
    assert sizes[0] - sizes[1] == 4 * widths * inputs["input_ids"].numel()


def _halved(value):
    return (0.5 * value[0], *value[1:]) if isinstance(value, tuple) else 0.5 * value


def _halve_input(module, args, kwargs):
    return (_halved(args), kwargs) if args else (args, kwargs | {"hidden_states": 0.5 * kwargs["hidden_states"]})


def _wrap_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: _halved(forward(*args, **kwargs))


MEDDLING = {
    "pre-hook": lambda module: module.register_forward_pre_hook(_halve_input, with_kwargs=True),
    "hook": lambda module: module.register_forward_hook(lambda module, args, output: _halved(output)),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(lambda module, d: _halved(d)),
    "forward": _wrap_forward,
}


@pytest.mark.slow
@pytest.mark.parametrize("how", MEDDLING)
@pytest.mark.parametrize("part", PARTS)
def test_what_is_put_on_a_part_after_patching_takes_effect(device, part, how):
    plain, ours = pair("qwen3", device)
    for model in (plain, ours):
        MEDDLING[how](model.model.layers[0].get_submodule(part))
    assert_same_step(ours, plain, batch(device=device))


@pytest.mark.filterwarnings("ignore:The loss is computed from all the logits")
def test_a_global_hook_sees_every_part(device):
    model, seen = pair("qwen3", device)[1], set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(**batch(device=device))
    assert seen >= {model.model.layers[0].get_submodule(part) for part in PARTS}


@pytest.mark.parametrize("part", ["mlp", "self_attn"])
def test_a_class_that_overrides_call(device, part):
    def twice(self, *args, **kwargs):
        nn.Module.__call__(self, *args, **kwargs)
        return _halved(nn.Module.__call__(self, *args, **kwargs))

    plain, ours = pair("llama", device)
    for module in (model.model.layers[0].get_submodule(part) for model in (plain, ours)):
        module.__class__ = type("Twice", (type(module),), {"__call__": twice})
    assert_same_step(ours, plain, batch(device=device))


def test_a_mode_that_changes_linear_layers(device):
    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is nn.functional.linear:
                args = args[0], args[1].tanh(), *args[2:]
            return function(*args, **kwargs or {})

    plain, ours = pair("llama", device)
    liger_kernels.patch(ours, cross_entropy=True)
    with Rounding():
        assert_same_step(ours, plain, batch(device=device))


@pytest.mark.parametrize("change", ["eps", "parametrized", "replaced", "frozen"])
def test_a_part_that_changes_after_patching(device, change):
    plain, ours = pair("qwen3", device)
    for layer in (plain.model.layers[0], ours.model.layers[0]):
        if change == "eps":
            layer.self_attn.k_norm.variance_epsilon = layer.input_layernorm.variance_epsilon = 0.5
        elif change == "parametrized":
            for part in (layer.mlp.up_proj, layer.self_attn.q_norm, layer.input_layernorm):
                nn.utils.parametrize.register_parametrization(part, "weight", nn.Tanh())
        elif change == "replaced":
            layer.self_attn.q_norm = layer.post_attention_layernorm = nn.Identity()
        else:
            layer.requires_grad_(False).self_attn.v_proj.requires_grad_()
    assert_same_step(ours, plain, batch(device=device))


@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_another_length_is_no_other_kernel(device, monkeypatch, name):
    """Triton compiles for each constant, and for whether a number is 1 and it or an address is a multiple of 16."""
    model, kinds, plain = pair(name, device)[1], set(), Launch.__call__

    def call(launch, *tensors):
        named = zip(launch.kernel.arg_names, (*tensors, *launch.arguments), strict=True)
        kind = [launch.kernel, *launch.options.values()]
        for key, value in named:
            if torch.is_tensor(value):
                kind.append((value.dtype, value.data_ptr() % 16 == 0))
            elif not key.startswith("n_"):
                kind.append((value == 1, value % 16 == 0) if type(value) is int and key.islower() else value)
        kinds.add(tuple(kind))
        plain(launch, *tensors)

    monkeypatch.setattr(Launch, "__call__", call)
    counts = []
    for length in (16, 7, 2, 33):
        ids = torch.randint(3, 60, (2, length), device=device)
        model(ids, labels=ids, use_cache=False).loss.backward()
        counts.append(len(kinds))
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "qwen3_moe"])
def test_decoding_with_a_cache(device, launches, name):
    ids = batch(device=device)["input_ids"]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    models = (model.eval() for model in pair(name, device, output_router_logits=False))
    want, got = (model.generate(ids, **options, return_dict_in_generate=True).logits for model in models)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert launches.count("norm_rope_kernel") == 3 and launches.count("norm_forward_kernel") in (9, 15)


def test_a_wrong_call_of_a_layer_is_refused_as_before(device):
    layer, x = pair("llama", device)[1].model.layers[0], torch.randn(1, 2, 32, device=device)
    with pytest.raises(TypeError, match="multiple values"):
        layer(x, hidden_states=x)
    with pytest.raises(TypeError, match="hidden_states"):
        layer()
