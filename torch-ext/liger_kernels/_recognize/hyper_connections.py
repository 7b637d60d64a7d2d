"""Which hyper-connection a class's forward is: the module that reads a layer's input from several residual streams."""

import ast
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.private import SOFTMAX_OPS, parameters_of, submodules_of
from ..ops.mhc_coefficients.reference import MhcOptions, MhcParameters, reference
from ..ops.mhc_pre import reference as weighted_sum
from .norms import EPS_NAMES
from .premises import verdict
from .probe import (
    OTHER_DTYPE,
    SCALES,
    Finding,
    Function,
    ModuleClass,
    OnlyKnownOps,
    UnknownForward,
    examine,
    home_of,
    is_close,
    noise,
    run_as_is,
    same,
    stand_in,
)
from .source import exact_tree, with_body
from .syntax import variables

#: The attributes that a forward is offered, by what they may be. Only its results say whether they are that.
_WEIGHT, _BIAS, _SCALE = ("fn", "hc_fn"), ("base", "hc_base"), ("scale", "hc_scale")
_STREAMS, _ITERATIONS, _EPS, _POST_MULT = (
    ("hc_mult",),
    ("hc_sinkhorn_iters",),
    ("hc_eps", "eps"),
    ("hc_post_magnitude",),
)
_AUTOCASTS = (("transformers.utils.generic", "maybe_autocast"), ("torch.amp.autocast_mode", "autocast"))
_FAINT = 2.0**-30
MATMULS = ("t", "transpose", "permute", "mm", "bmm")


class HyperFormula(NamedTuple):
    """It returns the first `groups - 1` of post and res, and then the layer's input. A string names an attribute."""

    groups: int
    weight: str
    bias: str
    scale: str
    eps: str  #: added to `pre`, and in Sinkhorn's iteration
    norm_eps: str  #: of its norm
    n_streams: str | None
    iterations: str | None
    post_mult: str | None  #: by default it is 2
    post_has_eps: bool

    def parameters(self, module: object) -> MhcParameters:
        return MhcParameters(getattr(module, self.weight), getattr(module, self.bias), getattr(module, self.scale))

    def options(self, module: object, norm: object) -> MhcOptions:
        eps = getattr(module, self.eps)
        return MhcOptions(
            groups=self.groups,
            iterations=max(1, getattr(module, self.iterations)) if self.iterations else 1,
            rms_eps=getattr(norm, self.norm_eps),
            pre_eps=eps,
            post_eps=eps if self.post_has_eps else 0.0,
            sinkhorn_eps=eps,
            post_mult=getattr(module, self.post_mult) if self.post_mult else 2.0,
        )


def is_candidate(module: nn.Module) -> bool:
    """Whether it has one part, which may be its norm, and parameters that a probe would offer."""
    if len(submodules_of(module)) != 1:
        return False
    own = {*parameters_of(module), *vars(module)}  # FSDP1 replaces parameters with plain attributes
    return all(own.intersection(names) for names in (_WEIGHT, _BIAS, _SCALE))


def _is_autocast(node: ast.expr, function: Function) -> bool:
    match node:
        case ast.Call(ast.Name(name)):
            return home_of(function.__globals__.get(name)) in _AUTOCASTS
        case ast.Call(ast.Attribute(ast.Name(owner), name)):
            return home_of(getattr(function.__globals__.get(owner), name, None)) in _AUTOCASTS
    return False


def _without_autocast(function: Function) -> Function:
    """The kernels compute in fp32 whatever autocast says, and the code that switches it branches."""
    tree = exact_tree(function)
    if tree is None:
        return function
    body: list[ast.stmt] = []
    settings: list[str] = []
    for statement in tree.body:
        match statement:
            case ast.With([ast.withitem(context, None)], inner) if _is_autocast(context, function):
                body += inner
                settings += variables(context)
            case _:
                body.append(statement)
    if not settings:
        return function
    unused = set(settings).difference(*map(variables, body))

    def only_sets_autocast(statement: ast.stmt) -> bool:
        calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        return isinstance(statement, ast.Assign) and not calls and set(map(ast.unparse, statement.targets)) <= unused

    return with_body(function, [statement for statement in body if not only_sets_autocast(statement)])


class _Parts(NamedTuple):
    cls: ModuleClass
    forward: Function
    norm_name: str
    norm_class: ModuleClass
    norm_forward: Function


