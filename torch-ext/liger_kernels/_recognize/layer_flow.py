"""Which of a layer's steps can be done as one.

A fusion stands for steps that follow each other directly, so nothing changes its order. A value that it hides has no
use outside those steps.
"""

import ast
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from .syntax import own_attribute, variables

#: torch's LayerNorm may have a bias, which the nodes with matmuls and `NormSum` do not take.
Role = Literal["norm", "torch's LayerNorm", "mlp", "activation", "other"]
_ANY_NORM: tuple[Role, ...] = "norm", "torch's LayerNorm"


class Part(NamedTuple):
    """What the caller knows of one of the layer's submodules."""

    role: Role
    input_name: str | None = None  #: of its forward's first parameter, if that is known


class NormProjections(NamedTuple):
    """A norm whose result goes to attention, or to another part that mixes tokens. It gives (residual, that input)."""

    norm: str
    mixer: str


class NormOfResidual(NamedTuple):
    """A norm whose input has a later use. It gives (residual, normed)."""

    norm: str


class SumNorm(NamedTuple):
    """`norm(a + b)`. It gives (sum, normed)."""

    norm: str


class NormMlp(NamedTuple):
    """y = `mlp(norm(s))`, where s is the input or the sum of two."""

    norm: str
    mlp: str
    of_sum: bool
    gives: Literal["y", "y, s", "s + y"]
    ends_layer: bool = False  #: whether the layer does nothing more than return that


class MlpBesideMixer(NamedTuple):
    """An MLP that shares its input with the `NormProjections` before it. It gives (y, residual)."""

    norm: str
    mlp: str


class NormSum(NamedTuple):
    """`residual + norm(x)`, which may then be multiplied in place by an attribute of the layer."""

    norm: str
    factor: str | None


class ScaledSum(NamedTuple):
    """`residual + x * factor`, for an attribute of the layer."""

    factor: str


class GatedProduct(NamedTuple):
    """`activation(gate) * up`"""

    activation: str


Fusion = NormProjections | NormOfResidual | SumNorm | NormMlp | MlpBesideMixer | NormSum | ScaledSum | GatedProduct


class FusedStep(NamedTuple):
    fusion: Fusion
    inputs: tuple[str | None, ...]  #: the values' names
    outputs: tuple[str, ...]
    replaced: Sequence[ast.stmt]


class _Applied(NamedTuple):
    """`result = self.part(argument)`"""

    result: str
    part: str
    argument: str


class _Pair(NamedTuple):
    """`result = left + right`, or their product."""

    result: str
    left: str
    right: str

    def beside(self, operand: str) -> str | None:
        return self.right if self.left == operand else self.left if self.right == operand else None


_UNUSED = "unused#"


