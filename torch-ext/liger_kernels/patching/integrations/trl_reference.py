"""A TRL trainer's reference model is patched as its policy is.

DPO, GRPO and their kin load the reference from the policy's path, so a patch of the policy does not reach it. The two
would then round differently, and the first step's rewards and KL would not be zero.
"""

import sys
import traceback
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from ..switches import Switches, model_in, switches_of

#: References that the user passed to a trainer. They are the user's to patch.
_passed_in: WeakSet[nn.Module] = WeakSet()
#: The policy's switches when a reference last followed it. A patch that the user gives the reference since then stays.
_followed: WeakKeyDictionary[nn.Module, Switches | None] = WeakKeyDictionary()


def _follow(policy: nn.Module, reference: nn.Module) -> None:
    from ..instance import patch_with, unpatch  # which imports this file

    wanted = switches_of(policy)
    if reference in _passed_in or (reference in _followed and wanted == _followed[reference]):
        return
    if type(reference.config) is not type(policy.config) or reference.name_or_path != policy.name_or_path:
        return
    current, is_new = switches_of(reference), reference not in _followed
    _followed[reference] = wanted
    if wanted is None and is_new:  # TRL has loaded it with transformers' default for `use_kernels`
        if current is not None and current.by_use_kernels:
            unpatch(reference)
            reference.use_kernels = policy.use_kernels
    elif wanted is None:
        unpatch(reference)
    elif wanted != current:
        patch_with(reference, wanted)


class _Reference:
    """A trainer's `ref_model`. TRL reads it before every use, whether the policy was patched before or after."""

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if trainer is None or "ref_model" not in vars(trainer):
            raise AttributeError("ref_model")
        wrappers = vars(trainer).get("model"), vars(trainer)["ref_model"]
        policy, reference = (model_in(each) if isinstance(each, nn.Module) else None for each in wrappers)
        if policy is not None and reference is not None:
            _follow(policy, reference)
        return vars(trainer)["ref_model"]

    def __set__(self, trainer: Any, reference: Any) -> None:
        _note_passed_in()
        vars(trainer)["ref_model"] = reference

    def __delete__(self, trainer: Any) -> None:
        del vars(trainer)["ref_model"]


def _note_passed_in() -> None:
    """A trainer keeps no record of who made its reference. While it is being built, its arguments tell."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").startswith("trl."):
            given = frame.f_locals.get("ref_model")
            if isinstance(given, nn.Module) and (reference := model_in(given)) is not None:
                _passed_in.add(reference)


def keep_references_alike() -> None:
    """To be called when a patched model meets TRL."""
    _note_passed_in()
    base = getattr(sys.modules.get("trl.trainer.base_trainer"), "_BaseTrainer", None)
    if base is not None:
        base.ref_model = _Reference()
