"""TRL's trainers with `use_kernels=True` give the plain run's figures. That needs no compat."""

from functools import partial

from small import compare
from trl_trainers import DPO, GRPO, KTO, RLOO, SFT, WEIGHTED_DPO, build, train, train_on_ours

import liger_kernels

liger_kernels.register_layers()


def run(method, ours):
    trainer = build(method, options={"model_init_kwargs": {"use_kernels": ours}})
    return (train_on_ours if ours else train)(method, trainer)


for method in SFT, DPO, WEIGHTED_DPO, KTO, GRPO, RLOO:
    compare(partial(run, method))
