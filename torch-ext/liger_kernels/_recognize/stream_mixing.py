"""The statements in which a layer's forward mixes its residual streams, and adds a result to each.

The source says only which variables may play which part. What an expression computes is found by running it.
"""

import ast
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.mhc_post.reference import reference
from .hyper_connections import MATMULS
from .premises import verdict
from .probe import SCALES, Function, OnlyKnownOps, examine, noise, run_as_is, same
from .steps import followed_source
from .syntax import own_attribute, place_of, variables

BF16, FP32 = torch.bfloat16, torch.float32


class Operands(NamedTuple):
    """The variables of a mixing."""

    streams: str
    output: str
    post: str
    res: str | None
    dtype: str | None


class Mixing(NamedTuple):
    place: tuple[int, int]  #: of the expression: its line and its column
    operands: Operands
    rows_are_sources: bool  #: whether `res[..., i, j]` goes from stream i to stream j, and not from j to i
    promotes: bool  #: whether a wider output widens the result
    #: The expression, as a function of (streams, output, post, res, dtype).
    as_written: Function


def _as_function(expression: ast.expr, operands: Operands, source: Function) -> Function:
    names = [name or f"_unused_{position}" for position, name in enumerate(operands)]
    tree = ast.parse(f"lambda {', '.join(names)}: {ast.unparse(expression)}", mode="eval")
    ast.increment_lineno(tree, expression.lineno - 1)
    return eval(compile(tree, source.__code__.co_filename, "eval"), source.__globals__)


class _Trial:
    """One run of an expression."""

    def __init__(
        self, function: Function, n_streams: int, dtype: torch.dtype, output_dtype: torch.dtype, scale: float = 1.0
    ) -> None:
        values = functools.partial(noise, scale=scale)
        self.streams, self.output = values(2, 5, n_streams, 6, dtype=dtype), values(2, 5, 6, dtype=output_dtype, seed=1)
        self.post, self.res = values(2, 5, n_streams, seed=2), values(2, 5, n_streams, n_streams, seed=3)
        with OnlyKnownOps(also=MATMULS):
            self.got: Tensor = run_as_is(function, self.streams, self.output, self.post, self.res, dtype)

    def agrees(self, *, has_res: bool, rows_are_sources: bool) -> bool:
        mixing = None if not has_res else self.res if rows_are_sources else self.res.mT
        want = reference(self.streams, self.output, self.post, mixing, FP32)
        return same(self.got, want, self.streams, self.output, self.post, self.res)


def _probe(expression: ast.expr, operands: Operands, source: Function) -> Mixing | None:
    function = _as_function(expression, operands, source)
    trials = [_Trial(function, n_streams, FP32, FP32, scale) for n_streams in (3, 4) for scale in SCALES]
    narrow, with_wide_output = (_Trial(function, 2, BF16, dtype).got.dtype for dtype in (BF16, FP32))
    if narrow != BF16 or with_wide_output not in (BF16, FP32) or trials[0].got.dtype != FP32:
        return None
    for rows_are_sources in (True, False):
        if all(trial.agrees(has_res=operands.res is not None, rows_are_sources=rows_are_sources) for trial in trials):
            return Mixing(place_of(expression), operands, rows_are_sources, with_wide_output == FP32, function)
    return None


def _possible_operands(expression: ast.expr, tree: ast.FunctionDef, source: Function) -> Iterator[Operands]:
    """The coefficients are among several results of a part, and a dtype is some tensor's."""
    unpacked: set[str] = set()
    dtypes: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Tuple([*coefficients, _])], ast.Call(called, [_], [])) if own_attribute(called):
                unpacked.update(map(ast.unparse, coefficients))
            case ast.Assign([ast.Name(name)], ast.Attribute(_, "dtype")):
                dtypes.add(name)
    used = set(variables(expression)).intersection(source.__code__.co_varnames)
    weights, dtype, others = sorted(used & unpacked), sorted(used & dtypes), sorted(used - unpacked - dtypes)
    if "self" in used or len(weights) not in (1, 2) or len(dtype) > 1 or len(others) != 2:
        return
    for (streams, output), (post, *res) in itertools.product(*map(itertools.permutations, (others, weights))):
        yield Operands(streams, output, post, next(iter(res), None), next(iter(dtype), None))


@verdict
def mixings_in(source: Function) -> tuple[Mixing, ...]:
    """Each is the whole value of an assignment or of a return."""
    tree = followed_source(source)
    if tree is None:
        return ()
    found: list[Mixing] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.Return)) and node.value is not None:
            tried = (examine(_probe, node.value, each, source) for each in _possible_operands(node.value, tree, source))
            found += itertools.islice((finding.formula for finding in tried if finding.formula), 1)
    return tuple(found)
