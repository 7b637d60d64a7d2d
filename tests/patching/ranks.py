"""A program for one rank: `python -m tests.patching.ranks STORE RANK WORLD DEVICE LAYOUT...`.

Each layout shards a patched model and must give the loss and gradients of a plain one on the whole batch.
"""

import copy
import functools
import itertools
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import liger_kernels
from liger_kernels.patching.head.deferred import DeferredLogits

from ..oracle import recording
from ..ranks import as_one_rank
from .models import assert_same_gradients, batch, build, checkpointed, outcome, step, with_lora


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients_of(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def rows_of(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def share_of(inputs):
    """This rank's rows, scaled so that the mean over the ranks is the whole batch's loss."""
    rows = {name: rows_of(value) for name, value in inputs.items() if torch.is_tensor(value)}
    return inputs | rows | {"num_items_in_batch": inputs["num_items_in_batch"] / dist.get_world_size()}


class Case:
    hooks_everywhere = False

    def __init__(self, device, **changes):
        torch.manual_seed(0)
        self.device, self.world = device, dist.get_world_size()
        self.mesh = init_device_mesh(device, (self.world,))
        self.plain, self.inputs = build("qwen3", device, num_key_value_heads=2, **changes), batch(device=device)
        self.inputs["num_items_in_batch"] = 8
        self.model = copy.deepcopy(self.plain)
        self.want, self.want_gradients = step(self.plain, self.inputs)
        liger_kernels.patch(self.model)

    def check(self, wrapped, inputs=None, unfused=None, backward=torch.Tensor.backward, gradients=None):
        with recording() as launches, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            output = wrapped(**inputs or share_of(self.inputs), return_token_accuracy=True)
            loss = whole(output.loss).detach().clone()
            backward(output.loss)
        said = [str(each.message) for each in caught if "without fusing" in str(each.message)]
        assert (unfused in said[0]) if unfused else not said, said
        assert output.logits is None and output.token_accuracy is not None
        assert {"glu_kernel", "norm_forward_kernel"} <= set(launches), launches
        assert ("rope_kernel" if self.hooks_everywhere else "norm_rope_kernel") in launches, launches
        dist.all_reduce(loss)
        torch.testing.assert_close(loss / self.world, self.want.loss.detach())
        assert_same_gradients(gradients() if gradients else gradients_of(self.model), self.want_gradients)


def ddp(device):
    case = Case(device)
    case.check(torch.nn.parallel.DistributedDataParallel(case.model, find_unused_parameters=True))


def _fsdp2(device, units, patch_last=False, inner=(), **changes):
    case = Case(device, **changes)
    model = case.model
    if patch_last:
        liger_kernels.unpatch(model)
    for unit in (*map(model.model.layers[0].get_submodule, inner), *model.model.layers, *units(model), model):
        fully_shard(unit, mesh=case.mesh)
    if patch_last:
        liger_kernels.patch(model)
    case.check(model)
    assert isinstance(model.lm_head.weight, DTensor)
    liger_kernels.unpatch(model)
    with recording() as launches:
        torch.testing.assert_close(model(**case.inputs).logits, case.want.logits)
    assert not launches


def fsdp2(device):
    _fsdp2(device, lambda model: [])


def fsdp2_head_alone(device):
    _fsdp2(device, lambda model: [model.lm_head])


def fsdp2_then_patch(device):
    _fsdp2(device, lambda model: [model.lm_head, model.model.norm], patch_last=True)


def fsdp2_inner_units(device):
    _fsdp2(device, lambda model: [], inner=("self_attn", "mlp.up_proj", "post_attention_layernorm"))


def fsdp2_tied_group(device):
    _fsdp2(device, lambda model: [[model.model.embed_tokens, model.lm_head]], tie_word_embeddings=True)


def _lora(device, wrap):
    """With checkpointing, where only one rank has padding."""
    case = Case(device)
    plain, model = with_lora(case.plain), checkpointed(with_lora(case.model))
    want = step(plain, case.inputs)[1]
    wrapped = wrap(model, case)
    wrapped(**share_of(case.inputs)).loss.backward()
    trained = {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}
    assert_same_gradients(trained, want)
    assert [outcome(model, fusion) for fusion in ("norm + projections", "residual + norm + MLP", "lora")] == ["ran"] * 3
    assert outcome(model, "skip_padding") == (None if share_of(case.inputs)["attention_mask"].all() else "ran")


def lora_ddp(device):
    _lora(device, lambda model, case: torch.nn.parallel.DistributedDataParallel(model))


def lora_fsdp2(device):
    def sharded(model, case):
        for unit in (*model.get_decoder().layers, model):
            fully_shard(unit, mesh=case.mesh)
        return model

    _lora(device, sharded)


def tensor_parallel(device):
    case = Case(device)
    plan = {f"model.layers.*.self_attn.{name}_proj": tp.ColwiseParallel() for name in "qkv"}
    plan |= {f"model.layers.*.mlp.{name}_proj": tp.ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"model.layers.*.{name}_proj": tp.RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    tp.parallelize_module(case.model, case.mesh, plan | {"lm_head": tp.ColwiseParallel(output_layouts=Replicate())})

    def gradients():
        found = gradients_of(case.model)
        for name in found:
            if "q_norm" in name or "k_norm" in name:  # each rank has seen only its own heads
                dist.all_reduce(found[name])
        return found

    case.check(case.model, case.inputs, gradients=gradients)


def dtensor_activations(device):
    """A norm on a sequence-sharded DTensor, and an MLP whose middle stays a DTensor."""
    case = Case(device)
    x = torch.randn(2, 4, 32, device=device, requires_grad=True)
    layer, plain = case.model.model.layers[0], case.plain.model.layers[0]
    plan = {f"mlp.{name}_proj": tp.ColwiseParallel(use_local_output=False) for name in ("gate", "up")}
    plan |= {"mlp.down_proj": tp.RowwiseParallel(use_local_output=False), "input_layernorm": tp.SequenceParallel()}
    tp.parallelize_module(layer, case.mesh, plan)
    sharded = distribute_tensor(x.detach(), case.mesh, [Shard(1)]).requires_grad_()
    normed = layer.input_layernorm(sharded)
    assert normed.placements == (Shard(1),)
    normed = normed.redistribute(placements=[Replicate()])  # torch 2.11's linear layer takes no sharded sequence
    got, want = layer.mlp(normed).full_tensor(), plain.mlp(plain.input_layernorm(x))
    torch.testing.assert_close(got, want)
    got, want = (
        torch.autograd.grad(y.square().sum(), (source, each.input_layernorm.weight, *each.mlp.parameters()))
        for y, source, each in ((got, sharded, layer), (want, x, plain))
    )
    assert_same_gradients(dict(enumerate(map(whole, got))), dict(enumerate(want)))


def _in_fsdp1(model, head_alone):
    units = {*model.model.layers, *([model.lm_head] if head_alone else [])}
    policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=units.__contains__)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True, device_id=model.device)


def _fsdp1_gradients(wrapped):
    with FullyShardedDataParallel.summon_full_params(wrapped, with_grads=True):
        return {name.replace("_fsdp_wrapped_module.", ""): p.grad.clone() for name, p in wrapped.named_parameters()}


def _fsdp1(device, head_alone):
    case = Case(device)
    wrapped = _in_fsdp1(case.model, head_alone)
    case.check(wrapped, gradients=lambda: _fsdp1_gradients(wrapped))


def fsdp1(device):
    _fsdp1(device, False)


def fsdp1_head_alone(device):
    _fsdp1(device, True)


OBJECTIVES = {
    "the loss": lambda output: output.loss,
    "the loss and the logits": lambda output: output.loss + output.logits.logsumexp(-1).square().mean(),
    "the logits": lambda output: output.logits.square().mean(),
}


def _is_unread(logits):
    return isinstance(logits, DeferredLogits) and logits._value.compute is not None


def _deferred(device, wrap, name="qwen3", **changes):
    """Steps under `use_kernels`, one for each objective. The logits of each are compared after the optimizer's step."""
    torch.manual_seed(0)
    plain, inputs = build(name, device, **changes), batch(device=device) | {"num_items_in_batch": 8}
    model = copy.deepcopy(plain)
    liger_kernels.register_layers()
    model.set_use_kernels(True)
    wrapped = wrap(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, wrapped)]
    for used in (*OBJECTIVES, "the loss"):  # DDP notices a lost gradient only in the next step
        want = plain(**inputs)
        want_loss = OBJECTIVES[used](want)
        want_loss.backward()
        with recording() as launches:
            got = wrapped(**share_of(inputs))
        assert "token_kernel" in launches and _is_unread(got.logits), used
        assert "fused_linear_cross_entropy" in {part.kernel for part in liger_kernels.last_step(wrapped).ran}, used
        loss = OBJECTIVES[used](got)
        loss.backward()
        mean = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean)
        torch.testing.assert_close(mean, want_loss.detach())
        gradients = _fsdp1_gradients(wrapped) if isinstance(wrapped, FullyShardedDataParallel) else gradients_of(model)
        assert_same_gradients(gradients, gradients_of(plain))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert _is_unread(got.logits) == (used == "the loss"), used
        torch.testing.assert_close(got.logits, rows_of(want.logits), rtol=1e-4, atol=1e-4)


