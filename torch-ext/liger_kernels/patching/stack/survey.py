"""What is in a stack's layers now, and whether that lets them run without their padding, or from a graph."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse
from types import MethodType
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._recognize.between_layers import why_interlude_may_mix
from ..._recognize.hooks import RECORDER, attachment, only_moves_parameters, origin
from ..._recognize.premises import premises_of
from ..._recognize.token_mixing import (
    TOKEN_AXES,
    Needs,
    Patched,
    Reads,
    Role,
    TrialCall,
    is_for_each_token,
    is_for_shared_states,
    is_scalar,
    is_wrapper,
    needs_of,
)
from ..._runtime import private
from ..integrations.hub_layers import layer_of
from ..modules.attention import takes_flat_tokens
from ..modules.norms import LayerNormSwap, RmsNormSwap
from ..subclass import plain_class, runs_swap, swap_of
from ..wrappers import own_forward, runs_class_forward
from .attention import is_attention_option
from .calls import LayerCall
from .masks import Mask
from .mixers import gets_padding_back

_PATCHED = Patched(
    lambda module: isinstance(swap_of(module), (RmsNormSwap, LayerNormSwap)), takes_flat_tokens, gets_padding_back
)
#: For each config, which a model shares with its replicas, by its flags and a `Survey`'s structure: a `_Verdict`.
_verdicts = WeakIdKeyDictionary()
#: These are never called. With LoRA they are half of all modules.
_HOLDERS = frozenset((nn.ModuleDict, nn.ModuleList, nn.ParameterDict))


class Survey(NamedTuple):
    modules: list[nn.Module]
    structure: tuple[object, ...]  #: equal for as long as the same code runs
    why_padded: str | None
    why_no_graph: str | None
    needs: Needs = Needs()


def _is_on(value: object) -> bool:
    """All that is kept of a setting, since a number may follow a schedule."""
    return not is_scalar(value) or bool(value)


class _Verdict(NamedTuple):
    needs: Needs | str
    #: The attributes that the trial has read: a module's place in the survey, a name, and whether that was on.
    settings: tuple[tuple[int, str, bool], ...]

    def holds_for(self, modules: Sequence[nn.Module]) -> bool:
        return all(_is_on(modules[place].__dict__.get(name)) is was_on for place, name, was_on in self.settings)


def _with_parts(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """`modules()`, which would take a millisecond for each hundred."""
    modules = list(roots)
    for module in modules:  # which grows on the way
        if parts := private.submodules_of(module):
            modules += [part for part in parts.values() if part is not None]
    return modules


def _has_known_forward(module: nn.Module) -> bool:
    """A layer that `kernelize` has bound computes what its module does."""
    forward = own_forward(module)
    return runs_class_forward(module) or (isinstance(forward, MethodType) and layer_of(forward) is not None)


def sees_tensors(module: nn.Module) -> bool:
    """Whether anything but its class's code sees what goes in or comes out, when a call asks for no extra outputs."""
    if private.is_bare(module):
        return False
    hooks = (hook for hook in private.hooks_of(module) if origin(hook) != RECORDER)
    placer = vars(module).get("_hf_hook")
    return (
        private.has_global_hooks()
        or private.is_compiled_in_place(module)
        or not all(map(only_moves_parameters, hooks))
        or not _has_known_forward(module)
        or (placer is not None and type(placer).__name__ != "AlignDevicesHook")
    )


def _moves_tensors(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module) or any(map(only_moves_parameters, private.hooks_of(module)))


def described(module: nn.Module) -> str:
    return f"a {plain_class(module).__name__} {attachment(module, harmless=RECORDER)}"


def _form_of(call: LayerCall, x: Tensor) -> Iterator[object]:
    yield call.layer.training
    for value in call.inputs:
        yield type(value), is_for_each_token(value, x)
    for name, value in call.named.items():
        yield name, value if isinstance(value, bool) else is_for_shared_states(value) or type(value)


def _interludes_in(calls: Sequence[LayerCall]) -> Iterator[object]:
    for call in calls:
        for method, inputs, named in call.interludes:
            kinds = [
                (getattr(each, "dtype", type(each)), getattr(each, "ndim", 0)) for each in (*inputs, *named.values())
            ]
            yield getattr(method, "__func__", None), *kinds


