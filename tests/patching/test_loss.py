"""What a patched model's forward takes and returns, and when it must not fuse."""

import copy
import inspect
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from liger_kernels import patching
from liger_kernels.losses import cross_entropy
from liger_kernels.losses.labels import early_labels
from liger_kernels.patching.head.call import Call
from liger_kernels.patching.head.lazy_logits import LazyLogits

from .models import assert_same_step, batch, build, pair, step

UNFUSED = "The loss is computed from all the logits"


class MostRows(TorchDispatchMode):
    """The most rows of `width` numbers that any op has returned, the transposed weight and its gradient aside."""

    def __init__(self, width):
        super().__init__()
        self.width, self.rows = width, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (self.width,) and len(tensor) != 32:
                self.rows = max(self.rows, tensor.numel() // self.width)
        return result


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_training_never_holds_all_the_logits(device, name):
    (plain, ours), inputs = pair(name, device, vocab_size=101), batch(name, device)
    rows = []
    for model, extra in ((plain, {}), (ours, {"max_bytes": 2048})):
        with MostRows(101) as watch:
            step(model, inputs | extra)
        rows.append(watch.rows)
    assert rows[0] == inputs["labels"].numel() and rows[1] <= 4


def test_skip_logits(device):
    (plain, ours), inputs = pair("llama", device), batch(device=device)
    want = plain(**inputs)
    torch.testing.assert_close(assert_same_step(ours, plain, inputs | {"skip_logits": False}).logits, want.logits)
    got = ours.eval()(**inputs, skip_logits=True)
    assert got.logits is None
    torch.testing.assert_close(got.loss, want.loss)
    del inputs["labels"]
    torch.testing.assert_close(ours.train()(**inputs).logits, want.logits)
    with pytest.raises(ValueError, match=r"^skip_logits"):
        ours(**inputs, skip_logits=True)


def test_generation(device, launches):
    plain, ours = (model.eval() for model in pair("qwen3", device))
    ids = batch(device=device)["input_ids"]
    got, want = (
        model.generate(ids, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
        for model in (ours, plain)
    )
    torch.testing.assert_close((got.sequences, got.logits), (want.sequences, want.logits))
    assert "norm_rope_kernel" in launches


def test_logits_to_keep_positional_labels_and_tuples(device):
    (plain, ours), inputs = pair("llama", device), batch(device=device)
    assert_same_step(ours, plain, inputs | {"logits_to_keep": 3, "labels": inputs["labels"][:, -3:]})
    names = list(inspect.signature(ours.forward).parameters)
    loss, logits = ours(*map(inputs.get, names[: names.index("use_cache") + 1]), return_dict=False)
    torch.testing.assert_close(loss, plain(**inputs).loss)
    assert logits is None


def test_the_signature_is_the_models_with_skip_logits():
    got, want = (list(inspect.signature(model.forward).parameters) for model in pair("qwen3")[::-1])
    assert got == [*want[:-1], "skip_logits", "kwargs"]


@pytest.mark.parametrize("skip_logits", [True, False])
def test_what_trl_passes_and_reads(device, skip_logits):
    (plain, ours), inputs = pair("llama", device), batch(device=device)
    logits = plain(**inputs).logits
    targets = torch.where(torch.arange(6, device=device) < 2, logits.argmax(-1), logits.argmin(-1))
    targets[:, -1] = -100
    asked = {"return_token_accuracy": True, "return_predicted_tokens": True, "use_token_scaling": True}
    output = ours(**inputs, shift_labels=targets, skip_logits=skip_logits, **asked)
    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(output.loss, (losses * (-losses).exp()).sum() / 10)
    assert torch.equal(output.predicted_tokens.view(2, 6)[:, :-1], logits.argmax(-1)[:, :-1])
    detached = tree_map(torch.Tensor.detach, output)
    for rebuilt in (output, convert_to_fp32(output), detached, pickle.loads(pickle.dumps(detached))):
        assert rebuilt.token_accuracy.item() == pytest.approx(0.4)
        assert isinstance(rebuilt, type(plain(**inputs))) and (rebuilt.logits is None) == skip_logits


def test_cross_entropy_keeps_the_logits_and_changes_nothing_in_torch(device, launches):
    plain, before = build("gemma2", device), dict(vars(F))
    ours, inputs = copy.deepcopy(plain), batch(device=device)
    patching.apply_liger_kernel_to_gemma2(cross_entropy=True, fused_linear_cross_entropy=False, model=ours)
    torch.testing.assert_close(assert_same_step(ours, plain, inputs).logits, plain(**inputs).logits)
    assert [kernel for kernel in launches if "token" in kernel]

    launches.clear()
    assert vars(F) == before
    assert F.cross_entropy(torch.zeros(2, 3, 4), torch.zeros(2, 4).long()).exp().item() == pytest.approx(3)
    step(plain, inputs)
    step(build("gemma2", device), inputs)
    assert not launches


def test_a_bad_label_is_an_error():
    inputs = batch()
    inputs["labels"][0, -1] = 64
    with pytest.raises(ValueError, match="holds 64"):
        pair("llama")[1](**inputs)


def test_a_new_head_with_a_bias_is_fused(device, recwarn):
    (plain, ours), head = pair("llama", device), nn.Linear(32, 64, device=device)
    plain.lm_head, ours.lm_head = head, copy.deepcopy(head)
    assert_same_step(ours, plain, batch(device=device))
    assert not [each for each in recwarn if UNFUSED in str(each.message)]


def doubled(model):
    model.lm_head.forward = lambda x: 2 * F.linear(x, model.lm_head.weight)


OBSTACLES = {
    "a hook on lm_head": lambda model: model.lm_head.register_forward_hook(lambda *args: args[-1] * 2),
    "a forward of its own": doubled,
    "not a plain linear": lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head, nn.Tanh())),
    "loss_function of its own": lambda model: setattr(model, "loss_function", lambda logits, **_: logits.std()),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_fused_says_so_and_stays_right(device, reason):
    plain, ours = pair("granite", device)
    for model in (plain, ours):
        OBSTACLES[reason](model)
    with pytest.warns(UserWarning, match=f"{UNFUSED}.*{reason}"):
        assert_same_step(ours, plain, batch(device=device))


def test_token_scaling_is_refused_where_it_cannot_take_effect(device):
    _, ours = pair("llama", device)
    OBSTACLES["loss_function of its own"](ours)
    with pytest.raises(ValueError, match=r"^use_token_scaling"):
        ours(**batch(device=device), use_token_scaling=True)


def test_a_global_hook_sees_the_head(device):
    plain, ours = pair("llama", device)
    heads = (plain.lm_head, ours.lm_head)
    hook = nn.modules.module.register_module_forward_hook(lambda module, _, out: out * 2 if module in heads else None)
    with hook, pytest.warns(UserWarning, match=UNFUSED):
        assert_same_step(ours, plain, batch(device=device))


def test_a_hook_on_llama_4_s_language_model(device):
    (plain, ours), inputs = pair("llama4", device), batch("llama4", device)
    ours.language_model.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=UNFUSED):
        assert_same_step(ours, plain, inputs | {"shift_labels": inputs["labels"].roll(-1, 1)})


