"""Load a language model with `use_kernels=True`, generate, take a training step, and compare with eager PyTorch."""

import argparse
import math
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
if DEVICE is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this on import, and transformers imports Triton.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")  # On every inf.

from huggingface_hub import hf_hub_download  # noqa: E402
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError  # noqa: E402
from kernels import get_local_kernel  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, logging  # noqa: E402

Gradients = dict[str, torch.Tensor]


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


def training_step(model: Any, tokens: torch.Tensor) -> tuple[float, Gradients]:
    """The loss of predicting each next token, and its gradients."""
    torch.manual_seed(0)  # For a model with dropout.
    tokens = tokens.to(model.device)
    loss = model.train()(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def gradient_difference(ours: Gradients, eager: Gradients) -> tuple[float, float]:
    """The norm of the difference between all the gradients, and the norm of eager's."""
    differences = [(ours[name].float() - gradient.float()).norm().item() for name, gradient in eager.items()]
    return math.hypot(*differences), math.hypot(*(gradient.float().norm().item() for gradient in eager.values()))


def compare(source: str, tokenizer: Any, args: argparse.Namespace) -> None:
    def show(tokens: list[int]) -> str:
        return repr(tokens if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True))

    prompt = encode(tokenizer, args.prompt)
    print(f"Prompt:  {args.prompt!r}")
    # Eager goes first, because kernels 0.16 swaps a function such as RoPE for every model in the process.
    model = load(source, use_kernels=False)
    eager_tokens, eager_logits = generate(model, prompt, args.tokens)
    print(f"\nEager:   {show(eager_tokens)}", flush=True)
    answered = torch.cat([prompt, torch.tensor([eager_tokens])], dim=1)
    eager_loss, eager_gradients = training_step(model, answered)
    del model

    liger_kernels = get_local_kernel(args.build)
    liger_kernels.register_layers()
    model = load(source, use_kernels=True)

    tokens, logits = generate(model, prompt, args.tokens)
    same = sum(ours == theirs for ours, theirs in zip(tokens, eager_tokens, strict=False))
    difference, largest = (logits - eager_logits).abs().max().item(), eager_logits.abs().max().item()
    print(f"Kernels: {show(tokens)}")
    print(f"Difference from eager: {same} of {len(eager_tokens)} tokens are the same.")
    print(f"The first token's logits differ by at most {difference:.1e}; the largest logit is {largest:.1f}.")

    print(f"\nA training step on the prompt and eager's answer, {answered.numel()} tokens:")
    print(f"Eager:   loss {eager_loss:.6f}", flush=True)
    loss, gradients = training_step(model, answered)
    difference, norm = gradient_difference(gradients, eager_gradients)
    print(f"Kernels: loss {loss:.6f}")
    print(f"The gradients differ by {difference:.1e} in norm; their norm is {norm:.2f}.")
    print(f"\n{liger_kernels.last_step(model)}")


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
