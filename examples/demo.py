"""Load a language model with `use_kernels=True`, and compare it with the same model in eager PyTorch."""

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
if DEVICE is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this on import, and transformers imports Triton.

from huggingface_hub import hf_hub_download  # noqa: E402
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError  # noqa: E402
from kernels import get_local_kernel  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, logging  # noqa: E402


def is_reachable(model: str) -> bool:
    """Whether the model is on disk or the Hub answers. Raises if the Hub answers with an error."""
    try:
        return Path(model).is_dir() or bool(hf_hub_download(model, "config.json"))
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):  # An answer such as 403 arrives wrapped like no answer.
            raise error.__cause__ from None
        return False


def save_random_qwen3(directory: str) -> None:
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = Qwen3Config(vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)


def encode(tokenizer: Any, prompt: str) -> torch.Tensor:
    if tokenizer is None:
        return torch.tensor([list(prompt.encode())])
    if tokenizer.chat_template is not None:
        chat = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        return tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    return tokenizer(prompt, return_tensors="pt").input_ids


def load(model: str, use_kernels: bool) -> Any:
    dtype = torch.float32 if DEVICE is None else torch.bfloat16
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, use_kernels=use_kernels).to(DEVICE)


def generate(model: Any, prompt: torch.Tensor, count: int) -> tuple[list[int], torch.Tensor]:
    """The greedy continuation, and the logits of its first token."""
    prompt = prompt.to(model.device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options)
    return output.sequences[0, prompt.shape[1] :].tolist(), output.logits[0].float()


def swapped_layers(model: torch.nn.Module, package: ModuleType) -> Counter[str]:
    """How many of the model's hooks now run each of the package's layers."""
    layers: dict[str, Any] = {name: getattr(package.layers, name) for name in package.layers.__all__}
    names = {layer.forward: name for name, layer in layers.items() if hasattr(layer, "forward")}
    swaps: Counter[str] = Counter()
    for module in model.modules():
        for hooked in (module, *getattr(module, "_kernel_funcs", {}).values()):
            if name := names.get(getattr(hooked.forward, "__func__", None)):
                swaps[f"{hooked.kernel_layer_name} -> {name}"] += 1
    return swaps


def compare(source: str, tokenizer: Any, args: argparse.Namespace) -> None:
    def show(tokens: list[int]) -> str:
        return repr(tokens if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True))

    prompt = encode(tokenizer, args.prompt)
    print(f"Prompt:  {args.prompt!r}")
    # Eager goes first, because kernels 0.16 swaps a function such as RoPE for every model in the process.
    eager_tokens, eager_logits = generate(load(source, use_kernels=False), prompt, args.tokens)
    print(f"Eager:   {show(eager_tokens)}", flush=True)

    liger_kernels = get_local_kernel(args.build)
    liger_kernels.register_layers()
    model = load(source, use_kernels=True)
    swaps = swapped_layers(model, liger_kernels)
    print("\nLayers swapped:" if swaps else "\nNo layer was swapped: this model has no hooks.")
    for swap, count in swaps.most_common():
        print(f"{count:5} x {swap}", flush=True)

    tokens, logits = generate(model, prompt, args.tokens)
    same = sum(ours == theirs for ours, theirs in zip(tokens, eager_tokens, strict=False))
    difference, largest = (logits - eager_logits).abs().max().item(), eager_logits.abs().max().item()
    print(f"\nKernels: {show(tokens)}")
    print(f"Difference from eager: {same} of {len(eager_tokens)} tokens are the same.")
    print(f"The first token's logits differ by at most {difference:.1e}; the largest logit is {largest:.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a directory")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=8 if DEVICE is None else 48, help="the most to generate")
    parser.add_argument("--build", type=Path, default=Path("build"), help="the output of scripts/build.py")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {args.tokens}")
    if not args.prompt:
        parser.error("--prompt must not be empty")
    if not any(args.build.glob("torch-*")):
        parser.error(f"--build: {args.build} holds no build; run scripts/build.py first")
    try:
        reachable = is_reachable(args.model)
    except (HfHubHTTPError, HFValidationError) as error:
        parser.error(f"--model: {args.model} is not a directory or a model that the Hub serves.\n{error}")

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    on_cpu = "in Triton's interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else "PyTorch's formulas"
    print(f"Device:  cpu, float32, {on_cpu}" if DEVICE is None else f"Device:  {DEVICE}, bfloat16")
    if reachable:
        print(f"Model:   {args.model}", flush=True)
        compare(args.model, AutoTokenizer.from_pretrained(args.model), args)
    else:
        print(f"Model:   a small random Qwen3, because the Hub is offline and {args.model} is not cached")
        with tempfile.TemporaryDirectory() as directory:
            save_random_qwen3(directory)
            compare(directory, None, args)


if __name__ == "__main__":
    main()
