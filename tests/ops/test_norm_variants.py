import pytest
import torch
import torch.nn.functional as F

from liger_kernels.nn import norm_variants as liger
from liger_kernels.nn.relu_squared import LigerReLUSquared, LigerReLUSquaredFunction, liger_relu_squared
from liger_kernels.ops.affine_norm.op import liger_dyt, modulated_rms_norm
from liger_kernels.ops.group_norm.op import liger_group_norm
from liger_kernels.ops.poly_norm.op import liger_poly_norm

from ..oracle import DTYPES, LAYOUTS, check, gradients, randn, strided

EPS = 1e-6


def wide(x):
    return x if x is None or x.dtype == torch.float64 else x.float()


def rms(x, eps=EPS):
    return F.rms_norm(wide(x), x.shape[-1:], eps=eps)


def eager_modulated(x, weight, scale, shift=None, offset=0.0, eps=EPS):
    def spread(values):
        rows = values.reshape(-1, x.shape[-1])
        return rows.repeat_interleave(x.numel() // values.numel(), 0).view(x.shape)

    y = rms(x, eps).to(x.dtype) * (1 if weight is None else weight + offset) * (1 + spread(scale))
    return (y if shift is None else y + spread(shift)).to(x.dtype)


def eager_dyt(x, alpha, gamma=None, beta=None):
    return (torch.tanh(alpha * wide(x)) * (1 if gamma is None else gamma) + (0 if beta is None else beta)).to(x.dtype)


def eager_poly(x, weight, bias=None, eps=EPS):
    powers = torch.stack([rms(wide(x) ** p, eps) for p in (3, 2, 1)], -1)
    return ((powers * weight).sum(-1) + (0 if bias is None else bias)).to(x.dtype)


def eager_group(x, groups, weight=None, bias=None, eps=1e-5):
    weight = wide(x).new_ones(x.shape[1]) if weight is None else wide(weight)
    return F.group_norm(wide(x).contiguous(), groups, weight, wide(bias), eps).to(x.dtype)


def eager_relu_squared(x):
    return x.clamp(min=0) ** 2


def group_norm(x, groups, weight=None, bias=None):
    return liger_group_norm(x, weight, bias, x.shape[1], groups, 1e-5)


def two_groups(function):
    return lambda x, weight=None, bias=None: function(x, 2, weight, bias)


#: ours, eager, and the parameters' shapes for an x of (a, b, c)
OPS = {
    "per sample": (modulated_rms_norm, eager_modulated, lambda a, b, c: [(c,), (a, c), (a, c)]),
    "per token": (modulated_rms_norm, eager_modulated, lambda a, b, c: [(c,), (a, b, c), (a, b, c)]),
    "dyt": (liger_dyt, eager_dyt, lambda a, b, c: [(1,), (c,), (c,)]),
    "poly": (liger_poly_norm, eager_poly, lambda a, b, c: [(3,), ()]),
    "group": (two_groups(group_norm), two_groups(eager_group), lambda a, b, c: [(b,), (b,)]),
    "relu2": (liger_relu_squared, eager_relu_squared, lambda a, b, c: []),
}
each_op = pytest.mark.parametrize("name", OPS)


def make(name, shape, device, dtype=torch.float32, parameter_dtype=None):
    ours, eager, shapes = OPS[name]
    parameters = [randn(*s, dtype=parameter_dtype or dtype, device=device) for s in shapes(*shape)]
    return ours, eager, [randn(*shape, dtype=dtype, device=device), *parameters]


@each_op
@pytest.mark.parametrize(
    ("shape", "dtype"), [*(((2, 4, 199), d) for d in DTYPES), ((3, 20, 24), torch.float32), ((1, 2, 64), torch.float16)]
)
def test_shapes(device, tiling, name, shape, dtype):
    ours, eager, inputs = make(name, shape, device, dtype)
    (y,) = check(ours, eager, *inputs)
    with torch.no_grad():
        assert torch.equal(ours(*inputs), y)


@pytest.mark.slow
@each_op
@pytest.mark.parametrize(("width", "chip"), [(8192, None), (20001, None), (5120, "Ascend910B1")])
def test_wide_rows(device, target, name, width, chip):
    if chip:
        target(chip)
    ours, eager, inputs = make(name, (2, 2, width), device, torch.bfloat16)
    check(ours, eager, *inputs)


@pytest.mark.parametrize("name", ["per sample", "group"])
def test_more_samples_than_programs(device, target, name):
    target("Ascend910B1")
    ours, eager, inputs = make(name, (50, 2, 9), device)
    check(ours, eager, *inputs)


@pytest.mark.parametrize("name", list(OPS)[:-1])
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)]
)
def test_mixed_dtypes(device, name, dtype, parameter_dtype):
    ours, eager, inputs = make(name, (2, 4, 40), device, dtype, parameter_dtype)
    (y,) = check(ours, eager, *inputs)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(ours(*inputs), y)


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, name, layout):
    ours, eager, inputs = make(name, (2, 4, 50), device)
    inputs = [strided(t, layout) if t.dim() else t for t in inputs]
    (y,) = check(ours, eager, *inputs)
    dy = strided(torch.randn_like(y), layout).detach()
    torch.testing.assert_close(gradients([y], inputs, [dy]), gradients([y], inputs, [dy.contiguous()]))


