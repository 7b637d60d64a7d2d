"""Give your own class the Hub's RMSNorm kernel, on an Ascend NPU, a GPU or the CPU. It needs kernels 0.11+."""

import argparse
import inspect
import os

import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from torch import nn

SHAPES = [(1, 1, 1, 1), (1, 1, 1, 8), (1, 1, 7, 33), (1, 1, 16, 128), (1, 1, 64, 1000), (1, 1, 128, 1024)]


@use_kernel_forward_from_hub("RMSNorm")
class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(hidden_size))
        self.variance_epsilon = eps

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError("kernelize supplies the forward")


def best_device() -> str:
    """torch loads torch_npu by itself where that is installed."""
    for kind in ("npu", "cuda"):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return kind
    return "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo-id", default="kernels-community/liger_kernels", help="default: %(default)s")
    parser.add_argument("--trust-remote-code", action="store_true", help="for a publisher that the Hub does not trust")
    arguments = parser.parse_args()

    device = best_device()
    if device == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")  # or else the CPU gets PyTorch's formula, not the kernel

    # Old releases of kernels take no `version=1`, and new ones want a version or a revision. The branch serves all.
    options = {"layer_name": "LigerRMSNorm", "revision": "v1"}
    if "trust_remote_code" in inspect.signature(LayerRepository).parameters:
        options["trust_remote_code"] = arguments.trust_remote_code
    kind = "rocm" if device == "cuda" and torch.version.hip else device
    mapping = {"RMSNorm": {kind: LayerRepository(arguments.repo_id, **options)}}

    torch.manual_seed(0)
    for shape in SHAPES:
        norm, x = RMSNorm(shape[-1]).to(device), torch.randn(shape, dtype=torch.float32).to(device)
        with use_kernel_mapping(mapping):
            kernelize(norm, mode=Mode.INFERENCE, device=kind, use_fallback=False)
        with torch.no_grad():
            got = norm(x)
            want = norm.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon)
        torch.testing.assert_close(got, want)
        print(f"{shape} on {device}: differs from PyTorch by at most {(got - want).abs().max():.1e}")


if __name__ == "__main__":
    main()
