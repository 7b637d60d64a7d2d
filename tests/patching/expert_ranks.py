"""A program for one rank: `python -m tests.patching.expert_ranks STORE RANK WORLD cpu every_layout`.

transformers shares a model's experts out as it loads it. Patched, that model must give one plain model's step.
"""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import liger_kernels

from ..oracle import recording
from ..ranks import as_one_rank
from .models import assert_same_gradients, batch, build, outcome, step


def check(name, folder, config):
    torch.manual_seed(0)
    plain, inputs = build(name, experts="grouped_mm", num_key_value_heads=2), batch()
    want, want_gradients = step(plain, inputs)
    if dist.get_rank() == 0:
        plain.save_pretrained(folder)
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=config, experts_implementation="grouped_mm", use_kernels=False
    ).train()
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)
    report = liger_kernels.patch(model)
    assert report.swapped.get("model.layers.0.mlp.experts") == "glu, with routing", report
    with recording() as launches:
        got, gradients = step(model, inputs)
    assert outcome(model, "routing") == "ran" and launches.count("expert_gate_kernel") == 2
    torch.testing.assert_close(got.loss, want.loss)
    whole = {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in gradients.items()}
    assert_same_gradients(whole, want_gradients)

    liger_kernels.unpatch(model)
    with recording() as launches:
        torch.testing.assert_close(model(**inputs).loss, want.loss)
    assert not launches


def layouts(size):
    """Whole experts on each rank, with each exchange of tokens; then each expert in parts."""
    names = "qwen3_moe", "gpt_oss"
    if not hasattr(DistributedConfig, "ep_implementation"):  # transformers 5.17
        return [(name, DistributedConfig(tp_size=size, enable_expert_parallel=True)) for name in names]
    whole = [
        (name, DistributedConfig(tp_size=size, ep_size=size, tp_plan={}, ep_implementation=way))
        for name, way in itertools.product(names, ("auto", "all_reduce"))
    ]
    styles = {".gate_up_proj": "packed_colwise", ".down_proj": "rowwise", "": "moe_tp_experts"}
    plan = {f"model.layers.*.mlp.experts{part}": style for part, style in styles.items()}
    return [*whole, ("qwen3_moe", DistributedConfig(tp_size=size, tp_plan=plan))]


def every_layout(device):
    store = Path(sys.argv[1])
    for number, (name, config) in enumerate(layouts(dist.get_world_size())):
        check(name, store.with_name(f"model-{number}"), config)


if __name__ == "__main__":
    as_one_rank(globals())
