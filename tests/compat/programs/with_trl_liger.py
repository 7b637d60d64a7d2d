"""TRL's `SFTTrainer` with `use_liger_kernel=True` gives the plain run's figures."""

from functools import partial

from datasets import Dataset
from small import SCHEDULE, compare, figures, save_model, sentences
from trl import SFTConfig, SFTTrainer

tokenizer = save_model()
train, held_out = (Dataset.from_dict({"text": sentences(count)}) for count in (12, 4))


def run(loss_type, ours):
    config = SFTConfig(**SCHEDULE, loss_type=loss_type, use_liger_kernel=ours)
    trainer = SFTTrainer("model", config, train_dataset=train, eval_dataset=held_out, processing_class=tokenizer)
    trainer.train()
    history = trainer.state.log_history
    return figures(history, "mean_token_accuracy", "eval_mean_token_accuracy", falls=loss_type == "nll")


compare(partial(run, "nll"))
compare(partial(run, "dft"))  # weighs each token by its probability, so it may rise as the model learns