@pytest.mark.filterwarnings(f"error:{UNFUSED}")
def test_it_stays_fused_after_a_resize_and_after_accelerate_unwraps_it(device):
    plain, ours = pair("gemma3", device)
    for model in (plain, ours):
        torch.manual_seed(1)
        model.resize_token_embeddings(70, mean_resizing=False)
    assert inspect.unwrap(type(ours).forward) is type(ours).forward
    assert assert_same_step(ours, plain, batch("gemma3", device)).logits is None


def test_a_batch_with_no_items(device):
    inputs = batch(device=device)
    inputs["labels"] = torch.full_like(inputs["labels"], -100)
    assert pair("llama", device)[1](**inputs, num_items_in_batch=torch.tensor(0)).loss == 0


def test_a_derived_config_is_patched_as_it_is_built(device):
    plain = build("llama")
    config = type("Derived", (type(plain.config),), {"model_type": "derived"})(**plain.config.to_diff_dict())
    patching.apply_liger_kernel_to_llama()
    assert type(plain)(config).to(device)(**batch(device=device)).logits is None


def test_a_subclass_with_its_own_forward_keeps_its_logits(device):
    plain = build("llama", device)

    class Regularised(type(plain)):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.loss = output.loss + output.logits.square().mean()
            return output

    plain.__class__ = Regularised
    ours = copy.deepcopy(plain)
    with pytest.warns(UserWarning, match="Regularised keeps its own loss"):
        assert "" in patching.apply_liger_kernel_to_llama(model=ours).left
    assert_same_step(ours, plain, batch(device=device))