@pytest.mark.parametrize("name", list(OPS)[:-1])
def test_partly_frozen(device, tiling, name):
    ours, eager, inputs = make(name, (2, 2, 150), device)
    for learning in inputs:
        check(ours, eager, *(t.detach().requires_grad_(t is learning) for t in inputs))


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        ("per sample", [1]),
        ("per sample", [1, 3]),
        ("per token", [1, 3]),
        ("dyt", [2]),
        ("dyt", [3]),
        ("poly", [2]),
        ("group", [1]),
        ("group", [1, 2]),
    ],
)
def test_absent_parameters(device, tiling, name, absent):
    ours, eager, inputs = make(name, (2, 2, 150), device)
    check(ours, eager, *(None if i in absent else t for i, t in enumerate(inputs)))


@each_op
@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
def test_empty(device, name, shape):
    ours, _, inputs = make(name, shape, device)
    y = ours(*inputs)
    assert y.shape == shape
    for gradient, leaf in zip(torch.autograd.grad(y.sum(), inputs), inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@each_op
def test_fp64_and_meta_take_the_formula(name):
    ours, eager, inputs = make(name, (2, 4, 9), "cpu", torch.float64)
    check(ours, eager, *inputs, kernels=False)
    y = ours(*(t.to("meta", torch.bfloat16) for t in inputs))
    assert (y.shape, y.dtype) == ((2, 4, 9), torch.bfloat16)


@pytest.mark.parametrize("name", list(OPS)[:-1])
@pytest.mark.parametrize(("size", "dtype"), [(3000, torch.float16), (1e-4, torch.float32)])
def test_large_and_small_inputs(device, name, size, dtype):
    ours, eager, (x, *parameters) = make(name, (2, 4, 64), device, dtype, torch.float32)
    check(ours, eager, (x.detach() * size).requires_grad_(), *parameters)


@each_op
def test_a_second_derivative_is_refused(device, name):
    ours, _, inputs = make(name, (2, 2, 8), device)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(ours(*inputs).sum(), inputs, create_graph=True)


@pytest.mark.slow
@each_op
def test_compiles_once_for_every_size(device, launches, name):
    torch.compiler.reset()
    ours = OPS[name][0]
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    fast = torch.compile(lambda *inputs: ours(*inputs), fullgraph=True, dynamic=True, backend=backend)
    for shape, stance in (((5, 4, 40), "default"), ((7, 6, 40), "fail_on_recompile")):
        inputs = make(name, shape, device)[2]
        launches.clear()
        with torch.compiler.set_stance(stance):
            y = fast(*inputs)
        got = y, torch.autograd.grad(y, inputs, y.detach().cos())
        assert launches
        torch.testing.assert_close(got, (y := ours(*inputs), torch.autograd.grad(y, inputs, y.detach().cos())))


@pytest.mark.parametrize("rows", [(), (1,), (2, 1), (4,), (2, 3), (12,)])
def test_a_row_of_a_modulation_serves_a_run_of_rows(device, tiling, rows):
    shapes = (2, 6, 24), (24,), (*rows, 24), (*rows, 24)
    check(modulated_rms_norm, eager_modulated, *(randn(*shape, device=device) for shape in shapes))


@pytest.mark.parametrize("rows", [(1, 3, 2), (2, 1, 2), (1, 3, 1), (2, 3, 1)])
def test_a_modulation_with_x_s_axes_broadcasts(device, rows):
    inputs = (randn(*shape, 8, device=device) for shape in ((2, 3, 2), rows, rows))
    check(lambda x, a, b: modulated_rms_norm(x, None, a, b), lambda x, a, b: rms(x) * (1 + a) + b, *inputs)


def test_a_modulation_cut_from_one_projection(device):
    def cut(function):
        return lambda x, both: function(x, None, *both[:, None].chunk(2, -1))

    check(cut(modulated_rms_norm), cut(eager_modulated), randn(3, 5, 24, device=device), randn(3, 48, device=device))


@pytest.mark.parametrize("mode", ["llama", "gemma"])
def test_a_casting_mode_says_where_to_round(device, mode):
    x, weight, scale, shift = make("per sample", (2, 8, 64), device, torch.bfloat16)[2]
    got = liger.liger_modulated_rms_norm(x, weight, scale, shift, 0.1, 1.0, mode)
    for name, y in (("llama", rms(x, 0.1).bfloat16()), ("gemma", rms(x, 0.1))):
        want = y * (1 + weight.float()) * (1 + scale[:, None].float()) + shift[:, None]
        assert ((got == want.bfloat16()).float().mean() > 0.99) == (name == mode)


def test_tanh_is_accurate_in_every_element(device):
    x = torch.logspace(-20, 3, 4000)
    x = torch.cat([x, -x, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    got = liger_dyt(x.to(device), torch.ones((), device=device), None, None)
    torch.testing.assert_close(got.cpu().double(), x.double().tanh(), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 12), 2), ((2, 3, 5), 3), ((1, 70, 3, 3), 1), ((2, 6, 2, 3, 5), 3), ((1, 10, 17, 19), 2)]
)
def test_group_shapes(device, tiling, shape, groups):
    weight, bias = randn(2, shape[1], device=device, grad=False)
    check(group_norm, eager_group, randn(*shape, device=device), groups, weight.requires_grad_(), bias.requires_grad_())


