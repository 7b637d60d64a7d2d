"""The layers in the place of a user's own classes and functions: placeholders, and bodies that we do not know."""

import abc
import functools
import math
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from kernels import Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from torch import nn
from transformers.activations import ACT2FN
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.llama.modeling_llama import LlamaRMSNorm, rotate_half

from liger_kernels import layers
from liger_kernels._recognize.mlps import examine_mlp
from liger_kernels._recognize.norms import examine_norm
from liger_kernels._recognize.placeholders import is_placeholder
from liger_kernels._register import LAYER_OF_HOOK, ImportedLayer

from ..oracle import randn
from .test_layers import MLP_LAYERS, UNKNOWN_NORMS, assert_same, normalized, swapped

pytestmark = pytest.mark.filterwarnings("error:liger_kernels runs")

PLACEHOLDERS = [
    "return NotImplementedError",
    "raise NotImplementedError",
    "return NotImplementedError()",
    "raise NotImplementedError()",
    "return NotImplementedError('kernelize me')",
    "raise NotImplementedError('kernelize me') from None",
    "raise NotImplementedError(f'{type(self).__name__} got {x.shape!r:>9}')",
    "raise NotImplementedError('%s: {}'.format(x.dtype) % self)",
    "'''Why.'''; raise NotImplementedError",
    "message = f'{self} needs a kernel'; raise NotImplementedError(message)",
    "del x; raise NotImplementedError",
    "raise NoKernel('a subclass')",
    "return NotImplemented",
    "'''Only a docstring.'''",
    "'''Why.'''; pass",
    "pass",
    "...",
    "del x",
    "return ...",
    "return None",
]
REAL_BODIES = [
    "return x",
    "return 0",
    "x.mul_(2)",
    "raise ValueError('not today')",
    "raise ValueError(NotImplementedError)",
    "NotImplementedError; return x",
    "return self.dispatch(x, NotImplementedError)",
    "return x if x.is_cpu else NotImplemented",
    "if x.is_cpu: return x\n    raise NotImplementedError",
    "if x.dim() == 9: raise NotImplementedError\n    return x",
    "try: return self.fast(x)\n    except AttributeError: raise NotImplementedError",
    "for each in self.all: return each(x)\n    raise NotImplementedError",
    "yield x",
]


def written(body, parameters="self, x"):
    """A function without a source file, as in `python -c`."""
    namespace = {"NoKernel": type("NoKernel", (NotImplementedError,), {})}
    exec(f"def forward({parameters}):\n    {body}", namespace)
    return namespace["forward"]


def module_with(forward, **attributes):
    """An instance of a new class, about which nothing is known or has been said yet."""
    module = type("Mine", (nn.Module,), {"forward": forward} if forward else {})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def placeholder(parameters="self, x", **attributes):
    return module_with(written("raise NotImplementedError", parameters), **attributes)


def kernelized(module, layer, device):
    use_kernel_forward_from_hub("Hook")(type(module))
    with use_kernel_mapping({"Hook": {device.type: ImportedLayer(layer)}}, inherit_mapping=False):
        return kernelize(module, mode=Mode.TRAINING, device=device.type, use_fallback=False)


def weight(device):
    return nn.Parameter(torch.randn(64, device=device))


def projections(device):
    sizes = {"gate_proj": (8, 24), "up_proj": (8, 24), "down_proj": (24, 8)}
    return {name: nn.Linear(*size, device=device) for name, size in sizes.items()}


@pytest.mark.parametrize("body", PLACEHOLDERS)
def test_every_way_to_write_a_placeholder(device, launches, body):
    norm = module_with(written(body), weight=weight(device), variance_epsilon=0.1)
    x = randn(3, 64, device=device)
    torch.testing.assert_close(kernelized(norm, layers.LigerRMSNorm, device)(x), F.rms_norm(x, (64,), norm.weight, 0.1))
    assert launches == ["norm_forward_kernel"]


@pytest.mark.parametrize("body", REAL_BODIES)
def test_what_is_no_placeholder(body):
    assert not is_placeholder(written(body))


