"""A vision-language step on the stand-in waits far less often than the plain one."""

import pytest
import torch
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import liger_kernels
from liger_kernels.patching.merging import INDEXED, MERGED
from liger_kernels.patching.modules.vision_attention import JOINED
from liger_kernels.patching.positions import ON_HOST

from ..patching.models import batch, build, outcome
from ..patching.test_vision import with_images
from .costs import Cost, costly_ops
from .test_steps import BF16, assert_as_good_as_plain, moved, on_npu, patched, step


def waits(costly):
    return sum(count for op, count in costly.items() if op.cost is Cost.WAIT)


def test_the_windows_share_one_attention(backend):
    backend(None)
    ours = patched(plain := build("qwen2_5_vl").to(BF16))
    assert "npu_fusion_attention" in assert_as_good_as_plain(ours, plain, with_images("cpu"))
    assert outcome(ours, JOINED) == outcome(ours, ON_HOST) == "ran"


def test_waits_do_not_grow_with_the_tower():
    def of_depth(depth):
        config = build("qwen2_5_vl").config
        config.vision_config.depth = depth
        plain = type(build("qwen2_5_vl"))(config)
        return [waits(step(model, with_images("cpu")).costly) for model in (patched(plain), on_npu(plain))]

    (ours, theirs), (ours_deeper, theirs_deeper) = of_depth(2), of_depth(4)
    assert ours_deeper == ours < theirs / 2 and theirs < theirs_deeper


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "llava"])
def test_the_backward_does_not_wait(name):
    """An index that autograd keeps on the host is a wait too, which the stand-in does not count."""

    def backward_of(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda same: same):
            loss = model(**inputs).loss
        with costly_ops() as costly:
            loss.backward()
        return waits(costly), sum(tensor.is_cpu and tensor.dim() > 0 for tensor in kept)

    plain, inputs = build(name), batch(name, "npu")
    assert backward_of(ours := patched(plain)) == (0, 0)
    assert backward_of(on_npu(plain)) == (1, 2 if name == "qwen2_5_vl" else 0)
    assert outcome(ours, MERGED) == "ran" and outcome(ours, INDEXED) == ("ran" if name == "qwen2_5_vl" else None)


def test_another_tools_positions_of_patches_get_the_grid_where_it_is(monkeypatch):
    ours, inputs = patched(build("qwen2_5_vl")).model.visual, moved(with_images("cpu"), "npu")
    want = ours(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    assert outcome(ours, ON_HOST) == "ran"
    grids, own = [], modeling_qwen2_5_vl.get_vision_position_ids

    def watched(grid, *rest, **named):
        grids.append(grid)
        return own(grid, *rest, **named)

    monkeypatch.setattr(modeling_qwen2_5_vl, "get_vision_position_ids", watched)
    assert torch.equal(ours(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output, want)
    assert [grid.is_npu for grid in grids] == [True] and "not transformers' own" in outcome(ours, ON_HOST)


def test_positions_are_the_plain_models_and_on_the_device():
    plain, inputs = build("qwen2_5_vl"), with_images("cpu")
    del inputs["labels"]
    got = patched(plain).model.get_rope_index(**moved(inputs, "npu"))
    assert all(tensor.is_npu for tensor in got)
    torch.testing.assert_close([tensor.cpu() for tensor in got], plain.model.get_rope_index(**inputs), rtol=0, atol=0)
    liger_kernels.patch(ours := on_npu(plain), fuse_layers=False)
    assert type(ours.model).get_rope_index is type(plain.model).get_rope_index


def test_positions_from_a_list_of_grids():
    plain, inputs = build("qwen2_5_vl"), with_images("cpu")
    want = plain.model.get_rope_index(**inputs)
    inputs = moved(inputs, "npu")
    inputs["video_grid_thw"], inputs["mm_token_type_ids"] = (
        inputs.pop("image_grid_thw"),
        2 * inputs["mm_token_type_ids"],
    )
    inputs["video_grid_thw"], inputs["second_per_grid_ts"] = (
        list(inputs["video_grid_thw"]),
        list(torch.ones(3).to("npu")),
    )
    got = patched(plain).model.get_rope_index(**inputs)
    torch.testing.assert_close([tensor.cpu() for tensor in got], want, rtol=0, atol=0)
