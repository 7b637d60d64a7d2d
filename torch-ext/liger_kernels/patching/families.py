"""The parameters and defaults of Liger's `apply_liger_kernel_to_<family>`. What is fused does not depend on them."""

from typing import NamedTuple

_LOSS = "cross_entropy=0 fused_linear_cross_entropy"
_LLAMA = f"rope {_LOSS} rms_norm swiglu model"
_GLM = f"rope=0 {_LOSS} rms_norm swiglu model"
_GEMMA = f"rope {_LOSS} rms_norm geglu model"
_GEMMA_VISION = f"rope {_LOSS} layer_norm rms_norm geglu model"
_LLAMA_VISION = f"rope {_LOSS} layer_norm rms_norm swiglu model"
_NO_GLU = f"rope {_LOSS} rms_norm swiglu=0 model"
_TOWERS = f"{_LOSS} rms_norm layer_norm model **"


class Family(NamedTuple):
    """`parameters` is in order: a switch is on unless it ends in `=0`, and `**` takes the remaining switches."""

    parameters: str
    other_model_types: tuple[str, ...] = ()


FAMILIES = {
    "deepseek_v2": Family(_GLM),
    "deepseek_v3": Family(_GLM),
    "deepseek_v4": Family(f"rope=0 {_LOSS} rms_norm swiglu=0 model"),
    "exaone4": Family(_LLAMA),
    "falcon_h1": Family(_LLAMA),
    "gemma": Family(_GEMMA),
    "gemma2": Family(_GEMMA),
    "gemma3": Family(_GEMMA_VISION, ("gemma3_text",)),
    "gemma3_text": Family(_GEMMA),
    "gemma4": Family(f"rope=0 {_LOSS} layer_norm=0 rms_norm geglu model", ("gemma4_text",)),
    "gemma4_text": Family(f"rope=0 {_LOSS} rms_norm geglu model"),
    "glm4": Family(_GLM),
    "glm4v": Family(_GLM),
    "glm4v_moe": Family(_GLM),
    "gpt_oss": Family(_NO_GLU),
    "granite": Family("rope cross_entropy fused_linear_cross_entropy=0 rms_norm swiglu model"),
    "hunyuan_v1_dense": Family(_LLAMA),
    "hunyuan_v1_moe": Family(_LLAMA),
    "internvl": Family(_TOWERS),
    "llama": Family(_LLAMA),
    "llama4": Family(f"{_LLAMA} layer_norm", ("llama4_text",)),
    "llava": Family(f"{_LOSS} model **"),
    "ministral": Family(_LLAMA),
    "mistral": Family(_LLAMA),
    "mixtral": Family(_LLAMA),
    "mllama": Family(_LLAMA_VISION, ("mllama_text_model",)),
    "muse_glimmer": Family(_LLAMA_VISION),
    "nemotron": Family(f"relu_squared {_LOSS} model **"),
    "olmo2": Family(_LLAMA),
    "olmo3": Family(_LLAMA),
    "paligemma": Family(_GEMMA_VISION),
    "phi3": Family(_LLAMA),
    "pixtral": Family("rope rms_norm swiglu model"),
    "qwen2": Family(_LLAMA),
    "qwen2_5_vl": Family(_LLAMA, ("qwen2_5_vl_text",)),
    "qwen2_vl": Family(f"rope {_LOSS} rms_norm layer_norm swiglu model", ("qwen2_vl_text",)),
    "qwen3": Family(_LLAMA),
    "qwen3_5": Family(_LLAMA, ("qwen3_5_text",)),
    "qwen3_5_moe": Family(_LLAMA, ("qwen3_5_moe_text",)),
    "qwen3_moe": Family(_LLAMA),
    "qwen3_next": Family(_GLM),
    "qwen3_vl": Family(_NO_GLU, ("qwen3_vl_text",)),
    "qwen3_vl_moe": Family(_LLAMA, ("qwen3_vl_moe_text",)),
    "smollm3": Family(_LLAMA),
    "smolvlm": Family(_TOWERS),
}
