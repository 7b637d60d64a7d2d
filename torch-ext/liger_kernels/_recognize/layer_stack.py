"""Whether a backbone's forward only passes the hidden states from layer to layer, and its masks only to those."""

import ast
import re
from collections import Counter
from typing import NamedTuple

from .probe import Function, codes_in
from .source import NO_SOURCE, exact_tree
from .syntax import names_in, own_attribute, parents_in

_MASK_MAKER = re.compile(r"create_\w*mask")
#: All that a forward calls to number its tokens from 0 on.
_NUMBERING = {"arange", "get_seq_length", "unsqueeze", "view", "expand"}


class LayerStack(NamedTuple):
    """The names in `for layer in self.layers: h = layer(h, ...)`, which is followed by `h = self.norm(h)`."""

    layers: str
    norm: str
    mask_makers: tuple[str, ...]  #: among the globals of the model's file
    counts_positions: bool  #: whether the `position_ids` that it makes by itself simply count up
    n_results: int | None  #: of a layer that returns a tuple, of which only the first is used
    #: The methods that the loop may call as `h = self.method(h, ...)`.
    interludes: tuple[str, ...]
    #: Those that it may call as `h, a, b = self.method(h, a, b, ...)`, each with the number of its results.
    filters: tuple[tuple[str, int], ...]


class _Link(NamedTuple):
    """The statements that take the hidden states through one layer."""

    call: ast.Call
    n_statements: int = 1
    n_results: int | None = None
    #: The other names in them that hold what the layer returns, with how often each occurs.
    detours: tuple[tuple[str, int], ...] = ()


class _MethodCall(NamedTuple):
    name: str
    call: ast.Call
    n_results: int | None  #: None for one that returns just the hidden states


class _Loop(NamedTuple):
    layers: str
    norm: str
    link: _Link
    methods: list[_MethodCall]

    def hides_no_use(self, tree: ast.FunctionDef) -> bool:
        """Whether the names that we stand in for, or put something else into, occur nowhere else."""
        uses, own = Counter(names_in(tree)), (self.layers, self.norm, *(method.name for method in self.methods))
        return all(uses[name] == 1 for name in own) and all(uses[name] == count for name, count in self.link.detours)


def _iterated(node: ast.expr) -> str | None:
    """The name in `self.name`, perhaps sliced and enumerated."""
    match node:
        case ast.Call(ast.Name("enumerate"), [inner], []) | ast.Subscript(inner, ast.Slice()):
            return _iterated(inner)
    return own_attribute(node)


def _takes_first(call: ast.Call, hidden: str) -> bool:
    """Whether the hidden states are its first argument, and in no other."""
    return bool(call.args) and ast.unparse(call.args[0]) == hidden and names_in(call).count(hidden) == 1


def _link(statements: list[ast.stmt], hidden: str) -> _Link | None:
    """If they begin with `hidden = f(...)`, perhaps through another name or as the first of a tuple."""
    match statements:
        case [ast.Assign([ast.Name(result)], ast.Call() as call), *_] if result == hidden:
            return _Link(call)
        case [ast.Assign([ast.Tuple([ast.Name(result), ast.Name(unused)])], ast.Call() as call), *_]:
            return _Link(call, n_results=2, detours=((unused, 1),)) if result == hidden else None
        case [ast.Assign([ast.Name(result)], ast.Call() as call), ast.Assign([ast.Name(kept)], given), *_]:
            forms = {result: None, f"{result}[0]": 1}
            if kept == hidden and ast.unparse(given) in forms:
                return _Link(call, n_statements=2, n_results=forms[ast.unparse(given)], detours=((result, 2),))
    return None


def _method_call(statement: ast.stmt, hidden: str) -> _MethodCall | None:
    """For an interlude or a filter, under a condition that the hidden states have no part in."""
    match statement:
        case ast.If(test, [ast.Assign([target], ast.Call(ast.Attribute(ast.Name("self"), name)) as call)], []):
            results = [ast.unparse(each) for each in (target.elts if isinstance(target, ast.Tuple) else [target])]
            given = [ast.unparse(each) for each in call.args[: len(results)]]
            if hidden not in names_in(test) and _takes_first(call, hidden) and results == given:
                return _MethodCall(name, call, len(results) if isinstance(target, ast.Tuple) else None)
    return None


