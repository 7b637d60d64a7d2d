"""A head that is sharded by vocabulary, as far as one card shows it: a rank's time, and the bytes that it sends."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_kernels as lk

from .case import LIGER, OURS, Case, Result, Settings, peer
from .losses import bare_matmuls, head, race_losses
from .traffic import Traffic, as_one_of, group_of_one


def one_rank_s_share(tokens: int, width: int, vocabulary: int, ranks: int, s: Settings) -> Result:
    """Liger skips the collectives in a group of one, and we do not."""
    x, weight = head(s, (tokens, width), vocabulary // ranks)
    target = torch.randint(len(weight), (len(x),), device=s.device)
    with group_of_one(s.device) as group:

        def per_token(library: Any, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
            return library.liger_fused_linear_scaled_cross_entropy_tp(x, weight, target, group).mean()

        def from_logits(library: Any, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
            return library.LigerVocabParallelCrossEntropy()(F.linear(x, weight)[None], target[None], group).mean()

        functions: dict[str, Any] = {
            OURS: partial(lk.liger_fused_linear_cross_entropy, shards=group),
            f"{OURS}, per token": partial(per_token, lk.nn),
            f"{OURS}, from logits": partial(from_logits, lk.nn),
        }
        if functional := peer("liger_kernel.transformers.functional", s):
            functions[LIGER] = partial(per_token, functional)
            functions[f"{LIGER}, from logits"] = partial(from_logits, peer("liger_kernel.transformers", s))
        return race_losses(s, functions, [x, weight, target], bare_matmuls(x, weight))


def bytes_sent(vocabulary: int, ranks: int, s: Settings) -> Result:
    """Counted as rank 0 makes its calls. The other ranks are stand-ins, which answer as it does."""
    x, weight = head(s, (1024, 4096), vocabulary // ranks)
    target = torch.randint(len(weight) * ranks, (len(x),), device=s.device)
    with as_one_of(ranks) as group, Traffic(echoes=True) as traffic:
        lk.liger_fused_linear_cross_entropy(x, weight, target, shards=group).backward()
    total = sum(call.sent(ranks) for call in traffic.calls) / len(x)
    of_loss = sum(call.sent(ranks) for call in traffic.calls if call.kind == "all_gather") / len(x)
    return Result({}, values={OURS: total, "of that, the loss": of_loss, "the input's gradient": total - of_loss})


CASES = [
    Case("shard", "8192 x 4096 x 128256", partial(one_rank_s_share, 8192, 4096, 128256, 8)),
    *(
        Case("traffic", f"{ranks} ranks, {vocabulary} words", partial(bytes_sent, vocabulary, ranks))
        for ranks in (2, 4, 8)
        for vocabulary in (32000, 128256)
    ),
]