def test_placeholders_that_are_inherited_abstract_or_absent(device, launches):
    class NoKernel(NotImplementedError):
        pass

    class Base(nn.Module):
        @abc.abstractmethod
        def forward(self, x):
            raise NoKernel(f"{super().__repr__()} needs a kernel")

    x = randn(3, 64, device=device)
    for norm in (type("Heir", (Base,), {})(), module_with(None)):
        norm.weight, norm.variance_epsilon = weight(device), 0.1
        torch.testing.assert_close(swapped(norm, layers.LigerRMSNorm)(x), F.rms_norm(x, (64,), norm.weight, 0.1))
    assert launches == ["norm_forward_kernel"] * 2


def llama_rotary(q, k, cos, sin, axis):
    return tuple(x * cos.unsqueeze(axis) + rotate_half(x) * sin.unsqueeze(axis) for x in (q, k))


GELU_TANH = functools.partial(F.gelu, approximate="tanh")
ACTIVATIONS = {
    layers.LigerSiLU: F.silu,
    layers.LigerGELU: F.gelu,
    layers.LigerGELUTanh: GELU_TANH,
    layers.LigerQuickGELU: lambda x: x * torch.sigmoid(1.702 * x),
}
LOSS_PARAMETERS = (
    "logits, labels, vocab_size, num_items_in_batch=None, ignore_index=-100, shift_labels=None, hidden_states=None, "
    "lm_head_weight=None, lm_head_bias=None, **kwargs"
)
CONVOLUTION_PARAMETERS = {
    layers.LigerCausalConv1d: "x, weight, bias=None, activation=None, dilation=1, **kwargs",
    layers.LigerCausalConv1dUndilated: "x, weight, bias=None, activation=None, **kwargs",
    layers.LigerCausalConv1dUpdate: "x, state, weight, bias=None, activation=None",
}
LAYERS = [layer for name in layers.__all__ if isinstance(layer := getattr(layers, name), type)]
WITHOUT_A_KERNEL = (layers.LigerLinear, layers.LigerSiLU, layers.LigerGELU, layers.LigerGELUTanh)


def case(layer, device):
    """A placeholder for the layer, the formula that it is to get, and inputs."""
    x, w = randn(2, 3, 64, device=device), weight(device)
    if layer is layers.LigerRMSNorm:
        return placeholder(weight=w, variance_epsilon=0.1), lambda x: w * normalized(x, 0.1), [x]
    if layer is layers.LigerRMSNormZeroCentered:
        return placeholder(weight=w, eps=0.1), lambda x: (1 + w) * normalized(x, 0.1), [x]
    if layer is layers.LigerRMSNormGated:
        module = placeholder("self, x, gate=None", weight=w, variance_epsilon=0.1, activation="sigmoid")
        return module, lambda x, gate: w * normalized(x, 0.1) * gate.sigmoid(), [x, randn(2, 3, 64, device=device)]
    if layer is layers.liger_rotary_pos_emb_layer:
        q, k = (randn(2, heads, 3, 16, device=device) for heads in (4, 2))
        cos, sin = torch.randn(2, 2, 3, 16, device=device)
        module = placeholder("self, q, k, cos, sin, unsqueeze_dim=1")
        return module, functools.partial(llama_rotary, axis=1), [q, k, cos, sin]
    if layer in MLP_LAYERS:
        mlp, act = placeholder(**projections(device)), F.silu if "SwiGLU" in layer.__name__ else GELU_TANH
        return mlp, lambda x: mlp.down_proj(act(mlp.gate_proj(x)) * mlp.up_proj(x)), [randn(2, 11, 8, device=device)]
    if layer in CONVOLUTION_PARAMETERS:
        module, taps = placeholder(f"self, {CONVOLUTION_PARAMETERS[layer]}"), randn(3, 4, device=device)
        if layer is layers.LigerCausalConv1dUpdate:  # no tap meets the state, which each call changes
            state, taps = torch.zeros(2, 3, 0, device=device), randn(3, 1, device=device)
            return module, lambda x, state, taps: x * taps, [x, state, taps]
        return module, lambda x, taps: F.conv1d(F.pad(x, (3, 0)), taps[:, None], groups=3), [x, taps]
    if layer is layers.LigerLinear:
        plain = nn.Linear(64, 5, device=device)
        return placeholder(weight=plain.weight, bias=plain.bias), plain, [x]
    if layer is layers.LigerForCausalLMLossLayer:
        return placeholder(f"self, {LOSS_PARAMETERS}"), ForCausalLMLoss, [x, torch.randint(64, (2, 3)).to(device), 64]
    return placeholder(), ACTIVATIONS[layer], [x]


