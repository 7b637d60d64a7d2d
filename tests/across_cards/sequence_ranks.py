"""A program for one rank. Its checks shard the tokens, and must give what all of them give unsharded, in fp64."""

import collections
import contextlib
import copy
import functools
import os
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.distributed.tensor.experimental import context_parallel
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import liger_kernels
from liger_kernels import layers, nn
from liger_kernels.fused.gated_mlp import MLP, mlp_of_sum, norm_mlp, residual_mlp
from liger_kernels.fused.norm_qkv import norm_qkv
from liger_kernels.fused.projection import dense
from liger_kernels.ops.norm.op import norm_add, norm_of_residual
from liger_kernels.ops.norm.reference import Norm, NormOptions

from ..oracle import as_tuple, recording
from ..patching import stand_ins
from ..patching.models import assert_same_gradients, batch_of, build, checkpointed, outcome
from ..ranks import as_one_rank
from . import ring_on_cpu

EPS = 1e-6
OPTIONS = NormOptions(EPS)
MESHES = {}


def mesh_of(device, **sizes):
    """One size may be -1, for the ranks that are left."""
    shape = torch.empty(dist.get_world_size()).view(*sizes.values()).shape
    key = tuple(zip(sizes, shape, strict=True))
    if key not in MESHES:
        MESHES[key] = init_device_mesh(device, tuple(shape), mesh_dim_names=tuple(sizes))
    return MESHES[key]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients_of(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def mean_over_ranks(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def assert_close(got, exact):
    torch.testing.assert_close(got.detach().double(), exact.detach().double(), rtol=1e-4, atol=2e-5)


def n_collectives(group):
    return group._get_sequence_number_for_group()


@contextlib.contextmanager
def in_step():
    """Every rank makes as many collective calls in here. A rank that waits for one more fails at its timeout."""
    groups = {group for mesh in MESHES.values() for group in mesh.get_all_groups()}
    before = sum(map(n_collectives, groups))
    yield
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, sum(map(n_collectives, groups)) - before)
    assert len(set(counts)) == 1, counts


def with_fsdp2(model, mesh, inner=()):
    for layer in model.model.layers:
        for unit in (*map(layer.get_submodule, inner), layer):
            fully_shard(unit, mesh=mesh)
    fully_shard(model.lm_head, mesh=mesh)
    return fully_shard(model, mesh=mesh)


# Ops on DTensors


def rms(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def swiglu_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def as_mlp(gate, up, down):
    return MLP(dense(gate, up), dense(down), "silu")


Op = collections.namedtuple("Op", "ours exact n_rows parameters")
WEIGHT, OF_MLP = [(8,)], [(8,), (12, 8), (12, 8), (8, 12)]
OPS = {
    "rms_norm": Op(liger_kernels.rms_norm, rms, 1, WEIGHT),
    "liger_rms_norm": Op(lambda x, w: nn.liger_rms_norm(x, w, EPS), rms, 1, WEIGHT),
    "layer_norm": Op(liger_kernels.layer_norm, lambda x, w, b: F.layer_norm(x, (8,), w, b), 1, 2 * WEIGHT),
    "add_rms_norm": Op(liger_kernels.add_rms_norm, lambda x, r, w: (rms(x + r, w), x + r), 2, WEIGHT),
    "gated_rms_norm": Op(liger_kernels.gated_rms_norm, lambda x, g, w: rms(x, w) * F.silu(g), 2, WEIGHT),
    "norm_add": Op(lambda x, r, w: norm_add(x, r, w, OPTIONS), lambda x, r, w: r + rms(x, w), 2, WEIGHT),
    "norm_of_residual": Op(lambda x, w: norm_of_residual(x, w, OPTIONS), lambda x, w: (rms(x, w), x), 1, WEIGHT),
    "modulated_rms_norm": Op(nn.liger_modulated_rms_norm, lambda x, w, s: rms(x, w) * (1 + s), 1, 2 * WEIGHT),
    "dyt": Op(nn.liger_dyt, lambda x, a, w, b: torch.tanh(a * x) * w + b, 1, [(1,), (8,), (8,)]),
    "poly_norm": Op(
        nn.liger_poly_norm, lambda x, w, b: sum(w[i] * rms(x ** (3 - i), None) for i in range(3)) + b, 1, [(3,), (1,)]
    ),
    "swiglu": Op(liger_kernels.swiglu, lambda gate, up: F.silu(gate) * up, 2, []),
    "packed swiglu": Op(liger_kernels.swiglu, lambda x: F.silu(x[..., :4]) * x[..., 4:], 1, []),
    "gated MLP": Op(nn.LigerMLPFunction.apply, swiglu_mlp, 1, OF_MLP[1:]),
    "norm + MLP": Op(
        lambda x, w, *mlp: norm_mlp(x, Norm(w, OPTIONS), as_mlp(*mlp)),
        lambda x, w, *mlp: swiglu_mlp(rms(x, w), *mlp),
        1,
        OF_MLP,
    ),
    "MLP of a sum": Op(
        lambda x, r, w, *mlp: mlp_of_sum(x, r, Norm(w, OPTIONS), as_mlp(*mlp)),
        lambda x, r, w, *mlp: (swiglu_mlp(rms(x + r, w), *mlp), x + r),
        2,
        OF_MLP,
    ),
    "residual + norm + MLP": Op(
        lambda x, r, w, *mlp: residual_mlp(x, r, Norm(w, OPTIONS), as_mlp(*mlp)),
        lambda x, r, w, *mlp: x + r + swiglu_mlp(rms(x + r, w), *mlp),
        2,
        OF_MLP,
    ),
    "norm + projections": Op(
        lambda x, w, q, k: norm_qkv(x, Norm(w, OPTIONS), dense(q, k)),
        lambda x, w, q, k: (x, F.linear(rms(x, w), q), F.linear(rms(x, w), k)),
        1,
        [(8,), (12, 8), (4, 8)],
    ),
}


def check_op(name, mesh, placements, length, *, on_shards=True, op=None):
    op, device = op or OPS[name], mesh.device_type
    tensors = [torch.randn(2, length, 8) for _ in range(op.n_rows)] + [torch.randn(size) / 2 for size in op.parameters]
    exact = [tensor.to(device, torch.float64).requires_grad_() for tensor in tensors]
    layouts = [placements] * op.n_rows + [[Replicate()] * mesh.ndim] * len(op.parameters)
    shared_out = [
        distribute_tensor(tensor.to(device), mesh, layout, src_data_rank=None).requires_grad_()
        for tensor, layout in zip(tensors, layouts, strict=True)
    ]
    want = as_tuple(op.exact(*exact))
    upstream = [torch.randn(y.shape).to(device) for y in want]
    groups = mesh.get_all_groups()
    before = list(map(n_collectives, groups))
    with recording() as forward:
        got = as_tuple(op.ours(*shared_out))
    incoming = [distribute_tensor(dy, mesh, placements, src_data_rank=None) for dy in upstream]
    with recording() as backward:
        grads = torch.autograd.grad(got, shared_out, incoming)
    if on_shards:
        assert list(map(n_collectives, groups)) == before, f"{name} made a collective"
        assert all(y.placements == tuple(placements) for y in got), name
        assert (forward and backward) or not shared_out[0].to_local().numel(), name
    for ours, theirs in zip(got + grads, want + torch.autograd.grad(want, exact, upstream), strict=True):
        assert_close(ours.full_tensor(), theirs)


def ops_on_dtensors(device):
    """With uneven shards, and with so few tokens that a rank has none."""
    mesh = mesh_of(device, tp=-1)
    for name in OPS:
        check_op(name, mesh, [Shard(1)], 2 * mesh.size() + 1)
        check_op(name, mesh, [Shard(1)], 1)
    check_op("layer_norm", mesh, [Replicate()], 3)
    check_op("swiglu", mesh, [Shard(2)], 3)


def ops_on_a_mesh_of_two_axes(device):
    mesh = mesh_of(device, dp=2, tp=-1)
    for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(1)], [Shard(1), Shard(1)]):
        check_op("residual + norm + MLP", mesh, placements, 5)


