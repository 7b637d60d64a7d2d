"""Things that are rarely done to a model, after which the patched one must still do what the plain one does."""

import abc
import copy
import importlib.util
import pickle
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.nn.utils import parametrize
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import liger_kernels
from liger_kernels import _runtime as rt
from liger_kernels.fused.dropout import Dropouts

from ..hub.harness import SOURCE, python
from .models import (
    assert_same_gradients,
    assert_same_step,
    batch,
    batch_of,
    build,
    checkpointed,
    lora_pair,
    need_to_pickle,
    outcome,
    pair,
    step,
    with_lora,
)

FUSED = "fused_linear_cross_entropy"
FUSES = pytest.mark.filterwarnings("error:The loss is computed from all the logits")
PATIENCE = 60  # seconds that a thread waits for another, so that a failure is no hang


class Counted(nn.Module):
    """Each call matters where a parametrization has a state or draws numbers, as spectral norm and dropout do."""

    def __init__(self, name, calls):
        super().__init__()
        self.name, self.calls = name, calls

    def forward(self, weight):
        self.calls[self.name] += 1
        return weight * 1.1


def parametrize_all(model, part):
    calls = Counter()
    for name, _ in list(model.named_parameters()):
        if part in name:
            owner, _, attribute = name.rpartition(".")
            parametrize.register_parametrization(model.get_submodule(owner), attribute, Counted(name, calls))
    calls.clear()
    return calls


@FUSES
@pytest.mark.slow
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("llama", "lm_head"),
        ("qwen3", "norm"),
        *((name, "") for name in ("qwen3_moe", "qwen3_5_text", "deepseek_v3", "deepseek_v4", "nemotron")),
    ],
)
def test_a_parametrization_is_computed_no_more_often_than_in_the_plain_model(device, name, part, patch_first):
    plain = build(name, device, experts=None)
    ours = copy.deepcopy(plain)
    if patch_first:
        liger_kernels.patch(ours)
    got, want = parametrize_all(ours, part), parametrize_all(plain, part)
    if not patch_first:
        liger_kernels.patch(ours)
    assert not got
    assert_same_step(ours, plain, batch(device=device))
    assert got.keys() == want.keys() and want and got <= want and outcome(ours, FUSED) == "ran"


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("unpatch_first", [True, False])
@pytest.mark.parametrize("cls", [nn.LayerNorm, LlamaRMSNorm])
def test_a_parametrization_can_be_removed(device, launches, cls, patch_first, unpatch_first):
    norm, x = cls(8).to(device), torch.randn(2, 8, device=device)
    want = norm(x) * torch.tensor(1.0).tanh()
    additions = [liger_kernels.patch, lambda module: parametrize.register_parametrization(module, "weight", nn.Tanh())]
    for add in additions if patch_first else additions[::-1]:
        add(norm)
    torch.testing.assert_close(norm(x), want)
    assert launches.pop() == "norm_forward_kernel"
    if unpatch_first:
        liger_kernels.unpatch(norm)
    parametrize.remove_parametrizations(norm, "weight")
    torch.testing.assert_close(norm(x), want)
    assert bool(launches) != unpatch_first and (type(norm) is cls) == unpatch_first


@FUSES
@pytest.mark.slow
@pytest.mark.usefixtures("formulas")  # Triton's interpreter serves one thread
def test_two_threads_inside_a_wrapped_head(device, monkeypatch):
    """The second comes while the first is inside, and stays after that has left."""
    plain, ours = lora_pair("llama", device, modules_to_save=["lm_head"])
    head, inputs = ours.get_output_embeddings(), [batch(device=device) for _ in range(2)]
    first_inside, second_inside, first_done = (threading.Event() for _ in range(3))
    wrapped = type(head).forward

    def forward(self, *arguments):
        mine, awaited = (second_inside, first_done) if first_inside.is_set() else (first_inside, second_inside)
        mine.set()
        assert awaited.wait(PATIENCE)
        return wrapped(self, *arguments)

    with monkeypatch.context() as patches, ThreadPoolExecutor(2) as pool:
        patches.setattr(type(head), "forward", forward)
        first = pool.submit(ours, **inputs[0])
        first.add_done_callback(lambda _: first_done.set())
        assert first_inside.wait(PATIENCE)
        second = pool.submit(ours, **inputs[1])
        losses = [first.result().loss, second.result().loss]
    torch.testing.assert_close(losses, [plain(**each).loss for each in inputs])
    assert not any("forward" in vars(module) for module in head.modules())


