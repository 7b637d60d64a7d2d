"""A stand-in for the layer that transformers would download."""

import torch
from torch import nn

from liger_kernels._register import ImportedLayer


class StockRMSNorm(nn.Module):
    def forward(self, hidden_states):
        return self.weight * torch.rms_norm(hidden_states, self.weight.shape, eps=self.variance_epsilon)


STOCK_NORM = ImportedLayer(StockRMSNorm)
