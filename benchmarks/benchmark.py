"""The cases that `kernels benchmark` runs on a build. This file is published alone, so it imports no other."""

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark


class LigerKernelsBenchmark(Benchmark):
    """fp32, since the runner checks results to an absolute 0.01. A CPU gets fewer rows."""

    seed = 0

    def setup(self) -> None:
        tokens = 16 if self.device == "cpu" else 4096
        self.x, self.up = torch.randn(2, tokens, 4096, device=self.device)
        self.weight = torch.randn(4096, device=self.device)
        self.q = self.x.view(1, tokens, 32, 128).transpose(1, 2)
        angles = torch.randn(1, tokens, 128, device=self.device)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.target = torch.randint(4096, (tokens,), device=self.device)

    def benchmark_rms_norm(self) -> None:
        self.out = self.kernel.rms_norm(self.x, self.weight, 1e-6)

    def verify_rms_norm(self) -> torch.Tensor:
        return self.weight * self.x * torch.rsqrt(self.x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def benchmark_swiglu(self) -> None:
        self.out = self.kernel.swiglu(self.x, self.up)

    def verify_swiglu(self) -> torch.Tensor:
        return F.silu(self.x) * self.up

    def benchmark_rope(self) -> None:
        self.out, _ = self.kernel.rope(self.q, self.q[:, :8], self.cos, self.sin)

    def verify_rope(self) -> torch.Tensor:
        q, _ = (x * self.cos + torch.cat((-x[..., 64:], x[..., :64]), -1) * self.sin for x in (self.q, self.q[:, :8]))
        return q

    def benchmark_cross_entropy(self) -> None:
        self.out = self.kernel.liger_cross_entropy(self.x, self.target)

    def verify_cross_entropy(self) -> torch.Tensor:
        return F.cross_entropy(self.x, self.target)
