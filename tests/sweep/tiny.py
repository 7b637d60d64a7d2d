"""A tiny random model of any causal or image-text type."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from .configs import tiny_config
from .results import CAUSAL, IMAGE_TEXT

TYPES = {
    CAUSAL: sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    IMAGE_TEXT: sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
_AUTO = {CAUSAL: transformers.AutoModelForCausalLM, IMAGE_TEXT: transformers.AutoModelForImageTextToText}
MAX_PARAMETERS = 30_000_000


def build(model_type, kind=None, device="cpu", experts="eager", attention=None, **changes):
    """In training mode, without dropout. Every parameter is random, so that none hides behind a 1 or a 0.

    A type that is of both kinds is causal unless `kind` says otherwise. `changes` go to the config.
    """
    auto = _AUTO[kind or (CAUSAL if model_type in TYPES[CAUSAL] else IMAGE_TEXT)]
    config = tiny_config(model_type, **changes)
    options = {"experts_implementation": experts, "attn_implementation": attention, "dtype": torch.float32}
    with torch.device("meta"):
        sizes = {name: p.numel() for name, p in auto.from_config(copy.deepcopy(config), **options).named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise ValueError(f"{max(sizes, key=sizes.get)} stays large")
    model = auto.from_config(config, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.to(device).train()
