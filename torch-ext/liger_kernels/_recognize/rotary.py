"""Which RoPE a function is."""

import ast
import functools
import inspect
import itertools
from collections.abc import Sequence
from types import FunctionType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.rope.op import promoted
from ..ops.rope.reference import Pair, RopeOptions, reference
from .premises import verdict
from .probe import (
    OTHER_DTYPE,
    SCALES,
    Function,
    ModuleClass,
    UnknownForward,
    examine,
    noise,
    once_for_each_class,
    original_function,
    run,
    same,
    stand_in,
)
from .source import exact_tree, with_body
from .syntax import binds

BF16, FP32 = torch.bfloat16, torch.float32
#: Whose dtype the results take: that of `x * cos`, each its own, or both q's.
DtypeRule = Literal["promoted", "own", "q"]


class TableFormula(NamedTuple):
    """`function(q, k, cos, sin)`, perhaps with an `unsqueeze_dim`. The defaults are Llama's."""

    first_halves: bool = False  #: whether it reads only the first half of each table
    per_pair: bool = False
    interleaved: bool = False
    reverse: bool = False
    partial: bool = False  #: whether it lets the channels beyond the tables pass
    dtypes: DtypeRule = "promoted"
    default_axis: int = 1
    trailing: bool = False  #: whether the channels that pass are the first
    regroups: bool = False

    def tables(self, cos: Tensor, sin: Tensor) -> Pair:
        return (cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]) if self.first_halves else (cos, sin)

    def options(
        self, q_dtype: torch.dtype, k_dtype: torch.dtype, size: int, tables: Pair, axis: int | None
    ) -> RopeOptions:
        """For heads of that size, and the result of `tables`."""
        cos, sin = tables
        if self.dtypes == "promoted":
            q_dtype, k_dtype = promoted(q_dtype, cos, sin), promoted(k_dtype, cos, sin)
        elif self.dtypes == "q":
            k_dtype = q_dtype
        rotary_dim = cos.shape[-1] * (1 + self.per_pair) if self.partial else size
        head_axis = self.default_axis if axis is None else axis
        return self.with_sizes(q_dtype, k_dtype, head_axis, rotary_dim)

    def with_sizes(self, q_dtype: torch.dtype, k_dtype: torch.dtype, head_axis: int, rotary_dim: int) -> RopeOptions:
        return RopeOptions(
            q_dtype,
            k_dtype,
            head_axis,
            rotary_dim,
            self.per_pair,
            self.interleaved,
            self.reverse,
            trailing=self.trailing,
            regroups=self.regroups,
        )


class OneTensorFormula(NamedTuple):
    """Gemma 4's and DeepSeek V4's `function(x, cos, sin)`, perhaps with an `unsqueeze_dim`."""

    rotation: TableFormula
    parameters: tuple[str, ...]  #: the names of those three


class SectionFormula(NamedTuple):
    """Qwen2-VL's `function(q, k, cos, sin, mrope_section)`."""

    head_axis: int = 1


class ComplexFormula(NamedTuple):
    """Llama 4's and DeepSeek V2's `function(q, k, frequencies)`."""

    heads_first: bool


RotaryFormula = TableFormula | OneTensorFormula | SectionFormula | ComplexFormula


class _Shape(NamedTuple):
    head_axis: int
    batch: tuple[int, ...]
    size: int = 12
    rotary_dim: int = 12
    scale: float = 1.0


