"""The layers run on the real tokens alone, with the plain model's loss and gradients, or say why they do not."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import liger_kernels
from liger_kernels import _runtime
from liger_kernels._runtime import private

from ..losses.test_linear_losses import Work
from ..oracle import assert_accurate, randn
from . import stand_ins
from .models import assert_same_step, batch_of, build, checkpointed, hook_on, lora_pair, outcome, pair, step
from .test_lora import assert_as_accurate, is_fused

pytestmark = pytest.mark.filterwarnings("ignore:The loss is computed from all the logits")
SKIP = "skip_padding"
RIGHT = "xxXXXXXX", "xXX.....", "xxXXX..."
#: The rows, and how many tokens the layers need.
BATCHES = {
    "right": (RIGHT, 16),
    "left": (("xxXXXXXX", ".....xXX", "...xxXXX"), 16),
    "both sides": (("..xxXXXX", "...xXX..", "xxXXX..."), 14),
    "a gap": (("xx..xXXX", "xXX.....", "x....xXX"), 13),
    "a row of padding": (("xxXXXXXX", "........", "xXX....."), 11),
    "left, and the last pad is scored": (("XXXXXXXX", ".....XXX", "...XXXXX"), 18),
    "right, and some pads are scored": (("XXXXXXXX", "XXX:::..", "XX......"), 15),
}


def tokens_in_layers(model, inputs):
    """By the multiplications in a forward without the head's."""
    layers = model.get_decoder().layers
    per_token = sum(module.weight.numel() for module in layers.modules() if isinstance(module, nn.Linear))
    head = (inputs["labels"][:, 1:] != -100).sum() * model.get_output_embeddings().weight.numel()
    with Work() as work, torch.no_grad():
        model(**inputs)
    return int(work.products - head) / per_token


def test_with_the_kernels_and_a_default_cache(device, launches):
    (plain, ours), inputs = pair("qwen3", device), batch_of(*RIGHT, device=device)
    assert_same_step(ours, plain, inputs)
    assert outcome(ours, SKIP) == "ran" and is_fused(ours) and "norm_rope_kernel" in launches
    assert tokens_in_layers(ours, inputs) == 16


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpointing(device, varlen, reentrant):
    plain, ours = (checkpointed(model, reentrant=reentrant) for model in lora_pair("qwen3", device))
    for model in plain, ours:
        model.enable_input_require_grads()
    assert_same_step(ours, plain, batch_of(*RIGHT, device=device))
    assert outcome(ours, SKIP) == "ran" and is_fused(ours) and varlen == [16, 16]


@pytest.mark.parametrize("attention", ["varlen", "sdpa", "eager"])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("case", BATCHES)
def test_every_form_of_padding(device, formulas, request, case, window, attention):
    rows, n_needed = BATCHES[case]
    calls = request.getfixturevalue("varlen") if attention == "varlen" else None
    plain, ours = pair("mistral", device, sliding_window=window, num_hidden_layers=2)
    for model in plain, ours:
        model.set_attn_implementation("eager" if attention == "eager" else "sdpa")
    liger_kernels.patch(ours, skip_padding=True)
    assert_same_step(ours, plain, batch_of(*rows, device=device))
    assert outcome(ours, SKIP) == "ran"
    if calls is not None:
        needs_mask = "some pads" in case or (case == "a gap" and window)
        assert calls == ([] if needs_mask else [n_needed] * 2)


def flash(q, k, v, mask, *, query_length, softmax_scale, sliding_window, cu_seq_lens_q=None, max_length_q=None, **_):
    """What transformers' flash attention does with a mask or with the sequences' bounds."""
    options = {"scale": softmax_scale, "dropout": 0.0, "window": sliding_window, "causal": True}
    if mask is None:
        return stand_ins.flash_attention(q[0], k[0], v[0], cu_seq_lens_q, max_length_q, **options)[None]
    bounds = F.pad(mask.sum(1).cumsum(0), (1, 0)).int()
    real = stand_ins.flash_attention(q[mask], k[mask], v[mask], bounds, query_length, **options)
    return torch.zeros_like(q).index_put((mask,), real)


