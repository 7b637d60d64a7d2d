"""Whether a module that mixes tokens in its own way, as a convolution or a recurrence does, is blind to the padding.

It is if the first thing that it does with its input is to multiply it by the mask, and it keeps no other copy. Whatever
it computes after that, with whichever kernel, is then the same for any values in the padded rows.
"""

import ast
import inspect
from typing import NamedTuple

import torch

from .premises import verdict
from .probe import Function, OnlyKnownOps, examine, noise
from .source import exact_tree
from .syntax import names_in, statements

_NO_VALUES = ("shape", "dtype", "device")
#: Older helpers leave a batch of one row unmasked.
_MASKS = ([[0, 1, 1], [1, 0, 1]], [[0, 1, 0]])


class MaskedInput(NamedTuple):
    """The names of two of a forward's parameters."""

    hidden: str
    mask: str


def _multiplies_by_mask(helper: Function) -> bool:
    for rows in _MASKS:
        for dtype in torch.int64, torch.bool:
            mask = torch.tensor(rows, dtype=dtype, device="cpu")  # DeepSpeed's default is the accelerator
            x = noise(*mask.shape, 4).detach()
            with OnlyKnownOps():
                masked = helper(x, mask)
            if not torch.equal(masked, x * mask[..., None]):
                return False
    return True


def _reads_values(statement: ast.stmt, hidden: str) -> bool:
    layouts = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute) and node.attr in _NO_VALUES]
    return names_in(statement).count(hidden) > [ast.unparse(node.value) for node in layouts].count(hidden)


@verdict
def masked_input(forward: Function) -> MaskedInput | None:
    """For a forward whose first use of its first argument's values is `hidden = helper(hidden, mask)`."""
    source = inspect.unwrap(forward)
    tree = exact_tree(source)
    if tree is None or tree.args.posonlyargs or len(tree.args.args) < 2:
        return None
    _, hidden, *others = (argument.arg for argument in tree.args.args)
    masks = [name for name in others if "mask" in name]  # no other helper is worth a trial
    earlier: list[str] = []
    for statement in statements(tree):
        match statement:
            case ast.Assign([ast.Name(result)], ast.Call(ast.Name(helper), [ast.Name(given), ast.Name(mask)], [])) if (
                result == given == hidden and mask in masks and mask not in earlier and "locals" not in earlier
            ):
                is_global = helper not in source.__code__.co_varnames
                is_known = is_global and examine(_multiplies_by_mask, source.__globals__.get(helper)).formula
                return MaskedInput(hidden, mask) if is_known else None
        if _reads_values(statement, hidden):
            return None
        earlier += names_in(statement)
    return None
