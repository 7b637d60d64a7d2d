"""Whether a model's forward takes one cross entropy of one head's logits, and needs them for nothing else."""

import ast
import inspect
from typing import NamedTuple

from .logits_uses import Holds, LogitsUses
from .premises import verdict
from .probe import Function, module_of_code
from .scored_tokens import as_only_backbone, backbone_of, is_next_token_loss, keywords_named
from .source import NO_SOURCE, Source, source_of
from .syntax import names_in, own_call, part_call, quoted, variables

NO_LOSS = "its forward takes no cross entropy of a head's logits"


class LossFlow(NamedTuple):
    part: str  #: the attribute whose call gives the logits
    is_language_model: bool  #: whether that is a whole model with a head inside, and not the head itself
    after_head: tuple[str, ...]  #: the parts that the logits pass through, such as a soft cap
    calls_loss_function: bool  #: or else torch's cross entropy
    makes_loss_module: bool  #: whether it builds an `nn.CrossEntropyLoss`
    is_next_token: bool  #: as `is_next_token_loss` says
    #: How the loss or the caller may depend on a position that has no label. None if they cannot.
    why_visible: str | None
    backbone: str | None  #: if they cannot, the attribute of whose one call that is true
    keywords: frozenset[str]  #: those that the forward may take for itself
    writes: bool  #: whether it sets attributes of the model


def _may_be_logits(call: ast.Call) -> Holds | None:
    """A head takes one tensor. A language model takes keywords, and with labels its output begins with a loss."""
    if own_call(call) in (None, "loss_function"):
        return None
    if not call.keywords:
        return Holds.LOGITS if part_call(call) else None
    return None if "labels" in names_in(call) else Holds.OUTPUT


def _misuse_of_self(code: Source, part: str) -> str | None:
    """The forward runs on a view, which has the model's attributes but is no module. Nor is its `part`."""
    if "__class__" in code.function.__code__.co_freevars or {"locals", "vars"} & set(names_in(code.tree)):
        return "its forward calls `super`, `locals` or `vars`"
    for node in code.names("self"):
        match use := code.parents[node]:
            case ast.Attribute(_, name) if name == part:
                outer = code.parents[use]
                is_fine = own_call(outer) == part or (
                    isinstance(outer, ast.Attribute) and isinstance(outer.ctx, ast.Load)
                )
            case ast.Attribute(_, name, context):
                is_fine = not name.startswith("__") and not isinstance(context, ast.Del)
            case ast.Call(function, [_, ast.Constant(name), *_]):
                is_fine = code.meaning(function) in (getattr, hasattr) and name != part
            case _:
                is_fine = False
        if not is_fine:
            return f"its forward needs the real module in {quoted(code.statement(node))}"
    return None


def _late_change(code: Source, head: ast.Call) -> str | None:
    """The stand-in keeps the head's input until the loss."""
    given = set(variables(head)) - {"self"}
    for use in (use for name in sorted(given) for use in code.reads(name, after=head)):
        match code.parents[use]:
            case ast.AugAssign() | ast.Subscript(ctx=ast.Store()):
                return f"its forward changes the head's input in {quoted(code.statement(use))}"
            case ast.Attribute(_, name) if name.endswith("_"):
                return f"its forward changes the head's input in {quoted(code.statement(use))}"
    return None


def _foreign_decorator(forward: Function) -> str | None:
    """It would get the stand-in among the results."""
    while hasattr(forward, "__wrapped__"):
        if not module_of_code(forward).startswith("transformers."):
            return "a decorator that is not transformers' sees what its forward returns"
        forward = forward.__wrapped__
    return None


def _verified(code: Source, call: ast.Call, holds: Holds, uses: LogitsUses) -> LossFlow | str:
    part, (loss, *other_losses) = own_call(call) or "", uses.losses
    if any(own_call(other) == part and other is not call for other in code.calls):
        return f"its forward calls {part} more than once"
    if other_losses or any(own_call(other) == "loss_function" and other is not loss for other in code.calls):
        return "its forward takes more than one loss of logits"
    if obstacle := next(iter(uses.obstacles), None) or _misuse_of_self(code, part) or _late_change(code, call):
        return obstacle

    calls_loss_function = own_call(loss) == "loss_function"
    is_next_token = loss in code.calls and is_next_token_loss(code, loss)
    if not is_next_token or (calls_loss_function and uses.picks_tokens):
        backbone: ast.Call | str = "its forward chooses by itself which positions are scored"
    elif uses.reads:
        backbone = uses.reads[0]
    else:
        backbone = (backbone_of if holds is Holds.LOGITS else as_only_backbone)(code, call)
    members = (code.parents[node] for node in code.names("self"))
    return LossFlow(
        part=part,
        is_language_model=holds is Holds.OUTPUT,
        after_head=tuple(uses.parts),
        calls_loss_function=calls_loss_function,
        makes_loss_module=uses.has_loss_module,
        is_next_token=is_next_token,
        why_visible=backbone if isinstance(backbone, str) else None,
        backbone=None if isinstance(backbone, str) else own_call(backbone),
        keywords=frozenset(keywords_named(code)),
        writes=any(isinstance(member, ast.Attribute) and isinstance(member.ctx, ast.Store) for member in members),
    )


@verdict
def only_scales(forward: Function) -> bool:
    """Whether a module's forward does nothing with its one input that a stand-in for the logits cannot note."""
    code = None if hasattr(forward, "__wrapped__") else source_of(forward)
    if code is None or code.tree.args.posonlyargs or len(code.tree.args.args) < 2:
        return False
    _, logits, *_ = code.tree.args.args
    uses = LogitsUses(code, code.reads(logits.arg), Holds.LOGITS)
    return code.is_private(logits.arg) and not (uses.obstacles or uses.reads or uses.losses or uses.picks_tokens)


@verdict
def loss_flow(forward: Function) -> LossFlow | str:
    """Or the reason why the forward cannot run with a stand-in for its logits."""
    function = inspect.unwrap(forward)
    parameters = inspect.signature(function).parameters
    if "labels" not in parameters or next(iter(parameters)) != "self":
        return "its forward has no parameter `labels`"
    if "skip_logits" in parameters:
        return "its forward has a `skip_logits` of its own"
    code = source_of(function)
    if code is None:
        return NO_SOURCE
    for call in code.calls:
        if holds := _may_be_logits(call):
            uses = LogitsUses(code, [call], holds, into_parts=own_call(call) == "lm_head")
            if uses.losses:
                return _foreign_decorator(forward) or _verified(code, call, holds, uses)
            if uses.obstacles and own_call(call) == "lm_head":
                return uses.obstacles[0]
    return NO_LOSS