def deferred_ddp(device):
    for name, find_unused in itertools.product(("qwen3", "gemma2"), (False, True)):  # Gemma 2 caps a tied head
        wrap = functools.partial(torch.nn.parallel.DistributedDataParallel, find_unused_parameters=find_unused)
        _deferred(device, wrap, name)


def deferred_fsdp1(device):
    _deferred(device, lambda model: _in_fsdp1(model, head_alone=False))
    _deferred(device, lambda model: _in_fsdp1(model, head_alone=True))
    _deferred(device, lambda model: _in_fsdp1(model, head_alone=False), "gemma2")


def deferred_fsdp2(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def shard(model, *units):
        for unit in (*model.model.layers, *units, model):
            fully_shard(unit, mesh=mesh)
        return model

    _deferred(device, shard)
    _deferred(device, lambda model: shard(model, model.lm_head))
    _deferred(device, lambda model: shard(model, [model.model.norm, model.lm_head]))
    _deferred(device, lambda model: shard(model, [model.model.embed_tokens, model.lm_head]), "gemma2")


def _tiled_mlp(device, wrap, num_shards):
    """The ranks have 1 and 21 tokens: fewer than the shards, or by default another number of shards."""
    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=8, intermediate_size=24, num_attention_heads=2, mlp_bias=True)
    plain, tiled = (
        torch.nn.Sequential(kind(config), torch.nn.Linear(8, 8)).to(device)
        for kind in (LlamaMLP, functools.partial(liger_kernels.nn.LigerTiledSwiGLUMLP, num_shards=num_shards))
    )
    tiled.load_state_dict(plain.state_dict())
    wrapped, world = wrap(tiled), dist.get_world_size()
    for _ in range(2):  # gradients accumulate, and DDP rebuilds its buckets
        inputs = [torch.randn(1, 1 + 20 * rank, 8, device=device) for rank in range(world)]
        (plain(torch.cat(inputs, 1)).square().sum() / world).backward()
        with recording() as launches:
            wrapped(inputs[dist.get_rank()]).square().sum().backward()
        assert "glu_kernel" in launches
    assert_same_gradients(gradients_of(tiled), gradients_of(plain))