def test_another_threads_dropout_does_not_change_the_masks_of_the_backward(device, monkeypatch):
    dropouts, plain = Dropouts((0.5,), torch.Size((8, 32)), torch.float32, device), rt.random_state
    other = threading.Thread(target=dropouts.draw_repeatably)

    def state_then_other_thread(device):
        state = plain(device)
        if other.ident is None:
            other.start()
            other.join(0.2)
        return state

    monkeypatch.setattr(rt, "random_state", state_then_other_thread)
    state, masks = dropouts.draw_repeatably()
    other.join()
    torch.testing.assert_close(dropouts.draw_again(state), masks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The loss is computed from all the logits")
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    "part",
    ["lm_head", "model.norm"]
    + [
        f"model.layers.0.{part}" for part in ("input_layernorm", "mlp", "mlp.up_proj", "mlp.act_fn", "self_attn.q_proj")
    ],
)
def test_a_scripted_part_is_left_alone(device, launches, part, patch_first):
    plain, inputs = build("qwen3", device), batch(device=device)
    ours, example = copy.deepcopy(plain), torch.randn(2, 6, 32, device=device)
    scripted = torch.jit.trace(ours.get_submodule(part), example)
    if patch_first:
        liger_kernels.patch(ours)
    ours.set_submodule(part, scripted)
    if not patch_first:
        assert liger_kernels.patch(ours).left[part] == "TorchScript has compiled it"
    assert_same_step(ours, plain, inputs)
    assert "norm_rope_kernel" in launches and "rope" in str(liger_kernels.last_step(ours))
    liger_kernels.unpatch(ours)
    assert_same_step(ours, plain, inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_that_was_never_called(device):
    plain, ours = pair("llama", device)
    mlp = ours.model.layers[0].mlp
    mlp.up_proj = torch.jit.script(mlp.up_proj)
    assert "model.layers.0.mlp" in liger_kernels.patch(ours).swapped
    assert_same_step(ours, plain, batch(device=device))


def patched(module):
    liger_kernels.patch(module)
    return module


class OwnNorm(type(patched(nn.LayerNorm(4))), abc.ABC):
    """Somebody's subclass of a patched class."""


@pytest.mark.parametrize("part", ["", "model.norm"])
def test_a_subclass_of_a_patched_class_still_finds_its_parent(device, part):
    """A trainer patches once more, and so takes our class out from under it."""
    plain, ours = pair("llama", device)
    for module in plain.get_submodule(part), ours.get_submodule(part):

        class Own(type(module)):
            @torch.enable_grad()
            def forward(self, *inputs, **named):
                return super().forward(*inputs, **named)

        module.__class__ = Own
    for change in liger_kernels.patch, liger_kernels.unpatch:
        change(ours)
        assert_same_step(ours, plain, batch(device=device))


@pytest.mark.usefixtures("formulas")
def test_a_setting_that_makes_a_layer_count_places_is_switched_on_later(device):
    settings = {"attn_temperature_tuning": False, "floor_scale": 2, "attn_scale": 2.0, "no_rope_layers": [0]}
    plain, ours = pair("llama4_text", device, **settings)
    inputs = batch_of("XXXX..", "XXXXXX", device=device) | {"use_cache": False}
    for is_on in False, True, False:
        for model in plain, ours:
            model.model.layers[0].self_attn.attn_temperature_tuning = is_on
        assert_same_step(ours, plain, inputs)
        assert (outcome(ours, "skip_padding") == "ran") != is_on


def test_a_function_in_the_place_of_a_linear_layer(device):
    plain, ours = pair("llama", device)
    for mlp in plain.model.layers[0].mlp, ours.model.layers[0].mlp:
        del mlp.up_proj
        mlp.up_proj = lambda x: x[..., :24]
    assert_same_step(ours, plain, batch(device=device))


def test_the_class_of_a_patched_module_pickles():
    plain, ours = pair("qwen3_moe", experts=None)
    need_to_pickle(plain)
    classes = [*map(type, ours.modules()), OwnNorm]
    assert pickle.loads(pickle.dumps(classes)) == classes == copy.deepcopy(classes)


def test_a_wrap_policy_from_a_patched_model_wraps_a_plain_one():
    plain, ours = pair("llama", num_hidden_layers=2)
    for source, model in ((ours, plain), (plain, ours), (ours, ours)):
        classes = {type(source.model.layers[0])}
        wrapped = [module for module in model.modules() if transformer_auto_wrap_policy(module, False, 0, classes)]
        assert wrapped == list(model.model.layers)
    assert not isinstance(patched(nn.LayerNorm(4)), OwnNorm)


def test_an_output_with_metrics_is_copied(device):
    with torch.no_grad():
        output = pair("llama", device)[1](**batch(device=device), return_token_accuracy=True)
    for twin in (copy.copy(output), copy.deepcopy(output), pickle.loads(pickle.dumps(output))):
        assert type(twin) is type(output) and twin.logits is None and twin.token_accuracy is twin["token_accuracy"]
        torch.testing.assert_close(list(twin.values()), list(output.values()))


@pytest.mark.slow
def test_an_output_with_metrics_and_a_class_open_in_a_new_process(tmp_path):
    _, ours = pair("llama")
    output = ours(**batch(), return_token_accuracy=True)
    torch.save((output, type(ours.model.norm)), tmp_path / "saved.pt")
    code = "import torch; o, c = torch.load('saved.pt', weights_only=False); print(*o, o.loss.item(), c(4))"
    printed = python("-c", code, path=[SOURCE], cwd=tmp_path)
    assert f"loss token_accuracy {output.loss.item()} LlamaRMSNorm((4,)" in printed


@pytest.mark.parametrize(("starts_training", "reentrant"), [(True, None), (True, False), (True, True), (False, None)])
@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_the_mode_changes_before_the_backward(device, name, starts_training, reentrant):
    inputs, gradients = batch(device=device), []
    for model in pair(name, device, experts=None)[::-1]:
        if reentrant is not None:
            checkpointed(model, reentrant=reentrant)
        loss = model.train(starts_training)(**inputs).loss
        model.train(not starts_training)
        loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    assert_same_gradients(*gradients)


@pytest.fixture
def other_copy():
    """The package again, under a name such as the Hub gives it."""
    name = "_liger_kernels_cpu_5ec0d"
    spec = importlib.util.spec_from_file_location(name, Path(liger_kernels.__file__))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    finders = list(sys.meta_path)
    spec.loader.exec_module(module)
    yield module
    sys.meta_path[:] = finders


@pytest.mark.slow
def test_two_copies_of_the_package(device, other_copy):
    plain, inputs = build("qwen3", device), batch(device=device)
    need_to_pickle(plain)
    models = {package: copy.deepcopy(plain) for package in (liger_kernels, other_copy)}
    for packages in (list(models), list(models)[::-1]):  # then each takes the other's model over
        for package, model in zip(packages, models.values(), strict=True):
            package.patch(model)
        for package, model in zip(packages, models.values(), strict=True):
            assert_same_step(model, plain, inputs)
            report = package.last_step(model)
            assert not report.not_run and {FUSED, "q and k norms + rope"} <= {part.kernel for part in report.ran}
            assert_same_step(pickle.loads(pickle.dumps(model)), plain, inputs)
            assert issubclass(pickle.loads(pickle.dumps(type(model))), type(plain))
    for model in models.values():
        liger_kernels.unpatch(model)
        assert list(map(type, model.modules())) == list(map(type, plain.modules()))


def detach_output(module, inputs, output):
    return (output[0].detach(), *output[1:]) if isinstance(output, tuple) else output.detach()


@pytest.mark.parametrize("part", ["mlp", "self_attn"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe", "nemotron", "olmo2"])
def test_what_only_feeds_a_detached_output_has_no_gradient(device, name, part):
    """A gradient of zeros would let the optimizer decay the weight."""
    plain, ours = pair(name, device, **{"output_router_logits": False} if "moe" in name else {})
    for model in (plain, ours):
        model.model.layers[0].get_submodule(part).register_forward_hook(detach_output)
    assert_same_step(ours, plain, batch(device=device))


class Blocks(torch.autograd.Function):
    """Unlike `detach`, it leaves its input in the graph, whose nodes then run without a gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_function_that_gives_no_gradient_leaves_none_behind_it(device, name):
    plain, ours = pair(name, device, experts=None)
    for model in (plain, ours):
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: Blocks.apply(output))
    assert_same_step(ours, plain, batch(device=device))


@pytest.mark.parametrize("adapted", [False, True])
def test_a_fused_mlp_whose_output_is_detached_has_no_gradient(device, adapted):
    plain, ours = lora_pair("gemma2", device) if adapted else pair("gemma2", device)
    for model in (plain, ours):
        model.enable_input_require_grads()
        model.get_decoder().layers[0].post_feedforward_layernorm.register_forward_hook(detach_output)
    assert_same_step(ours, plain, batch(device=device))
    assert outcome(ours, "norm + MLP") == "ran"


@pytest.mark.parametrize("detached", ["q", "k", "v", "qk", "qkv"])
@pytest.mark.parametrize(("name", "adapted"), [("llama", False), ("qwen3", False), ("olmo2", False), ("llama", True)])
def test_detached_heads_leave_their_projections_without_gradients(device, monkeypatch, name, adapted, detached):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = functions["sdpa"]

    def attention(module, q, k, v, *inputs, **named):
        heads = (x.detach() if letter in detached else x for letter, x in zip("qkv", (q, k, v), strict=True))
        return sdpa(module, *heads, *inputs, **named)

    monkeypatch.setitem(functions._global_mapping, "sdpa", attention)
    plain, ours = pair(name, device, num_hidden_layers=2 if adapted else 1)
    if adapted:
        plain, ours = with_lora(plain), with_lora(ours)
    inputs = batch(device=device) | {"attention_mask": None}
    assert_same_step(ours, plain, inputs)
    assert not [key for key in step(ours, inputs)[1] if any(f".{letter}_proj" in key for letter in detached)]
