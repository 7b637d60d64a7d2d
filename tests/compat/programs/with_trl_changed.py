"""A TRL whose private function is not the one that we know keeps it, and the report says so."""

from unittest import mock

import trl.trainer.utils
from small import LAYERS, compare
from trl.kernels import ChunkedLogProbFunction
from trl_trainers import SFT, build, reason_against, train

import liger_kernels


class WithAnotherArgument(ChunkedLogProbFunction):
    @staticmethod
    def forward(ctx, *arguments, smoothing=0.0):
        return ChunkedLogProbFunction.forward(ctx, *arguments)


class WithOtherValues(ChunkedLogProbFunction):
    @classmethod
    def apply(cls, hidden, weight, bias, targets, temperature, *rest):
        return super().apply(hidden, weight, bias, targets, 1.01 * temperature, *rest)


class WithOtherGradients(ChunkedLogProbFunction):
    @staticmethod
    def backward(ctx, *gradients):
        hidden, *rest = ChunkedLogProbFunction.backward(ctx, *gradients)
        return 1.01 * hidden, *rest


def check(function, reason, *, replaced_after_the_patch=False):
    def run(ours):
        trainer = build(SFT)
        if ours and replaced_after_the_patch:
            liger_kernels.patch(trainer.model)
        with mock.patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", function):
            if ours and not replaced_after_the_patch:
                assert liger_kernels.patch(trainer.model).left[""] == reason
            found = train(SFT, trainer)
            assert not ours or reason_against(trainer.model, "log_probs") == reason
        return found

    compare(run, LAYERS)


# In the interpreter a probe launches kernels too, so each verdict is reached before the runs.
for function in ChunkedLogProbFunction, WithOtherValues, WithOtherGradients:
    with mock.patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", function):
        liger_kernels.patch(build(SFT).model)

THEIRS = f"the log-probability function of TRL {trl.__version__}"
check(WithAnotherArgument, f"{THEIRS} takes other arguments")
check(WithOtherValues, f"{THEIRS} gives other results")
check(WithOtherGradients, f"{THEIRS} gives other results")
check(WithOtherValues, "another tool has replaced TRL's function", replaced_after_the_patch=True)
