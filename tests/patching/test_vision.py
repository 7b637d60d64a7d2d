"""A tower's images or windows share one attention call, and the result is that of a call for each."""

import copy
import inspect
import textwrap

import pytest
import torch
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import liger_kernels
from liger_kernels import _runtime
from liger_kernels._recognize.vision import attends_by_sequence, reads_only_config
from liger_kernels.patching.modules import vision_attention
from liger_kernels.patching.modules.vision_attention import JOINED

from ..oracle import assert_accurate
from .models import END, IMAGE, START, assert_same_step, build, checkpointed, outcome, pair, step, with_lora

pytestmark = pytest.mark.usefixtures("formulas")
SIDES = (4, 6), (2, 2), (8, 4)  # in patches. The first and the last have several windows
PATCHES = sum(height * width for height, width in SIDES)


def with_images(device):
    """A padded row with one image, and a row with two."""
    first, second, third = ([START, *[IMAGE] * (height * width // 4), END] for height, width in SIDES)
    ids = torch.tensor([[*first, 5, 6, 7, *[0] * 5], [*second, 8, *third, 9, 10]])
    marks = ids == IMAGE
    tensors = {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(marks | (ids == 0), -100),
        "mm_token_type_ids": marks.long(),
        "pixel_values": torch.randn(PATCHES, 12),
        "image_grid_thw": torch.tensor([[1, *sides] for sides in SIDES]),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen2_vl", "qwen3_vl", "glm4v"])
def test_one_call_gives_the_plain_step(name, device, varlen):
    plain, ours = pair(name, device)
    assert_same_step(ours, plain, with_images(device))
    assert outcome(ours, JOINED) == "ran" and varlen.count(PATCHES) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpointing(reentrant, device, varlen):
    plain, ours = (with_lora(checkpointed(model, reentrant=reentrant)) for model in pair("qwen2_5_vl", device))
    assert_same_step(ours, plain, with_images(device))
    assert outcome(ours, JOINED) == "ran"


def test_the_devices_own_kernel(device):
    """Where there is none, as on a CPU, the sequences go one by one."""
    exact, inputs = build("qwen2_5_vl", device), with_images(device)
    plain, ours = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    liger_kernels.patch(ours)
    got, theirs, want = (
        torch.cat([grad.float().flatten() for grad in step(model, inputs)[1].values()])
        for model in (ours, plain, exact)
    )
    assert_accurate(got, theirs, want)
    assert (outcome(ours, JOINED) == "ran") == (device.type != "cpu")


def test_large_images_get_a_call_each(device, varlen, monkeypatch):
    monkeypatch.setattr(vision_attention, "_LONG", 4)
    plain, ours = pair("qwen2_vl", device)
    assert_same_step(ours, plain, with_images(device))
    assert "large enough" in outcome(ours, JOINED) and PATCHES not in varlen


def test_eager_attention_and_the_switch_leave_it_alone(device, varlen):
    plain, ours = pair("qwen2_vl", device)
    liger_kernels.patch(ours, fuse_layers=False)
    assert_same_step(ours, plain, with_images(device))
    assert outcome(ours, JOINED) is None
    liger_kernels.patch(ours)
    ours.set_attn_implementation("eager")
    assert_same_step(ours, plain, with_images(device))
    assert outcome(ours, JOINED) == "its attention is not torch's SDPA" and PATCHES not in varlen


def test_bounds_are_read_again_after_a_change_and_must_fit(device, varlen):
    plain, ours = (model.model.visual.blocks[0].attn for model in pair("qwen2_vl", device))
    x, angles = torch.randn(6, 16, device=device), torch.randn(6, 8, device=device)
    bounds = torch.tensor([0, 2, 6], dtype=torch.int32, device=device)
    named = {"cu_seqlens": bounds, "position_embeddings": (angles.cos(), angles.sin())}
    for middle in 3, 5:
        bounds[1] = middle
        torch.testing.assert_close(ours(x, **named), plain(x, **named))
    assert varlen == [6, 6]
    bounds[2] = 9
    with pytest.raises(RuntimeError, match="split"):
        ours(x, **named)


def _edited_attention(tmp_path, old, new):
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(modeling_qwen2_5_vl.Qwen2_5_VLVisionAttention.forward)))
    before, found, after = source.rpartition(old)
    assert found
    path, namespace = tmp_path / "edited.py", dict(vars(modeling_qwen2_5_vl))
    path.write_text(before + new + after)
    exec(compile(path.read_text(), path, "exec"), namespace)
    return namespace["forward"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (")[0]", ")[0].cumsum(1)"),
        ("dim=1)", "dim=2)"),
        ("zip(*splits)", "reversed(list(zip(*splits)))"),
        ("scaling=self.scaling", "scaling=q.shape[2] ** -0.5"),
        ("return attn_output", "return attn_output / len(cu_seqlens)"),
        ("return attn_output", "return attn_output / len(attn_outputs)"),
        ("**kwargs,", ""),
    ],
)
def test_another_use_of_the_sequences_is_declined(old, new, tmp_path):
    assert attends_by_sequence(_edited_attention(tmp_path, old, old))
    (tmp_path := tmp_path / "other").mkdir()
    assert not attends_by_sequence(_edited_attention(tmp_path, old, new))


def test_only_transformers_own_positions_move_to_the_host():
    class Own(modeling_qwen2_5_vl.Qwen2_5_VLModel):
        def get_vision_position_ids(self, *inputs, **named):
            return super().get_vision_position_ids(*inputs, **named).to(self.device)

    assert reads_only_config(modeling_qwen2_5_vl.Qwen2_5_VLModel, "get_rope_index")
    assert not reads_only_config(Own, "get_rope_index")


def test_inference_mode_reads_the_bounds_once_in_a_block(device, varlen, monkeypatch):
    """Its tensors do not tell of a change, so no block can rely on another's copy."""
    plain, ours = (model.model.visual.blocks[0].attn for model in pair("qwen2_vl", device))
    copies, copy_to_host = [], _runtime.copy_to_host
    monkeypatch.setattr(_runtime, "copy_to_host", lambda tensor: copies.append(tensor) or copy_to_host(tensor))
    with torch.inference_mode():
        x, angles = torch.randn(6, 16, device=device), torch.randn(6, 8, device=device)
        bounds = torch.tensor([0, 2, 6], dtype=torch.int32, device=device)
        named = {"cu_seqlens": bounds, "position_embeddings": (angles.cos(), angles.sin())}
        torch.testing.assert_close(ours(x, **named), plain(x, **named))
    assert len(copies) == 1 and varlen == [6]