def rows_that_no_rank_has(device):
    """A sharded last axis, a partial sum and a modulation for each sequence are left to DTensor's own rules."""
    mesh = mesh_of(device, tp=-1)
    for name in ("rms_norm", "packed swiglu"):
        check_op(name, mesh, [Shard(2)], 4, on_shards=False)
    terms = torch.randn(mesh.size(), 2, 4, 8, device=device)
    partial = DTensor.from_local(terms[mesh.get_local_rank()], mesh, [Partial()])
    assert_close(liger_kernels.rms_norm(partial).full_tensor(), rms(terms.double().sum(0), None))
    x, scale = terms[0], torch.randn(2, 1, 8, device=device)
    sharded, replicated = distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(scale, mesh, [Replicate()])
    got = nn.liger_modulated_rms_norm(sharded, None, replicated)
    assert_close(got.full_tensor(), rms(x.double(), None) * (1 + scale))


def results_of_collectives(device):
    """Each op takes them as its inputs, and as its gradients, before they have arrived."""

    def pending(tensor):
        total = collectives.all_reduce(tensor / dist.get_world_size(), "sum", dist.group.WORLD)
        assert isinstance(total, collectives.AsyncCollectiveTensor)
        return total

    for name, op in OPS.items():
        rows = [torch.randn(2, 3, 8, device=device) for _ in range(op.n_rows)]
        parameters = [(torch.randn(size, device=device) / 2).requires_grad_() for size in op.parameters]
        exact = [tensor.detach().double().requires_grad_() for tensor in rows + parameters]
        inputs = [pending(tensor).requires_grad_() for tensor in rows] + parameters
        with recording() as forward:
            got, want = as_tuple(op.ours(*inputs)), as_tuple(op.exact(*exact))
        upstream = [torch.randn(y.shape, device=device) for y in want]
        with recording() as backward:
            grads = torch.autograd.grad(got, inputs, list(map(pending, upstream)))
        assert forward and backward, name
        for ours, theirs in zip(got + grads, want + torch.autograd.grad(want, exact, upstream), strict=True):
            assert_close(ours, theirs)


