"""Fine-tune a chat model with TRL's `SFTTrainer` twice, plain and with `use_kernels=True`, and compare the losses.

Without an accelerator the kernels run in Triton's interpreter, which takes about a minute for each step.
"""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import torch

ON_CPU = not torch.accelerator.is_available()
if ON_CPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this on import, and transformers imports Triton.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")  # On every inf.

import datasets  # noqa: E402
import transformers  # noqa: E402
from kernels import get_local_kernel  # noqa: E402
from trl import SFTConfig, SFTTrainer  # noqa: E402

#: The loss and the gradients' norm at each step.
Curve = list[tuple[float, float]]

#: The model learns to answer as a pirate.
ANSWERS = {
    "Hello!": "Ahoy!",
    "Ready?": "Aye!",
    "Thanks!": "Arr!",
    "Stop!": "Avast!",
    "Lunch?": "Rum!",
    "Where to?": "To sea!",
    "Who am I?": "Me matey!",
    "Goodbye!": "Fair winds!",
}


def conversation(question: str, answer: str) -> dict[str, list[dict[str, str]]]:
    turns = {"system": "Be brief.", "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def fine_tune(model: str, steps: int, batch: int, use_kernels: bool) -> SFTTrainer:
    """How it trains is left to TRL: bf16 autocast, activation checkpointing, and AdamW from a rate of 2e-5."""
    conversations = datasets.Dataset.from_list([conversation(*pair) for pair in ANSWERS.items()])
    with tempfile.TemporaryDirectory() as output_dir:
        config = SFTConfig(
            output_dir,
            # transformers 5.27 turns kernels on by default, so the plain run has to say False.
            model_init_kwargs={"use_kernels": use_kernels},
            max_steps=steps,
            per_device_train_batch_size=batch,
            use_cpu=ON_CPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = SFTTrainer(model, config, train_dataset=conversations)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer


def curve(trainer: SFTTrainer) -> Curve:
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


def print_curves(plain: Curve, kernels: Curve) -> None:
    print(f"{'':4} {'loss':>19} {'gradient norm':>19}")
    print(f"step {'plain':>9} {'kernels':>9} {'plain':>9} {'kernels':>9}")
    gaps = []
    for step, ((plain_loss, plain_norm), (loss, norm)) in enumerate(zip(plain, kernels, strict=True), start=1):
        print(f"{step:4} {plain_loss:9.4f} {loss:9.4f} {plain_norm:9.3f} {norm:9.3f}")
        gaps.append(abs(loss - plain_loss) / plain_loss)
    print(f"The losses differ by at most {max(gaps):.2%}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's id or directory")
    parser.add_argument("--steps", type=int, default=3 if ON_CPU else 20)
    parser.add_argument("--batch", type=int, default=1 if ON_CPU else 8, help="conversations in a step")
    parser.add_argument("--build", type=Path, default=Path("build"), help="the output of scripts/build.py")
    args = parser.parse_args()
    for name, count in (("--steps", args.steps), ("--batch", args.batch)):
        if count < 1:
            parser.error(f"{name} must be at least 1, got {count}")
    if not any(args.build.glob("torch-*")):
        parser.error(f"--build: {args.build} holds no build; run scripts/build.py first")
    return args


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()

    print(f"Fine-tuning {args.model}, plain...", flush=True)
    plain = curve(fine_tune(args.model, args.steps, args.batch, use_kernels=False))

    liger_kernels = get_local_kernel(args.build)
    liger_kernels.register_layers()  # From here on, `use_kernels=True` means these kernels.
    print(f"Fine-tuning it again, with the kernels in {args.build}...\n", flush=True)
    trainer = fine_tune(args.model, args.steps, args.batch, use_kernels=True)

    print_curves(plain, curve(trainer))
    print(f"\n{liger_kernels.last_step(trainer.model)}")


if __name__ == "__main__":
    main()
