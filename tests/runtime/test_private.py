"""Each private name of torch and Triton does what `_runtime/private.py` says, and no other file has one."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import liger_kernels
from benchmarks.traffic import group_of_one
from liger_kernels._runtime import private
from liger_kernels._runtime.language import INTERPRETED

PACKAGE = Path(liger_kernels.__file__).parent


def private_uses(source):
    """Attributes and strings that are private names of torch or Triton, and imports from private modules."""
    owners = torch, torch.Tensor, nn.Module(), nn.modules.module, forward_ad, torch.overrides, torch.ops.aten
    owners += (importlib.import_module("triton.runtime.interpreter"),)
    names = {name for owner in owners for name in dir(owner) if name.startswith("_") and not name.endswith("__")}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if name in names:
                yield name
            case ast.ImportFrom(module=str(path), level=0) | ast.alias(name=path) if "._" in path:
                yield path


def test_no_other_file_uses_one():
    found = {str(file.relative_to(PACKAGE)): set(private_uses(file.read_text())) for file in PACKAGE.rglob("*.py")}
    assert {"_C", "_modules", "_forward_hooks", "torch.utils._pytree"} <= found.pop("_runtime/private.py")
    assert {file: names for file, names in found.items() if names} == {}


def test_each_has_a_test():
    imported = "import_module", "NamedTuple"
    names = [name for name in vars(private) if name.isupper() and not name.startswith("_")]
    names += [name for name, value in vars(private).items() if inspect.isfunction(value) and name not in imported]
    source = Path(__file__).read_text()
    assert [name for name in names if f"private.{name}" not in source] == []


def test_forward_mode():
    with forward_ad.dual_level():
        assert private.in_forward_mode() and private.is_traced_or_dual()
    assert not private.in_forward_mode()


class Doubled(torch.autograd.Function):
    """Its backward notes whether the graph is retained."""

    retained = None

    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, dy):
        Doubled.retained = private.retains_graph()
        return 2 * dy


@pytest.mark.parametrize("retain", [False, True])
def test_a_function_is_applied_and_knows_if_its_graph_stays(retain):
    x = torch.ones((), requires_grad=True)
    private.apply_directly(Doubled, [x]).backward(retain_graph=retain)
    assert (x.grad, Doubled.retained) == (2, retain)
    assert torch.func.grad(lambda x: private.apply_directly(Doubled, [x]))(torch.ones(())) == 2


def test_both_forwards_of_a_checkpoint_have_its_frame():
    seen, x = [], torch.ones(1, requires_grad=True)

    def noted(x):
        seen.append((private.checkpoint_frame(), private.in_backward(), private.has_saved_tensor_hooks()))
        return x.sin()

    first, second = (checkpoint(noted, x, use_reentrant=False) for _ in range(2))
    first.backward(), second.backward(), noted(x)
    (one, *_), (other, *_), *_ = seen
    assert one is not other and None not in (one, other)
    assert seen == [
        (one, False, True),
        (other, False, True),
        (one, True, True),
        (other, True, True),
        (None, False, False),
    ]


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective"])
def test_both_forwards_know_that_they_are_in_a_checkpoint(kind):
    seen, x = [], torch.ones(1, requires_grad=True)

    def noted(x):
        seen.append((private.in_checkpoint(), private.in_selective_checkpoint()))
        return x.sin()

    selects = {"context_fn": lambda: create_selective_checkpoint_contexts([])} if kind == "selective" else {}
    checkpoint(noted, x, use_reentrant=kind == "reentrant", **selects).backward()
    for outside in torch.enable_grad(), torch.no_grad(), torch.inference_mode(), FlopCounterMode(display=False):
        with outside:
            noted(x)
    assert seen == [(True, kind == "selective")] * 2 + [(False, False)] * 4


def test_a_reentrant_checkpoint_names_its_function():
    seen = []

    def noted(x):
        seen.append(private.reentrant_checkpoint_function())
        return x.sin()

    for reentrant in True, False:
        checkpoint(noted, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [None, noted, None, None]


def test_copying_with_casts():
    targets = [torch.empty(2, dtype=torch.bfloat16), torch.empty(3, dtype=torch.int32)]
    private.copy_all(targets, [torch.full((2,), 0.5), torch.arange(3)])
    assert [each.tolist() for each in targets] == [[0.5, 0.5], [0, 1, 2]]


@pytest.mark.parametrize("window", [None, 4])
def test_flash_attention_has_the_arguments_that_we_give(window):
    """tests/patching/test_padding.py has its values, on a GPU."""
    q, k = (torch.empty(9, heads, 16, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    bounds = torch.empty(3, dtype=torch.int32, device="meta")
    assert (
        private.flash_attention(q, k, k, bounds, 8, scale=None, dropout=0.0, window=window, causal=True).shape
        == q.shape
    )
    assert private.is_builtin_attention(F.scaled_dot_product_attention) and not private.is_builtin_attention(F.linear)


def test_what_a_dispatch_mode_sees():
    seen = []

    class Watch(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = torch.ones(2, 3)
    with Watch():
        x.double(), x.T.reshape(-1), x.softmax(0), x.log_softmax(0)
        assert private.has_dispatch_modes()
    assert not private.has_dispatch_modes()
    assert private.TO_COPY in seen
    assert {op.overloadpacket.__name__ for op in seen if op.__name__.startswith("_")} <= {
        *private.SMOOTH_OPS,
        *private.SOFTMAX_OPS,
    }


def test_a_tensor_without_data():
    class Ones(torch.Tensor):
        __torch_function__ = private.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            result = op(*private.tree_map_only(cls, lambda x: torch.ones(x.shape), args))
            return private.return_and_correct_aliasing(op, args, {}, args[0]) if op.__name__ == "t_.default" else result

    x = private.tensor_without_data(Ones, (2, 3), torch.float32, torch.device("cpu"))
    assert type(x.sum()) is torch.Tensor and x.sum() == 6
    assert x.t_().shape == (3, 2)


def test_versions_and_views():
    x = torch.ones(4)
    before = private.version_of(x)
    assert private.version_of(x.add_(1)) > before
    assert private.is_view(x[1:]) and not private.is_view(x)


def test_tensors_that_are_not_plain_memory():
    x, seen = torch.ones(2, requires_grad=True), []
    assert private.async_tensor_type() is AsyncCollectiveTensor
    assert private.has_memory(x) and not private.has_memory(x.to_sparse())
    assert not private.has_memory(*torch.autograd.grad(x.sgn(), x, x))
    x.register_hook(lambda grad: seen.append(private.is_batched(grad)))
    for is_batched in False, True:
        torch.autograd.grad(x.sum(), x, torch.ones([3] * is_batched), is_grads_batched=is_batched)
    assert seen == [False, True]


def test_what_is_to_be_saved():
    seen, x = [], torch.ones(2, requires_grad=True)

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(len(private.to_be_saved(ctx)))
            ctx.save_for_backward(x, None)
            seen.append(len(private.to_be_saved(ctx)))
            return -x

    Saving.apply(x)
    assert seen == [0, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers():
    seen, x = [], torch.ones(2)

    def noted(x):
        seen.append(private.active_tracer())
        assert private.is_traced_or_dual() == (seen[-1] is not None)
        assert private.in_transform() == (seen[-1] == "a transform of torch.func")
        return x.sum()

    make_fx(noted)(x), make_fx(noted, pre_dispatch=True)(x), torch.jit.trace(noted, x, check_trace=False)
    torch.func.grad(noted)(x)
    for mode in FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False), torch.device("cpu"):
        with mode:
            noted(x)
    assert seen == ["make_fx", "make_fx", "torch.jit.trace", "a transform of torch.func", "FakeTensorMode", None, None]


def test_an_assertion():
    private.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="not fine"):
        private.assert_on_device(torch.tensor(False), "not fine")


def test_softmax_backward():
    x, dy = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    y = x.softmax(0)
    torch.testing.assert_close(private.softmax_backward(dy, y, 0), torch.autograd.grad(y, x, dy)[0])


def test_function_modes_and_linear():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert private.torch_function_modes() == [mode]
    assert private.torch_function_modes() == []
    assert private.is_builtin_linear(F.linear) and not private.is_builtin_linear(torch.mm)


def test_a_module_s_tables():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    assert private.submodules_of(model) == {"0": model[0]}
    assert private.parameters_of(model[0]) == {"weight": model[0].weight, "bias": None}


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks(kind):
    module = nn.Identity()
    assert not (private.has_hooks(module) or private.hooks_of(module) or private.has_global_hooks())
    assert private.is_bare(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert not private.is_bare(module)
    assert private.has_hooks(module) and private.hooks_of(module) == [print]
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert private.has_global_hooks() and not private.is_bare(nn.Identity())


def test_a_replica():
    module = nn.Identity()
    assert private.is_replica(module._replicate_for_data_parallel()) and not private.is_replica(module)


def test_compiled_modules():
    module = nn.Identity()
    assert not (private.is_compiled_in_place(module) or private.is_compiled_wrapper(module))
    assert private.is_compiled_wrapper(torch.compile(module))
    module.compile()
    assert private.is_compiled_in_place(module) and not private.is_bare(module)


@pytest.mark.gpu
def test_the_current_device_and_stream(device):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.cuda_device_getter()() == device.index
        assert private.cuda_stream_getter()(device.index) == stream.cuda_stream


@pytest.mark.skipif(INTERPRETED or not hasattr(torch, "npu"), reason="needs an NPU")
def test_the_current_npu_and_stream(device):
    """tests/ascend/test_short_cut.py compares them with triton-ascend's driver, on a stand-in."""
    with torch.npu.stream(stream := torch.npu.Stream()):
        assert private.npu_device_getter()() == device.index
        assert private.npu_stream_getter()(device.index) == stream.npu_stream