def compiled_norm(device):
    compiled = torch.compile(liger_kernels.add_rms_norm, backend="aot_eager", fullgraph=True)
    check_op("compiled", mesh_of(device, tp=-1), [Shard(1)], 4, op=OPS["add_rms_norm"]._replace(ours=compiled))


# Whole models

ROWS = ("xxxxxXXXXXXXXXXX", "xxxXXXX.........")
ROUTED = {"experts": "grouped_mm", "output_router_logits": False}


class Case:
    """A patched model, and the plain one's loss and gradients in fp64 for the whole batch."""

    def __init__(self, device, inputs, name="qwen3", exact_inputs=None, **changes):
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
        self.model = build(name, device, **heads | changes)
        self.exact = copy.deepcopy(self.model).double()
        self.exact.set_experts_implementation("eager")
        labels = F.pad(inputs["labels"], (0, 1), value=-100)[:, 1:]
        self.n_labels = int((labels != -100).sum())
        self.inputs = inputs | {"shift_labels": labels.contiguous()}
        given = {name: value for name, value in (exact_inputs or inputs).items() if name != "labels"}
        self.loss = F.cross_entropy(self.exact(**given, use_cache=False).logits.flatten(0, 1), labels.flatten())
        self.loss.backward()
        liger_kernels.patch(self.model)

    def step(self, inputs, n_shares):
        """Each of `n_shares` ranks has other tokens. The result counts the kernels' launches."""
        with recording() as launches, in_step():
            self.got = self.model(**inputs, num_items_in_batch=self.n_labels, use_cache=False).loss
            self.got *= n_shares  # in place, as Trainer does
            self.got.backward()
        return collections.Counter(launches)

    def check(self, gradients=None):
        assert_close(mean_over_ranks(self.got), self.loss)
        assert_same_gradients(gradients or gradients_of(self.model), gradients_of(self.exact))


def rows_of(inputs, mesh):
    return {name: value.chunk(mesh.size())[mesh.get_local_rank()].clone() for name, value in inputs.items()}


def sequence_plan(*, local_middle):
    """torch's usual plan, in which the residual stream is sharded by tokens."""
    gathered = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
    layer = {
        "input_layernorm": tp.SequenceParallel(),
        "self_attn": tp.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        ),
        **{f"self_attn.{name}_proj": tp.ColwiseParallel() for name in "qkv"},
        **{f"self_attn.{name}_norm": tp.SequenceParallel(sequence_dim=2, use_local_output=True) for name in "qk"},
        "post_attention_layernorm": tp.SequenceParallel(),
        "mlp": tp.PrepareModuleInput(**gathered),
        **{f"mlp.{name}_proj": tp.ColwiseParallel(use_local_output=local_middle) for name in ("gate", "up")},
        **{
            name: tp.RowwiseParallel(output_layouts=Shard(1), use_local_output=local_middle)
            for name in ("self_attn.o_proj", "mlp.down_proj")
        },
    }
    return {f"model.layers.*.{name}": style for name, style in layer.items()} | {
        "model.layers.0": tp.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=local_middle
        ),
        "model.norm": tp.SequenceParallel(),
        "lm_head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


