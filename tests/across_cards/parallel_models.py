"""Checks for each rank: patched models with a tensor-parallel head, against a plain one in fp64."""

import copy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from transformers.distributed import DistributedConfig

import liger_kernels as lk
from benchmarks.traffic import Traffic
from liger_kernels.patching.instance import patch_with
from liger_kernels.patching.switches import Switches

from ..oracle import recording
from ..patching.models import assert_same_gradients, batch, build, outcome, step
from ..test_docs import blocks

FUSED = "fused_linear_cross_entropy"


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients_of(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def plain_model(device, name="llama", **changes):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return build(name, device, **{"tie_word_embeddings": False, **heads, **changes})


def saved(plain):
    """Beside the ranks' store."""
    folder = Path(sys.argv[1]).parent / "model"
    if dist.get_rank() == 0:
        plain.save_pretrained(folder)
    dist.barrier()
    return folder


def loaded(plain, config=None, **options):
    config, folder = config or DistributedConfig(tp_size=dist.get_world_size()), saved(plain)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options).train()
    dist.barrier()
    assert isinstance(model.lm_head.weight, DTensor)
    return model


def assert_same_step(model, plain, inputs, *, unfused=None, call=None):
    want, want_gradients = step(copy.deepcopy(plain).double(), inputs)
    model.zero_grad()
    with recording() as launches, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = (model if call is None else call)(**inputs)
        got.loss.backward()
    said = [str(each.message) for each in caught if "without fusing" in str(each.message)]
    if unfused:
        assert unfused in said[0] and unfused in outcome(model, FUSED)
    else:
        assert not said and launches.count("token_kernel") == 2, (said, launches)
        assert call is not None or outcome(model, FUSED) == "ran"
    torch.testing.assert_close(got.loss.float(), want.loss.float())
    assert_same_gradients(gradients_of(model), want_gradients)
    return got


def tp_plan(device):
    """A tied head with a soft cap, and an uneven one. The forward gathers only 32 bytes for each label."""
    for name, changes in (("gemma2", {"tie_word_embeddings": True}), ("llama", {"vocab_size": 67})):
        plain, inputs = plain_model(device, name, **changes), batch(device=device)
        model = loaded(plain, use_kernels=False)
        assert "unfused" not in str(lk.patch(model))
        assert assert_same_step(model, plain, inputs).logits is None
        with Traffic() as sent:
            model(**inputs)
        n_labels = int((inputs["labels"][:, 1:] != -100).sum())
        assert [call.nbytes for call in sent.calls if call.kind == "all_gather"] == [32, 32 * n_labels]

    with torch.no_grad():
        want, model = plain(**inputs), model.eval()
        kept, skipped = model(**inputs), model(**inputs, skip_logits=True)
        torch.testing.assert_close((kept.loss, skipped.loss), (want.loss, want.loss))
        real = inputs["attention_mask"].bool()
        torch.testing.assert_close(kept.logits[real], want.logits[real])
        assert outcome(model, FUSED) == "ran"
    with model.train().lm_head.register_forward_hook(lambda *_: None):
        assert_same_step(model, plain, inputs, unfused="a hook on lm_head")


def logits_that_are_kept(device):
    """As with `use_kernels=True`. Each rank may read them or not, so they cannot be deferred."""
    plain, inputs = plain_model(device), batch(device=device)
    model = loaded(plain, use_kernels=False)
    patch_with(model, Switches(by_use_kernels=True))
    got = assert_same_step(model, plain, inputs, unfused="skip_logits=True")
    if dist.get_rank() == 0:
        torch.testing.assert_close(got.logits[0], plain(**inputs).logits[0])
    assert_same_step(model, plain, inputs | {"skip_logits": True})
    lk.patch(model)  # as the warning advises
    assert assert_same_step(model, plain, inputs).logits is None


def head_with_an_adapter(device):
    """The loss is then the model's own, and the adapter gets the gradients that it has without `patch`."""
    import peft

    plain, inputs = plain_model(device), batch(device=device)

    def adapted():
        model = loaded(plain, use_kernels=False)
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))

    model, unpatched = adapted(), adapted()
    lk.patch(model)
    with pytest.warns(UserWarning, match="without fusing"):
        got = model(**inputs).loss
    want = unpatched(**inputs).loss
    (got + want).backward()
    assert not torch.allclose(want, plain(**inputs).loss)
    torch.testing.assert_close(got, want)
    assert_same_gradients(gradients_of(model), gradients_of(unpatched))