class _Trial:
    """One run of the forward, with parameters for that many groups of logits."""

    def __init__(
        self,
        parts: _Parts,
        groups: int,
        *,
        n_streams: int,
        iterations: int,
        dtype: torch.dtype = torch.float32,
        scale: float = 1.0,
        is_faint: bool = False,
    ) -> None:
        """With `is_faint`, the coefficients that an eps is added to are as small as that eps, and both are tiny."""
        n_logits, width = MhcOptions(groups).count_logits(n_streams), 5
        self.groups, self.x = groups, noise(2, 4, n_streams, width, dtype=dtype, scale=scale)
        self.weight, self.small = noise(n_logits, n_streams * width, seed=1), noise(n_logits + groups, seed=2)
        self.read: set[str] = set()
        self.norm_read: set[str] = set()
        self.norm = stand_in(parts.norm_class, self.norm_read, **dict.fromkeys(EPS_NAMES, 0.7 / n_streams * scale**2))
        is_lowered = [is_faint and (each < 2 * n_streams or each % n_streams == 0) for each in range(n_logits)]
        offered = {
            _WEIGHT: self.weight / 4,
            _BIAS: self.small[:n_logits] + math.log(_FAINT) * self.small.new_tensor(is_lowered),
            _SCALE: self.small[n_logits:],
            _STREAMS: n_streams,
            _ITERATIONS: iterations,
            _EPS: 0.1 * n_streams * (_FAINT if is_faint else 1.0),  # large enough to show in the result
            _POST_MULT: 0.5 * n_streams,
            (parts.norm_name,): functools.partial(run_as_is, parts.norm_forward, self.norm),
        }
        attributes = {name: value for names, value in offered.items() for name in names}
        self.module = stand_in(parts.cls, self.read, **attributes)
        with OnlyKnownOps(also=(*MATMULS, *SOFTMAX_OPS)):
            got = run_as_is(parts.forward, self.module, self.x)
        is_right_kind = isinstance(got, Tensor) if groups == 1 else type(got) is tuple and len(got) == groups
        if not is_right_kind:
            raise ValueError("it returns something else")
        self.got: tuple[Tensor, ...] = (got,) if groups == 1 else got

    def formulas(self) -> Iterator[HyperFormula]:
        """Those that take what the forward has read."""

        def one_of(names: tuple[str, ...], read: set[str] = self.read) -> str | None:
            found = read.intersection(names)
            if len(found) > 1:
                raise UnknownForward(f"it reads both {' and '.join(sorted(found))}")
            return next(iter(found), None)

        weight, bias, scale, eps = map(one_of, (_WEIGHT, _BIAS, _SCALE, _EPS))
        norm_eps, optional = one_of(EPS_NAMES, self.norm_read), map(one_of, (_STREAMS, _ITERATIONS, _POST_MULT))
        if weight and bias and scale and eps and norm_eps:
            n_streams, iterations, post_mult = optional
            formula = HyperFormula(
                self.groups, weight, bias, scale, eps, norm_eps, n_streams, iterations, post_mult, False
            )
            yield from (formula, formula._replace(post_has_eps=True))

    def pairs(self, formula: HyperFormula) -> Iterator[tuple[Tensor, Tensor]]:
        """Each result, with the formula's."""
        pre, post, res = reference(self.x, formula.parameters(self.module), formula.options(self.module, self.norm))
        wanted = [each for each in (post, res, weighted_sum.reference(self.x, pre)) if each is not None]
        return zip(self.got, wanted, strict=True)

    def agrees(self, formula: HyperFormula) -> bool:
        return all(same(got, want, self.x, self.weight, self.small) for got, want in self.pairs(formula))

    def is_near(self, formula: HyperFormula) -> bool:
        """For a faint trial, whose large logits are rounded more coarsely."""
        return all(is_close(got, want, 1e-4) for got, want in self.pairs(formula))


def _probe(written: _Parts) -> HyperFormula | None:
    parts = written._replace(forward=_without_autocast(written.forward))
    for groups in (3, 2, 1):
        try:
            first = _Trial(parts, groups, n_streams=3, iterations=3)
        except (RuntimeError, ValueError):  # the parameters have the wrong shapes for it
            continue
        trials = [first, *(_Trial(parts, groups, n_streams=4, iterations=1, scale=scale) for scale in SCALES)]
        faint = _Trial(parts, groups, n_streams=3, iterations=2, is_faint=True)
        agreeing = (each for each in first.formulas() if all(trial.agrees(each) for trial in trials))
        formula = next(filter(faint.is_near, agreeing), None)
        narrow = _Trial(parts, groups, n_streams=2, iterations=1, dtype=torch.bfloat16)
        if formula and [each.dtype for each in narrow.got] != [torch.float32] * (groups - 1) + [torch.bfloat16]:
            raise UnknownForward(OTHER_DTYPE)
        return formula
    return None


@verdict
def examine_hyper_connection(cls: ModuleClass, norm_name: str, norm_class: ModuleClass) -> Finding[HyperFormula]:
    """Together with its norm, which in some models returns the normalised streams and in others only the factor."""
    return examine(_probe, _Parts(cls, cls.forward, norm_name, norm_class, norm_class.forward))