def _tables_fit(x: Tensor, calls: Sequence[LayerCall]) -> bool:
    """Whether each has an entry for each token, in every row or for all of them."""
    rows, length, _ = x.shape
    for name, axis in TOKEN_AXES.items():
        for value in {id(value): value for call in calls if (value := call.named.get(name)) is not None}.values():
            for table in value if isinstance(value, tuple) else (value,):
                if type(table) is not Tensor or table.dim() < 1 - axis:
                    return False
                if table.shape[axis] != length or table.shape[axis - 1] not in (1, rows):
                    return False
    return True


def _for_trial(call: LayerCall) -> TrialCall:
    call = call.with_masks(lambda mask: Role.MIXER_MASK if mask.is_for_mixers else Role.ATTENTION_MASK)
    return TrialCall(call.layer, call.inputs, call.named)


def _needs(x: Tensor, calls: Sequence[LayerCall], kinds: dict[type[nn.Module], nn.Module], read: Reads) -> Needs | str:
    if not all(map(runs_swap, kinds.values())):
        return "a class in the layers has been given another forward"
    for name, value in calls[0].named.items():
        if isinstance(value, Tensor) and is_attention_option(name):
            return f"the call gives attention a {name}"
    for number, call in enumerate(calls):
        for method, inputs, named in call.interludes:
            if reason := why_interlude_may_mix(method, x.shape, inputs, named):
                return f"what follows layer {number} may mix tokens: {reason}"
    return needs_of([_for_trial(call) for call in calls], x, _PATCHED, read, returns_tuple=calls[0].returns_tuple)


def _verdict(
    x: Tensor, calls: Sequence[LayerCall], modules: Sequence[nn.Module], kinds: dict[type[nn.Module], nn.Module]
) -> _Verdict:
    read: Reads = set()
    needs, places = _needs(x, calls, kinds, read), {module: place for place, module in enumerate(modules)}
    return _Verdict(needs, tuple((places[module], name, _is_on(vars(module).get(name))) for module, name in read))


def _why_no_graph(needs: Needs, *, has_interludes: bool) -> str | None:
    if needs.has_mixers or needs.padded_layers or has_interludes:
        return "a part of the layers needs the batch in its own shape"
    return "the layers share their keys and values" if needs.shares_states else None


def survey(config: object, norm: nn.Module, x: Tensor, calls: Sequence[LayerCall], masks: Sequence[Mask]) -> Survey:
    """It runs in every step, while the host would otherwise wait for the mask."""
    modules = _with_parts([call.layer for call in calls])
    types = tuple(map(type, modules))
    called = [module for module in modules if type(module) not in _HOLDERS]
    attached = list(filterfalse(private.is_bare, (*called, norm)))
    kinds: dict[type[nn.Module], nn.Module] = dict(zip(types, modules, strict=True))
    unscripted = [(cls, module) for cls, module in kinds.items() if hasattr(cls, "forward")]
    forwards = [(cls.forward, premises_of(plain_class(module))) for cls, module in unscripted]
    is_causal = all(vars(module).get("is_causal", True) for module in called)
    interludes, roles = tuple(_interludes_in(calls)), tuple(mask.is_for_mixers for mask in masks)
    structure = types, tuple(forwards), tuple(_form_of(calls[0], x)), is_causal, interludes, roles
    if watched := next(filter(sees_tensors, attached), None):
        return Survey(modules, structure, described(watched), described(watched))
    verdicts: dict[object, _Verdict] = _verdicts.setdefault(config, {})
    key = structure, *[name for name, value in vars(config).items() if value is True]
    if not _tables_fit(x, calls):
        needs: Needs | str = "the layers get positions in a form that we do not know"
    else:
        if key not in verdicts or not verdicts[key].holds_for(modules):
            verdicts[key] = _verdict(x, calls, modules, kinds)
        needs = verdicts[key].needs
    if isinstance(needs, str):
        return Survey(modules, structure, needs, needs)
    if any(map(_moves_tensors, attached)) or any(map(is_wrapper, kinds.values())):
        return Survey(modules, structure, None, "the layers are sharded, offloaded or wrapped", needs)
    return Survey(modules, structure, None, _why_no_graph(needs, has_interludes=bool(interludes)), needs)
