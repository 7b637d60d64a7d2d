"""Which values in attention's forward may be put off, so that one kernel computes them together with their use.

Such a value is pending. Whatever may be pending is settled before any use that does not expect it, so a variable may
hold it in one branch and a tensor in another. It only has to be sure that nothing changes while a value waits.
"""

import ast
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .syntax import names_in, nodes_in, parents_in, part_call

_CHANGES_MODE_OR_ORDER = (ast.With, ast.For, ast.While, ast.Lambda, ast.GeneratorExp)


class Gate(NamedTuple):
    """`x * sigmoid(gate)`"""

    x: ast.expr
    gate: ast.expr
    gate_is_first: bool


class Split(NamedTuple):
    """Of the last axis, in two."""

    whole: ast.expr
    sizes: ast.expr


class Callees(NamedTuple):
    """What has been found out about the functions that the forward calls."""

    rotaries: Mapping[str, int]  #: by name, how many tensors each turns
    take_norms: Collection[str]  #: the rotaries that have a kernel with the heads' norms
    key_methods: Collection[str]  #: those that make latent attention's keys and values


@dataclass(eq=False)
class AttentionFlow:
    """Nodes of the forward's tree. Those up to `tail_turns` give pending values."""

    head_norms: dict[ast.AST, str] = field(default_factory=dict)  #: calls of parts that go on to a rotary function
    latent_norms: set[ast.AST] = field(default_factory=set)  #: calls of parts that go on to a linear layer
    gates: dict[ast.AST, Gate] = field(default_factory=dict)
    reshapes: set[ast.AST] = field(default_factory=set)  #: of a gate
    splits: dict[ast.AST, Split] = field(default_factory=dict)  #: of q, into the channels that stay and those that turn
    tail_turns: set[ast.AST] = field(default_factory=set)  #: rotations of the latter
    joins: set[ast.AST] = field(default_factory=set)  #: of the two
    key_calls: set[ast.AST] = field(default_factory=set)
    cuts: set[ast.AST] = field(default_factory=set)  #: calls of `tensor_split` at one index
    concatenations: set[ast.AST] = field(default_factory=set)  #: of a list, after which nothing is changed in place
    settled: set[ast.AST] = field(default_factory=set)  #: where a value that may be pending is wanted as a tensor


def _viewed(node: ast.AST, methods: Collection[str] = ("transpose", "view")) -> ast.expr | None:
    """x for `x.transpose(1, 2)` or `x.view(...)`, which every pending value has too."""
    match node:
        case ast.Call(ast.Attribute(x, "transpose"), [ast.Constant(1), ast.Constant(2)], []) if "transpose" in methods:
            return x
        case ast.Call(ast.Attribute(x, "view"), _, []) if "view" in methods:
            return x
    return None


def _on_last_axis(node: ast.AST) -> tuple[str, list[ast.expr]] | None:
    """The name and the other arguments of `torch.name(..., dim=-1)`, or of such a method with its tensor first."""
    match node:
        case ast.Call(ast.Attribute(owner, name), arguments, [ast.keyword("dim", axis)]) if ast.unparse(axis) == "-1":
            return name, arguments if ast.unparse(owner) == "torch" else [owner, *arguments]
    return None


def _sigmoid_of(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), "sigmoid"), [x], []) if not isinstance(x, ast.Starred):
            return x
        case ast.Call(ast.Attribute(x, "sigmoid"), [], []):
            return x
    return None


def _gate(node: ast.AST) -> Gate | None:
    match node:
        case ast.BinOp(left, ast.Mult(), right) if gate := _sigmoid_of(right):
            return Gate(left, gate, gate_is_first=False)
        case ast.BinOp(left, ast.Mult(), right) if gate := _sigmoid_of(left):
            return Gate(right, gate, gate_is_first=True)
    return None


def _may_change_tensors(node: ast.AST, parameters: Collection[str]) -> bool:
    match node:
        case ast.Assign([ast.Subscript(ast.Name(name))], ast.Tuple()) if name in parameters:
            return False  # an entry of the caller's dictionary
        case ast.Assign(targets):
            parts = (part for target in targets for part in ast.walk(target))
            return any(isinstance(part, (ast.Subscript, ast.Attribute)) for part in parts)
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)) if name.endswith("_") or name == "set_grad_enabled":
            return True
        case ast.keyword("out" | "inplace") | ast.AugAssign():
            return True
    return isinstance(node, _CHANGES_MODE_OR_ORDER)