@pytest.mark.parametrize("case", BATCHES)
def test_a_stand_in_for_flash_attention(device, formulas, monkeypatch, case):
    from transformers import modeling_flash_attention_utils as utilities
    from transformers.integrations import flash_attention

    monkeypatch.setattr(utilities, "stand_in", flash, raising=False)
    inner = eval("lambda *inputs, **named: stand_in(*inputs, **named)", vars(utilities))  # as if it were written there
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", inner)
    plain, ours = pair("mistral", device, sliding_window=3)
    for model in plain, ours:
        model.config._attn_implementation_internal = "flash_attention_2"
    assert_same_step(ours, plain, batch_of(*BATCHES[case][0], device=device))
    assert outcome(ours, SKIP) == "ran"


def packed_batch(device):
    inputs = batch_of("xXXxXXXX", "xXXXXXxX", device=device)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0, 1]], device=device)
    return inputs | {"attention_mask": None, "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("window", [None, 3])
def test_packed_rows(device, formulas, varlen, window):
    plain, ours = pair("mistral", device, sliding_window=window)
    assert_same_step(ours, plain, packed_batch(device))
    assert outcome(ours, "packed rows") == "ran" and varlen == [16]


@pytest.mark.parametrize("change", ["no kernel", "a cache", "a full mask", "padding"])
def test_positions_are_read_as_transformers_reads_them(device, formulas, request, change):
    """It keeps the sequences of a row apart only without a mask and a cache."""
    if change != "no kernel":
        request.getfixturevalue("varlen")
    mask = torch.ones(2, 8, device=device).long()
    mask[0, 6:] = change != "padding"
    changes = {"no kernel": {}, "a cache": {"use_cache": None}}.get(change, {"attention_mask": mask})
    plain, ours = pair("llama", device)
    assert_same_step(ours, plain, packed_batch(device) | changes)
    assert outcome(ours, "packed rows") is None


@pytest.mark.parametrize("name", ["gemma2", "gemma3_text", "granite", "olmo2", "phi3", "deepseek_v3", "qwen3_moe"])
def test_other_layers(device, formulas, varlen, name):
    changes = {"num_hidden_layers": 2, "output_router_logits": False}
    if name.startswith("gemma"):
        changes |= {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    plain, ours = pair(name, device, **changes)
    assert_same_step(ours, plain, batch_of(*BATCHES["both sides"][0], device=device))
    assert outcome(ours, SKIP) == "ran"


def test_shifted_labels_and_another_ignore_index(device, formulas):
    (plain, ours), inputs = pair("llama", device), batch_of("XXXXXXXX", "XXX:....", "..:XXX..", device=device)
    shifted = inputs["labels"].masked_fill(inputs["labels"] == -100, -1)
    assert_same_step(ours, plain, inputs | {"shift_labels": shifted, "ignore_index": -1})
    assert outcome(ours, SKIP) == "ran"


def test_the_default_cache_serves_the_next_token(device, formulas):
    inputs, found = batch_of(*BATCHES["left"][0], device=device), []
    mask = F.pad(inputs["attention_mask"], (0, 1), value=1)
    for model in pair("llama", device):
        cache = next(value for value in model(**inputs).values() if isinstance(value, transformers.Cache))
        name = (
            "cache"
            if "cache" in transformers.modeling_outputs.BaseModelOutputWithPast.__annotations__
            else "past_key_values"
        )
        found.append(model(inputs["input_ids"][:, :1], attention_mask=mask, **{name: cache}).logits)
    torch.testing.assert_close(*found)


KEPT = {
    "evaluation": (nn.Module.eval, {}, "the logits are returned"),
    "logits": (None, {"skip_logits": False}, "the logits are returned"),
    "hidden states": (None, {"output_hidden_states": True}, "the call asks for the hidden_states"),
    "a cache": (None, {"use_cache": True}, "the call asks for a cache"),
    "a hook on the head": (hook_on("lm_head"), {}, "lm_head has a hook"),
    "a hook on the backbone": (hook_on("model"), {}, "a LlamaModel has a hook"),
    "a hook on the last norm": (hook_on("model.norm"), {}, "a LlamaRMSNorm has a hook"),
    "a hook in a layer": (hook_on("model.layers.0.mlp.up_proj"), {}, "a Linear has a hook"),
    "the switch": (lambda model: liger_kernels.patch(model, skip_padding=False), {}, "skip_padding is off"),
    "no rope": (lambda model: liger_kernels.patch(model, rope=False), {}, "LlamaAttention does not have our rope"),
}


@pytest.mark.parametrize("case", KEPT)
def test_where_the_padding_stays(device, formulas, case):
    (change, named, reason), inputs = KEPT[case], batch_of(*RIGHT, device=device)
    plain, ours = pair("llama", device)
    if change:
        change(ours)
    got, want = ours(**inputs, **named), plain(**inputs, output_hidden_states=True)
    assert reason in outcome(ours, SKIP)
    for name in got.keys() & {"loss", "logits", "hidden_states"}:
        torch.testing.assert_close(got[name], want[name])


def test_a_mask_that_numbers_sequences_or_has_no_token(device, formulas):
    (plain, ours), inputs = pair("llama", device), batch_of(*RIGHT, device=device)
    for factor in 2, 0:
        assert_same_step(ours, plain, inputs | {"attention_mask": factor * inputs["attention_mask"]})
        assert "other values than 0 and 1, or no 1" in outcome(ours, SKIP)


def test_the_switch_gives_zeros_where_a_caller_can_see(device, formulas):
    (plain, ours), inputs = pair("qwen3_moe", device, num_hidden_layers=2), batch_of(*RIGHT, device=device)
    liger_kernels.patch(ours, skip_padding=True)
    assert_same_step(ours, plain, inputs)  # with the routers' loss
    assert outcome(ours, SKIP) == "ran"
    real = inputs["attention_mask"][..., None]
    got, want = (model.eval()(inputs["input_ids"], real[..., 0], output_hidden_states=True) for model in (ours, plain))
    torch.testing.assert_close(got.logits, want.logits * real)
    torch.testing.assert_close(got.hidden_states, [hidden * real for hidden in want.hidden_states])
    torch.testing.assert_close(got.router_logits, [logits * real.flatten(0, 1) for logits in want.router_logits])


def test_the_switch_keeps_what_another_head_scores(device, formulas):
    plain = transformers.AutoModelForTokenClassification.from_config(build("llama").config).to(device).eval()
    ours, inputs = copy.deepcopy(plain), batch_of("XXXXXXXX", "XXX:....", device=device)
    liger_kernels.patch(ours, skip_padding=True)
    assert_same_step(ours, plain, inputs | {"labels": inputs["labels"].clamp(max=1)})
    assert outcome(ours, SKIP) == "ran"


def test_the_switch_keeps_the_padding_under_a_softmax_over_positions(device, formulas):
    plain = transformers.AutoModelForQuestionAnswering.from_config(build("llama").config).to(device)
    ours, span = copy.deepcopy(plain), torch.ones(len(RIGHT), device=device).long()
    liger_kernels.patch(ours, skip_padding=True)
    inputs = batch_of(*RIGHT, device=device) | {"start_positions": span, "end_positions": span + 1}
    del inputs["labels"]
    assert_same_step(ours, plain, inputs)
    assert outcome(ours, SKIP) == "the labels do not tell which positions are scored"


@pytest.mark.parametrize(
    ("name", "settings"), [("llama", {"modules_to_save": ["input_layernorm"]}), ("qwen3_moe", {})], ids=["saved", "MoE"]
)
def test_pefts_other_wrappers(device, formulas, name, settings):
    plain, ours = lora_pair(name, device, **settings)
    liger_kernels.patch(ours, skip_padding=True)
    assert_same_step(ours, plain, batch_of(*BATCHES["both sides"][0], device=device))
    assert outcome(ours, SKIP) == "ran"


def test_dropout_as_a_function_mixes_no_tokens(device, formulas):
    model = pair("llama", device)[1]
    model.model.layers[0].mlp = Dropping()
    step(model, batch_of(*RIGHT, device=device))
    assert outcome(model, SKIP) == "ran"


def test_attention_that_stops_being_causal(device, formulas):
    (plain, ours), inputs = pair("llama", device), batch_of(*RIGHT, device=device)
    step(ours, inputs)
    for model in plain, ours:
        model.model.layers[0].self_attn.is_causal = False
    assert_same_step(ours, plain, inputs)
    assert "attention is not causal" in outcome(ours, SKIP)


class Dropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class Shifted(nn.Module):
    def forward(self, x):
        return x + torch.cat((x[:, -1:], x[:, :-1]), 1)


class Centred(nn.Module):
    def forward(self, x):
        return x - 1e-2 * x.mean(1, keepdim=True)


class Warmer(nn.Module):
    """Only from position 4 on, which the probe's rows do not reach."""

    def forward(self, x):
        return x * (1 + torch.arange(x.shape[1], device=x.device)[:, None] // 4)


class AddsLoss(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, loss: x.clone())
    backward = staticmethod(lambda ctx, grad: (grad, grad.new_ones(())))


class Balanced(nn.Module):
    """As the routers of DeepSeek's and Megatron's code are: a loss over all tokens joins in the backward alone."""

    def forward(self, x):
        return AddsLoss.apply(x, x.softmax(-1).mean((0, 1)).square().sum())


@pytest.mark.parametrize("mixer", [Shifted, Centred, Warmer, Balanced])
@pytest.mark.parametrize("part", ["mlp", "self_attn.o_proj"])
def test_a_part_that_mixes_tokens_or_counts_them(device, formulas, mixer, part):
    (plain, ours), inputs = pair("llama", device), batch_of(*BATCHES["left"][0], device=device)
    step(ours, inputs)
    assert outcome(ours, SKIP) == "ran"
    for model in plain, ours:
        model.model.layers[0].set_submodule(part, mixer())
    assert_same_step(ours, plain, inputs)
    assert "layer 0 may mix tokens outside attention" in outcome(ours, SKIP)


@pytest.mark.parametrize("replaced", ["attention's forward", "the mask", "the attention function"])
def test_what_another_tool_has_replaced_gets_the_padded_batch(device, formulas, monkeypatch, replaced):
    (plain, ours), inputs = pair("llama", device), batch_of(*RIGHT, device=device)
    step(ours, inputs)
    owner, name = {
        "attention's forward": (modeling_llama.LlamaAttention, "forward"),
        "the mask": (modeling_llama, "create_causal_mask"),
        "the attention function": (SimpleNamespace(**modeling_llama.ALL_ATTENTION_FUNCTIONS), "sdpa"),
    }[replaced]
    original = getattr(owner, name)
    if name == "sdpa":
        table = modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping
        monkeypatch.setitem(table, name, lambda *inputs, **named: original(*inputs, **named))
    else:
        monkeypatch.setattr(owner, name, lambda *inputs, **named: original(*inputs, **named))
    assert_same_step(ours, plain, inputs)
    assert outcome(ours, SKIP) not in ("ran", None)


@pytest.mark.parametrize("value", [1, "yes"])
@pytest.mark.parametrize("switch", [SKIP, "replay"])
def test_a_bad_switch_is_named(switch, value):
    with pytest.raises(TypeError, match=f"^{switch} must be"):
        liger_kernels.patch(nn.Identity(), **{switch: value})


@pytest.mark.parametrize("name", ["llama", "llava"])  # the second takes its switches through **kwargs
def test_a_trainers_config_has_both_switches(device, formulas, name):
    model, inputs = build(name, device), batch_of(*RIGHT, device=device)
    liger_kernels.patching._apply_liger_kernel_to_instance(model, skip_padding=False, replay=True)
    step(model, inputs)
    assert outcome(model, SKIP) == "skip_padding is off" and outcome(model, "replay") is not None
    liger_kernels.patching._apply_liger_kernel_to_instance(model)
    step(model, inputs)
    assert (outcome(model, SKIP), outcome(model, "replay")) == ("ran", None)


@pytest.mark.parametrize("rows", [RIGHT, ("xxXXXXXX",) * 2, None], ids=["padded", "a full mask", "no mask"])
def test_transformers_does_not_wait_to_look_at_the_mask(device, formulas, varlen, monkeypatch, rows):
    from transformers import masking_utils

    model, inputs = pair("llama", device)[1], batch_of(*rows or ["xxXXXXXX"], device=device) | {"use_cache": False}
    for check in "fast_all", "find_packed_sequence_indices":
        monkeypatch.setattr(masking_utils, check, None, raising=False)
    assert step(model, inputs | ({} if rows else {"attention_mask": None}))[0].loss.isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [RIGHT, BATCHES["left, and the last pad is scored"][0], None])
def test_the_host_waits_once_at_most(device, monkeypatch, rows):
    model, waits = pair("qwen3", device)[1].bfloat16(), []
    inputs = batch_of(*rows or ["xxXXXXXX"], device=device) | ({} if rows else {"attention_mask": None})
    step(model, inputs)
    plain = torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(plain(event)))
    torch.cuda._sleep(10**8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(model, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) <= 1


def test_torch_says_when_its_kernel_does_not_take_a_call(device):
    q, bounds = torch.ones(1, 2, 4, 16, device=device), torch.tensor([0, 4], dtype=torch.int32, device=device)
    assert _runtime.varlen_attention(q, q, q, bounds, 4, _runtime.AttentionOptions()) is None  # in fp32


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "causal"), [(None, True), (5, True), (None, False)])
@pytest.mark.parametrize("size", [64, 128])
def test_the_kernel_computes_what_its_stand_in_does(device, size, window, causal):
    """With empty sequences at the end, and a longest one that is said to be longer, as in a graph."""
    bounds = torch.tensor([0, 1, 150, 157, 300, 300, 300], dtype=torch.int32, device=device)
    heads = [randn(300, count, size, dtype=torch.bfloat16, device=device) for count in (4, 2, 2)]
    upstream, found = torch.randn_like(heads[0]), []
    for attend, dtype in (
        (private.flash_attention, None),
        (stand_ins.flash_attention, None),
        (stand_ins.flash_attention, torch.float64),
    ):
        inputs = [each.detach().to(dtype).requires_grad_() for each in heads]
        output = attend(*inputs, bounds, 256, scale=0.2, dropout=0.0, window=window, causal=causal)
        found.append((output, *torch.autograd.grad(output, inputs, upstream.to(dtype))))
    for got, eager, exact in zip(*found, strict=True):
        assert_accurate(got, eager, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["right", "both sides", "left, and the last pad is scored"])
def test_a_step_through_the_kernel(device, monkeypatch, case):
    assert _runtime.has_varlen_attention(device, torch.bfloat16)
    calls, kernel = [], private.flash_attention
    monkeypatch.setattr(
        private, "flash_attention", lambda *inputs, **named: calls.append(1) or kernel(*inputs, **named)
    )
    plain, ours = (model.bfloat16() for model in pair("qwen3", device, num_hidden_layers=2))
    assert_as_accurate(ours, plain, copy.deepcopy(plain).float(), batch_of(*BATCHES[case][0], device=device))
    assert len(calls) == 2
