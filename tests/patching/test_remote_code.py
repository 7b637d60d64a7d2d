"""Forwards that nobody has listed, loaded as remote code: each is fused rightly, or stays as it is with a reason."""

import copy
import json
import textwrap

import pytest
import torch
import transformers

import liger_kernels
from liger_kernels import patching
from liger_kernels.patching.instance import patch_with
from liger_kernels.patching.switches import Switches

from .models import TEXT, assert_same_step, batch_of, outcome

FUSED = "fused_linear_cross_entropy"
UNFUSED = "The loss is computed from all the logits"
MODELING = """
import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import CrossEntropyLoss
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, LlamaPreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class RemoteConfig(LlamaConfig):
    model_type = "tomorrow"


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class Cap(nn.Module):
    def forward(self, x):
        return 2 * torch.tanh(x / 2)


def soft_cap(values, cap):
    return cap * F.tanh(values / cap)


def next_token_loss(scores, targets):
    return F.cross_entropy(scores[:, :-1].flatten(0, 1), targets[:, 1:].flatten())


class RemoteForCausalLM(LlamaPreTrainedModel):
    config_class = RemoteConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.cap, self.act = LlamaModel(config), Cap(), nn.Softplus()
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.temperature, self.z = nn.Parameter(torch.tensor(2.0)), 0.0
        {more_parts}
        self.post_init()

    def smoothed(self, input_ids, attention_mask):
        hidden = self.model(input_ids, attention_mask)[0]
        return hidden + hidden.mean(1, keepdim=True)

    def forward(self, input_ids=None, attention_mask=None, labels=None, use_cache=False, **kwargs):
{body}
        return CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=outputs.hidden_states)
"""
BACKBONE = "outputs = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=use_cache)\n"
HEAD = "logits = self.lm_head(hidden)\n"
LOSS = "loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)\n"
SHIFTED = "logits[..., :-1, :].contiguous().view(-1, 64), labels[..., 1:].contiguous().view(-1)"
#: These see only scored positions, so that their padding is skipped too.
LIKE_LLAMA = {
    "plain": HEAD + LOSS,
    "cast and scaled in place": "logits = self.lm_head(hidden.to(self.lm_head.weight.dtype))\nlogits /= 3\n" + LOSS,
    "labels that are moved": HEAD + "labels = labels.to(logits.device)\n" + LOSS,
    "capped by a function": "logits = soft_cap(self.lm_head(hidden).to(torch.float32), 2.0)\n" + LOSS,
    "capped by a module": HEAD + "logits = self.cap(logits)\n" + LOSS,
    "a padded vocabulary": HEAD
    + "logits = logits[..., :61]\nloss = self.loss_function(logits, labels, 61, **kwargs)\n",
    "writes to the model": HEAD + LOSS + "self.seen = labels is not None\n",
}
WITH_PADDING = {
    "by hand": HEAD + f"loss_fct = CrossEntropyLoss()\nloss = loss_fct({SHIFTED})\n",
    "as in 2023": (
        "if self.config.pretraining_tp > 1:\n"
        "    slices = self.lm_head.weight.split(32, dim=0)\n"
        "    logits = torch.cat([F.linear(hidden, part) for part in slices], dim=-1)\n"
        "else:\n"
        "    logits = self.lm_head(hidden)\n"
        f"logits = logits.float()\nloss = nn.CrossEntropyLoss()({SHIFTED})\n"
    ),
    "in a function": HEAD + "loss = next_token_loss(logits, labels)\n",
    "unshifted": HEAD + "loss = F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.view(-1))\n",
    "two ahead": HEAD + "labels = F.pad(labels[:, 1:], (0, 1), value=-100)\n" + LOSS,
    "labels changed in place": HEAD + "labels = labels.clone()\nlabels[:, -1] = 5\n" + LOSS,
    "labels moved and changed": HEAD + "labels = labels.to(logits.device).clamp(min=0)\n" + LOSS,
    "a second batch": HEAD + LOSS + "loss = loss + self.model(input_ids.flip(0), attention_mask.flip(0))[0].mean()\n",
    "its own shift_labels": HEAD + "loss = self.loss_function(logits, None, 64, shift_labels=input_ids)\n",
    "without keywords": HEAD + "loss = self.loss_function(logits, labels, 64)\n",
    "a prefix": HEAD + "loss = self.loss_function(logits[:, 2:].contiguous(), labels[:, 2:], 64, 5)\n",
    "masked": HEAD + "keep = attention_mask.bool()\nloss = F.cross_entropy(logits[keep], labels[keep])\n",
    "weighted tokens": HEAD
    + f"each = CrossEntropyLoss(reduction='none')({SHIFTED})\n"
    + "loss = (each * torch.arange(len(each), device=each.device)).mean()\n",
    "summed and smoothed": HEAD + f"loss = F.cross_entropy({SHIFTED}, reduction='sum', label_smoothing=0.1) / 3\n",
    "weighted classes": HEAD
    + f"loss = F.cross_entropy({SHIFTED}, weight=torch.arange(1.0, 65, device=logits.device))\n",
    "another ignore_index": HEAD
    + "loss = F.cross_entropy(logits.view(-1, 64), labels.view(-1).clamp(min=0), ignore_index=0)\n",
    "a term of the hidden states": HEAD + LOSS + "loss = loss + hidden.square().mean()\n",
    "mixed positions": "logits = self.lm_head(hidden.flip(1))\n" + LOSS,
    "a z-loss that is off": HEAD
    + LOSS
    + "if self.z:\n    loss = loss + self.z * logits.logsumexp(-1).square().mean()\n",
}
#: With words of the reason.
DECLINED = {
    "a z-loss": (HEAD + LOSS + "loss = loss + logits.logsumexp(-1).square().mean()\n", "`logits.logsumexp(-1)`"),
    "a bias": ("logits = self.lm_head(hidden) + torch.arange(64.0, device=hidden.device)\n" + LOSS, "uses the logits"),
    "transposed": (HEAD + "loss = F.cross_entropy(logits.transpose(1, 2), labels)\n", "`logits.transpose(1, 2)`"),
    "masked in place": (HEAD + "logits[..., 0] = -9.0\n" + LOSS, "`logits[..., 0] = -9.0`"),
    "clamped in place": (HEAD + "if self.training:\n    logits.clamp_(max=0.1)\n" + LOSS, "`logits.clamp_(max=0.1)`"),
    "scaled under another name": (HEAD + "same = logits\nsame *= 2\n" + LOSS, "`same *= 2`"),
    "kept": (HEAD + LOSS + "self.last_logits = logits\n", "`self.last_logits = logits`"),
    "a custom function": (HEAD + "logits = Doubled.apply(logits)\n" + LOSS, "`Doubled.apply(logits)`"),
    "another module": (HEAD + "logits = self.act(logits)\n" + LOSS, "gives the logits to act"),
    "an accuracy": (HEAD + "with torch.no_grad():\n    self.best = logits.argmax(-1)\n" + LOSS, "`with`"),
    "two heads' worth": (HEAD + LOSS + "loss = loss + self.lm_head(hidden * 2).mean()\n", "lm_head more than once"),
    "two losses": (HEAD + LOSS + f"loss = loss + F.cross_entropy({SHIFTED})\n", "more than one loss"),
    "in a loop": ("for _ in range(2):\n    " + HEAD + "    " + LOSS, "in a loop"),
    "a closure": ("size = lambda: logits.abs().mean()\n" + HEAD + LOSS + "loss = loss + size()\n", "uses the logits"),
    "its own CrossEntropyLoss": (
        HEAD + f"CrossEntropyLoss = lambda: lambda x, y: x.std()\nloss = CrossEntropyLoss()({SHIFTED})\n",
        "uses the logits",
    ),
    "the real module": (HEAD + LOSS + "loss = loss * isinstance(self, nn.Module)\n", "needs the real module"),
    "the real head": (HEAD + LOSS + "loss = loss * isinstance(self.lm_head, nn.Linear)\n", "needs the real module"),
    "super": (HEAD + LOSS + "loss = loss * super().num_parameters()\n", "`super`"),
}


