"""Skipped padding in stacks that are not Llama's: hybrid ones, Gemma 4, Llama 4 and vision-language backbones."""

import copy
import inspect
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import liger_kernels
from liger_kernels._recognize import token_mixing
from liger_kernels._recognize.layer_stack import LayerStack, layer_stack
from liger_kernels._recognize.mixers import MaskedInput, masked_input
from liger_kernels._runtime import private
from liger_kernels._runtime import varlen as kernel
from liger_kernels.patching.stack.run import WINDOWS

from ..sweep import tiny
from .models import assert_same_step, batch, batch_of, build, checkpointed, outcome, pair, step, with_lora
from .test_lora import assert_as_accurate
from .test_padding import BATCHES, RIGHT, SKIP, Balanced, Centred, Shifted, Warmer, packed_batch

pytestmark = [
    pytest.mark.filterwarnings("ignore:The loss is computed from all the logits"),
    pytest.mark.usefixtures("formulas"),
]
#: Padding on the left, in between and on the right, and a padded position that is scored before a row's first token.
MIXED, N_MIXED = ("xx..xXXX", "..XXX...", "xXX....."), 13
NO_CACHE = {"use_cache": False}
needs_mixer_masks = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "create_recurrent_attention_mask"),
    reason="this transformers makes a mixer's mask by itself",
)
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
LLAMA4 = {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "floor_scale": 2, "attn_scale": 1.0}


class Rows(TorchDispatchMode):
    """By each weight's address, how many rows it has multiplied."""

    def __init__(self):
        super().__init__()
        self.counts = defaultdict(set)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.counts[args[-1].data_ptr()].add(len(args[-2]))
        return op(*args, **(kwargs or {}))


def tokens_in_mlps(model, inputs):
    """For the last linear layer of each, in their order."""
    with Rows() as rows, torch.no_grad():
        model(**inputs)
    last = [module for name, module in model.get_decoder().named_modules() if name.endswith(("down_proj", "w2"))]
    last += [module for name, module in model.named_modules() if name.endswith("shared_mlp.output_linear")]
    return [count for module in last for count in rows.counts[module.weight.data_ptr()]]


def patched(plain, **switches):
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours, **switches)
    return plain, ours


def any_type(name, device, **changes):
    if name not in tiny.TYPES[tiny.CAUSAL]:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return tiny.build(name, device=device, **changes)


def assert_skipped(ours, plain, inputs):
    assert_same_step(ours, plain, inputs)
    assert outcome(ours, SKIP) == "ran"


@needs_mixer_masks
@pytest.mark.parametrize("case", BATCHES)
def test_a_hybrid_stack_with_every_form_of_padding(device, varlen, case):
    (plain, ours), (rows, n_needed) = pair("qwen3_5_text", device), BATCHES[case]
    inputs = batch_of(*rows, device=device) | NO_CACHE
    assert_skipped(ours, plain, inputs)
    assert tokens_in_mlps(ours, inputs) == [n_needed] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(
            pytest.param(name, marks=needs_mixer_masks)
            for name in "qwen3_next lfm2 nemotron_h granitemoehybrid falcon_h1 bamba jamba olmo_hybrid".split()
        ),
        *"afmoe cohere2 exaone4 olmo3 smollm3 glm4_moe_lite".split(),
    ],
)
def test_other_families(device, varlen, name):
    plain, ours = patched(any_type(name, device, output_router_logits=False), skip_padding=True)
    inputs = batch_of(*MIXED, device=device) | NO_CACHE
    assert_skipped(ours, plain, inputs)
    assert set(tokens_in_mlps(ours, inputs)) == {N_MIXED}


def test_attention_with_sinks(device):
    plain = build("gpt_oss", device, num_hidden_layers=2, sliding_window=3, output_router_logits=False)
    plain, ours = patched(plain)
    inputs = batch_of(*BATCHES["both sides"][0], device=device)
    assert_skipped(ours, plain, inputs)
    with Rows() as rows, torch.no_grad():
        ours(**inputs)
    assert rows.counts[ours.model.layers[1].self_attn.o_proj.weight.data_ptr()] == {14}