def _sequence_parallel(device, mesh, *, local_middle, checkpoints=False):
    case = Case(device, batch_of(*ROWS, device=device), num_hidden_layers=2)
    tp.parallelize_module(case.model, mesh["tp"], sequence_plan(local_middle=local_middle))
    if checkpoints:
        checkpointed(case.model)
    if mesh["dp"].size() > 1:
        with_fsdp2(case.model, mesh["dp"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loss is computed from all the logits")
        launches = case.step(rows_of(case.inputs, mesh["dp"]), mesh["dp"].size())
    assert launches["norm_backward_kernel"] == 9 and launches["glu_kernel"] >= 4, launches
    assert [outcome(case.model, kernel) for kernel in ("rms_norm", "glu", "rope")] == ["ran"] * 3
    case.check()


def sequence_parallel(device):
    """With the residual stream and the MLP's middle as plain tensors, and then as DTensors."""
    _sequence_parallel(device, mesh_of(device, dp=1, tp=-1), local_middle=True)
    _sequence_parallel(device, mesh_of(device, dp=1, tp=-1), local_middle=False, checkpoints=True)


def sequence_parallel_with_fsdp2(device):
    _sequence_parallel(device, mesh_of(device, dp=2, tp=-1), local_middle=False)


def fused_layer_on_shards(device):
    """Only attention gathers the sequence. The rest has all its weights, and is one node on this rank's tokens."""
    mesh, case = mesh_of(device, tp=-1), Case(device, batch_of(*ROWS, device=device))
    plan = {name: style for name, style in sequence_plan(local_middle=False).items() if ".mlp" not in name}
    del plan["model.layers.*.post_attention_layernorm"], plan["model.layers.*.input_layernorm"]
    for name in ("input_layernorm", "post_attention_layernorm", "mlp"):
        distribute_module(case.model.model.layers[0].get_submodule(name), mesh)
    tp.parallelize_module(case.model, mesh, plan)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loss is computed from all the logits")
        launches = case.step(case.inputs, 1)
    assert launches["norm_backward_kernel"] == 5, launches
    assert [outcome(case.model, name) for name in ("residual + norm + MLP", "norm + residual's gradient")] == [
        "ran"
    ] * 2
    case.check()


# Context parallelism


@contextlib.contextmanager
def sharded_context(mesh, inputs):
    """As Trainer enters it."""
    if mesh.device_type == "cpu":
        ring_on_cpu.install()
    ids = inputs["input_ids"]
    inputs = inputs | {"position_ids": torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)}
    buffers = list(inputs.values())
    with (
        pytest.MonkeyPatch.context() as patches,
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1] * len(buffers)),
    ):
        varlen_calls = stand_ins.for_varlen_attention(patches)
        yield inputs
    assert not varlen_calls


def _context_parallel(device, mesh, rows, *, fsdp2, name="qwen3", **changes):
    from accelerate.big_modeling import _attach_context_parallel_hooks

    case = Case(device, batch_of(*rows, device=device), name, **changes)
    _attach_context_parallel_hooks(case.model)
    if fsdp2:
        with_fsdp2(checkpointed(case.model), mesh_of(device, shard=-1))
    with sharded_context(mesh["cp"], rows_of(case.inputs, mesh["dp"])) as inputs:
        launches = case.step(inputs, mesh.size())
    assert launches["norm_rope_kernel"], launches
    assert [outcome(case.model, name) for name in ("norm + projections", "fused_linear_cross_entropy")] == ["ran"] * 2
    assert "between ranks" in outcome(case.model, "skip_padding")
    case.check(None if fsdp2 else {name: mean_over_ranks(grad) for name, grad in gradients_of(case.model).items()})
    return case


#: The load balancer gives the last rank the middle of each row, which here has only padding, or no label.
ONLY_PADDING, NO_LABELS = ("xXXX............", "xxX............."), ("xXXXxxxxxxxxxXXX", "xxXXxxxxx.......")


def context_parallel_alone(device):
    _context_parallel(device, mesh_of(device, dp=1, cp=-1), ROWS, fsdp2=False)


def context_parallel_with_fsdp2(device):
    for rows in (ONLY_PADDING, NO_LABELS):
        _context_parallel(device, mesh_of(device, dp=1, cp=-1), rows, fsdp2=True)