def with_fsdp(device):
    """Two ranks share a head and a row of the batch, and FSDP shards their parts further."""
    plain, inputs = plain_model(device), batch(device=device) | {"num_items_in_batch": 8}
    want, want_gradients = step(copy.deepcopy(plain).double(), inputs)
    model = loaded(plain, DistributedConfig(tp_size=2, fsdp_size=2), use_kernels=False)
    lk.patch(model)
    row = dist.get_rank() // 2
    own = {name: value[row : row + 1] for name, value in inputs.items() if torch.is_tensor(value)}
    loss = model(**own, num_items_in_batch=4).loss
    loss.backward()
    assert outcome(model, FUSED) == "ran"
    total = loss.detach().clone()
    dist.all_reduce(total)
    torch.testing.assert_close(total / 4, want.loss.float())
    assert_same_gradients(gradients_of(model), want_gradients)


def by_torch(device):
    plain, inputs = plain_model(device, vocab_size=67), batch(device=device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def sharded(plan):
        model = copy.deepcopy(plain)
        lk.patch(model)
        return tp.parallelize_module(model, mesh, plan)

    gathering = {"lm_head": tp.ColwiseParallel(output_layouts=Replicate())}
    assert_same_step(sharded(gathering), plain, inputs)

    scattered = tp.PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1))
    by_sequence = tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    assert_same_step(sharded({"model.norm": scattered, "lm_head": by_sequence}), plain, inputs)

    model = sharded(gathering)
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert_same_step(model, plain, inputs, unfused="a hook on lm_head")

    by_rows = {"lm_head": tp.RowwiseParallel(input_layouts=Replicate())}
    assert_same_step(sharded(by_rows), plain, inputs, unfused="a hook on lm_head")

    model = sharded({"lm_head": tp.ColwiseParallel(use_local_output=False)})
    with Traffic() as sent, pytest.warns(UserWarning, match="a hook on lm_head"):
        loss = model(**inputs, return_token_accuracy=True).loss
    torch.testing.assert_close(loss, plain(**inputs).loss)
    assert [call.nbytes for call in sent.calls] == [32, 32 * inputs["labels"].numel()]

    class_weight, logits = torch.rand(67).to(device), plain(**inputs).logits[:, :-1].mT
    with pytest.warns(UserWarning, match="a hook on lm_head"):
        weighted = model(**inputs, ce_weight=class_weight).loss
        with tp.loss_parallel():
            of_torch = model(**inputs).loss
    torch.testing.assert_close(weighted, F.cross_entropy(logits, inputs["labels"][:, 1:], class_weight))
    torch.testing.assert_close(of_torch.to_local(), loss)


def compiled_model(device):
    plain, inputs = plain_model(device), batch(device=device)
    model = loaded(plain, use_kernels=False)
    lk.patch(model)
    assert_same_step(model, plain, inputs, call=torch.compile(model, backend="aot_eager", fullgraph=True))


def the_manual_s_examples(device):
    in_transformers, by_hand, _ = blocks("across-cards.md")
    names = {"name": saved(plain_model(device)), "tokens": batch(device=device)["input_ids"]}
    exec(in_transformers, names)
    assert outcome(names["model"], FUSED) == "ran"
    rows, mesh = torch.randn(25152, 4).to(device), names["model"].lm_head.weight.device_mesh
    names |= {"own_rows": rows, "dtensor_weight": DTensor.from_local(rows, mesh, [Shard(0)]), "group": mesh.get_group()}
    with recording() as launches:
        exec(by_hand, names | {"hidden": torch.randn(1, 4).to(device), "labels": torch.tensor([50256]).to(device)})
    assert launches == ["token_kernel"] * 3


def trl_s_head(device):
    """TRL's DPO and GRPO trainers take their log-probabilities from it. Its own would gather the whole head."""
    from trl.trainer import utils

    plain, inputs = plain_model(device, vocab_size=67), batch(device=device)
    model, exact = loaded(plain, use_kernels=False), plain.double()
    lk.patch(model)
    utils.add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
    labels, upstream = inputs["labels"][:, 1:], torch.randn(2, 5).to(device)
    log_p = (exact(inputs["input_ids"], inputs["attention_mask"]).logits[:, :-1] / 0.7).log_softmax(-1)
    want = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100)
    (want * upstream).sum().backward()

    def gathered_bytes():
        model.zero_grad()
        with Traffic() as sent:
            got = model(**inputs, fused_lm_head=True).log_probs
            (got * upstream).sum().backward()
        torch.testing.assert_close(got, want.float())
        assert_same_gradients(gradients_of(model), gradients_of(exact))
        return max(call.nbytes for call in sent.calls if call.kind == "all_gather")

    assert gathered_bytes() <= 32 * labels.numel() and outcome(model, "log_probs") == "ran"
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(utils, "_ChunkedLogProbFunction", type("Other", (utils._ChunkedLogProbFunction,), {}))
        assert gathered_bytes() == 34 * 32 * 4 and "another tool" in outcome(model, "log_probs")
    lk.unpatch(model)
    assert gathered_bytes() == 34 * 32 * 4
