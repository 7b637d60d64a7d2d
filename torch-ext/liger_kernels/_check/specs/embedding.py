"""The embedding."""

import torch.nn.functional as F
from torch import Tensor

from ...nn.embedding import LigerEmbeddingFunction
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep


def _lookup(new: Inputs) -> tuple[Tensor, Tensor]:
    """Index 0 is frequent, as padding is."""
    return new(new.vocabulary, new.hidden), new.labels().clamp(min=0)


SPECS = [
    OpSpec(
        "LigerEmbeddingFunction",
        inputs=_lookup,
        ours=LigerEmbeddingFunction.apply,
        eager=lambda weight, indices: F.embedding(indices, weight),
        sweep=Sweep("hidden", (4096, 1, 577, 32768)),
        benchmarks=(),
        forward_kernel=False,
    ),
]
