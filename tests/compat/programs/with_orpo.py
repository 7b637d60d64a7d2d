"""`LigerORPOTrainer` gives the figures of TRL's own, through our kernel and without the logits."""

import pytest
import torch
from liger_kernel.transformers.trainer import LigerORPOTrainer
from peft import LoraConfig
from small import SCHEDULE, VOCABULARY, compare, figures, save_model
from transformers import AutoModelForCausalLM, GraniteConfig
from trl.experimental.orpo import ORPOConfig, ORPOTrainer
from trl_data import REWARDS, rows

tokenizer = save_model()
METRICS = *REWARDS, "logits/chosen", "logits/rejected", "nll_loss", "log_odds_ratio", "eval_logits/chosen"


def train(ours, model, **more):
    torch.manual_seed(0)
    model, widths = model(), set()
    model.register_forward_hook(lambda _, inputs, output: widths.add(output.logits.shape[-1]))
    data = {"train_dataset": rows(12, "chosen", "rejected"), "eval_dataset": rows(4, "chosen", "rejected")}
    config = ORPOConfig(**SCHEDULE, gradient_checkpointing=False)
    trainer = (LigerORPOTrainer if ours else ORPOTrainer)(model, config, processing_class=tokenizer, **data, **more)
    trainer.train()
    if ours and trainer.unfused_because is None:
        assert VOCABULARY not in widths
    return figures(trainer.state.log_history, *METRICS, falls=False)


def llama():
    return AutoModelForCausalLM.from_pretrained("model")


def granite():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(GraniteConfig(vocab_size=VOCABULARY, logits_scaling=4.0, **sizes))


compare(lambda ours: train(ours, llama), kernels={"token_kernel"})
lora = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
compare(lambda ours: train(ours, llama, peft_config=LoraConfig(**lora)), kernels={"token_kernel"})
with pytest.warns(UserWarning, match="the model scales or caps them"):
    compare(lambda ours: train(ours, granite), kernels={"token_kernel"})