class _TableTrial:
    """One run of a function that takes tables. `leading` is its arguments before q."""

    def __init__(
        self,
        function: Function,
        leading: Sequence[object],
        shape: _Shape,
        formula: TableFormula,
        dtypes: Sequence[torch.dtype] = (FP32, FP32, FP32),
    ) -> None:
        q_dtype, k_dtype, table_dtype = dtypes
        width = shape.rotary_dim // 2 if formula.per_pair and not formula.first_halves else shape.rotary_dim
        values = functools.partial(noise, scale=shape.scale)
        self.q = values(*shape.batch, 5, 4, shape.size, dtype=q_dtype).transpose(-2, shape.head_axis)
        self.k = values(*shape.batch, 5, 3, shape.size, dtype=k_dtype, seed=1).transpose(-2, shape.head_axis)
        self.cos, self.sin = (values(*shape.batch, 5, width, dtype=table_dtype, seed=seed) for seed in (2, 3))
        named = {"unsqueeze_dim": shape.head_axis} if "unsqueeze_dim" in inspect.signature(function).parameters else {}
        self.got: Pair = run(function, *leading, self.q, self.k, self.cos, self.sin, **named)


def _agrees_on_tables(function: Function, leading: Sequence[object], shape: _Shape, formula: TableFormula) -> bool:
    try:
        trial = _TableTrial(function, leading, shape, formula)
    except RuntimeError:  # a table of another width
        return False
    cos, sin = formula.tables(trial.cos, trial.sin)
    options = formula.with_sizes(FP32, FP32, shape.head_axis, shape.rotary_dim)
    pairs = zip(trial.got, reference(trial.q, trial.k, cos, sin, options), (trial.q, trial.k), strict=True)
    return all(same(got, want, x, trial.cos, trial.sin) for got, want, x in pairs)


#: The dtypes of q, k and the tables in three trials, and those of the results by each rule.
_MIXES = ((BF16, BF16, FP32), (BF16, FP32, BF16), (FP32, BF16, BF16))
_DTYPE_RULES: dict[tuple[torch.dtype, ...], DtypeRule] = {
    (FP32, FP32, BF16, FP32, FP32, BF16): "promoted",
    (BF16, BF16, BF16, FP32, FP32, BF16): "own",
    (BF16, BF16, BF16, BF16, FP32, FP32): "q",
}


def _probe_tables(function: Function, *leading: object) -> TableFormula | None:
    axis_parameter = inspect.signature(function).parameters.get("unsqueeze_dim")
    if axis_parameter:
        first, second = _Shape(head_axis=1, batch=(2,)), _Shape(head_axis=2, batch=(2,), size=32, rotary_dim=32)
    else:
        first, second = _Shape(head_axis=-2, batch=(2,)), _Shape(head_axis=-2, batch=(), size=32, rotary_dim=32)
    agrees = functools.partial(_agrees_on_tables, function, leading)
    candidates = (
        TableFormula(
            first_halves=first_halves, per_pair=per_pair, interleaved=interleaved, reverse=reverse, regroups=regroups
        )
        for regroups, first_halves, per_pair, interleaved, reverse in itertools.product((False, True), repeat=5)
        if (per_pair or not first_halves) and (interleaved or not regroups)
    )
    formula = next((each for each in candidates if agrees(first, each) and agrees(second, each)), None)
    if formula is None or not all(agrees(first._replace(scale=scale), formula) for scale in SCALES):
        return None
    results = [y for mix in _MIXES for y in _TableTrial(function, leading, first, formula, mix).got]
    rule = _DTYPE_RULES.get(tuple(y.dtype for y in results))
    if rule is None:
        raise UnknownForward(OTHER_DTYPE)
    axis = -2 if axis_parameter is None else axis_parameter.default
    wider = first._replace(size=20, rotary_dim=8)
    leading_turn, trailing_turn = agrees(wider, formula), agrees(wider, formula._replace(trailing=True))
    return formula._replace(
        partial=leading_turn or trailing_turn,
        trailing=trailing_turn,
        dtypes=rule,
        default_axis=axis if isinstance(axis, int) else 1,
    )


def _probe_class(cls: ModuleClass) -> TableFormula | None:
    function = original_function(cls)
    return _probe_tables(function) if function else _probe_tables(cls.forward, stand_in(cls))


examine_rotary = once_for_each_class(_probe_class)