def _sharded(*names):
    def wrap(model):
        mesh = init_device_mesh(model[1].weight.device.type, (dist.get_world_size(),))
        for name in (*names, ""):
            fully_shard(model.get_submodule(name), mesh=mesh)
        return model

    return wrap


def tiled_mlps(device):
    _tiled_mlp(device, torch.nn.parallel.DistributedDataParallel, None)
    _tiled_mlp(device, _sharded(), None)
    _tiled_mlp(device, _sharded("0"), None)
    _tiled_mlp(device, _sharded("0.gate_proj", "0.up_proj", "0.down_proj"), 3)


def zero3(device):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    case = Case(device)
    case.hooks_everywhere = True
    config = {
        "train_micro_batch_size_per_gpu": 2 // case.world,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,  # or parameters this small would never be released
            "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 10_000,
        },
    }
    optimizer = torch.optim.SGD(case.model.parameters(), lr=0.0)
    engine = deepspeed.initialize(model=case.model, optimizer=optimizer, config=config)[0]
    for _ in range(2):  # the second step follows the order of modules that the first recorded
        assert case.model.lm_head.weight.numel() == 0
        case.check(
            engine,
            backward=engine.backward,
            gradients=lambda: {name: safe_get_full_grad(p) for name, p in case.model.named_parameters()},
        )
        engine.step()


if __name__ == "__main__":
    as_one_rank(globals())
