"""A vision-language step on the stand-in waits far less often than the plain one."""

import torch

import liger_kernels
from liger_kernels.patching.modules.vision_attention import JOINED
from liger_kernels.patching.positions import ON_HOST

from ..patching.models import build, outcome
from ..patching.test_vision import with_images
from .costs import Cost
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
