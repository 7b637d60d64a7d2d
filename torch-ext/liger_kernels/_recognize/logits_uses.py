"""Where a forward's logits go, once its head has made them. A stand-in can take their place only if all is known."""

import ast
import enum
import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .source import Source, source_of
from .syntax import argument, names_in, own_call, part_call, quoted

#: What the stand-in notes without computing anything, and what it knows of itself.
_NOTED_METHODS = frozenset("float contiguous to view reshape flatten tanh".split())
_DESCRIPTIONS = frozenset("shape size dim ndim device dtype".split())
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.MatMult)


class Holds(enum.Enum):
    LOGITS = enum.auto()
    OUTPUT = enum.auto()  #: of a whole language model inside, which is called without labels
    RESULT = enum.auto()  #: a tuple or an output class on its way to `return`


def is_output_class(cls: Any) -> bool:
    from transformers.utils import ModelOutput

    has_hook = getattr(cls, "__post_init__", None) is not ModelOutput.__post_init__
    return cls is dict or (isinstance(cls, type) and issubclass(cls, ModelOutput) and not has_hook)


def _is_torch_function(function: object) -> bool:
    """One that hands the call to a stand-in among its arguments, and changes none of them."""
    name = getattr(function, "__name__", "_")
    is_torch = getattr(torch, name, None) is function or getattr(F, name, None) is function
    return is_torch and not name.endswith("_") and function in torch.overrides.get_testing_overrides()


def _is_cross_entropy(code: Source, function: ast.expr) -> bool:
    """`F.cross_entropy`, or an `nn.CrossEntropyLoss` that the function has made."""
    makers = code.values(function.id) if isinstance(function, ast.Name) else [function]
    is_module = [isinstance(each, ast.Call) and code.meaning(each.func) is nn.CrossEntropyLoss for each in makers]
    return code.meaning(function) is F.cross_entropy or (bool(is_module) and all(is_module))


def only_slices(index: ast.expr) -> bool:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return all(isinstance(part, ast.Slice) or ast.unparse(part) == "..." for part in parts)


