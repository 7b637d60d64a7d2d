"""Liger's entry points, which trainers call, on top of `patch`."""

import functools
import inspect
import logging
import warnings
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from torch import nn

from ..losses.wrapped import note_on_missed_wrapper
from .families import FAMILIES, Family
from .head.weight import head_owner
from .instance import PatchReport, patch
from .switches import Switches, check_switches

logger = logging.getLogger(__name__)
_OF_PATCH = ("rope", "rms_norm", "layer_norm", "glu", "relu_squared", "cross_entropy", "fused_linear_cross_entropy")
#: Switches that Liger lacks. Every family takes them, by keyword.
_OUR_OWN = {
    name: Switches._field_defaults[name]
    for name in ("causal_conv", "hyper_connections", "fuse_layers", "log_probs", "skip_padding", "replay")
}
_SWITCHES = frozenset((*_OF_PATCH, *_OUR_OWN, "swiglu", "geglu")) - {"glu"}
#: By model type, the arguments of `patch` for the models that are still to be built.
_for_new_models: dict[str, dict[str, Any]] = {}


def _patch_aloud(model: nn.Module, switches: dict[str, Any]) -> PatchReport:
    """A trainer reads no report, and goes on to pass options that only our loss knows."""
    report = patch(model, **switches)
    logger.info("%s", report)
    if switches["fused_linear_cross_entropy"] or switches["cross_entropy"]:
        for name, reason in report.left.items():
            if head_owner(model.get_submodule(name)) is not None:
                warnings.warn(
                    f"{report.classes[name]} keeps its own loss, which holds all the logits and ignores options such "
                    f"as use_token_scaling: {reason}.{note_on_missed_wrapper()}",
                    stacklevel=3,
                )
    return report


@functools.cache
def _watch_new_models() -> None:
    """`post_init` is the last thing that a model's constructor calls."""
    from transformers import PreTrainedModel

    plain = PreTrainedModel.post_init

    @functools.wraps(plain)
    def post_init(self: Any) -> None:
        plain(self)
        kinds = (getattr(cls, "model_type", None) for cls in type(self.config).__mro__)  # a derived config counts
        if kind := next((kind for kind in kinds if kind in _for_new_models), None):
            _patch_aloud(self, _for_new_models[kind])

    PreTrainedModel.post_init = post_init


def stop_patching_new_models() -> None:
    """Ends the effect of every `apply_liger_kernel_to_<family>()` that was called without a model."""
    _for_new_models.clear()


def _unset_as_off(switches: dict[str, Any]) -> dict[str, Any]:
    """Liger only tests the truth of its switches, so trainers pass None for one that their user has not set."""
    return {name: False if value is None and name not in _OUR_OWN else value for name, value in switches.items()}


def _parameter(word: str) -> Parameter:
    if word == "**":
        return Parameter("kwargs", Parameter.VAR_KEYWORD)
    if word == "model":
        return Parameter(word, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=nn.Module | None)
    return Parameter(word.removesuffix("=0"), Parameter.POSITIONAL_OR_KEYWORD, default="=" not in word, annotation=bool)


def _apply_function(name: str, family: Family) -> Callable[..., PatchReport | None]:
    parameters = [_parameter(word) for word in family.parameters.split()]
    parameters += [
        Parameter(word, Parameter.KEYWORD_ONLY, default=default, annotation=Switches.__annotations__[word])
        for word, default in _OUR_OWN.items()
    ]
    signature = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
    others = "kwargs" in signature.parameters  # a switch that a family lacks is off, unless `kwargs` takes it

    def apply(*arguments: Any, **named: Any) -> PatchReport | None:
        bound = signature.bind(*arguments, **named)
        bound.apply_defaults()
        given = dict(bound.arguments)
        model = given.pop("model")
        given |= given.pop("kwargs", {})
        if unknown := sorted(given.keys() - _SWITCHES):
            raise TypeError(f"{apply.__name__}() got an unexpected keyword argument {unknown[0]!r}")
        given = _unset_as_off(given)
        check_switches(given)
        gated = [given[key] for key in ("swiglu", "geglu") if key in given]
        switches = {key: given.get(key, others) for key in (*_OF_PATCH, *_OUR_OWN)}
        switches |= {"glu": all(gated)} if gated else {}
        if model is None:
            _watch_new_models()
            _for_new_models.update(dict.fromkeys((name, *family.other_model_types), switches))
            return None
        return _patch_aloud(model, switches)

    apply.__name__ = apply.__qualname__ = f"apply_liger_kernel_to_{name}"
    apply.__doc__ = f"Patches `model` and returns the report. Without one, patches each {name} model built from now on."
    apply.__signature__ = signature  # type: ignore[attr-defined]
    return apply


_OF_FAMILY = {name: _apply_function(name, family) for name, family in FAMILIES.items()}
#: For the model types that Liger has no function for. Every switch is as in `patch`.
_FOR_OTHER_TYPES = Family("rope cross_entropy=0 fused_linear_cross_entropy rms_norm layer_norm swiglu model **")
APPLY_FUNCTIONS = {function.__name__: function for function in _OF_FAMILY.values()}
globals().update(APPLY_FUNCTIONS)
MODEL_TYPE_TO_APPLY_LIGER_FN = {
    model_type: _OF_FAMILY[name] for name, family in FAMILIES.items() for model_type in family.other_model_types
} | _OF_FAMILY


def _apply(model_type: str, model: nn.Module | None, named: dict[str, Any]) -> PatchReport | None:
    """Trainers pass one set of switches for all families, so those that this family lacks are dropped."""
    function = MODEL_TYPE_TO_APPLY_LIGER_FN.get(model_type) or _apply_function(model_type, _FOR_OTHER_TYPES)
    taken = inspect.signature(function).parameters
    if unknown := sorted(named.keys() - _SWITCHES - taken.keys()):
        warnings.warn(f"No family has the switch {unknown[0]!r}, so it has no effect.", stacklevel=3)
    named = {key: value for key, value in named.items() if key in taken or ("kwargs" in taken and key in _SWITCHES)}
    return function(**named) if model is None else function(model=model, **named)


def _apply_liger_kernel(model_type: str, **kwargs: Any) -> None:
    """Patches each model of this type that is built from now on."""
    _apply(model_type, None, kwargs)


def _apply_liger_kernel_to_instance(model: nn.Module, **kwargs: Any) -> PatchReport | None:
    """Patches the model with the defaults of Liger's function for its type, or else with those of `patch`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return _apply(getattr(getattr(model, "config", None), "model_type", ""), model, kwargs)


def _built(constructor: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM

    switches = {key: named.pop(key) for key in _SWITCHES & named.keys()}
    check_switches(_unset_as_off(switches))
    result = getattr(AutoModelForCausalLM, constructor)(*arguments, **named)
    model, _ = result if named.get("output_loading_info") else (result, None)
    _apply_liger_kernel_to_instance(model, **switches)
    return result


class AutoLigerKernelForCausalLM:
    """`AutoModelForCausalLM`, which also takes the family's switches and patches the model that it returns."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        return _built("from_pretrained", (pretrained_model_name_or_path, *model_args), kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _built("from_config", (config,), kwargs)
