"""A checkpoint runs a forward twice. What must be the same both times, and what the second may leave out."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._runtime import private
from .hooks import is_watched
from .probe import Function, module_of_code

_LAYERS = "transformers.modeling_layers"
Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
#: For each non-reentrant checkpoint that is alive, by module and question: the answers in its first forward.
_first_answers: WeakKeyDictionary[Any, WeakKeyDictionary[Any, dict[object, Any]]] = WeakKeyDictionary()


def same_in_both_forwards(ask: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """For a question about a module, of whose two kinds of answer, to fuse or not to, one is a string.

    torch wants a non-reentrant checkpoint to save the same tensors twice. So if a hook has come or gone in between,
    the second forward fuses what the first one did.
    """

    @functools.wraps(ask)
    def asked(*arguments: Arguments.args, **named: Arguments.kwargs) -> Answer:
        answer = ask(*arguments, **named)
        if not torch.is_grad_enabled() or is_dynamo_compiling() or (frame := private.checkpoint_frame()) is None:
            return answer
        module, question = arguments[0], (ask, arguments[1:])
        if not isinstance(module, nn.Module):
            return answer
        if frame not in _first_answers:
            _first_answers[frame] = WeakKeyDictionary()
        answers = _first_answers[frame].setdefault(module, {})
        if not private.in_backward():
            answers[question] = answer
        first = answers.get(question, answer)
        return answer if isinstance(first, str) == isinstance(answer, str) else first

    return asked


@same_in_both_forwards
def why_not_training(module: nn.Module) -> str | None:
    """For what is fused only in training. A callback may switch the mode between a forward and its backward."""
    return None if module.training else "it is in evaluation mode"


def _under_checkpointing(forward: Any) -> object:
    """From transformers 5.27 on, every class of layers has its forward wrapped in the code that checkpoints it."""
    while hasattr(forward, "__wrapped__") and module_of_code(forward) == _LAYERS:
        forward = forward.__wrapped__
    return forward


def output_is_unread(layer: nn.Module, forward: Function) -> bool:
    """Whether a reentrant checkpoint of just this forward runs it again, only to send a gradient into its output.

    A non-reentrant one needs no such knowledge: it stops by itself once the last tensor is saved.
    """
    function = private.reentrant_checkpoint_function()
    if not isinstance(function, functools.partial):
        return False
    if function.args:
        return _under_checkpointing(function.func) is forward and function.args == (layer,)
    is_call = function.func == MethodType(nn.Module.__call__, layer) and type(layer).forward is forward
    return is_call and not is_watched(layer) and "forward" not in vars(layer)
