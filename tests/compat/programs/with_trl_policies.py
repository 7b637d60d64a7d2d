"""TRL's DPO, KTO and GRPO trainers with `use_liger_kernel=True` train through our losses to the plain run's figures."""

from functools import partial

from small import SCHEDULE, compare, figures, save_model
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer
from trl_data import REWARDS, SHORT_COMPLETIONS, evenness, rows

tokenizer = save_model()
SETTINGS = SCHEDULE | {"gradient_checkpointing": False, "learning_rate": 0.1}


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


def grpo(options, ours):
    """Each batch of completions serves two steps, so the second is off policy."""
    config = GRPOConfig(
        **SETTINGS,
        **SHORT_COMPLETIONS,
        **options,
        num_generations=2,
        num_iterations=2,
        beta=0.1,
        temperature=0.8,
        use_liger_kernel=ours,
    )
    return train(GRPOTrainer, config, (), "kl", "reward", reward_funcs=evenness)


compare(dpo)
compare(kto)
compare(partial(grpo, {}))
compare(partial(grpo, {"loss_type": "luspo", "importance_sampling_level": "sequence"}))