@pytest.mark.skipif(not INTERPRETED, reason="for Triton's interpreter")
def test_the_interpreter_calls_what_is_wrapped(monkeypatch):
    interpreter, calls = importlib.import_module("triton.runtime.interpreter"), set()
    for name, wrap in ("_patch_lang", private.wrap_language_patch), ("_patch_lang_tensor", private.wrap_tensor_patch):
        monkeypatch.setattr(interpreter, name, getattr(interpreter, name))  # to be put back
        wrap(lambda plain, name=name: lambda *arguments: calls.add(name) or plain(*arguments))
    liger_kernels.rms_norm(torch.ones(1, 4))
    assert calls == {"_patch_lang", "_patch_lang_tensor"}


def test_collectives_by_a_group_s_name():
    with group_of_one(torch.device("cpu")) as group:
        values, name = torch.arange(3.0), group.group_name
        assert torch.equal(private.all_gather(values, 1, name), values)
        assert private.all_reduce(values, name).data_ptr() == values.data_ptr()


@pytest.mark.slow
def test_the_settings_of_a_column_wise_layer():
    from torch.distributed.tensor import Replicate, Shard, init_device_mesh, parallel

    with group_of_one(torch.device("cpu")):
        mesh = init_device_mesh("cpu", (1,))

        def found(style):
            hooks = private.hooks_of(parallel.parallelize_module(nn.Linear(2, 2), mesh, style))
            return private.colwise_hooks([inspect.getclosurevars(hook).nonlocals for hook in hooks])

        style = parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
        assert found(style) == (mesh, Shard(1), Replicate(), True)
        assert found(parallel.RowwiseParallel()) is None
