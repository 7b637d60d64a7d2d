"""Puts the kernels into a transformers model, undoes that, and reports what ran. docs/models.md describes it.

instance.py walks the model. modules/ and whole_model.py say what each kind of module becomes, and subclass.py moves it
there. head/ is the loss, and integrations/ the seams with other libraries. This folder imports `_recognize` and all
below it.
"""

from .instance import PatchReport, patch, unpatch
from .integrations.megatron import apply_liger_kernel_to_megatron
from .liger_api import (
    APPLY_FUNCTIONS,
    MODEL_TYPE_TO_APPLY_LIGER_FN,
    AutoLigerKernelForCausalLM,
    _apply_liger_kernel,
    _apply_liger_kernel_to_instance,
    stop_patching_new_models,
)
from .report import StepReport, last_step

globals().update(APPLY_FUNCTIONS)

__all__ = [
    "MODEL_TYPE_TO_APPLY_LIGER_FN",
    "AutoLigerKernelForCausalLM",
    "PatchReport",
    "StepReport",
    "_apply_liger_kernel",
    "_apply_liger_kernel_to_instance",
    "apply_liger_kernel_to_megatron",
    "last_step",
    "patch",
    "stop_patching_new_models",
    "unpatch",
]
__all__ += list(APPLY_FUNCTIONS)
