"""PolyNorm as a differentiable function."""

from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import as_one_element
from .._shared.split_autograd import differentiable
from .._shared.split_rows import Parameters
from .passes import backward, forward
from .reference import reference

_poly_norm = differentiable(reference, forward, backward)


def liger_poly_norm(X: Tensor, W: Tensor, B: Tensor | None, eps: float = 1e-6, in_place: bool = True) -> Tensor:
    """`W[0] * rms_norm(X³) + W[1] * rms_norm(X²) + W[2] * rms_norm(X) + B`, in X's dtype. `B` has one element."""
    B = None if B is None else as_one_element(B)
    rt.require(W=W)
    rt.check_floats(X=X, W=W, B=B)
    rt.check_shape((3,), W=W)
    rt.check_shape((1,), B=B)
    rt.check_number("eps", eps, 0)
    return _poly_norm(X, Parameters(weight=W, bias=B), float(eps))
