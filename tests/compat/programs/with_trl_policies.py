"""TRL's DPO, KTO and GRPO trainers with `use_liger_kernel=True` train through our losses to the plain run's figures."""

from functools import partial

from datasets import Dataset
from small import SCHEDULE, compare, figures, save_model, sentences
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer

tokenizer = save_model()
SETTINGS = SCHEDULE | {"gradient_checkpointing": False, "learning_rate": 0.1}
REWARDS = "rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected"


def rows(count, *columns):
    texts = sentences(count)
    data = {
        "prompt": [f"w{20 + i} w{40 + i}" + " w9" * (i % 3) for i in range(count)],
        "chosen": [f" {text}" for text in texts],
        "rejected": [" " + text.replace("w", "w1") for text in reversed(texts)],
        "label": [i % 2 == 0 for i in range(count)],
    }
    data["completion"] = [data["chosen" if label else "rejected"][i] for i, label in enumerate(data["label"])]
    return Dataset.from_dict({name: data[name] for name in ("prompt", *columns)})


def train(kind, config, columns, *names, **more):
    sets = {"train_dataset": rows(12, *columns), "eval_dataset": rows(2, *columns)}
    trainer = kind("model", args=config, processing_class=tokenizer, **sets, **more)
    trainer.train()
    found = figures(trainer.state.log_history, *names, falls=False)
    assert min(found["grad_norm"]) > 0.01, found
    return found | {"head": trainer.model.lm_head.weight.detach()}


def dpo(ours):
    return train(DPOTrainer, DPOConfig(**SETTINGS, use_liger_kernel=ours), ("chosen", "rejected"), *REWARDS)


def kto(ours):
    return train(KTOTrainer, KTOConfig(**SETTINGS, use_liger_kernel=ours), ("completion", "label"), "kl", *REWARDS)


def evenness(completion_ids, **_):
    return [sum(token % 2 + token / 256 for token in ids) for ids in completion_ids]


def grpo(options, ours):
    """Each batch of completions serves two steps, so the second is off policy. Many tokens end a completion."""
    lengths = {"max_completion_length": 5, "generation_kwargs": {"eos_token_id": [2, *range(200, 256)]}}
    config = GRPOConfig(
        **SETTINGS, **lengths, **options, num_generations=2, num_iterations=2, beta=0.1, temperature=0.8,
        use_liger_kernel=ours,
    )  # fmt: skip
    return train(GRPOTrainer, config, (), "kl", "reward", reward_funcs=evenness)


compare(dpo)
compare(kto)
compare(partial(grpo, {}))
compare(partial(grpo, {"loss_type": "luspo", "importance_sampling_level": "sequence"}))
