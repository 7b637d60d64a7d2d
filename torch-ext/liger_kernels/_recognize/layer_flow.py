"""The form of a transformer layer, read from its forward's source."""

import ast
from typing import NamedTuple

from .data_flow import part_call, returned_value, source_tree
from .probe import Function


class AttentionCall(NamedTuple):
    """How a layer calls its attention."""

    input_keyword: str | None  #: None if the input goes by position
    passed: tuple[tuple[str, str], ...]  #: the other keywords, each with the layer's parameter that it gets
    passes_rest: bool  #: whether it also gets the layer's `**kwargs`
    returns_pair: bool  #: of which the first is its output


class LayerParts(NamedTuple):
    """The parts' names in `h = x + after_attention(attention(norm(x), ...)); h + after_mlp(mlp(mlp_norm(h)))`."""

    norm: str
    attention: str
    after_attention: str | None
    mlp_norm: str
    mlp: str
    after_mlp: str | None


class PreNormLayer(NamedTuple):
    parts: LayerParts
    call: AttentionCall


def _parts_between(node: ast.expr, start: ast.expr) -> tuple[list[str], ast.expr]:
    """The parts that are applied one to another's result, innermost first, and what is left inside them."""
    names: list[str] = []
    while node is not start and (call := part_call(node)):
        names.insert(0, call.name)
        node = call.argument
    return names, node


class _FoundAttention(NamedTuple):
    name: str
    input: ast.expr
    call: AttentionCall


def _attention_call(node: ast.expr, signature: ast.arguments) -> _FoundAttention | None:
    """For a call that gets nothing but its input and the layer's own parameters."""
    returns_pair = False
    if isinstance(node, ast.Subscript) and ast.unparse(node.slice) == "0":
        node, returns_pair = node.value, True
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [hidden], keywords):
            keyword = None
        case ast.Call(ast.Attribute(ast.Name("self"), name), [], [ast.keyword(str(keyword), hidden), *keywords]):
            pass
        case _:
            return None
    passed = {each.arg: ast.unparse(each.value) for each in keywords if each.arg is not None}
    starred = [ast.unparse(each.value) for each in keywords if each.arg is None]
    _, _, *others = (parameter.arg for parameter in signature.args)  # after self and the hidden states
    if not set(others).issuperset(passed.values()) or starred not in ([], [signature.kwarg and signature.kwarg.arg]):
        return None
    call = AttentionCall(keyword, tuple(passed.items()), passes_rest=bool(starred), returns_pair=returns_pair)
    return _FoundAttention(name, hidden, call)


def pre_norm_layer(function: Function) -> PreNormLayer | None:
    """For a forward that is exactly a pre-norm transformer layer."""
    tree = source_tree(function)
    if tree is None or tree.args.vararg or tree.args.kwonlyargs or tree.args.posonlyargs:
        return None
    match returned_value(tree):
        case ast.BinOp(ast.BinOp(ast.Name() as x, ast.Add(), attended) as h, ast.Add(), fed):
            pass
        case _:
            return None
    after_attention, attention_result = _parts_between(attended, x)
    attention = _attention_call(attention_result, tree.args)
    if attention is None or x.id != tree.args.args[1].arg:
        return None
    before_attention, norm_input = _parts_between(attention.input, x)
    second_half, mlp_input = _parts_between(fed, h)
    n_calls = sum(isinstance(node, ast.Call) for statement in tree.body for node in ast.walk(statement))
    if norm_input is not x or mlp_input is not h or n_calls != 2 + len(after_attention) + len(second_half):
        return None
    match before_attention, after_attention, second_half:
        case [norm], ([] | [_]), [mlp_norm, mlp, *after_mlp] if len(after_mlp) < 2:
            parts = LayerParts(
                norm, attention.name, next(iter(after_attention), None), mlp_norm, mlp, next(iter(after_mlp), None)
            )
            return PreNormLayer(parts, attention.call)
    return None