def _chain(body: list[ast.stmt], hidden: str, layer_names: list[str]) -> tuple[_Link, list[_MethodCall]] | None:
    """For a loop's body with one layer's call, and beside it only methods' calls and assignments to other names."""
    links, methods, rest = [], [], body
    while rest:
        link = _link(rest, hidden)
        if link and _takes_first(link.call, hidden) and ast.unparse(link.call.func) in layer_names:
            links.append(link)
            rest = rest[link.n_statements :]
            continue
        statement, *rest = rest
        if method := _method_call(statement, hidden):
            methods.append(method)
        elif links or not isinstance(statement, ast.Assign) or hidden in names_in(statement):
            return None
    return (links[0], methods) if len(links) == 1 else None


def _loop(loop: ast.stmt, after: ast.stmt) -> _Loop | None:
    match loop, after:
        case (
            ast.For(target, source, body, []),
            ast.Assign([ast.Name(hidden)], ast.Call(ast.Attribute(ast.Name("self"), norm), [ast.Name(normed)], [])),
        ) if normed == hidden:
            layers, chain = _iterated(source), _chain(body, hidden, names_in(target))
            return _Loop(layers, norm, *chain) if layers and chain else None
    return None


def _user(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    """The expression whose parent uses a mask, once that has been made, chosen, and put into or taken from a dict."""
    match parent := parents[node]:
        case ast.Subscript(value=inner, ctx=ast.Store()) if inner is node:
            return parent
        case ast.Call(func=inner) | ast.Subscript(value=inner) | ast.Attribute(inner, "get") if inner is node:
            return _user(parent, parents)
        case ast.Lambda(body=inner) | ast.DictComp(value=inner) if inner is node:
            return _user(parent, parents)
        case ast.IfExp(test=test) if test is not node:
            return _user(parent, parents)
        case ast.Dict():
            return _user(parent, parents)
    return node


def _masks_go_only_to(loop: _Loop, tree: ast.FunctionDef, makers: tuple[str, ...]) -> bool:
    parents = parents_in(tree)
    loads = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    allowed = [*loop.link.call.args, *(keyword.value for keyword in loop.link.call.keywords if keyword.arg)]
    allowed += [each for method in loop.methods for each in method.call.args[: method.n_results or 0]]
    after_line = dict.fromkeys(makers, 0)  # for each name that holds a mask or a maker, from where on it does
    for load in sorted(loads, key=lambda node: node.lineno):
        if load.lineno <= after_line.get(load.id, load.lineno):
            continue
        match parents[user := _user(load, parents)]:
            case ast.Assign([ast.Name(name) | ast.Subscript(ast.Name(name))]) as assignment:
                after_line.setdefault(name, assignment.end_lineno or assignment.lineno)
            case _ if user not in allowed:
                return False
    return True


def _counts_positions(tree: ast.FunctionDef) -> bool:
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    values = [each.value for each in assignments if ast.unparse(each.targets[0]).endswith("position_ids")]
    calls = [node for value in values for node in ast.walk(value) if isinstance(node, ast.Call)]
    return all(isinstance(call.func, ast.Attribute) and call.func.attr in _NUMBERING for call in calls)


def layer_stack(function: Function) -> LayerStack | str | None:
    """None for a forward that makes no causal mask, and a reason for a decoder's that is not known."""
    codes = codes_in(function.__code__) if hasattr(function, "__code__") else ()
    makers = tuple(filter(_MASK_MAKER.fullmatch, dict.fromkeys(name for code in codes for name in code.co_names)))
    if not any("causal" in name for name in makers):
        return "its attention selects or compresses its keys" if "create_compression_mask" in makers else None
    tree = exact_tree(function)
    if tree is None:
        return NO_SOURCE
    loop = next(filter(None, map(_loop, tree.body, tree.body[1:])), None)
    if loop is None or not loop.hides_no_use(tree):
        return "its forward does more than pass the hidden states from layer to layer"
    is_method = any(isinstance(node, ast.Attribute) and node.attr in makers for node in ast.walk(tree))
    if is_method or not _masks_go_only_to(loop, tree, makers):
        return "its forward does more with a mask than give it to the layers"
    interludes = tuple(method.name for method in loop.methods if method.n_results is None)
    filters = tuple((method.name, method.n_results) for method in loop.methods if method.n_results is not None)
    return LayerStack(loop.layers, loop.norm, makers, _counts_positions(tree), loop.link.n_results, interludes, filters)
