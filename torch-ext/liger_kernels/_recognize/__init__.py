"""What someone else's module computes. Nothing here changes a module.

There are two ways to know. probe.py runs code on small CPU tensors. source.py gives a function's syntax tree, if that
is the code that runs, and syntax.py has the questions that all its readers share. premises.py tells when an answer has
lapsed. The other files each answer for one thing, with a record or with the reason why not:

- a formula: norms, rotary, activations, mlps, linears, adapters, convolutions, latent_keys, hyper_connections
- experts: gates, expert_weights, dense_experts
- attention's code: attention_input, attention_flow, vision
- a layer's code: steps, layer_flow, stream_mixing
- whether layers can do without padding: layer_stack, token_mixing, mixers, between_layers, handing_on
- a model's loss: loss_flow, logits_uses, scored_tokens
- what else a call runs: hooks, checkpoints
- the Hub's layers: choice, placeholders

This folder imports `fused`, `ops` and `_runtime`.
"""