def with_gradients(function, inputs, module):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [t for t in (*inputs, *module.parameters()) if getattr(t, "requires_grad", False) and t.is_leaf]
    return outputs, torch.autograd.grad(outputs, leaves, [y.detach().cos() for y in outputs])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_placeholder_gets_the_layer_s_formula(device, launches, layer):
    module, formula, inputs = case(layer, device)
    got = with_gradients(kernelized(module, layer, device), inputs, module)
    torch.testing.assert_close(got, with_gradients(formula, inputs, module))
    assert bool(launches) == (layer not in WITHOUT_A_KERNEL)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_a_placeholder_compiles_into_one_graph(device, launches, layer):
    torch.compiler.reset()
    module, formula, inputs = case(layer, device)
    compiled = torch.compile(kernelized(module, layer, device), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), formula(*inputs))
    assert bool(launches) == (layer not in WITHOUT_A_KERNEL)


@pytest.mark.parametrize("default_axis", [1, 2])
def test_a_rotary_function_that_is_a_placeholder_keeps_its_default_axis(device, launches, default_axis):
    function = written("return NotImplementedError", f"q, k, cos, sin, unsqueeze_dim={default_axis}")
    rotary = swapped(use_kernel_forward_from_hub("rotary_pos_emb")(function), layers.liger_rotary_pos_emb_layer)
    inputs = [*torch.randn(2, 2, 3, 3, 16, device=device), *torch.randn(2, 2, 3, 16, device=device)]
    torch.testing.assert_close(rotary(*inputs), llama_rotary(*inputs, default_axis))
    torch.testing.assert_close(rotary(*inputs, 3 - default_axis), llama_rotary(*inputs, 3 - default_axis))
    assert launches == ["rope_kernel"] * 2


def test_other_functions_that_are_placeholders(device):
    x, labels = randn(2, 3, 64, device=device), torch.randint(64, (2, 3), device=device)
    loss, silu = (use_kernel_forward_from_hub("Hook")(written("...", names)) for names in (LOSS_PARAMETERS, "x"))
    got = swapped(loss, layers.LigerForCausalLMLossLayer)(x, labels, 64)
    torch.testing.assert_close(got, ForCausalLMLoss(x, labels, 64))
    assert torch.equal(swapped(silu, layers.LigerSiLU)(x), F.silu(x))


@pytest.mark.parametrize(
    ("layer", "attribute"),
    [
        *((layers.LigerRMSNorm, name) for name in ("weight", "variance_epsilon")),
        *((layers.LigerRMSNormZeroCentered, name) for name in ("weight", "eps")),
        *((layers.LigerRMSNormGated, name) for name in ("weight", "variance_epsilon", "activation")),
        *((layer, name) for layer in MLP_LAYERS for name in ("gate_proj", "up_proj", "down_proj")),
        (layers.LigerLinear, "weight"),
    ],
)
def test_an_attribute_that_a_placeholder_lacks_is_named(device, layer, attribute):
    module, _, inputs = case(layer, device)
    delattr(module, attribute)
    with pytest.raises(AttributeError, match=rf"^Mine has no `{attribute}`\. .* the layer's formula, which reads"):
        swapped(module, layer)(*inputs)


def test_a_linear_placeholder_needs_no_bias(device):
    x, w = torch.randn(2, 4, 8, device=device)
    assert torch.equal(swapped(placeholder(weight=w), layers.LigerLinear)(x), F.linear(x, w))


