"""The places where a vision-language model has the host read the device again and again."""

import ast
import inspect

from .premises import is_as_shipped
from .probe import Function, ModuleClass, module_of_code
from .source import attributes, exact_tree
from .syntax import gives_self_away, names_in

#: The parameter in which a tower's attention gets the bounds of its images or windows.
BOUNDS = "cu_seqlens"
#: The method with which a model puts an image's features among the tokens' embeddings.
SCATTER = "masked_scatter"
#: transformers' function that gives each patch its place in its image.
GRID_POSITIONS = "get_vision_position_ids"
_WITH_FLASH = "is_flash_attention_requested(self.config)"
_LENGTHS = f"lengths = {BOUNDS}[1:] - {BOUNDS}[:-1]"
_SPLITS = (
    "splits = [torch.split(tensor, lengths.tolist(), dim=2) for tensor in (query_states, key_states, value_states)]"
)
_CONCATENATION = "attn_output = torch.cat(attn_outputs, dim=1)"


def _keywords_for_each(statement: ast.stmt) -> list[ast.keyword] | None:
    """Those of the attention function, if the statement does nothing but call it on each split."""
    match statement:
        case ast.Assign(value=ast.ListComp(ast.Subscript(ast.Call(keywords=keywords)))):
            passed = ", ".join(map(ast.unparse, keywords))
            expected = f"attn_outputs = [attention_interface(self, q, k, v, {passed})[0] for q, k, v in zip(*splits)]"
            return keywords if ast.dump(statement) == ast.dump(ast.parse(expected).body[0]) else None
    return None


def attends_by_sequence(forward: Function) -> bool:
    """Whether, without flash attention, it attends to each sequence by itself and concatenates the results.

    Its bounds and `**kwargs` then have no other use, so a caller may give it one sequence and pass on the real ones.
    """
    tree = exact_tree(forward)
    if tree is None or tree.args.kwarg is None or BOUNDS not in [parameter.arg for parameter in tree.args.args]:
        return False
    branches = [each for each in tree.body if isinstance(each, ast.If) and ast.unparse(each.test) == _WITH_FLASH]
    match branches:
        case [ast.If(orelse=[lengths, splits, calls, concatenation, *after]) as branch]:
            keywords = _keywords_for_each(calls)
        case _:
            return False
    known = [ast.unparse(each) for each in (lengths, splits, concatenation)] == [_LENGTHS, _SPLITS, _CONCATENATION]
    if not known or not keywords or ast.unparse(keywords[-1]) != f"**{tree.args.kwarg.arg}":
        return False
    elsewhere = [*(each for each in tree.body if each is not branch), *after, *keywords[:-1]]
    hidden = {BOUNDS, tree.args.kwarg.arg, "lengths", "splits", "attn_outputs", "q", "k", "v"}
    return not any(hidden.intersection(names_in(node)) for node in elsewhere)


def is_tower(cls: ModuleClass) -> bool:
    """Whether it takes the patches of several images in one row, with the size of each."""
    return "grid_thw" in inspect.signature(cls.forward).parameters


def is_grid_positions(function: object) -> bool:
    """Whether it is transformers' own, which computes integers from the grid alone, on the grid's device."""
    is_named_so = getattr(function, "__name__", None) == GRID_POSITIONS
    return is_named_so and module_of_code(function) == "transformers.vision_utils" and is_as_shipped(function)


def reads_only_config(cls: ModuleClass, method: str) -> bool:
    """Whether transformers wrote it, and it and the methods that it calls use nothing else of the model.

    Only its arguments then tell it of a device.
    """
    seen, pending = {"config"}, {method}
    while pending:
        name = pending.pop()
        function = getattr(cls, name, None)
        if not inspect.isfunction(function) or not module_of_code(function).startswith("transformers.models."):
            return False
        tree = exact_tree(function)
        if tree is None or gives_self_away(tree):
            return False
        seen.add(name)
        pending |= attributes(function) - seen
    return True
