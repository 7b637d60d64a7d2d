"""`liger_kernel.transformers.trainer`. It needs TRL."""

from trl.experimental.orpo import ORPOTrainer

from liger_kernels.patching.integrations.orpo import FusedORPO


class LigerORPOTrainer(FusedORPO, ORPOTrainer):
    """TRL's `ORPOTrainer`, with the same loss and metrics, which never holds all the logits."""
