"""The loss on one rank's words of a sharded vocabulary, whose kernel finds partials and may not have the label."""

from unittest import mock

import torch

from liger_kernels.ops.token_stats import passes
from liger_kernels.ops.token_stats.op import token_stats
from liger_kernels.ops.token_stats.reference import StatsOptions
from liger_kernels.ops.token_stats.shards import Shard

from .case import Case


def second_of_two(new, rows, words, options, class_weight=None):
    shard = Shard("no group is asked", rank=1, ranks=2, first=words, widest=words, vocabulary=2 * words)
    with mock.patch.object(passes, "from_each_rank", lambda partials, _: torch.stack((partials, partials))):
        return token_stats(new(rows, words), new(rows, dtype=torch.int32), options, class_weight, shard)


def with_every_option(new, rows, words):
    options = StatsOptions(scale=0.7, softcap=30.0, entropy=True, total=True, argmax=True)
    return second_of_two(new, rows, words, options, new(words, dtype=torch.float32, grad=False))


CASES = [
    Case("sharded_loss", lambda *a: second_of_two(*a, StatsOptions()), [16032, 6283]),
    Case("sharded_loss_options", with_every_option, [18992]),
]
