"""What Liger-Kernel has for those who change transformers' models by hand."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from liger_kernels.nn import liger_llama4_text_rotary_pos_emb, liger_llama4_vision_rotary_pos_emb

#: By the start of an output class's name: the folder of its model, and whether Liger adds `rope_deltas`.
_OUTPUTS = {
    "": (None, False),
    "Moe": (None, False),
    "Gemma3": ("gemma3", False),
    "Gemma4": ("gemma4", False),
    "Glm4vMoe": ("glm4v_moe", True),
    "InternVL": ("internvl", False),
    "Llava": ("llava", False),
    "MuseGlimmer": ("muse_glimmer", False),
    "PaliGemma": ("paligemma", False),
    "Qwen2VL": ("qwen2_vl", True),
    "Qwen2_5_VL": ("qwen2_5_vl", True),
    "Qwen3VL": ("qwen3_vl", True),
    "Qwen3VLMoe": ("qwen3_vl_moe", True),
    "Qwen3_5": ("qwen3_5", True),
    "Qwen3_5Moe": ("qwen3_5_moe", True),
}
_ENDING = "CausalLMOutputWithPast"


def __getattr__(name: str) -> type:
    """`Liger<output class>` is transformers', with fields for the metrics. Each is made when it is first asked for."""
    start = name.removeprefix("Liger").removesuffix(_ENDING)
    if name != f"Liger{start}{_ENDING}" or start not in _OUTPUTS:
        raise AttributeError(name)
    folder, has_rope_deltas = _OUTPUTS[start]
    shared = importlib.import_module("transformers.modeling_outputs")
    own = shared if folder is None else importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    # Later releases of transformers give some models a shared class.
    base = getattr(own, start + _ENDING, getattr(shared, "Moe" * start.endswith("Moe") + _ENDING))
    added = ["rope_deltas"] * has_rope_deltas + ["token_accuracy", "predicted_tokens"]
    fields = [(field, Any, dataclasses.field(default=None)) for field in added]
    made = dataclasses.make_dataclass(name, fields, bases=(base,), namespace={"__module__": __name__})
    made.__module__ = __name__
    globals()[name] = made
    return made


def base_model_output_kwargs(outputs: Any, lm_output_type: type) -> dict[str, Any]:
    """Those of the outputs that are set, and that the other class has a field for."""
    names = {field.name for field in dataclasses.fields(lm_output_type)}
    return {name: value for name, value in outputs.items() if name in names}


def is_transformers_available() -> bool:
    return importlib.util.find_spec("transformers") is not None


def apply_liger_llama4_rope_full(modeling_module: ModuleType) -> None:
    """Replaces both rotary functions in transformers' `modeling_llama4`."""
    vars(modeling_module).update(
        apply_rotary_emb=liger_llama4_text_rotary_pos_emb, vision_apply_rotary_emb=liger_llama4_vision_rotary_pos_emb
    )


class _FSDPForwardRedirection:
    """Calls `method` in the place of the forward that FSDP wraps, where the wrapper's parameters are whole."""

    def __call__(self, wrapper_module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.fsdp import FullyShardedDataParallel

        if not isinstance(wrapper_module, FullyShardedDataParallel):
            raise TypeError(f"wrapper_module must be a FullyShardedDataParallel, not {type(wrapper_module).__name__}")
        own = vars(wrapper_module.module)
        before = {"forward": own["forward"]} if "forward" in own else {}

        def restore() -> None:
            own.pop("forward", None)
            own.update(before)

        def detour(*arguments: Any, **named: Any) -> Any:
            restore()  # `method` may call the real one
            return method(*arguments, **named)

        own["forward"] = detour
        try:
            return wrapper_module(*args, **kwargs)
        finally:
            restore()