def test_a_long_group_is_shared_and_a_short_one_is_not(device, launches):
    for length, count in ((100_000, 2), (100, 1)):
        x = randn(1, 2, length, device=device)
        launches.clear()
        group_norm(x, 1)
        assert launches == ["group_norm_kernel"] * count
        check(group_norm, eager_group, x, 1, randn(2, device=device), randn(2, device=device))


@pytest.mark.parametrize("kind", ["large mean", "outlier first", "channels apart"])
def test_group_statistics_do_not_cancel(device, tiling, kind):
    x = randn(1, 4, 700, device=device, grad=False) + (10 if kind == "outlier first" else 1e4)
    if kind == "outlier first":
        x[:, ::2, 0] = 1e5
    elif kind == "channels apart":
        x[:, ::2] += 30
    check(group_norm, eager_group, x.requires_grad_(), 2, randn(4, device=device), randn(4, device=device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_constant_group_gives_the_bias(device, dtype):
    x, bias = torch.full((1, 2, 77), 1234.567, dtype=dtype, device=device), randn(2, dtype=dtype, device=device)
    assert torch.equal(group_norm(x, 1, None, bias), bias[:, None].expand_as(x))


def test_channels_last(device):
    x = randn(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert check(group_norm, eager_group, x, 2)[0].is_contiguous()


MODULES = {
    "modulated": (
        lambda: liger.LigerModulatedRMSNorm(8, 0.1, 1.0, "gemma", "zeros"),
        {"weight": torch.zeros(8)},
        lambda x, scale, shift, weight: eager_modulated(x, weight, scale, shift, 1.0, 0.1),
    ),
    "modulated, no weight": (
        lambda: liger.LigerModulatedRMSNorm(8, offset=1.0, elementwise_affine=False),
        {},
        lambda x, scale, shift: eager_modulated(x, None, scale, shift),
    ),
    "group": (
        lambda: liger.LigerGroupNorm(4, 2, 0.1),
        {"weight": torch.ones(4), "bias": torch.zeros(4)},
        lambda x, weight, bias: eager_group(x, 2, weight, bias, 0.1),
    ),
    "dyt": (
        lambda: liger.LigerDyT(8),
        {"alpha": torch.tensor([0.5]), "gamma": torch.ones(8), "beta": torch.zeros(8)},
        eager_dyt,
    ),
    "dyt, no beta": (
        lambda: liger.LigerDyT(8, False, 2),
        {"alpha": torch.tensor([2.0]), "gamma": torch.ones(8)},
        eager_dyt,
    ),
    "poly": (
        lambda: liger.LigerPolyNorm(0.1),
        {"weight": torch.full((3,), 1 / 3), "bias": torch.tensor(1.0)},
        lambda x, weight, bias: eager_poly(x, weight, bias, 0.1),
    ),
    "relu2": (LigerReLUSquared, {}, eager_relu_squared),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules(device, name):
    build, state, eager = MODULES[name]
    module = build()
    torch.testing.assert_close(dict(module.state_dict()), state)
    assert repr(module).startswith("Liger")
    module.to(device).load_state_dict({key: torch.randn_like(value) for key, value in state.items()})
    inputs = [randn(2, 4, 8, device=device), *(randn(2, 8, device=device) for _ in range(2 * ("modulated" in name)))]
    check(lambda *t: module(*t[: len(inputs)]), eager, *inputs, *module.parameters())


@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("per sample", liger.LigerModulatedRMSNormFunction, (EPS, 0.0, "llama", True)),
        ("group", liger.LigerGroupNormFunction, (4, 2, 1e-5)),
        ("dyt", liger.LigerDyTFunction, ()),
        ("poly", liger.LigerPolyNormFunction, (EPS, True)),
        ("relu2", LigerReLUSquaredFunction, ()),
    ],
)
def test_functions_take_liger_s_arguments(device, name, function, options):
    _, eager, inputs = make(name, (2, 4, 8), device)
    check(lambda *t: function.apply(*t, *options), eager, *inputs)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda x, v: modulated_rms_norm(x.long(), v, v)),
        ("weight", lambda x, v: modulated_rms_norm(x, v[:3], v)),
        ("scale", lambda x, v: modulated_rms_norm(x, v, None)),
        ("scale", lambda x, v: modulated_rms_norm(x, v, v[:4])),
        ("scale", lambda x, v: modulated_rms_norm(x, v, x[0, :3])),
        ("scale", lambda x, v: modulated_rms_norm(x, v, x[:0])),
        ("scale", lambda x, v: modulated_rms_norm(x, v, x[0])),  # runs of two rows, or one row for each position
        ("scale", lambda x, v: modulated_rms_norm(x, v, v.to("meta"))),
        ("shift", lambda x, v: modulated_rms_norm(x, v, x, v)),
        ("offset", lambda x, v: modulated_rms_norm(x, None, v, offset=1.0)),
        ("offset", lambda x, v: modulated_rms_norm(x, None, v, offset=v)),
        ("rounding", lambda x, v: modulated_rms_norm(x, v, v, rounding="none")),
        ("casting_mode", lambda x, v: liger.LigerModulatedRMSNorm(8, casting_mode="olmo")),
        ("alpha", lambda x, v: liger_dyt(x, 0.5, v, v)),
        ("alpha", lambda x, v: liger_dyt(x, None, v, v)),
        ("alpha", lambda x, v: liger_dyt(x, v, v, v)),
        ("gamma", lambda x, v: liger_dyt(x, v[0], v[:7], v)),
        ("beta", lambda x, v: liger_dyt(x, v[0], v, x)),
        ("W", lambda x, v: liger_poly_norm(x, v[:2], None)),
        ("W", lambda x, v: liger_poly_norm(x, None, None)),
        ("B", lambda x, v: liger_poly_norm(x, v[:3], v)),
        ("eps", lambda x, v: liger_poly_norm(x, v[:3], None, -1)),
        ("X", lambda x, v: liger_group_norm(v, v, v, 8, 1, EPS)),
        ("num_groups", lambda x, v: group_norm(x, 3)),
        ("num_groups", lambda x, v: group_norm(x, 0)),
        ("num_groups", lambda x, v: group_norm(x, 2.0)),
        ("num_groups", lambda x, v: liger.LigerGroupNorm(4, 3)),
        ("X", lambda x, v: liger.LigerGroupNorm(8, 2).to(x)(x)),
        ("affine_scaling_weight", lambda x, v: group_norm(x, 2, v)),
        ("affine_shifting_bias", lambda x, v: group_norm(x, 2, v[:4], v)),
        ("init_fn", lambda x, v: liger.LigerGroupNorm(4, 2, init_fn="twos")),
        ("x", lambda x, v: liger_relu_squared(x.long())),
    ],
)
def test_bad_input_is_named(device, name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(randn(2, 4, 8, device=device), randn(8, device=device))
