"""Trains a model that is split over the cards, head and all. No rank holds the whole head or a whole row of logits.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py --model Qwen/Qwen3-0.6B

It learns one batch of random tokens by heart, so it needs no data.
"""

import argparse

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import liger_kernels

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

sharding = DistributedConfig(tp_plan="auto")
model = AutoModelForCausalLM.from_pretrained(options.model, distributed_config=sharding, use_kernels=False).train()
liger_kernels.patch(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)  # DTensors and plain tensors do not mix

torch.manual_seed(0)  # the ranks that share a head must have the same tokens
tokens = torch.randint(model.config.vocab_size, (1, options.tokens)).to(model.device)
for step in range(options.steps):
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

if dist.get_rank() == 0:
    print(liger_kernels.last_step(model))
dist.destroy_process_group()
