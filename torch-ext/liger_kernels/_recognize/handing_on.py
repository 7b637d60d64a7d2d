"""Whether a model between a backbone and the head, as one with a vision tower is, only hands on what it gets."""

import ast
import inspect

from .logits_uses import is_output_class
from .premises import verdict
from .probe import Function
from .source import Source, source_of
from .syntax import own_call


def _goes_only_to_return(code: Source, node: ast.expr) -> bool:
    """For the backbone's output, a field of it, or an output that is made of those."""
    match use := code.parents[node]:
        case ast.Return() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
        case ast.Assign([ast.Name(name) as target]) | ast.AnnAssign(ast.Name(name) as target):
            later = code.reads(name, after=target)
            return code.is_private(name) and all(_goes_only_to_return(code, each) for each in later)
        case ast.Attribute(_, name, ast.Store()):  # a field that is added to the output
            return name != "last_hidden_state"
        case ast.Attribute() | ast.Subscript(_, ast.Constant(), ast.Load()) | ast.IfExp():
            return _goes_only_to_return(code, use)
        case ast.Call(ast.Attribute(_, "to_tuple" | "get") as method) if method is node:
            return _goes_only_to_return(code, use)
        case ast.keyword() if isinstance(call := code.parents[use], ast.Call):
            return is_output_class(code.meaning(call.func)) and _goes_only_to_return(code, call)
    return False


@verdict
def hands_on(forward: Function, part: str) -> bool:
    """Whether the forward calls `self.<part>` once, and computes nothing from the result."""
    code = source_of(inspect.unwrap(forward))
    if code is None:
        return False
    calls = [call for call in code.calls if own_call(call) == part]
    return len(calls) == 1 and code.is_in_line(calls[0]) and _goes_only_to_return(code, calls[0])