def _last_line(node: ast.AST) -> int:
    return vars(node)["end_lineno"]


class _Reader:
    def __init__(self, tree: ast.FunctionDef, callees: Callees) -> None:
        self.callees, self.flow = callees, AttentionFlow()
        self.nodes = nodes_in(tree.body)
        self.parents = parents_in(tree)
        self.input = tree.args.args[1].arg
        parameters = [argument.arg for argument in tree.args.args]
        self.hazards = [node for node in self.nodes if _may_change_tensors(node, parameters)]
        self.assignments = [node for node in self.nodes if isinstance(node, ast.Assign) and len(node.targets) == 1]
        self.expected: set[ast.AST] = set()  #: arguments that may be pending
        self.variables: set[str] = set()  #: those that may hold a pending value

    def origins(self, node: ast.expr, through: Collection[str]) -> Iterator[ast.expr]:
        """The expressions that this may be the value of, or a view of it by one of those methods."""
        if viewed := _viewed(node, through):
            yield from self.origins(viewed, through)
        elif isinstance(node, ast.Name):
            for statement in self.earlier_assignments(node):
                if isinstance(statement.targets[0], ast.Name):
                    yield from self.origins(statement.value, through)
        else:
            yield node

    def earlier_assignments(self, use: ast.Name) -> Iterator[ast.Assign]:
        """To that variable, back to the last one that is in no branch of its own."""
        around: list[ast.AST] = [use]
        while around[-1] in self.parents:
            around.append(self.parents[around[-1]])
        for statement in sorted(self.assignments, key=lambda each: -each.lineno):
            if _last_line(statement) < use.lineno and use.id in names_in(statement.targets[0]):
                yield statement
                if self.parents[statement] in around:
                    return

    def holders(self, values: Collection[ast.AST], names: Collection[str] = ()) -> set[str]:
        """The variables that these values, and those of the named variables, may come to."""
        found = set(names)
        for statement in self.assignments:
            (target,) = statement.targets
            if isinstance(target, ast.Name) and self.is_one_of(statement.value, values, found):
                found.add(target.id)
        return found if found == set(names) else self.holders(values, found)

    def is_one_of(self, node: ast.AST, values: Collection[ast.AST], names: Collection[str]) -> bool:
        if isinstance(node, ast.Name):
            return node.id in names and isinstance(node.ctx, ast.Load)
        viewed = _viewed(node)
        return node in values or (viewed is not None and self.is_one_of(viewed, values, names))

    def may_wait(self, value: ast.expr, names: Collection[str] = ()) -> bool:
        """Whether nothing can change a tensor from there to the value's last use. If so, it is put off from now on."""
        holders = self.holders([value], names)
        mentions = (node.lineno for node in self.nodes if isinstance(node, ast.Name) and node.id in holders)
        statement: ast.AST = value
        while not isinstance(statement, ast.stmt):
            statement = self.parents[statement]
        first, last = statement.lineno, max([_last_line(statement), *mentions])
        if any(vars(node)["lineno"] <= last and _last_line(node) >= first for node in self.hazards):
            return False
        self.variables |= holders
        return True

    def norms_before(self, node: ast.expr, through: Collection[str]) -> dict[ast.AST, str]:
        """Calls of parts that may be norms. Whether they are is seen when they are called."""
        calls = {origin: call for origin in self.origins(node, through) if (call := part_call(origin))}
        return {
            origin: call.name
            for origin, call in calls.items()
            if ast.unparse(call.argument) != self.input and self.may_wait(origin)
        }

    def read_rotations(self, *, with_norms: bool) -> None:
        for node in self.nodes:
            match node:
                case ast.Call(ast.Name(name), arguments) if with_norms and name in self.callees.take_norms:
                    heads = arguments[: self.callees.rotaries[name]]
                    norms = [self.norms_before(argument, ["transpose"]) for argument in heads]
                    if all(norms):
                        self.expected.update(heads)
                        self.flow.head_norms.update(item for each in norms for item in each.items())

    def read_linear_layers(self) -> None:
        for node in self.nodes:
            if call := part_call(node):
                self.expected.add(call.argument)
                if part_call(call.argument):
                    self.flow.latent_norms.update(self.norms_before(call.argument, []))
            match node:
                case ast.Call(ast.Attribute(ast.Name("self"), name), [latent, shared], []):
                    if name in self.callees.key_methods and ast.Starred not in (type(latent), type(shared)):
                        self.flow.key_calls.add(node)
                        self.expected.add(latent)
                        self.flow.latent_norms.update(self.norms_before(latent, ["view"]))

    def read_gates(self) -> None:
        for node in self.nodes:
            if isinstance(node, ast.BinOp) and (found := _gate(node)) and self.may_wait(node):
                self.flow.gates[node] = found
        for gate in self.flow.gates.values():
            self.expected.add(gate.gate)
            for origin in self.origins(gate.gate, []):
                match origin:
                    case ast.Call(ast.Attribute(ast.Name(name), "reshape"), _, []) if name != "torch":
                        if self.may_wait(origin):
                            self.flow.reshapes.add(origin)

    def read_split_queries(self) -> None:
        """`stay, turn = split(q)`, then `turn, k = rotary(turn, k, ...)`, then `cat((stay, turn))`."""
        for statement in self.assignments:
            match statement.targets[0], _on_last_axis(statement.value):
                case ast.Tuple([ast.Name(stay), ast.Name(turn)]), ("split", [whole, ast.List([_, _]) as sizes]):
                    turns, joins = list(self.turns_of(turn)), list(self.joins_of(stay, turn))
                    if turns and joins and self.may_wait(statement.value, (stay, turn)):
                        self.flow.splits[statement.value] = Split(whole, sizes)
                        self.flow.tail_turns.update(turns)
                        self.flow.joins.update(join for join, _ in joins)
                        self.expected.update(call.args[0] for call in turns)
                        self.expected.update(piece for _, pieces in joins for piece in pieces)

    def turns_of(self, variable: str) -> Iterator[ast.Call]:
        for statement in self.assignments:
            match statement:
                case ast.Assign(
                    [ast.Tuple([ast.Name(result), _])], ast.Call(ast.Name(name), [ast.Name(q), *_]) as call
                ):
                    if q == result == variable and self.callees.rotaries.get(name) == 2:
                        yield call

    def joins_of(self, first: str, second: str) -> Iterator[tuple[ast.AST, list[ast.expr]]]:
        for node in self.nodes:
            match _on_last_axis(node):
                case "cat", [ast.Tuple(pieces) | ast.List(pieces)] if list(map(ast.unparse, pieces)) == [first, second]:
                    yield node, pieces

    def read_chunks(self) -> None:
        """Linear attention cuts its tokens in two and joins the results. In training the second part is empty."""
        for node in self.nodes:
            match node:
                case ast.Call(ast.Attribute(ast.Name("torch"), name), arguments, [ast.keyword("dim")]):
                    match name, arguments:
                        case "tensor_split", [ast.Name(), ast.List([ast.Name()])]:
                            self.flow.cuts.add(node)
                        case "cat", [ast.Name()] if all(_last_line(each) < node.lineno for each in self.hazards):
                            self.flow.concatenations.add(node)

    def settle_the_rest(self) -> None:
        flow = self.flow
        pending = {*flow.head_norms, *flow.latent_norms, *flow.gates, *flow.reshapes}
        variables = self.holders(pending, self.variables)
        assigned = {each.value for each in self.assignments if isinstance(each.targets[0], ast.Name)}
        viewed = set(map(_viewed, self.nodes))
        may_be_pending = {node for node in self.nodes if self.is_one_of(node, pending, variables)}
        flow.settled = may_be_pending - self.expected - assigned - viewed


def is_editable(tree: ast.FunctionDef, namespace: Mapping[str, object]) -> bool:
    """Whether `self` and `torch` mean the usual everywhere, and no code can see the variables by their names."""
    parameters = [argument.arg for argument in tree.args.args]
    if len(parameters) < 2 or parameters[0] != "self" or tree.args.posonlyargs or "torch" in parameters:
        return False
    for node in nodes_in(tree.body):
        match node:
            case ast.Name("locals" | "vars" | "eval" | "exec") | ast.Name("self" | "torch", ast.Store() | ast.Del()):
                return False
            case ast.Name("torch") if namespace.get("torch") is not torch:
                return False
            case ast.arg("self" | "torch") | ast.FunctionDef() | ast.ClassDef() | ast.Global() | ast.Nonlocal():
                return False
    return True


def attention_flow(tree: ast.FunctionDef, callees: Callees, *, head_norms: bool, others: bool) -> AttentionFlow:
    """The keywords say which kinds of value to put off."""
    reader = _Reader(tree, callees)
    reader.read_rotations(with_norms=head_norms)
    if others:
        reader.read_linear_layers()
        reader.read_gates()
        reader.read_split_queries()
        reader.read_chunks()
    reader.settle_the_rest()
    return reader.flow
