"""An estimate of a kernel's cost on an Ascend 910B, from the compiler's IR. `make ascend-costs` prints its table.

It ranks two versions of a kernel, and shows waste. It is no timing: none of its figures has been compared with a card.
"""
