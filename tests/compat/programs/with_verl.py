"""verl's FSDP engine builds its model with `use_liger`, and its fused PPO head runs on our loss."""

from types import SimpleNamespace

import torch
from small import DEVICE, LAYERS, compare, logits_and_gradients, save_model
from verl.utils.experimental.torch_functional import FusedLinearForPPO
from verl.workers.config import FSDPEngineConfig, HFModelConfig
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

save_model()
torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)


def built(ours):
    """The engine's constructor wants an accelerator, so its method gets only what it reads."""
    model = HFModelConfig(path="model", use_liger=ours, override_config={"attn_implementation": "sdpa"})
    layout = {"device_mesh": None, "use_remove_padding": False, "ulysses_sequence_parallel_size": 1}
    engine = SimpleNamespace(model_config=model, engine_config=FSDPEngineConfig(), **layout)
    return logits_and_gradients(FSDPEngine._build_module(engine).to(DEVICE))


def ppo_head(ours):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(*shape, 8, device=DEVICE, requires_grad=True) for shape in ((2, 5), (11,)))
    head = FusedLinearForPPO(impl_backend="liger" if ours else "torch")
    results = head(hidden, weight, torch.randint(11, (2, 5), device=DEVICE), 0.7)
    return results, torch.autograd.grad(results, (hidden, weight), [torch.randn_like(y) for y in results])


compare(built, LAYERS)
compare(ppo_head, {"token_kernel"})
torch.distributed.destroy_process_group()
