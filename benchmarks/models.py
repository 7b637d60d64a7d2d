"""Real architectures with random weights, as each contender runs them."""

import importlib
import importlib.util
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

import liger_kernels

from . import unsloth_peer
from .architectures import MODELS, config_of
from .case import (
    BOTH,
    COMPILED,
    EAGER,
    HUB,
    LIGER,
    LOADED,
    OFFLOADING,
    OURS,
    PROFILED,
    REPLAYED,
    UNSLOTHS,
    Settings,
    peer,
)
from .processes import ask
from .recipe import LORA, Recipe, nf4
from .timing import free_memory


def import_libraries(name: str) -> None:
    """The slow imports, which a process can make while it waits for its first model."""
    if name in UNSLOTHS:
        unsloth_peer.imported()
    importlib.import_module("transformers.modeling_utils")


def _base_model(name: str, recipe: Recipe, s: Settings) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    config, auto = config_of(recipe.model, s), transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        auto = transformers.AutoModelForImageTextToText
    if name == LIGER:
        peer("liger_kernel.transformers.monkey_patch", s).MODEL_TYPE_TO_APPLY_LIGER_FN[config.model_type]()
    torch.manual_seed(0)
    if recipe.four_bit:
        return auto.from_pretrained(recipe.saved, dtype=torch.bfloat16, device_map=s.device, quantization_config=nf4())
    with s.device:
        net = auto.from_config(config, dtype=torch.bfloat16)
    if name in (HUB, LOADED):
        liger_kernels.register_layers(hooks_only=name == LOADED)  # so `patch` finds norms that are already mapped
        with tempfile.TemporaryDirectory() as folder:
            net.save_pretrained(folder)
            net = auto.from_pretrained(folder, dtype=torch.bfloat16, device_map=s.device, use_kernels=True)
    return net


def _with_adapters(base: Any) -> Any:
    import peft

    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))


def _keep_kernels_under_compile() -> None:
    """transformers asks torch whether it is exporting, and in a compiled function torch 2.11 says that it is.

    It would then compile the loop of its own delta rule, for minutes, in place of calling flash-linear-attention.
    """
    hub_kernels: Any = importlib.import_module("transformers.integrations.hub_kernels")
    hub_kernels.is_torchdynamo_exporting = lambda: False


@cache
def built(name: str, recipe: Recipe, s: Settings) -> Any:
    """The model as that contender runs it."""
    if name in UNSLOTHS:
        return unsloth_peer.loaded(recipe, offload=name == OFFLOADING)
    base = _base_model(name, recipe, s)
    free_memory(s.device)  # a tied head leaves a large free block, which the next small tensor would keep reserved
    if recipe.checkpointing:
        base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    net = _with_adapters(base) if recipe.lora else base
    if name in (OURS, BOTH, PROFILED, LOADED):
        liger_kernels.patch(net)
    if name == REPLAYED:
        liger_kernels.patch(net, replay=True)
    if name in (COMPILED, BOTH):
        _keep_kernels_under_compile()
        # At the second length torch compiles again, with that dimension alone dynamic. Whether bitsandbytes' layers,
        # routed experts and linear attention trace whole depends on versions, and a broken graph is better than none.
        for module in (*base.model.layers, base.model.norm):
            module.compile(fullgraph=MODELS[recipe.model].is_dense and not recipe.four_bit)
    if name == COMPILED:
        base.loss_function = torch.compile(base.loss_function, fullgraph=True)
    return net


def dismiss(name: str, s: Settings) -> None:
    """Drops this process's models."""
    built.cache_clear()
    torch.compiler.reset()
    free_memory(s.device)


def _save(name: str, model: str, folder: str, s: Settings) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    net = _base_model(name, Recipe(model), s)
    net.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({str(token): token for token in range(net.config.vocab_size)}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="0", eos_token="2").save_pretrained(folder)


@cache
def _folder_with(model: str, s: Settings) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the folder until the run ends."""
    folder = tempfile.TemporaryDirectory()
    if not ask([EAGER], _save, model, folder.name, s):
        raise RuntimeError(f"{model} could not be saved in {folder.name}")
    ask([EAGER], dismiss, s)
    return folder


def saved(model: str, s: Settings) -> Path:
    """A folder that holds the model, with a tokenizer whose words are the numbers of its tokens."""
    return Path(_folder_with(model, s).name)


@cache
def _has_unsloth() -> bool:
    """Without importing it, which would change this process's torch and transformers."""
    found = importlib.util.find_spec("unsloth") is not None
    if not found:
        print("  leaving out unsloth: it is not installed", file=sys.stderr)
    return found


def _can_run(name: str, s: Settings) -> bool:
    if name == LIGER:
        return peer("liger_kernel.transformers", s) is not None
    if name in UNSLOTHS:
        return s.device.type != "cpu" and _has_unsloth()
    if name == REPLAYED:
        return s.device.type in ("cuda", "cpu")  # a CPU replays nothing, and tries the harness
    return not (s.small and name in (COMPILED, BOTH))


def available(s: Settings, *names: str) -> list[str]:
    return [name for name in names if _can_run(name, s)]