class LogitsUses:
    """Follows some expressions' value. The order of the text stands for the order in time, so loops are refused."""

    def __init__(self, code: Source, starts: Sequence[ast.expr], holds: Holds, *, into_parts: bool = False) -> None:
        self.into_parts = into_parts
        #: With `into_parts`, the names in `logits = self.name(logits)`. Only an instance tells what those do.
        self.parts: list[str] = []
        self.losses: list[ast.Call] = []
        #: Uses that a stand-in cannot serve, or for which it would compute the logits in every call.
        self.obstacles: list[str] = []
        #: Those for which it computes them, under a condition that may be false.
        self.reads: list[str] = []
        self.has_loss_module = False  #: whether one of `losses` is an `nn.CrossEntropyLoss`
        self.picks_tokens = False  #: by a mask or by numbers
        self._seen: set[tuple[ast.AST, Holds]] = set()
        self._variables: set[str] = set()
        self._callers: dict[Source, tuple[Source, ast.Call]] = {}  # for each helper that has been given the logits
        for start in starts:
            self._follow(code, start, holds)

    def _refuse(self, node: ast.AST) -> None:
        self.obstacles.append(f"its forward uses the logits in {quoted(node)}")

    def _is_conditional(self, code: Source, node: ast.AST) -> bool:
        """On more than having labels."""
        tests = [each.test for each in code.around(node) if isinstance(each, ast.If | ast.IfExp)]
        if any(set(names_in(test)) != {"labels"} for test in tests):
            return True
        return code in self._callers and self._is_conditional(*self._callers[code])

    def _read(self, code: Source, node: ast.AST) -> None:
        if self._is_conditional(code, node):
            self.reads.append(f"its forward may use the logits in {quoted(node)}")
        else:
            self._refuse(node)

    def _bind(self, code: Source, target: ast.expr, holds: Holds) -> None:
        if not isinstance(target, ast.Name) or not code.is_private(target.id):
            self._refuse(code.statement(target))
            return
        self._variables.add(target.id)
        for use in code.reads(target.id, after=target):
            self._follow(code, use, holds)

    def _follow(self, code: Source, node: ast.expr, holds: Holds) -> None:
        if (node, holds) in self._seen:
            return
        self._seen.add((node, holds))
        if not code.is_in_line(node):
            self.obstacles.append(f"its forward has {quoted(code.statement(node))} in a loop, `with` or `try`")
            return
        match parent := code.parents[node]:
            case ast.Assign(targets):
                for target in targets:
                    self._bind(code, target, holds)
            case ast.AnnAssign(target):
                self._bind(code, target, holds)
            case ast.IfExp(test) if test is not node:
                self._follow(code, parent, holds)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case ast.Return() if code in self._callers:
                self._follow(*self._callers[code], holds)
            case ast.Return():
                pass
            case _ if holds is Holds.OUTPUT:
                self._in_output(code, node, parent)
            case ast.BinOp(op=ast.Add()) if holds is Holds.RESULT:
                self._follow(code, parent, holds)
            case _ if holds is Holds.RESULT:
                self._refuse(code.statement(node))
            case _:
                self._use(code, node, parent)

    def _in_output(self, code: Source, output: ast.expr, use: ast.AST) -> None:
        match use:
            case ast.Attribute(_, "logits", ast.Load()) | ast.Subscript(_, ast.Constant(0 | "logits"), ast.Load()):
                self._follow(code, use, Holds.LOGITS)
            case ast.Subscript(_, ast.Slice(ast.Constant(int(first)), None, None)) if first > 0:
                pass
            case ast.Attribute(ctx=ast.Load()) if getattr(code.parents[use], "func", None) is not use:
                pass  # another field
            case _:
                self._refuse(code.statement(output))

    def _use(self, code: Source, logits: ast.expr, use: ast.AST) -> None:
        match use:
            case ast.Tuple() | ast.Dict():
                self._follow(code, use, Holds.RESULT)
            case ast.BinOp(_, ast.Mult()):
                self._follow(code, use, Holds.LOGITS)
            case ast.BinOp(left, ast.Div()) if left is logits:
                self._follow(code, use, Holds.LOGITS)
            case ast.AugAssign(ast.Name(name) as target, ast.Mult() | ast.Div()) if self._variables == {name}:
                self._bind(code, target, Holds.LOGITS)  # in place, but no other name can see that
            case ast.Subscript(value, index, ast.Load()) if value is logits:
                self.picks_tokens |= not only_slices(index)
                self._follow(code, use, Holds.LOGITS)
            case ast.Attribute(_, name, ast.Load()):
                self._member(code, use, name)
            case ast.Call():
                self._argument(code, logits, use)
            case ast.keyword(str()) if isinstance(call := code.parents[use], ast.Call):
                self._argument(code, logits, call)
            case ast.BinOp(op=operator) if isinstance(operator, _OPERATORS):
                self._read(code, use)
            case _:
                self._refuse(code.statement(logits))

    def _member(self, code: Source, member: ast.Attribute, name: str) -> None:
        call = code.parents[member]
        is_called = isinstance(call, ast.Call) and call.func is member
        if name in _DESCRIPTIONS:
            return
        if not is_called or name.endswith("_") or name in ("register_hook", "retain_grad"):
            self._refuse(code.statement(member))
        elif name in _NOTED_METHODS and isinstance(call, ast.Call):
            self._follow(code, call, Holds.LOGITS)
        else:
            self._read(code, call)

    def _argument(self, code: Source, logits: ast.expr, call: ast.Call) -> None:
        function = code.meaning(call.func)
        if own_call(call) == "loss_function" and argument(call, 0, "logits") is logits:
            self.losses.append(call)
        elif _is_cross_entropy(code, call.func) and argument(call, 0, "input") is logits:
            self.losses.append(call)
            self.has_loss_module |= function is not F.cross_entropy
        elif function in (torch.tanh, F.tanh) and not call.keywords:
            self._follow(code, call, Holds.LOGITS)
        elif self.into_parts and (part := part_call(call)) and code not in self._callers:
            self.parts.append(part.name)
            self._follow(code, call, Holds.LOGITS)
        elif is_output_class(function):
            self._follow(code, call, Holds.RESULT)
        elif _is_torch_function(function) and all(keyword.arg not in ("out", "inplace") for keyword in call.keywords):
            self._read(code, call)
        elif not (isinstance(function, FunctionType) and self._into_helper(code, logits, call, function)):
            self._refuse(call)

    def _into_helper(self, code: Source, logits: ast.expr, call: ast.Call, function: FunctionType) -> bool:
        """A global function, such as a soft cap or a loss. False if it cannot be read."""
        helper = source_of(function)
        is_entered = any(each.function is function for each in self._callers)
        if helper is None or is_entered or inspect.isgeneratorfunction(function) or hasattr(function, "__wrapped__"):
            return False
        if any(isinstance(each, ast.Starred) for each in call.args):
            return False
        names = [each.arg for each in (*helper.tree.args.posonlyargs, *helper.tree.args.args)]
        name = next((name for place, name in enumerate(names) if argument(call, place, name) is logits), None)
        if name is None or not helper.is_private(name):
            return False
        self._callers[helper] = code, call
        self._variables.add(f"the argument of {function.__name__}")
        for use in helper.reads(name):
            self._follow(helper, use, Holds.LOGITS)
        return True