class _Flow:
    """Its methods look at the steps from a position on, and give None where those are something else."""

    def __init__(self, steps: Sequence[ast.stmt], parts: Mapping[str, Part]) -> None:
        self.steps, self.parts = steps, parts
        self.uses = Counter(name for step in steps for name in variables(step))
        #: By position: the steps that an earlier fusion has planned.
        self.planned: dict[int, FusedStep] = {}

    def step(self, at: int) -> ast.stmt | None:
        return self.steps[at] if 0 <= at < len(self.steps) else None

    def is_used_from(self, at: int, name: str) -> bool:
        return any(name in variables(step) for step in self.steps[at:])

    def applied(self, at: int, *roles: Role) -> _Applied | None:
        match self.step(at):
            case ast.Assign([ast.Name(result)], ast.Call(called, [ast.Name(argument)], [])):
                name = own_attribute(called)
                if name is not None and name in self.parts and self.parts[name].role in roles:
                    return _Applied(result, name, argument)
        return None

    def pair(self, at: int, operator: type[ast.operator] = ast.Add) -> _Pair | None:
        match self.step(at):
            case ast.Assign([ast.Name(result)], ast.BinOp(ast.Name(left), found, ast.Name(right))):
                return _Pair(result, left, right) if isinstance(found, operator) else None
        return None

    def only_use(self, at: int, name: str, operator: type[ast.operator] = ast.Add) -> _Pair | None:
        """The pair with that value on its left, if that is all that happens to it."""
        pair = self.pair(at, operator)
        other = pair.beside(name) if pair and self.uses[name] == 1 else None
        return _Pair(pair.result, name, other) if pair and other else None

    def mixer(self, at: int, name: str) -> str | None:
        """A part that gets the value as its first parameter, and other arguments too."""
        match self.step(at):
            case ast.Assign(_, ast.Call(called, positional, keywords)) if len(positional) + len(keywords) > 1:
                part_name = own_attribute(called)
                if part_name is None or part_name not in self.parts:
                    return None
                input_name = self.parts[part_name].input_name
                by_name = [each.value for each in keywords if each.arg and input_name in (each.arg, None)]
                first = next(iter(positional or by_name), None)
                return part_name if isinstance(first, ast.Name) and first.id == name else None
        return None

    def residual(self, at: int, x: str) -> str | None:
        """For the norm of x at that position: x, or what x is a cast of, if a later step uses that."""
        names = [x]
        match self.step(at - 1):
            case ast.Assign([ast.Name(result)], ast.Call(ast.Attribute(ast.Name(uncast), "to"))) if result == x:
                names.append(uncast)
        return next((name for name in names if self.is_used_from(at + 1, name)), None)

    def fused(
        self, fusion: Fusion, at: int, n_steps: int, inputs: tuple[str | None, ...], outputs: tuple[str, ...]
    ) -> FusedStep:
        return FusedStep(fusion, inputs, outputs, self.steps[at : at + n_steps])

    def norm_mlp(self, at: int) -> FusedStep | None:
        total = self.pair(at)
        norm_at = at + bool(total)
        norm, mlp = self.applied(norm_at, "norm"), self.applied(norm_at + 1, "mlp")
        if not (norm and mlp and mlp.argument == norm.result and self.uses[norm.result] == 1):
            return None
        s, end = norm.argument, norm_at + 2
        if total and total.result != s:
            return None
        inputs = (total.right, total.left) if total else (s, None)
        fusion = NormMlp(norm.part, mlp.part, of_sum=bool(total), gives="y")
        last = self.only_use(end, mlp.result)
        if last and last.right == s and not self.is_used_from(end + 1, s):
            after = self.step(end + 1)
            ends_layer = isinstance(after, ast.Return) and variables(after) == [last.result]
            fusion = fusion._replace(gives="s + y", ends_layer=ends_layer)
            return self.fused(fusion, at, end + 1 - at, inputs, (last.result,))
        if self.is_used_from(end, s):
            return self.fused(fusion._replace(gives="y, s"), at, end - at, inputs, (mlp.result, s))
        return None if total else self.fused(fusion, at, 2, inputs, (mlp.result,))

    def sum_norm(self, at: int) -> FusedStep | None:
        total, norm = self.pair(at), self.applied(at + 1, *_ANY_NORM)
        if not (total and norm and norm.argument == total.result and self.is_used_from(at + 2, total.result)):
            return None
        return self.fused(SumNorm(norm.part), at, 2, (total.right, total.left), (total.result, norm.result))

    def norm_sum(self, at: int) -> FusedStep | None:
        norm = self.applied(at, "norm")
        total = norm and self.only_use(at + 1, norm.result)
        if not (norm and total):
            return None
        inputs = norm.argument, total.right
        match self.step(at + 2), self.step(at + 3):
            case ast.Assign([ast.Name(alias)], ast.Name(source)), ast.AugAssign(ast.Name(changed), ast.Mult(), value):
                factor = own_attribute(value)
                if factor and source == total.result and changed == alias and self.uses[source] == 1:
                    return self.fused(NormSum(norm.part, factor), at, 4, inputs, (alias,))
        return self.fused(NormSum(norm.part, None), at, 2, inputs, (total.result,))

    def norm_projections(self, at: int) -> FusedStep | None:
        norm = self.applied(at, "norm")
        mixer = norm and self.mixer(at + 1, norm.result)
        if not (norm and mixer):
            return None
        x, hidden, mlp = norm.argument, norm.result, self.applied(at + 2, "mlp")
        has_mlp_beside = mlp and mlp.argument == hidden and x not in variables(self.steps[at + 1])
        if mlp and has_mlp_beside and self.uses[hidden] == 2 and self.is_used_from(at + 3, x):
            beside = MlpBesideMixer(norm.part, mlp.part)
            self.planned[at + 2] = self.fused(beside, at + 2, 1, (x, hidden), (mlp.result, x))
        elif self.uses[hidden] > 1:
            return None
        residual = self.residual(at, x)
        return self.fused(NormProjections(norm.part, mixer), at, 1, (x, residual), (residual or _UNUSED, hidden))

    def norm_of_residual(self, at: int) -> FusedStep | None:
        norm = self.applied(at, *_ANY_NORM)
        residual = norm and self.residual(at, norm.argument)
        if not (norm and residual):
            return None
        return self.fused(NormOfResidual(norm.part), at, 1, (norm.argument, residual), (residual, norm.result))

    def scaled_sum(self, at: int) -> FusedStep | None:
        match self.step(at):
            case ast.Assign([ast.Name(scaled)], ast.BinOp(ast.Name(x), ast.Mult(), value)):
                factor, total = own_attribute(value), self.only_use(at + 1, scaled)
                if factor and total:
                    return self.fused(ScaledSum(factor), at, 2, (x, total.right), (total.result,))
        return None

    def gated_product(self, at: int) -> FusedStep | None:
        activation = self.applied(at, "activation")
        product = activation and self.only_use(at + 1, activation.result, ast.Mult)
        if not (activation and product):
            return None
        return self.fused(GatedProduct(activation.part), at, 2, (activation.argument, product.right), (product.result,))


#: Where two would fit, the first saves more.
_FORMS = (
    *(_Flow.norm_mlp, _Flow.sum_norm, _Flow.norm_sum, _Flow.norm_projections, _Flow.norm_of_residual),
    *(_Flow.scaled_sum, _Flow.gated_product),
)


def with_fusions(steps: Sequence[ast.stmt], parts: Mapping[str, Part]) -> list[ast.stmt | FusedStep]:
    flow, at = _Flow(steps, parts), 0
    result: list[ast.stmt | FusedStep] = []
    while at < len(steps):
        fused = flow.planned.get(at) or next(filter(None, (form(flow, at) for form in _FORMS)), None)
        result.append(fused or steps[at])
        at += len(fused.replaced) if fused else 1
    return result
