"""Gated activations: activation(gate) * up."""
