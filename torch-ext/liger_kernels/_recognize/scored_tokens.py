"""Which positions of its backbone's output a forward's loss depends on, as far as the source tells."""

import ast

import torch

from .logits_uses import only_slices
from .probe import home_of, module_of_code
from .source import Source
from .syntax import argument, names_in, own_attribute, own_call, quoted

#: The keywords of transformers' loss.
LOSS_KEYWORDS = ("num_items_in_batch", "ignore_index", "shift_labels")
_SHIFTS = ("labels[..., 1:]", "labels[:, 1:]")
_LAST = "last_hidden_state"


def keywords_named(code: Source) -> set[str]:
    """Its parameters, and every string in it, with which it may look into its `**kwargs`."""
    parameters = (each.arg for each in ast.walk(code.tree.args) if isinstance(each, ast.arg))
    strings = (node.value for node in code.expressions if isinstance(node, ast.Constant))
    return {*parameters, *(string for string in strings if isinstance(string, str))}


def _moves_labels(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign([ast.Name("labels")], ast.Call(ast.Attribute(ast.Name("labels"), "to"))):
            return True
    return False


def _labels_stay(code: Source, loss: ast.Call) -> bool:
    """Whether the loss gets the caller's labels, and nothing else has been made of them."""

    def is_harmless(use: ast.Name) -> bool:
        parent = code.parents[use]
        is_handed_down = isinstance(parent, ast.keyword) and parent.arg == "labels"
        return use is given or _moves_labels(code.statement(use)) or is_handed_down or isinstance(parent, ast.Compare)

    given = argument(loss, 1, "labels")
    return isinstance(given, ast.Name) and given.id == "labels" and all(map(is_harmless, code.names("labels")))


def is_next_token_loss(code: Source, loss: ast.Call) -> bool:
    """Whether each position predicts the next of the caller's labels, and `LOSS_KEYWORDS` are for that loss.

    Some forwards in older releases of transformers drop those keywords by mistake. Anyone else's may mean to.
    """
    if not keywords_named(code).isdisjoint(LOSS_KEYWORDS) or any(each.arg in LOSS_KEYWORDS for each in loss.keywords):
        return False
    is_transformers = module_of_code(code.function).startswith("transformers.models.")
    if own_call(loss) != "loss_function":
        return is_transformers and any(ast.unparse(node) in _SHIFTS for node in code.expressions)
    others = code.tree.args.kwarg
    passes_keywords = others is not None and any(ast.unparse(each) == f"**{others.arg}" for each in loss.keywords)
    return len(loss.args) <= 3 and _labels_stay(code, loss) and (passes_keywords or is_transformers)


def _slices_tokens(function: object) -> bool:
    module, name = home_of(function)
    return module.startswith("transformers.") and name == "slice_logits_to_keep"


class _HiddenStates:
    """Goes back from an expression to the call of a backbone, over steps that treat each position by itself."""

    def __init__(self, code: Source) -> None:
        self.code = code
        self.backbones: set[ast.Call] = set()
        self.variables: set[str] = set()
        self.uses: set[ast.Name] = set()  #: of those variables, on the way

    def _keeps_order(self, index: ast.expr) -> bool:
        """A call that gives `logits_to_keep` is told by that argument."""
        if only_slices(index) or ast.unparse(index) == "0":
            return True
        match index:
            case ast.Tuple([ast.Slice(), ast.Name(name), ast.Slice()]):
                values = self.code.values(name)
                return bool(values) and all(value and "logits_to_keep" in names_in(value) for value in values)
        return False

    def lead_back(self, node: ast.expr | None) -> bool:
        match node:
            case ast.Name(name):
                self.uses.add(node)
                is_new = name not in self.variables
                self.variables.add(name)
                return not is_new or (bool(values := self.code.values(name)) and all(map(self.lead_back, values)))
            case ast.Subscript(inner, index):
                return self._keeps_order(index) and self.lead_back(inner)
            case ast.Attribute(inner, "last_hidden_state") | ast.BinOp(inner, ast.Mult() | ast.Div(), ast.Attribute()):
                return self.lead_back(inner)
            case ast.Call(ast.Attribute(inner, "to" | "float" | "contiguous")):
                return self.lead_back(inner)
            case ast.Call(function, [inner, ast.Name("logits_to_keep")]) if _slices_tokens(self.code.meaning(function)):
                return self.lead_back(inner)
            case ast.Call() if own_call(node):
                self.backbones.add(node)
                return True
        return False

    def other_use(self) -> ast.stmt | None:
        """One that may see their values."""
        for use in (use for name in sorted(self.variables) for use in self.code.reads(name) if use not in self.uses):
            match self.code.parents[use]:
                case ast.Attribute(_, name) if name != _LAST and not hasattr(torch.Tensor, name):
                    pass  # another field of the output
                case ast.Attribute(_, "shape" | "size" | "device" | "dtype"):
                    pass
                case ast.Subscript(_, ast.Slice(ast.Constant(int(first)), None, None)) if first > 0:
                    pass
                case _:
                    return self.code.statement(use)
        return None


def _takes_mask(call: ast.Call) -> bool:
    return "attention_mask" in (ast.unparse(each) for each in (*call.args, *(each.value for each in call.keywords)))


def as_only_backbone(code: Source, backbone: ast.Call) -> ast.Call | str:
    """That call, if it is the only one of its part and no other part gets the batch. Else why the padding is seen."""
    other = next((call for call in code.calls if own_call(call) and call is not backbone and _takes_mask(call)), None)
    if other is not None:
        return f"its forward also gives the batch to {own_call(other)}"
    for node in code.expressions:
        is_part = own_attribute(node) == own_call(backbone)
        if is_part and node is not backbone.func and not isinstance(code.parents[node], ast.Attribute):
            return f"its forward has another use for {quoted(node)}"
    return backbone


def backbone_of(code: Source, head: ast.Call) -> ast.Call | str:
    """The call whose output goes to the head alone, with each position in its place. Else why the padding is seen."""
    hidden = _HiddenStates(code)
    if not hidden.lead_back(head.args[0]) or len(hidden.backbones) != 1:
        return "its forward does more than give the backbone's output to the head"
    (backbone,) = hidden.backbones
    if not _takes_mask(backbone):
        return f"the head's input comes from {quoted(backbone.func)}, which is not given attention_mask"
    if use := hidden.other_use():
        return f"its forward uses the hidden states in {quoted(use)}"
    return as_only_backbone(code, backbone)
