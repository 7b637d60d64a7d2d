"""Inputs for a tiny model. No list says what images a model takes: the usual forms are tried until one fits."""

import inspect
import re

import torch

from .configs import FIRST_MARK, FIRST_WORD, WIDTH

_GRID = 4  # patches on each side of an image


def text_batch(device="cpu", *, padded=True, start=()):
    """Two rows of `start` and 12 words, with the first labels ignored. If `padded`, the second row ends early."""
    words = torch.randint(FIRST_WORD, FIRST_MARK, (2, 12))
    ids = torch.cat([torch.tensor([start] * 2, dtype=torch.long), words], dim=1)
    mask, labels = torch.ones_like(ids), ids.clone()
    labels[:, : len(start)] = labels[0, : len(start) + 3] = -100
    if padded:
        mask[1, -5:], labels[1, -5:] = 0, -100
    tensors = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"use_cache": False}


def _first(config, *names, default=None):
    value = next((value for name in names if (value := getattr(config, name, None)) is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def _images(config, taken):
    """An image for each row, in each form that a tower may want, with the arguments that describe it."""
    tower = _first(config, "vision_config", "encoder", default=config)
    patch, frames = (
        _first(tower, "patch_size", default=4),
        _first(tower, "temporal_patch_size", "patch_temporal", default=1),
    )
    side, count, values = patch * _GRID, _GRID**2, 3 * patch**2
    places = torch.tensor([[[x, y] for y in range(_GRID) for x in range(_GRID)]] * 2)
    described = {
        "image_grid_thw": torch.tensor([[1, _GRID, _GRID]] * 2),
        "image_sizes": torch.tensor([[side, side]] * 2),
        "image_position_ids": places,
        "spatial_shapes": torch.tensor([[_GRID, _GRID]] * 2),
        "aspect_ratio_ids": torch.ones(2, 1).long(),
        "aspect_ratio_mask": torch.ones(2, 1, 1).long(),
        "image_merge_sizes": torch.tensor([2, 2]),
        "image_grid_hw": torch.tensor([[_GRID, _GRID]] * 2),
        "qformer_input_ids": torch.randint(FIRST_WORD, FIRST_MARK, (2, 3)),
    }
    if "spatial_shapes" in taken:
        described["pixel_attention_mask"] = torch.ones(2, count).long()
    described = {name: value for name, value in described.items() if name in taken}
    whole = [(2, *tiles, 3, side, side) for tiles in ((), (1,), (1, 1), (2,))]
    in_patches = [(2 * count, frames * values), (2 * count, 3, patch, patch), (2, count, values), (8 * count, values)]
    for shape in in_patches + whole if "image_grid_thw" in taken else whole + in_patches:
        yield {"pixel_values": torch.rand(shape)} | described
        if "image_sizes" in described:  # LLaVA takes them for some towers only
            yield {"pixel_values": torch.rand(shape)}


def _with_image(model, image, n_tokens, taken, padded):
    config = model.config
    mark = _first(config, "image_token_id", "image_token_index", "image_patch_id")
    before = _first(config, "image_start_token_id", "vision_start_token_id", default=FIRST_WORD)
    after = _first(config, "image_end_token_id", "vision_end_token_id", default=FIRST_WORD)
    inputs = text_batch(padded=padded, start=() if mark is None else (before, *[mark] * n_tokens, after)) | image
    if mark is not None:
        is_image = (inputs["input_ids"] == mark).long()
        inputs |= {name: is_image for name in ("mm_token_type_ids", "token_type_ids") if name in taken}
    if "cross_attention_mask" in taken:
        inputs["cross_attention_mask"] = torch.ones(*inputs["input_ids"].shape, 1, 1).long()
    return {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in inputs.items()}


def _image_batch(model, padded):
    taken = inspect.signature(model.forward).parameters
    for image in _images(model.config, taken) if "pixel_values" in taken else ():
        counts = [4, 16, 1]
        for n_tokens in counts:
            inputs = _with_image(model, image, n_tokens, taken, padded)
            try:
                with torch.no_grad():
                    model(**inputs)
            except Exception as error:
                features = re.search(r"features\D{0,3}(\d+)", str(error))
                if not re.search("token|features", str(error)):
                    break
                if features and len(counts) == 3:  # a count of rows or of their values, for one image or both
                    counts += [count for per in (1, 2, 2 * WIDTH) if 0 < (count := int(features[1]) // per) < 100]
            else:
                return inputs
    return None


def batch(model, device="cpu", *, padded=True):
    """With an image in each row if the model takes a usual form. It runs the model: give a plain one on the CPU."""
    inputs = _image_batch(model, padded)
    if inputs is None:
        inputs = text_batch(padded=padded)
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["mm_token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}


def has_image(inputs):
    return "pixel_values" in inputs
