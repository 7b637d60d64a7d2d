"""`Trainer(use_liger_kernel=True)` gives the plain run's figures, and in bf16 never holds all the logits."""

import torch
from small import SCHEDULE, VOCABULARY, compare, figures, save_model, sentences
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

LENGTH = 24
ALL_LOGITS = 2 * LENGTH * VOCABULARY  # three times the largest weight
tokenizer = save_model()
train, held_out = ([tokenizer(text) for text in sentences(count)] for count in (12, 4))


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.size = max(self.size, result.numel())
        return result


def trainer(ours, collate, **options):
    arguments = TrainingArguments(**SCHEDULE | options, use_liger_kernel=ours)
    return Trainer(AutoModelForCausalLM.from_pretrained("model"), arguments, collate, train, held_out)


def in_fp32(ours):
    run = trainer(ours, DataCollatorForLanguageModeling(tokenizer, mlm=False))
    run.train()
    return figures(run.state.log_history), torch.tensor(run.predict(held_out[:2]).predictions)


def in_bf16(ours):
    pad = DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=LENGTH)
    # Logits this small would fit in one chunk of the default size, and skipping the padding would hide that.
    chunks = {"max_bytes": ALL_LOGITS // 2, "skip_ignored": False} if ours else {}
    run = trainer(ours, lambda rows: {**pad(rows), **chunks}, bf16=True, prediction_loss_only=True)
    with Largest() as largest:
        run.train()
    assert largest.size < ALL_LOGITS / 2 if ours else largest.size >= ALL_LOGITS, largest.size
    return figures(run.state.log_history)


compare(in_fp32)
compare(in_bf16, rtol=2 * torch.finfo(torch.bfloat16).eps)
