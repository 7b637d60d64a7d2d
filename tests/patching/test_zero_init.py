"""Patching under a stand-in for DeepSpeed's `zero.Init`, within which transformers builds a model for ZeRO-3.

It wraps the `__init__` of every class of modules, also of those that are made meanwhile, and on leaving gives each
class the one that it has saved or inherits. Inside, torch's constructors give 16-bit tensors on the accelerator.
"""

import contextlib
import copy
import functools
from collections import Counter
from types import FunctionType

import pytest
import torch
from torch import nn

import liger_kernels
from liger_kernels._recognize import premises

from .models import assert_same_step, batch, pair

HOME = "deepspeed.runtime.zero.partition_parameters"
CONSTRUCTORS = ("tensor", "empty", "zeros", "ones", "full", "arange", "eye", "randn")
SAVED, BUSY = "_saved_init", "_is_being_built"


def classes_below(cls):
    return {cls}.union(*map(classes_below, cls.__subclasses__()))


@contextlib.contextmanager
def wrapped_inits():
    """Counts how often each module would be partitioned: once its outermost `__init__` has ended."""
    partitioned = Counter()

    def wrap(cls, **_):
        if (init := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(init)
        def wrapper(module, *arguments, **named):
            if hasattr(module, BUSY):
                return init(module, *arguments, **named)
            setattr(module, BUSY, True)
            init(module, *arguments, **named)
            delattr(module, BUSY)
            partitioned[module] += 1

        setattr(cls, SAVED, init)
        cls.__init__ = wrapper

    with_own = {cls for cls in classes_below(nn.Module) if "__init__" in vars(cls)}
    without = classes_below(nn.Module) - with_own
    for cls in with_own:
        wrap(cls)
    nn.Module.__init_subclass__ = classmethod(wrap)
    try:
        yield partitioned
    finally:
        del nn.Module.__init_subclass__
        for cls in classes_below(nn.Module):
            cls.__init__ = getattr(cls, SAVED)
        for cls in classes_below(nn.Module):  # DeepSpeed leaves these, but other tests replace a parent's
            if SAVED in vars(cls):
                delattr(cls, SAVED)
            elif cls in without:
                del cls.__init__


@contextlib.contextmanager
def wrapped_constructors():
    """The meta device stands for the accelerator."""

    def wrapped(constructor):
        def construct(*arguments, **named):
            tensor = constructor(*arguments, **named | {"device": named.get("device") or "meta"})
            return tensor.half() if tensor.is_floating_point() else tensor

        return FunctionType(construct.__code__, {"__name__": HOME}, closure=construct.__closure__)

    with pytest.MonkeyPatch.context() as patches:
        for name in CONSTRUCTORS:
            patches.setattr(torch, name, wrapped(getattr(torch, name)))
        yield


@pytest.fixture
def forget_verdicts(monkeypatch):
    """All code is then recognised anew, and gets new classes."""

    def forget():
        for each in (*premises._of_things.values(), *premises._of_copies.values()):
            monkeypatch.setattr(each, "hold", lambda: False)

    return forget


@pytest.mark.slow
@pytest.mark.usefixtures("formulas")
@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v4", "gpt_oss"])
def test_a_model_that_is_patched_inside_is_as_fused_as_any(device, forget_verdicts, name):
    (plain, outside), inputs = pair(name, device, experts=None), batch(device=device)
    assert_same_step(outside, plain, inputs)
    inside, want = copy.deepcopy(plain), liger_kernels.patch(copy.deepcopy(plain))
    forget_verdicts()
    with wrapped_inits(), wrapped_constructors():
        assert liger_kernels.patch(inside) == want
    assert_same_step(inside, plain, inputs)
    assert liger_kernels.last_step(inside) == liger_kernels.last_step(outside)


@pytest.mark.slow
def test_each_module_is_partitioned_once(device, launches, forget_verdicts):
    (plain, earlier), inputs = pair("qwen3", device), batch(device=device)
    forget_verdicts()
    liger_kernels.patching.apply_liger_kernel_to_qwen3()
    for cls in type(plain), type(earlier):
        with wrapped_inits() as partitioned:
            model = cls(plain.config).to(device)
        assert {partitioned[module] for module in model.modules() if list(module.parameters())} == {1}
        model.load_state_dict(plain.state_dict())
        launches.clear()
        assert_same_step(model, plain, inputs)
        assert {"norm_rope_kernel", "glu_kernel", "token_kernel"} <= set(launches)
    liger_kernels.patching.stop_patching_new_models()
    assert type(type(model)(plain.config)) is type(plain)
    liger_kernels.unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