def test_bad_input_to_a_placeholder_gets_our_error(device):
    gated, _, (x, gate) = case(layers.LigerRMSNormGated, device)
    forward = swapped(gated, layers.LigerRMSNormGated)
    with pytest.raises(ValueError, match=r"^gate must be a tensor"):
        forward(x)
    with pytest.raises(ValueError, match=r"^weight"):
        forward(x[..., :5], gate[..., :5])
    gated.activation = "relu"
    with pytest.raises(ValueError, match=r"^activation must be one of .*'silu'.* not 'relu'"):
        forward(x, gate)
    rotary, _, (q, k, cos, sin) = case(layers.liger_rotary_pos_emb_layer, device)
    with pytest.raises(ValueError, match="cos"):
        swapped(rotary, layers.liger_rotary_pos_emb_layer)(q, k, cos[:, :2], sin[:, :2])


def only_on_some_branch(self, x):
    if x.dim() > 4:
        raise NotImplementedError
    return self.weight * normalized(x, self.eps) + 1


def counts_calls(self, x):
    self.calls = 1
    return self.weight * normalized(x, self.eps)


NO_FORMULA = "it matches none of the kernels' formulas"
NORM_REASONS = {
    "op": (UNKNOWN_NORMS["clamps"], "it uses the operation `clamp`"),
    "formula": (UNKNOWN_NORMS["centers"], NO_FORMULA),
    "gradient": (UNKNOWN_NORMS["detaches"], NO_FORMULA),
    "eps": (UNKNOWN_NORMS["own eps"], "it does not take its eps from one of the attributes variance_epsilon, eps"),
    "attribute": (UNKNOWN_NORMS["optional"], "it reads the attribute `gain`"),
    "branch": (only_on_some_branch, "`only_on_some_branch` branches"),
    "state": (counts_calls, "`counts_calls` assigns to an attribute"),
    "dtype": (lambda self, x: (self.weight * normalized(x, self.eps)).float(), "its result has another dtype"),
    "size": (lambda self, x: normalized(x.view(-1, 64), self.eps), "a trial on small CPU tensors ends in RuntimeError"),
    "decorator": (torch.no_grad()(UNKNOWN_NORMS["optional"]), "`decorate_context` branches"),
}


def assert_runs_as_written_with_one_warning(module, layer, inputs, reason, wrap=lambda forward: forward):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            got = wrap(swapped(module, layer))(*inputs)
            torch.testing.assert_close(got, module(*inputs), rtol=0, atol=0)
    (message,) = [str(each.message) for each in caught if "liger_kernels" in str(each.message)]
    assert re.match(rf"liger_kernels runs \S+ as it is written, without a kernel: {re.escape(reason)}", message)
    return message


@pytest.mark.parametrize("name", NORM_REASONS)
def test_the_warning_gives_the_reason(device, launches, name):
    forward, reason = NORM_REASONS[name]
    norm, x = module_with(forward, weight=weight(device), eps=0.1, gain=3), randn(3, 64, device=device)
    assert "Mine.forward" in assert_runs_as_written_with_one_warning(norm, layers.LigerRMSNorm, [x], reason)
    assert not launches


def unknown_case(layer, device):
    """A real body that the layer does not know, inputs, and the reason to give."""
    module, formula, inputs = case(layer, device)
    count = len(inputs)
    type(module).forward = lambda self, *inputs, **named: formula(*inputs[:count]) if inputs else None
    if layer in CONVOLUTION_PARAMETERS:
        return module, inputs, "it takes (self, *inputs, **named)"
    return module, inputs, "it is not transformers'" if "Loss" in layer.__name__ else "`<lambda>` branches"


@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_runs_an_unknown_body_as_written(device, launches, layer):
    module, inputs, reason = unknown_case(layer, device)
    assert_runs_as_written_with_one_warning(module, layer, inputs, reason)
    assert not launches


def one_graph(forward):
    torch.compiler.reset()
    return torch.compile(lambda *inputs: forward(*inputs), fullgraph=True, backend="eager")


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_the_warning_breaks_no_graph(device, layer):
    module, inputs, reason = unknown_case(layer, device)
    assert_runs_as_written_with_one_warning(module, layer, inputs, reason, one_graph)