def _agrees(
    function: Function,
    arguments: Sequence[object],
    tables: tuple[Tensor, Tensor | None],
    options: RopeOptions,
    *,
    from_bf16: torch.dtype,
    scale: float,
) -> bool:
    """Whether `function(q, k, *arguments)` is the reference with these tables, and gives that dtype for bf16."""
    q, k = (noise(2, 5, heads, 12, seed=heads, scale=scale).transpose(2, options.head_axis) for heads in (4, 3))
    try:
        got, narrow = run(function, q, k, *arguments), run(function, q.to(BF16), k.to(BF16), *arguments)
    except RuntimeError:  # other shapes
        return False
    pairs = zip(got, reference(q, k, *tables, options), (q, k), strict=True)
    return all(same(a, b, x) for a, b, x in pairs) and all(y.dtype == from_bf16 for y in narrow)


def _probe_sections(function: Function) -> SectionFormula | None:
    options = RopeOptions(FP32, FP32, head_axis=1, rotary_dim=12, time_pairs=1, height_pairs=2)

    def agrees(scale: float) -> bool:
        cos, sin = (noise(3, 2, 5, 12, seed=seed, scale=scale) for seed in (1, 2))
        return _agrees(function, (cos, sin, [1, 2, 3]), (cos, sin), options, from_bf16=FP32, scale=scale)

    return SectionFormula() if all(map(agrees, SCALES)) else None


def _probe_complex(function: Function) -> ComplexFormula | None:
    def agrees(head_axis: int, table_axes: tuple[int, int], scale: float) -> bool:
        table = noise(*table_axes, 6, 2, scale=scale)
        options = RopeOptions(FP32, FP32, head_axis, rotary_dim=12, per_pair=True, interleaved=True)
        tables = table.view(-1, 5, 12), None
        return _agrees(function, [torch.view_as_complex(table)], tables, options, from_bf16=BF16, scale=scale)

    for head_axis, table_axes in ((2, (2, 5)), (1, (2, 5)), (2, (5, 1))):
        if all(agrees(head_axis, table_axes, scale) for scale in SCALES):
            return ComplexFormula(heads_first=head_axis == 1)
    return None


def _probe_one_tensor(function: Function) -> OneTensorFormula | None:
    @functools.wraps(function)  # whose signature has the default axis
    def on_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **named: int) -> Pair:
        return function(q, cos, sin, **named), function(k, cos, sin, **named)

    signature = inspect.signature(function)
    rotation = _probe_tables(on_both)
    return None if rotation is None else OneTensorFormula(rotation, tuple(signature.parameters)[:3])


def _probe_function(function: Function) -> RotaryFormula | None:
    names = list(inspect.signature(function).parameters)
    if names[4:5] == ["mrope_section"]:
        return _probe_sections(function)
    return _probe_complex(function) if len(names) == 3 else _probe_tables(function)


def _where_k_is_given(function: Function) -> Function:
    """Some functions turn q alone if k is None. This is their code for the other calls, which has no branch."""
    tree = exact_tree(function)
    if tree is None or len(tree.args.args) < 2 or not any(isinstance(each, ast.If) for each in tree.body):
        return function
    k, body = tree.args.args[1].arg, list[ast.stmt]()
    for statement in tree.body:
        is_rebound = any(binds(each, k) for each in body)
        arms = [statement]
        if isinstance(statement, ast.If) and not is_rebound:
            by_test = {f"{k} is not None": statement.body, f"{k} is None": statement.orelse}
            arms = by_test.get(ast.unparse(statement.test), arms)
        body += arms
    return with_body(function, body)


@verdict
def rotary_formula(function: object) -> RotaryFormula | None:
    """For whatever a model's code calls as its rotary function."""
    if isinstance(function, nn.Module):  # a hook of the kernels package
        function = original_function(type(function))
    if not isinstance(function, FunctionType):
        return None
    of_pair = examine(_probe_function, _where_k_is_given(function)).formula
    return of_pair or examine(_probe_one_tensor, function).formula