def test_latent_attention_gets_the_kernel_with_one_size_of_head(device, varlen, monkeypatch):
    monkeypatch.setattr(kernel, "_fits_kernel", lambda q, k, v, dropout: q.shape[-1] == k.shape[-1] == v.shape[-1])
    plain, ours = pair("deepseek_v3", device)
    assert_skipped(ours, plain, batch_of(*MIXED, device=device))
    assert varlen == [N_MIXED]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_whole_rows_get_the_kernel_for_their_sliding_layers_alone(device, varlen, family, with_mask, use_cache):
    if family == "gemma4_text":
        gemma4_has("get_interface", "Gemma4TextAttention")
    layers = {"num_hidden_layers": 2, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    plain, ours = patched(any_type(family, device, **layers))
    inputs = batch_of("XXXXXXXX", "xxXXXXXX", device=device) | {"use_cache": use_cache}
    assert_same_step(ours, plain, inputs if with_mask else inputs | {"attention_mask": None})
    assert outcome(ours, WINDOWS) == "ran" and varlen == [16]


def gemma4_has(name, part="Gemma4TextModel"):
    modeling = pytest.importorskip("transformers.models.gemma4.modeling_gemma4")
    if name not in inspect.getsource(getattr(modeling, part)):
        pytest.skip(f"this transformers' {part} has no {name}")


def gemma4(device, **changes):
    gemma4_has("get_interface", "Gemma4TextAttention")
    return build("gemma4_text", device, **GEMMA4 | changes)


STACKS = {
    "hybrid": partial(build, "qwen3_5_text"),
    "Gemma 4": gemma4,
    "Llama 4": partial(build, "llama4_text", **LLAMA4),
}
each_stack = pytest.mark.parametrize("stack", [pytest.param("hybrid", marks=needs_mixer_masks), "Gemma 4", "Llama 4"])


@pytest.mark.slow
@each_stack
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpointing(device, varlen, stack, reentrant):
    plain = STACKS[stack](device)
    if stack == "Gemma 4" and reentrant:  # the plain model cannot send a gradient from one such checkpoint to another
        plain = STACKS[stack](device, num_kv_shared_layers=0)
    linears = [name for name, module in plain.model.layers.named_modules() if type(module) is nn.Linear]
    plain = checkpointed(with_lora(plain, target_modules=linears), reentrant=reentrant)
    plain, ours = patched(plain)
    for model in plain, ours:
        model.enable_input_require_grads()
    assert_skipped(ours, plain, batch_of(*MIXED, device=device) | NO_CACHE)
    assert set(varlen) == {N_MIXED}


@each_stack
def test_replay_declines_and_the_padding_is_still_skipped(device, varlen, captures, stack):
    plain, ours = patched(STACKS[stack](device), replay=True)
    assert_skipped(ours, plain, batch_of(*RIGHT, device=device))
    reason = "further inputs" if stack == "Gemma 4" else "needs the batch in its own shape"
    assert reason in outcome(ours, "replay") and not captures


def test_latent_attention_is_replayed(device, varlen, captures):
    plain, ours = patched(build("deepseek_v3", device, first_k_dense_replace=1), replay=True)
    assert_skipped(ours, plain, batch_of(*MIXED, device=device))
    assert outcome(ours, "replay") == "ran"


@each_stack
def test_the_default_cache_serves_the_next_token(device, stack):
    inputs, found = batch_of(*BATCHES["left"][0], device=device), []
    mask = F.pad(inputs["attention_mask"], (0, 1), value=1)
    for model in patched(STACKS[stack](device)):
        name, cache = next(item for item in model(**inputs).items() if isinstance(item[1], transformers.Cache))
        skipped = outcome(model, SKIP)
        with torch.no_grad():
            found.append(model(inputs["input_ids"][:, :1], attention_mask=mask, **{name: cache}).logits)
    assert skipped == "ran"
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@needs_mixer_masks
def test_packed_rows_in_a_hybrid_stack(device, varlen):
    plain, ours = patched(any_type("lfm2", device))
    assert_same_step(ours, plain, packed_batch(device))
    assert outcome(ours, "packed rows") == "ran" and varlen == [16]


@needs_mixer_masks
def test_a_little_padding_stays_around_mixers(device, varlen):
    plain, ours = pair("qwen3_5_text", device)
    assert_same_step(ours, plain, batch_of("xxXXXXXX", "xxXXXXXX", "xxXXXXX.", device=device) | NO_CACHE)
    assert outcome(ours, SKIP) == "too little of the batch is unscored padding"


@needs_mixer_masks
@pytest.mark.parametrize("rows", [RIGHT, ("xxXXXXXX",) * 2], ids=["padded", "a full mask"])
def test_transformers_does_not_wait_to_look_at_a_mixers_mask(device, varlen, monkeypatch, rows):
    model, inputs = pair("qwen3_5_text", device)[1], batch_of(*rows, device=device) | NO_CACHE
    looked_at = []  # it asks this of a mask before each look at its values
    monkeypatch.setattr(transformers.masking_utils, "is_tracing", looked_at.append)
    step(model, inputs)
    assert not any(map(torch.is_tensor, looked_at))
    step(build("qwen3_5_text", device), inputs)
    assert any(map(torch.is_tensor, looked_at))


@needs_mixer_masks
def test_a_mixer_that_reads_the_padding_keeps_it(device, monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    mixer = modeling_qwen3_5.Qwen3_5GatedDeltaNet

    class Leaking(mixer):
        def forward(self, hidden_states, attention_mask=None, **named):
            earlier = F.pad(hidden_states, (0, 0, 1, -1))
            return earlier + mixer.forward(self, hidden_states, attention_mask=attention_mask, **named)

    plain = build("qwen3_5_text", device)
    plain.model.layers[0].linear_attn.__class__ = Leaking
    plain, ours = patched(plain)
    assert_same_step(ours, plain, batch_of(*MIXED, device=device) | NO_CACHE)
    assert "layer 0 may mix tokens outside attention" in outcome(ours, SKIP)


def masked(x, mask):
    return x if mask is None else x * mask[:, :, None]


def masked_if_several_rows(x, mask):
    return x * mask[:, :, None] if len(mask) > 1 else x


def damped(x, mask):
    return x * (mask[:, :, None] + 1e-3)


def masks_first(self, x, mask):
    rows, dtype = x.shape[0], x.dtype
    x = masked(x, mask)
    return x.cumsum(1).to(dtype) / rows


def keeps_a_copy(self, x, mask):
    residual = x
    x = masked(x, mask)
    return (x + residual).cumsum(1)


def masks_a_copy(self, x, mask):
    y = masked(x, mask)
    return (x + y).cumsum(1)


def masks_sometimes(self, x, mask):
    if self.training:
        x = masked(x, mask)
    return x.cumsum(1)


def changes_the_mask(self, x, mask):
    mask = mask.flip(1)
    x = masked(x, mask)
    return x.cumsum(1)


def spares_one_row(self, x, mask):
    x = masked_if_several_rows(x, mask)
    return x.cumsum(1)


def only_damps(self, x, mask):
    x = damped(x, mask)
    return x.cumsum(1)


def test_which_mixers_are_blind_to_the_padding():
    assert masked_input(masks_first) == MaskedInput("x", "mask")
    for forward in keeps_a_copy, masks_a_copy, masks_sometimes, changes_the_mask, spares_one_row, only_damps:
        assert masked_input(forward) is None, forward.__name__


@pytest.mark.parametrize("attention", ["varlen", "eager"])
@pytest.mark.parametrize("case", ["both sides", "a gap", "left, and the last pad is scored"])
def test_gemma_4_with_inputs_for_each_layer_and_shared_keys(device, request, case, attention):
    plain, (rows, n_needed) = gemma4(device), BATCHES[case]
    if attention == "varlen":
        request.getfixturevalue("varlen")
    else:
        plain.set_attn_implementation("eager")
    (plain, ours), inputs = patched(plain, skip_padding=True), batch_of(*rows, device=device) | NO_CACHE
    assert_skipped(ours, plain, inputs)
    sees_all = attention == "eager" and "scored" in case
    assert tokens_in_mlps(ours, inputs) == [24 if sees_all else n_needed] * 4


def test_heads_that_the_kernel_does_not_take_get_their_padding_back(device, varlen, monkeypatch):
    monkeypatch.setattr(kernel, "_fits_kernel", lambda q, *_: q.shape[-1] <= 16)
    plain, ours = patched(gemma4(device, global_head_dim=32))
    assert_skipped(ours, plain, batch_of(*BATCHES["both sides"][0], device=device))
    assert varlen == [14, 14]


def test_shared_keys_are_returned_in_the_batchs_shape(device):
    gemma4_has("return_shared_kv_states")
    (plain, ours), inputs = patched(gemma4(device)), batch_of(*RIGHT, device=device)
    got, want = (model(**inputs, return_shared_kv_states=True).shared_kv_states for model in (ours, plain))
    assert outcome(ours, SKIP) == "ran" and got.keys() == want.keys() and want
    real = inputs["attention_mask"][:, None, :, None]
    for kind, tensors in want.items():
        torch.testing.assert_close(got[kind], tuple(tensor * real for tensor in tensors), rtol=1e-4, atol=1e-4)


def test_a_filter_that_drops_positions_has_its_effect(device):
    gemma4_has("_maybe_slice_kv_shared_inputs")
    plain, ours = patched(gemma4(device), skip_padding=True)
    inputs = batch_of(*BATCHES["left"][0], device=device)
    del inputs["labels"]
    got, want = (model.model(**inputs, logits_to_keep=2).last_hidden_state for model in (ours, plain))
    assert got.shape[1] == 2 and outcome(ours, SKIP) not in ("ran", None)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("chunk", [3, 8])
@pytest.mark.parametrize("case", ["right", "both sides", "a gap", "left, and the last pad is scored"])
def test_llama_4_pads_the_layers_that_count_positions(device, varlen, case, chunk):
    (plain, ours), (rows, n_needed) = patched(STACKS["Llama 4"](device, attention_chunk_size=chunk)), BATCHES[case]
    inputs = batch_of(*rows, device=device)
    assert_skipped(ours, plain, inputs)
    assert varlen == ([n_needed] if chunk == 8 else [])
    assert tokens_in_mlps(ours, inputs) == [n_needed, 24]


def test_experts_that_are_too_large_for_a_trial(device, monkeypatch):
    monkeypatch.setattr(token_mixing, "_LARGEST_PARAMETER", 40)
    plain, ours = patched(STACKS["Llama 4"](device))
    assert_skipped(ours, plain, batch_of(*MIXED, device=device))


def test_hidden_states_from_layers_with_and_without_padding(device):
    (plain, ours), inputs = patched(STACKS["Llama 4"](device), skip_padding=True), batch_of(*RIGHT, device=device)
    got, want = (model(**inputs, output_hidden_states=True).hidden_states for model in (ours, plain))
    assert outcome(ours, SKIP) == "ran"
    real = inputs["attention_mask"][..., None]
    torch.testing.assert_close(got, [hidden * real for hidden in want], rtol=1e-4, atol=1e-4)


class ShiftedLater(nn.Module):
    """Only from position 4 on, which the trial's rows do not reach."""

    def forward(self, x):
        is_late = torch.arange(x.shape[1], device=x.device)[:, None] >= 4
        return torch.where(is_late, torch.cat((x[:, -1:], x[:, :-1]), 1), x)


@pytest.mark.parametrize("part", [Warmer, Shifted, ShiftedLater, Centred, Balanced])
def test_one_layer_of_two_that_counts_positions_or_mixes_tokens(device, part):
    plain = build("llama", device, num_hidden_layers=2)
    plain.model.layers[0].self_attn.o_proj = part()
    (plain, ours), inputs = patched(plain), batch_of(*MIXED, device=device)
    assert_same_step(ours, plain, inputs)
    if part is Warmer:
        assert tokens_in_mlps(ours, inputs) == [24, N_MIXED]
    else:
        assert "layer 0 may mix tokens outside attention" in outcome(ours, SKIP)


def image_batch(name, device):
    """The second row has three padded positions of ten."""
    inputs = batch(name, device)
    inputs["attention_mask"][1, -3:], inputs["labels"][1, -3:] = 0, -100
    return inputs


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4", pytest.param("qwen3_5", marks=needs_mixer_masks)])
def test_vision_language_backbones(device, varlen, name):
    changes = {"num_hidden_layers": 2}
    if name == "gemma4":
        gemma4_has("get_interface", "Gemma4TextAttention")
    if name.startswith("gemma"):
        changes |= {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    (plain, ours), inputs = pair(name, device, **changes), image_batch(name, device)
    assert_skipped(ours, plain, inputs)
    assert tokens_in_mlps(ours, inputs) == [17, 17]
    if name == "gemma4":  # its masks are causal, which Gemma 3's are not within an image
        assert varlen[-2:] == [17, 17]


def test_work_between_layers_that_mixes_tokens_keeps_the_padding(device, monkeypatch):
    (plain, ours), inputs = pair("qwen3_vl", device, num_hidden_layers=2), image_batch("qwen3_vl", device)
    assert_skipped(ours, plain, inputs)
    monkeypatch.setattr(type(plain.get_decoder()), "_deepstack_process", lambda self, x, *_: x + x.mean(1, True))
    assert_same_step(ours, plain, inputs)
    assert "what follows layer 0 may mix tokens" in outcome(ours, SKIP)


def test_a_model_between_the_backbone_and_the_head_that_mixes_positions(device):
    plain = build("llava", device)
    base = type(plain.model)

    class Pooling(base):
        def forward(self, input_ids, attention_mask, **named):
            output = self.language_model(input_ids=input_ids, attention_mask=attention_mask)
            hidden = output.last_hidden_state
            return transformers.models.llava.modeling_llava.LlavaModelOutputWithPast(hidden + hidden.mean(1, True))

    plain.model.__class__ = Pooling
    plain, ours = patched(plain)
    assert_same_step(ours, plain, batch_of(*RIGHT, device=device))
    assert "Pooling does more than hand on its backbone's output" in outcome(ours, SKIP)


def _causal(real):
    return real[:, None, None, :] & torch.ones(8, 8, dtype=torch.bool, device=real.device).tril()


#: From the real tokens to a mask, and whether the variable-length kernel computes it.
READY = {
    "causal": (_causal, True),
    "a prefix that sees itself": (
        lambda real: _causal(real) | (real & (real.cumsum(1) <= 3))[:, None, None, :],
        False,
    ),
    "added": (lambda real: (~_causal(real)) * torch.finfo(torch.float32).min, False),
}


@pytest.mark.parametrize("form", READY)
@pytest.mark.parametrize("case", ["both sides", "left, and the last pad is scored", "right, and some pads are scored"])
def test_a_mask_that_is_given_ready_made(device, varlen, case, form):
    (plain, ours), (make, is_causal) = pair("llama", device), READY[form]
    liger_kernels.patch(ours, skip_padding=True)
    inputs = batch_of(*BATCHES[case][0], device=device)
    assert_skipped(ours, plain, inputs | {"attention_mask": make(inputs["attention_mask"].bool())})
    assert varlen == ([BATCHES[case][1]] if is_causal and "some pads" not in case else [])


def test_a_ready_mask_that_shows_padding_to_a_real_token_keeps_it(device, varlen):
    (plain, ours), inputs = pair("llama", device), batch_of(*RIGHT, device=device)
    mask = _causal(inputs["attention_mask"].bool())
    mask[1, 0, 1, 6] = True
    assert_same_step(ours, plain, inputs | {"attention_mask": mask})
    assert outcome(ours, SKIP) not in ("ran", None) and not varlen


def test_compressed_attention_says_why_its_padding_stays(device):
    plain, ours = pair("deepseek_v4", device, output_router_logits=False)
    assert_same_step(ours, plain, batch_of(*RIGHT, device=device))
    assert outcome(ours, SKIP) not in ("ran", None)


#: A model, and how many of its attention layers the variable-length kernel takes.
WIDE_HEADS = {
    "latent": (partial(build, "deepseek_v3", first_k_dense_replace=1, qk_nope_head_dim=184, v_head_dim=128), 1),
    "hybrid": (partial(STACKS["hybrid"], head_dim=256), 1),
    "Gemma 4": (partial(gemma4, head_dim=256, global_head_dim=512), 2),
}


@pytest.mark.gpu
@pytest.mark.parametrize("stack", ["latent", pytest.param("hybrid", marks=needs_mixer_masks), "Gemma 4"])
def test_a_step_through_the_real_kernel(device, monkeypatch, stack):
    (make, n_layers), calls, flash = WIDE_HEADS[stack], [], private.flash_attention
    monkeypatch.setattr(private, "flash_attention", lambda *inputs, **named: calls.append(1) or flash(*inputs, **named))
    plain, ours = patched(make(device).bfloat16())
    inputs = batch_of(*BATCHES["both sides"][0], device=device) | NO_CACHE
    assert_as_accurate(ours, plain, copy.deepcopy(plain).float(), inputs)
    assert outcome(ours, SKIP) == "ran" and len(calls) == n_layers


def create_causal_mask():
    raise NotImplementedError


def takes_the_first_result(self, h):
    masks = {"full": lambda: create_causal_mask()}
    for layer in self.layers:
        h, _ = layer(h, attention_mask=masks.get("full")())
    h = self.norm(h)
    return h


def uses_the_second_result(self, h):
    for layer in self.layers:
        h, scores = layer(h, attention_mask=create_causal_mask())
    h = self.norm(h)
    return h, scores


def asks_the_hidden_states(self, h):
    for layer in self.layers:
        h = layer(h, attention_mask=create_causal_mask())
        if h.isnan().any():
            h = self.repair(h)
    h = self.norm(h)
    return h


def gives_a_mask_to_a_method(self, h):
    mask = create_causal_mask()
    for layer in self.layers:
        h = layer(h, attention_mask=mask)
        if self.training:
            h = self.repair(h, mask)
    h = self.norm(h)
    return h


def looks_into_a_mask(self, h):
    masks = {"full": lambda: create_causal_mask()}
    for layer in self.layers:
        h = layer(h, attention_mask=masks["full"](), has_mask=masks["full"]() is None)
    h = self.norm(h)
    return h


def test_which_loops_are_a_chain_of_layers():
    found = layer_stack(takes_the_first_result)
    assert isinstance(found, LayerStack) and found.n_results == 2
    for forward in uses_the_second_result, asks_the_hidden_states, gives_a_mask_to_a_method, looks_into_a_mask:
        assert isinstance(layer_stack(forward), str), forward.__name__
