"""The fused loss through a function that a trainer has put in the place of `liger_fused_linear_cross_entropy`.

Liger's models look that name up in each step, so Axolotl wraps it to add an option. `compat` reports the wrapper here.
"""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from .cross_entropy import CrossEntropyOptions, FusedOptions, Loss, Targets, liger_fused_linear_cross_entropy

_function: Callable[..., Loss] = liger_fused_linear_cross_entropy


def use(function: Callable[..., Loss] = liger_fused_linear_cross_entropy) -> None:
    """From now on the next-token loss, and so every patched model, calls this."""
    global _function
    _function = function


def is_wrapped() -> bool:
    return _function is not liger_fused_linear_cross_entropy


def note_on_missed_wrapper() -> str:
    """To end a warning that a loss is not fused."""
    return " So the wrapper around liger_fused_linear_cross_entropy is not called." if is_wrapped() else ""


def head_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Targets,
    options: CrossEntropyOptions,
    fused: FusedOptions,
) -> Loss:
    """`cross_entropy.head_loss`. The wrapper gets the keywords that Liger always passes, and others only if set."""
    if options.logit_scale != 1:
        input, bias = input * options.logit_scale, None if bias is None else bias * options.logit_scale
    given = options._asdict() | fused._asdict() | {"logit_scale": 1.0, "bias": bias, "ce_weight": targets.class_weight}
    defaults = CrossEntropyOptions._field_defaults | FusedOptions._field_defaults
    always = "reduction", "ignore_index", "softcap", "accum_dtype", "return_token_accuracy", "return_predicted_tokens"
    named = {
        name: value
        for name, value in given.items()
        if name in always or (value != defaults[name] if name in defaults else value is not None)
    }
    result = _function(input, weight, targets.labels, **named)
    if targets.divisor is None:
        return result
    divisor = targets.divisor + (targets.divisor == 0)
    if isinstance(result, Tensor):
        return result / divisor
    z_loss = None if result.z_loss is None else result.z_loss / divisor
    return dataclasses.replace(result, loss=result.loss / divisor, z_loss=z_loss)