def context_and_data_parallel_experts(device):
    mesh = mesh_of(device, dp=2, cp=-1)
    case = _context_parallel(device, mesh, ROWS, fsdp2=True, name="qwen3_moe", **ROUTED)
    assert outcome(case.model, "routing") == "ran"


def context_parallel_without_hooks(device):
    """torch's alone. A rank's positions jump, which must not pass for packed rows; and labels cannot be shifted."""
    mesh, case = mesh_of(device, cp=-1), Case(device, batch_of("xxxxXXXXXXXXXXXX", device=device))
    with sharded_context(mesh, case.inputs) as inputs:
        case.step(inputs, mesh.size())
        with pytest.raises(ValueError, match="shift_labels"):
            case.model(**{name: value for name, value in inputs.items() if name != "shift_labels"})
    case.check({name: mean_over_ranks(grad) for name, grad in gradients_of(case.model).items()})


def attention_that_drops_the_mask(device):
    """Whoever brings their own hook may drop the mask inside attention. Later tokens then see the padding."""
    mesh, inputs = mesh_of(device, cp=-1), batch_of("......xxXXXXXXXX", device=device)
    case = Case(device, inputs, exact_inputs={"input_ids": inputs["input_ids"]})
    with sharded_context(mesh, case.inputs) as inputs:
        ring = F.scaled_dot_product_attention
        with mock.patch.object(F, "scaled_dot_product_attention", lambda *qkv, **_: ring(*qkv, is_causal=True)):
            case.step(inputs, mesh.size())
    case.check({name: mean_over_ranks(grad) for name, grad in gradients_of(case.model).items()})


def _trainer_with_context_parallelism(device, *, own_loss):
    """accelerate offers this only on cards, so it is told that the CPUs are some. The rest is as users run it."""
    import accelerate
    from transformers import Trainer, TrainingArguments

    ring_on_cpu.install()
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], OMP_NUM_THREADS="1")
    inputs = batch_of(*NO_LABELS)
    case = Case(device, inputs)
    liger_kernels.unpatch(case.model)
    before = {name: parameter.detach().clone() for name, parameter in case.model.named_parameters()}
    rows = [{name: value[row] for name, value in inputs.items()} for row in range(2)]
    given = {}
    case.model.register_forward_pre_hook(lambda _, inputs, named: given.update(named), with_kwargs=True)

    def from_logits(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits.mT, given["shift_labels"], reduction="sum") / num_items_in_batch

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_liger_kernel=True,
            parallelism_config=accelerate.ParallelismConfig(cp_size=dist.get_world_size()),
            use_cpu=True,
            fsdp=True,
            max_steps=1,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0.0,
            save_strategy="no",
            per_device_train_batch_size=2,
        )
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        with recording() as launches:
            loss = from_logits if own_loss else None
            result = Trainer(case.model, arguments, train_dataset=rows, compute_loss_func=loss).train()
    assert {"norm_rope_kernel", "glu_kernel"} <= set(launches) and isinstance(case.model.lm_head.weight, DTensor)
    assert outcome(case.model, "fused_linear_cross_entropy") == "ran"
    assert "between ranks" in outcome(case.model, "skip_padding")
    assert_close(mean_over_ranks(torch.tensor(result.training_loss)), case.loss)
    steps = {name: before[name] - whole(parameter.detach()) for name, parameter in case.model.named_parameters()}
    assert_same_gradients(steps, gradients_of(case.exact))


def trainer_with_context_parallelism(device):
    _trainer_with_context_parallelism(device, own_loss=False)
    _trainer_with_context_parallelism(device, own_loss=True)


# Ranks whose tokens differ


def _unlike_ranks(device, kinds, name="qwen3", inner=(), **changes):
    """A row for each rank."""
    mesh = mesh_of(device, shard=-1)
    case = Case(device, batch_of(*kinds[: mesh.size()], device=device), name, **changes)
    with_fsdp2(checkpointed(case.model), mesh, inner)
    with pytest.MonkeyPatch.context() as patches:
        stand_ins.for_varlen_attention(patches)
        case.step(rows_of(case.inputs, mesh), mesh.size())
    if mesh.get_local_rank() == 0:
        assert outcome(case.model, "skip_padding") == "ran"
    case.check()
    return case


