"""TRL's `SFTTrainer` with `use_kernels=True` gives the plain run's figures. It needs no compat."""

from datasets import Dataset
from small import LAYERS, SCHEDULE, compare, figures, save_model, sentences
from trl import SFTConfig, SFTTrainer

import liger_kernels

liger_kernels.register_layers()
tokenizer = save_model()
train, held_out = (Dataset.from_dict({"text": sentences(count)}) for count in (12, 4))


def run(ours):
    config = SFTConfig(**SCHEDULE, model_init_kwargs={"use_kernels": ours})
    trainer = SFTTrainer("model", config, train_dataset=train, eval_dataset=held_out, processing_class=tokenizer)
    trainer.train()
    return figures(trainer.state.log_history, "mean_token_accuracy")


compare(run, LAYERS - {"_glu_kernel"})  # transformers puts no hook on Llama's MLP