@pytest.fixture
def remote(tmp_path, monkeypatch, device, formulas):
    """Gives the plain model whose forward has this body, loaded from a folder."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path.parent / "modules"))

    def load(body, more_parts="", start=BACKBONE + "hidden = outputs[0]\n"):
        code = MODELING.format(body=textwrap.indent(start + body, " " * 8), more_parts=more_parts)
        classes = {"AutoConfig": "modeling.RemoteConfig", "AutoModelForCausalLM": "modeling.RemoteForCausalLM"}
        (tmp_path / "modeling.py").write_text(code)
        (tmp_path / "config.json").write_text(json.dumps(TEXT | {"model_type": "tomorrow", "auto_map": classes}))
        config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True, initializer_range=0.3)
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules.")
        return model.to(device).train()

    return load


@pytest.fixture
def inputs(device):
    return batch_of("xxXXXXXX", "xXXX....", device=device)


def patched(plain):
    ours = copy.deepcopy(plain)
    return ours, liger_kernels.patch(ours)


def reached(model):
    """Whether the fused loss ran, with its kernels or with their formulas."""
    return outcome(model, FUSED) in ("ran", "a tensor on cpu takes PyTorch's formula")


@pytest.mark.filterwarnings(f"error:{UNFUSED}")
@pytest.mark.parametrize("name", [*LIKE_LLAMA, *WITH_PADDING])
def test_fused(remote, inputs, name):
    plain = remote((LIKE_LLAMA | WITH_PADDING)[name])
    ours, report = patched(plain)
    assert report.swapped.get("") == FUSED, str(report)
    assert assert_same_step(ours, plain, inputs).logits is None
    assert reached(ours)
    assert (outcome(ours, "skip_padding") == "ran") == (name in LIKE_LLAMA)
    assert hasattr(ours, "seen") == (name == "writes to the model")

    patch_with(ours, Switches(by_use_kernels=True))
    torch.testing.assert_close(assert_same_step(ours, plain, inputs).logits + 0, plain(**inputs).logits)
    assert reached(ours)


@pytest.mark.filterwarnings(f"error:{UNFUSED}")
@pytest.mark.parametrize("name", DECLINED)
def test_declined(remote, inputs, name):
    body, reason = DECLINED[name]
    plain = remote(body)
    ours, report = patched(plain)
    assert reason in report.left[""]
    torch.testing.assert_close(assert_same_step(ours, plain, inputs).logits, plain(**inputs).logits)
    assert reason in outcome(ours, FUSED)


@pytest.mark.parametrize("name", ["by hand", "unshifted", "without keywords"])
def test_keywords_that_the_forward_ignores_stay_ignored(remote, inputs, name):
    plain = remote(WITH_PADDING[name])
    more = {"num_items_in_batch": 3, "shift_labels": inputs["input_ids"]}
    assert_same_step(patched(plain)[0], plain, inputs | more)


@pytest.mark.parametrize("called", ["other", "smoothed"])
def test_only_the_call_for_the_head_skips_its_padding(remote, inputs, called):
    body = HEAD + LOSS + f"loss = loss + self.{called}(input_ids, attention_mask.long())[0].square().mean()\n"
    plain = remote(body, "self.other = LlamaModel(config)")
    ours, n_tokens = patched(plain)[0], []
    assert_same_step(ours, plain, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: n_tokens.append(saved.shape[:2]), lambda _: None):
        ours(**inputs)
    assert {(1, 12), (2, 8)} <= set(n_tokens)


def test_a_scale_from_numpy(remote, inputs):
    plain = remote("logits = numpy.sqrt(0.5) * self.lm_head(hidden)\n" + LOSS)
    ours, _ = patched(plain)
    assert assert_same_step(ours, plain, inputs).logits is None and reached(ours)


def test_a_method_is_no_backbone(remote, inputs):
    body = "logits = self.lm_head(self.smoothed(input_ids, attention_mask))\n" + LOSS
    plain = remote(body + "return CausalLMOutputWithPast(loss=loss, logits=logits)\n", start="")
    ours, _ = patched(plain)
    assert_same_step(ours, plain, inputs)
    assert reached(ours) and "does not go straight to the head" in outcome(ours, "skip_padding")


def test_a_read_that_a_setting_switches_on(remote, inputs):
    plain = remote(WITH_PADDING["a z-loss that is off"])
    ours, _ = patched(plain)
    plain.z = ours.z = 0.5
    with pytest.warns(UserWarning, match=f"{UNFUSED}.*forward reads them"):
        torch.testing.assert_close(assert_same_step(ours, plain, inputs).logits, plain(**inputs).logits)
    assert not reached(ours)


def test_a_learnt_scale_gets_its_gradient(remote, inputs):
    plain = remote(f"logits = self.lm_head(hidden) / self.temperature\nloss = F.cross_entropy({SHIFTED})\n")
    ours, _ = patched(plain)
    with pytest.warns(UserWarning, match=UNFUSED):
        assert_same_step(ours, plain, inputs)
        assert ours.temperature.grad != 0
        with pytest.raises(ValueError, match=r"^use_token_scaling cannot take effect"):
            ours(**inputs, use_token_scaling=True)


def test_our_options_reach_a_loss_by_hand(remote, inputs):
    plain = remote(WITH_PADDING["by hand"])
    logits, labels = plain(**inputs).logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
    output = patched(plain)[0](**inputs, label_smoothing=0.2, return_token_accuracy=True)
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2))
    torch.testing.assert_close(output.token_accuracy, (logits.argmax(-1) == labels)[labels >= 0].float().mean())


def test_an_option_that_the_forward_sets_too_is_refused(remote, inputs):
    ours, _ = patched(remote(WITH_PADDING["summed and smoothed"]))
    with pytest.raises(ValueError, match=r"^label_smoothing cannot take effect"):
        ours(**inputs, label_smoothing=0.2)


def test_a_hook_on_the_cap_sees_the_logits(remote, inputs):
    plain = remote(LIKE_LLAMA["capped by a module"])
    ours, _ = patched(plain)
    for model in (plain, ours):
        model.cap.register_forward_hook(lambda module, _, logits: logits.clamp_(max=0.5))
    with pytest.warns(UserWarning, match=f"{UNFUSED}.*cap, which has a hook"):
        assert_same_step(ours, plain, inputs)


@pytest.mark.parametrize(
    ("result", "without_logits"),
    [
        ("loss", lambda loss: loss),
        ("loss, logits", lambda result: (result[0], None)),
        ("{'loss': loss, 'logits': logits}", lambda result: result | {"logits": None}),
    ],
)
def test_other_kinds_of_result(remote, inputs, result, without_logits):
    plain = remote(f"{HEAD}{LOSS}return {result}\n")
    ours, _ = patched(plain)
    torch.testing.assert_close(ours(**inputs, skip_logits=False), plain(**inputs))
    torch.testing.assert_close(ours(**inputs), without_logits(plain(**inputs)))


INNER = "self.language_model = LlamaForCausalLM(config); del self.lm_head"
CALL = "inner = self.language_model(inputs_embeds=hidden, attention_mask=attention_mask, use_cache=False{})\n"


def test_a_language_model_inside_gives_its_head_to_the_outer_loss(remote, inputs):
    plain = remote(CALL.format("") + f"logits = inner.logits\nloss = F.cross_entropy({SHIFTED})\n", INNER)
    ours, _ = patched(plain)
    assert assert_same_step(ours, plain, inputs).logits is None
    assert reached(ours)


def test_a_language_model_inside_keeps_its_logits_for_the_outer_forward(remote, inputs):
    body = CALL.format(", labels=labels") + "logits = inner.logits\nloss = inner.loss + logits.square().mean()\n"
    plain = remote(body, INNER)
    for ours in (model := patched(plain)[0], copy.deepcopy(model)):
        assert_same_step(ours, plain, inputs)
        assert reached(ours)


def test_liger_s_entry_points_take_any_type(remote, inputs):
    plain = remote(HEAD + LOSS)
    ours = copy.deepcopy(plain)
    assert patching._apply_liger_kernel_to_instance(ours, swiglu=False).left["model.layers.0.mlp"] == "glu is off"
    assert assert_same_step(ours, plain, inputs).logits is None
    patching._apply_liger_kernel("tomorrow")
    assert type(plain)(plain.config).to(plain.device)(**inputs).logits is None


def test_a_classifier_keeps_its_logits(device):
    config = transformers.BertConfig(**TEXT, num_labels=3)
    model = transformers.BertForTokenClassification(config).to(device)
    report, ids = liger_kernels.patch(model), torch.ones(1, 4, dtype=torch.long, device=device)
    assert "" not in report.swapped
    assert model(ids, labels=ids).logits.shape == (1, 4, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["by hand", "unshifted", "capped by a module", "writes to the model"])
def test_under_torch_compile(remote, inputs, name):
    plain = remote((LIKE_LLAMA | WITH_PADDING)[name])
    ours, _ = patched(plain)
    torch.compiler.reset()
    ours.compile(backend="eager", fullgraph=True)
    output = assert_same_step(ours, plain, inputs | {"attention_mask": None})
    assert (output.logits is None) == (name != "by hand")  # the compiler has its own way with an nn.CrossEntropyLoss
    assert hasattr(ours, "seen") == (name == "writes to the model")


def test_the_stand_in_has_the_dtype_that_autocast_gives(remote, inputs, device):
    plain = remote(HEAD + "self.seen = logits.dtype, logits.float().dtype, logits[:, 1:].shape\n" + LOSS)
    ours, _ = patched(plain)
    with torch.autocast(device.type, torch.bfloat16):
        assert ours(**inputs).logits is None and plain(**inputs).logits is not None
    assert ours.seen == plain.seen