USES = {
    "capped twice": lambda z: torch.tanh(torch.tanh(z / 2) * 3),
    "negative factor": lambda z: z * -2,
    "bare tanh": lambda z: torch.tanh(0.5 * z),
    "shifted": lambda z: z + torch.arange(7.0, device=z.device),
    "method": lambda z: z.clamp(max=0.1),
    "function": lambda z: torch.cat([z, z])[2:],
    "fewer tokens": lambda z: z[..., 1:, :],
    "fewer classes": lambda z: z[..., :5],
    "negated": operator.neg,
    "squared": lambda z: z**2,
    "subtracted": lambda z: 1 - z,
}


@pytest.mark.filterwarnings(f"ignore:{UNFUSED}")
@pytest.mark.parametrize("use", USES)
def test_the_stand_in_is_right_for_any_use(device, use):
    head, hidden = nn.Linear(8, 7, device=device), torch.randn(2, 4, 8, device=device)
    want = USES[use](head(hidden))
    labels = torch.randint(5, want.shape[:-1], device=device)
    call = Call(nn.Module(), head, {}, early_labels(labels, -100, "own"), fuse=True, defer=False)
    lazy = call.lm_head(hidden)
    assert isinstance(lazy, LazyLogits)
    got = call.loss_function(USES[use](lazy), None, None, shift_labels=labels)
    torch.testing.assert_close(got, F.cross_entropy(want.flatten(0, 1), labels.flatten()))


@pytest.mark.parametrize(("ignored", "skips"), [(0, False), (5, True)])
def test_labels_are_counted_before_the_layers_run(device, monkeypatch, ignored, skips):
    """So that the loss makes the host wait only where that saves work, or names a bad label."""
    (plain, ours), ids, calls = pair("llama", device), torch.randint(3, 60, (1, 9), device=device), []
    checked = cross_entropy.pending_labels
    monkeypatch.setattr(
        cross_entropy, "pending_labels", lambda *a, **k: calls.append(k["skip_ignored"]) or checked(*a, **k)
    )
    labels = ids.masked_fill(torch.arange(9, device=device) < ignored, -100)
    assert_same_step(ours, plain, {"input_ids": ids, "labels": labels})
    assert calls == [skips]
    for bad in (64, -1):
        with pytest.raises(ValueError, match=f"holds {bad}"):
            ours(ids, labels=labels.index_fill(1, torch.tensor(8, device=device), bad))


@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_call_of_its_own_on_the_heads_class_takes_effect(is_subclass, device, monkeypatch):
    def halved(self, x):
        return nn.Module.__call__(self, x) / 2

    plain, ours = pair("llama", device)
    if is_subclass:
        plain.lm_head.__class__ = ours.lm_head.__class__ = type("Halved", (nn.Linear,), {"__call__": halved})
    else:
        monkeypatch.setattr(nn.Linear, "__call__", halved)
    with pytest.warns(UserWarning, match="__call__ of its own"):
        assert_same_step(ours, plain, batch("llama", device))
