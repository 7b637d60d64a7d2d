"""What someone else's module computes. Nothing here changes a module.

A forward is run once on small CPU tensors (probe.py), and compared with the formulas that the ops have: norms.py,
rotary.py, mlps.py, activations.py and linears.py each give a record of the one that matches. data_flow.py reads from
a forward's source how values pass between its parts, and hooks.py tells whether a call runs more than that forward.
steps.py takes a layer's forward apart, and layer_flow.py finds the steps that can be done as one.
choice.py is what the Hub's layers ask. This folder imports `fused`, `ops` and `_runtime`.
"""