def unlike_ranks(device):
    """Beside a rank that skips its padding: one with only padding, one without labels, one without padding."""
    skips, padding, unlabelled, full = "xXX.....", "........", "xxxxx...", "xXXXXXXX"
    _unlike_ranks(device, (skips, padding, unlabelled, full), inner=("self_attn", "mlp.up_proj"))
    case = _unlike_ranks(device, (skips, unlabelled, full, padding), "qwen3_moe", ("mlp.experts",), **ROUTED)
    assert outcome(case.model, "routing") == "ran"


def packed_rows_on_one_rank(device):
    """Only that rank tries out the layers' code, and takes the variable-length kernel."""
    mesh = mesh_of(device, shard=-1)
    inputs = batch_of(*["xXXXxXXX"] * mesh.size(), device=device)
    del inputs["attention_mask"]
    inputs["position_ids"] = torch.arange(8, device=device).repeat(mesh.size(), 1)
    inputs["position_ids"][0] %= 4
    case = Case(device, inputs)
    with_fsdp2(case.model, mesh, inner=("self_attn", "mlp.up_proj"))
    with pytest.MonkeyPatch.context() as patches:
        varlen_calls = stand_ins.for_varlen_attention(patches)
        case.step(rows_of(case.inputs, mesh), mesh.size())
    assert bool(varlen_calls) == (mesh.get_local_rank() == 0)
    case.check()


CONFIG = LlamaConfig(hidden_size=8, intermediate_size=24, num_attention_heads=2)


def _tiled_mlp(device, make, prepare, call=lambda mlp, x: mlp(x), lengths=(1, 21, 0, 9)):
    """`prepare` shards it, and `call` takes this rank's plain tokens."""
    exact, mlp = LlamaMLP(CONFIG).to(device), make().to(device)
    mlp.load_state_dict(exact.state_dict())
    prepare(mlp)
    inputs = [torch.randn(2, length, 8, device=device) for length in lengths[: dist.get_world_size()]]
    wide = [x.double().requires_grad_() for x in inputs]
    want = [exact.double()(x) for x in wide]
    sum(y.square().sum() for y in want).backward()
    x = inputs[dist.get_rank()].requires_grad_()
    with recording() as launches, in_step():
        got = call(mlp, x)
        got.square().sum().backward()
    assert "glu_kernel" in launches or not x.numel()
    assert_close(got, want[dist.get_rank()])
    assert_close(x.grad, wide[dist.get_rank()].grad)
    assert_same_gradients(gradients_of(mlp), gradients_of(exact))


def tiled_mlps(device):
    """By default the ranks' lengths would give them different numbers of shards, each of which gathers the weights."""
    mesh, ours = mesh_of(device, shard=-1), functools.partial(nn.LigerTiledSwiGLUMLP, CONFIG)

    def each_projection(mlp):
        for unit in (*mlp.children(), mlp):
            if list(unit.parameters()):
                fully_shard(unit, mesh=mesh).set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)

    class Applying(nn.LigerSwiGLUMLP):
        def forward(self, x):
            return nn.apply_tiled_mlp(nn.LigerSwiGLUMLP.forward, self, x)

    def bound():
        mlp = LlamaMLP(CONFIG)
        mlp.forward = layers.LigerTiledSwiGLUMLP.forward.__get__(mlp)
        return mlp

    for make in (ours, bound, lambda: Applying(CONFIG)):
        _tiled_mlp(device, make, each_projection)


def tiled_mlps_with_sequence_parallelism(device):
    mesh, ours = mesh_of(device, tp=-1), functools.partial(nn.LigerTiledSwiGLUMLP, CONFIG, 3)
    lengths = (9,) * mesh.size()

    def on_dtensor(mlp, x):
        return mlp(DTensor.from_local(x, mesh, [Shard(1)])).to_local()

    def plan(**gathering):
        columns = {name: tp.ColwiseParallel(**gathering) for name in ("gate_proj", "up_proj")}
        return columns | {"down_proj": tp.RowwiseParallel(output_layouts=Shard(1))}

    _tiled_mlp(device, ours, lambda mlp: distribute_module(mlp, mesh), on_dtensor, lengths)
    _tiled_mlp(
        device, ours, lambda mlp: tp.parallelize_module(mlp, mesh, plan(input_layouts=Shard(1))), lengths=lengths
    )
    with pytest.raises(ValueError, match="a row for each"):  # gathered around it, and scattered inside
        tp.parallelize_module(ours().to(device), mesh, plan())(torch.randn(2, 6 * mesh.size(), 8, device=device))


if __name__ == "__main__":
    as_one_rank(globals())
