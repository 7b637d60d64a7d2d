"""The recipe in the README (argv[1]) for a trainer (argv[2]) runs our kernels, and gives the plain run's figures."""

import functools
import re
import sys
import warnings
from pathlib import Path

from small import SCHEDULE, compare, figures, save_model, sentences
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments, logging

import liger_kernels

TRAINING = SCHEDULE | {"eval_strategy": "no"}


def names_for_trainer(tokenizer):
    rows = DataCollatorForLanguageModeling(tokenizer, mlm=False)([tokenizer(text) for text in sentences(12)])
    return {
        "AutoModelForCausalLM": AutoModelForCausalLM,
        "Trainer": Trainer,
        "args": TrainingArguments(**TRAINING),
        "dataset": [{name: column[row] for name, column in rows.items()} for row in range(12)],
    }


def names_for_trl(tokenizer):
    from datasets import Dataset, disable_progress_bars
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    return {
        "SFTConfig": functools.partial(SFTConfig, **TRAINING),
        "SFTTrainer": SFTTrainer,
        "dataset": Dataset.from_dict({"text": sentences(12)}),
    }


logging.disable_progress_bar()
warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")  # On every inf.
readme, trainer_name = sys.argv[1:]
names_for, loss_kernel = {
    "Trainer": (names_for_trainer, "fused_linear_cross_entropy"),
    "SFTTrainer": (names_for_trl, "log_probs"),
}[trainer_name]
section = re.search(r"^## Train with Trainer or TRL\n(.*?)^## ", Path(readme).read_text(), re.M | re.S)[1]
(recipe,) = (code for code in re.findall(r"^```python\n(.*?)^```", section, re.M | re.S) if f" {trainer_name}(" in code)
assert len(recipe.splitlines()) == 3, recipe
plain_recipe = re.sub(r"(use_kernels\W+)True", r"\1False", recipe)
tokenizer = save_model()


def run(ours):
    scope = {"liger_kernels": liger_kernels, "model_id": "model", **names_for(tokenizer)}
    exec(compile(recipe if ours else plain_recipe, "README.md", "exec"), scope)
    trainer = scope["trainer"]
    if ours:
        report = liger_kernels.last_step(trainer.model)
        assert {loss_kernel, "glu"} <= {part.kernel for part in report.ran}, report
    trainer.evaluate(trainer.train_dataset)
    return figures(trainer.state.log_history)


compare(run)