@pytest.mark.parametrize("wrap", [lambda forward: forward, pytest.param(one_graph, marks=pytest.mark.slow)])
def test_a_known_body_with_an_unknown_activation_warns_too(device, wrap):
    def mlp_forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    def gated_forward(self, x, gate):
        return self.weight * normalized(x, self.eps) * ACT2FN[self.activation](gate)

    mlp, x = module_with(mlp_forward, act_fn=nn.ReLU(), **projections(device)), randn(3, 64, device=device)
    reason = "its `act_fn` is an activation that the kernels do not have"
    assert_runs_as_written_with_one_warning(mlp, layers.LigerSwiGLUMLP, [x[:, :8]], reason, wrap)
    if wrap is not one_graph:  # ACT2FN builds a module on each look-up
        norm = module_with(gated_forward, weight=weight(device), eps=0.1, activation="relu")
        reason = "the kernels do not have its activation, relu"
        assert_runs_as_written_with_one_warning(norm, layers.LigerRMSNormGated, [x, x], reason)


def test_a_function_is_named_in_the_warning(device):
    @use_kernel_forward_from_hub("rotary_pos_emb")
    def scaled(q, k, cos, sin, unsqueeze_dim=1):
        return q * cos.unsqueeze(unsqueeze_dim), k * sin.unsqueeze(unsqueeze_dim)

    layer = layers.liger_rotary_pos_emb_layer
    assert "runs scaled as" in assert_runs_as_written_with_one_warning(
        scaled, layer, case(layer, device)[2], NO_FORMULA
    )


def test_an_activation_is_known_by_what_it_computes(device, launches):
    quick, x = module_with(lambda self, x: torch.sigmoid(x * 1.702) * x), randn(3, 64, device=device)
    assert_same(swapped(quick, layers.LigerQuickGELU), quick, [x])
    assert launches
    exact = module_with(lambda self, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))))
    assert_runs_as_written_with_one_warning(
        exact, layers.LigerGELUTanh, [x], "it computes gelu, and the layer gelu_tanh"
    )


def test_known_bodies_get_no_warning(device):
    x, labels = randn(2, 3, 64, device=device), torch.randint(64, (2, 3), device=device)
    own_linear = module_with(lambda self, x: x @ self.weight.T, weight=torch.randn(5, 64, device=device))
    pairs = [(LlamaRMSNorm(64), layers.LigerRMSNorm), (nn.SiLU(), layers.LigerSiLU)]
    pairs += [(nn.Linear(64, 5), layers.LigerLinear), (own_linear, layers.LigerLinear)]
    for name in ("silu", "gelu", "gelu_python", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "quick_gelu"):
        pairs.append((ACT2FN[name], LAYER_OF_HOOK[ACT2FN[name].kernel_layer_name]))
    for module, layer in pairs:
        torch.testing.assert_close(swapped(module.to(device), layer)(x), module(x))
    loss = swapped(use_kernel_forward_from_hub("ForCausalLMLoss")(ForCausalLMLoss), layers.LigerForCausalLMLossLayer)
    torch.testing.assert_close(loss(x, labels, 64), ForCausalLMLoss(x, labels, 64))


def test_the_patcher_s_questions_get_none_and_no_warning():
    for forward in (UNKNOWN_NORMS["clamps"], written("raise NotImplementedError")):
        cls = type(module_with(forward))
        assert examine_norm(cls).formula is examine_norm(cls, True).formula is examine_mlp(cls).formula is None
    assert examine_norm(LlamaRMSNorm).formula.eps_name == "variance_epsilon"


@pytest.mark.slow
def test_different_choices_share_a_graph(device):
    llama, first, (x,) = case(layers.LigerRMSNorm, device)
    gemma, second, _ = case(layers.LigerRMSNormZeroCentered, device)
    llama, gemma = swapped(llama, layers.LigerRMSNorm), swapped(gemma, layers.LigerRMSNormZeroCentered)
    torch.testing.assert_close(one_graph(lambda x: gemma(llama(x)))(x), second(first(x)))
