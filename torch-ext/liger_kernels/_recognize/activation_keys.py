"""The activations that the kernels have: `glu`'s name for each, by its name in a transformers config."""

ACTIVATION_KEYS = {name: name for name in ("silu", "gelu", "quick_gelu", "sigmoid")} | {
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
