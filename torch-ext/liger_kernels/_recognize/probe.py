"""Running someone else's forward on small CPU tensors, under watch, to learn what it computes.

Agreement on random inputs proves that two functions are the same only if neither has a special case. So a probe
fails if the code branches, uses a torch op that is not plain smooth arithmetic, or reads an attribute that it was
not offered. And the inputs come in several `SCALES`, since at any one of them rounding hides some small term.
"""

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from .._runtime.private import SMOOTH_OPS, TorchDispatchMode
from .premises import codes_in as codes_in
from .premises import is_torchs, premises_of, verdict
from .premises import module_of_code as module_of_code

Formula = TypeVar("Formula")
#: A module's class. Its `forward` is anyone's code.
ModuleClass: TypeAlias = type[torch.nn.Module]
Function = Callable[..., Any]
OTHER_DTYPE = "its result has another dtype than the kernels give"
#: Of a probe's inputs. An added constant shows at the second, and a soft cap or a higher power at the third.
SCALES = (1.0, 2.0**-30, 2.0**10)
_SMOOTH = frozenset(
    "add sub rsub mul div neg pow square sqrt rsqrt reciprocal mean sum linalg_vector_norm "
    "silu sigmoid gelu tanh erf clone detach alias view unsqueeze squeeze expand slice select "
    "transpose split split_with_sizes unbind cat stack repeat view_as_complex view_as_real".split()
).union(SMOOTH_OPS)
# A branch on a switch is no special case: the probe is run for the setting that the module has.
_SWITCHES = ("with_scale",)
# This helper of Llama 4 branches on an axis's number, to build a shape.
_SHAPE_HELPERS = (("transformers.models.llama4.modeling_llama4", "reshape_for_broadcast"),)


class UnknownForward(BaseException):
    """Says why. Not an Exception, so that neither `hasattr` nor a handler in the probed code swallows it."""


@dataclass(frozen=True)
class Finding(Generic[Formula]):
    formula: Formula | None  #: None for a forward that is not known
    why_unknown: str = ""


class _WithinBounds(TorchFunctionMode):
    """A slice or a split that reaches past a small tensor takes all of it, and only a part of a real one.

    Either is an error here, as other sizes that do not fit are. A dispatch mode is not shown such a slice.
    """

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func.__name__ == "__getitem__" and _reaches_past(*args):
            raise RuntimeError("a slice reaches past the tensor")
        if func.__name__ in ("split", "chunk") and len(result) == 1:
            raise RuntimeError("a split leaves the tensor whole")
        return result


def _reaches_past(tensor: torch.Tensor, index: object) -> bool:
    entries = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    axis = 0
    for entry in entries:
        if isinstance(entry, slice) and tensor.shape[axis] > 1:  # an axis of one element is there to broadcast
            if any(bound is not None and abs(bound) > tensor.shape[axis] for bound in (entry.start, entry.stop)):
                return True
        axis += tensor.dim() - len(entries) + 1 if entry is Ellipsis else 1
    return False


class OnlyKnownOps(TorchDispatchMode):
    """The smooth ones, those that are named, and with `elementwise` all that work on each element by itself."""

    def __init__(self, also: tuple[str, ...] = (), *, elementwise: bool = False) -> None:
        super().__init__()
        self.allowed, self.elementwise = _SMOOTH.union(also), elementwise
        # Those that allow more try a real module, with its own sizes.
        self.within_bounds: Any = contextlib.nullcontext() if elementwise else _WithinBounds()

    def __enter__(self) -> Any:
        self.within_bounds.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.within_bounds.__exit__(*error)

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        is_elementwise = self.elementwise and torch.Tag.pointwise in func.tags
        if func.overloadpacket.__name__ not in self.allowed and not is_elementwise:
            raise UnknownForward(f"it uses the operation `{func.overloadpacket.__name__}`")
        return func(*args, **(kwargs or {}))


def require_torchs_own(function: Function) -> None:
    """Our formulas would call the replacement too, and agree. The kernels would not."""
    for name in premises_of(function).replaced:
        raise UnknownForward(f"another tool has replaced torch's `{name}`")


def _require_straight(function: object) -> None:
    """Neither the function nor a helper that it reaches may branch, import, or store anything but locals."""
    if not isinstance(function, FunctionType):
        raise UnknownForward(f"it is a {type(function).__name__}, not a Python function")
    require_torchs_own(function)
    reached = premises_of(function)
    for each in (*reached.functions, *reached.unfollowed):
        home = module_of_code(each)
        is_trusted = is_torchs(home) and is_torchs(each.__module__ or "")  # but not its decorator of another's function
        if not is_trusted and (home, each.__name__) not in _SHAPE_HELPERS:
            _require_straight_code(each.__code__)
            if each in reached.unfollowed and not hasattr(each, "__wrapped__"):
                raise UnknownForward(f"it calls `{each.__name__}` of {home}")


def require_straight_helpers(function: Function) -> None:
    """For a function whose own branches the caller has accounted for."""
    for each in premises_of(function).functions:
        if each is not function:
            _require_straight(each)


@functools.cache
def _require_straight_code(code: CodeType) -> None:
    for inner in codes_in(code):
        instructions = [each for each in dis.get_instructions(inner) if each.opname != "TO_BOOL"]
        for last, this in itertools.pairwise(instructions):
            if "_IF_" in this.opname and not (last.opname == "LOAD_ATTR" and last.argval in _SWITCHES):
                raise UnknownForward(f"`{code.co_name}` branches")
            if this.opname == "LOAD_GLOBAL" and this.argval in ("min", "max"):
                raise UnknownForward(f"`{code.co_name}` branches by `{this.argval}`")
            is_nonlocal = this.opname == "STORE_DEREF" and this.argval in code.co_freevars
            if is_nonlocal or this.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"):
                raise UnknownForward(f"`{code.co_name}` assigns to an attribute, an item or a global")
            if this.opname == "IMPORT_NAME":
                raise UnknownForward(f"`{code.co_name}` imports something")


def stand_in(cls: type, read: set[str] | None = None, /, **attributes: object) -> object:
    """A `self` with these attributes and the class's own methods. It adds each attribute that is read to `read`."""
    seen = set() if read is None else read

    class StandIn:
        def __getattr__(self, name: str) -> object:
            if name in attributes:
                seen.add(name)
                return attributes[name]
            method = inspect.getattr_static(cls, name, None)
            if not isinstance(method, FunctionType):
                raise UnknownForward(f"it reads the attribute `{name}`")
            _require_straight(method)
            return MethodType(method, self)

    return StandIn()


def run(function: Function, *arguments: object, **named: object) -> Any:
    _require_straight(function)
    with OnlyKnownOps():
        return function(*arguments, **named)


def run_as_is(function: Function, *arguments: object) -> Any:
    """For a caller that watches the operations by itself."""
    _require_straight(function)
    return function(*arguments)


def run_with_matmuls(function: Function, *arguments: object) -> torch.Tensor:
    _require_straight(function)
    with OnlyKnownOps(also=("t", "transpose", "permute", "mm", "addmm")):
        return function(*arguments)


def noise(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0, scale: float = 1.0) -> torch.Tensor:
    """Not from `torch.randn`, which DeepSpeed replaces for all threads while it builds a model."""
    generator = torch.Generator().manual_seed(seed)
    return torch.normal(0.0, scale, shape, generator=generator, dtype=dtype).requires_grad_()


def any_function(x: torch.Tensor) -> torch.Tensor:
    """Stands for a part. No sign or factor passes through it, and it hides neither a small input nor a large one."""
    return x * (1 + torch.sigmoid(x))


def is_close(got: torch.Tensor, want: torch.Tensor, tolerance: float = 3e-6) -> bool:
    """Relative to its size, whose square may be too small for fp32."""
    return got.shape == want.shape and bool((got - want).double().norm() <= tolerance * want.double().norm())


def same(got: torch.Tensor, want: torch.Tensor, *inputs: torch.Tensor) -> bool:
    """In value and in gradient, which differs where a forward detaches something."""
    if got.shape != want.shape or not got.requires_grad:
        return False
    upstream = noise(*got.shape, seed=9)
    first, second = (
        (y, *torch.autograd.grad(y, inputs, upstream, retain_graph=True, materialize_grads=True)) for y in (got, want)
    )
    return all(is_close(a, b) for a, b in zip(first, second, strict=True))


def examine(probe: Callable[..., Formula | None], *arguments: object) -> Finding[Formula]:
    """The probe's result, or the reason why it has none.

    It gets a thread of its own, where the caller's autocast, grad mode, default device and dispatch modes are off.
    """
    with ThreadPoolExecutor(1) as pool:
        try:
            formula = pool.submit(probe, *arguments).result()
        except UnknownForward as unknown:
            return Finding(None, str(unknown))
        except Exception as error:
            return Finding(None, f"a trial on small CPU tensors ends in {error!r}")
    return Finding(formula, "it matches none of the kernels' formulas" if formula is None else "")


def once_for_each_class(probe: Callable[..., Formula | None]) -> Callable[..., Finding[Formula]]:
    """`examine` for a probe that takes a class, and perhaps settings of its module."""
    return verdict(functools.partial(examine, probe))


def original_function(cls: ModuleClass) -> Function | None:
    """The function that `kernels` wrapped in this module class, or None for a class that was written as one."""
    if cls.__name__ != "Func":  # a decorator may have a `func` too
        return None
    names, cells = cls.forward.__code__.co_freevars, cls.forward.__closure__
    return cells[names.index("func")].cell_contents if cells and "func" in names else None


def written_forward(cls: ModuleClass) -> Function:
    """What the class's author wrote: its forward, or the function that `kernels` wrapped."""
    return original_function(cls) or cls.forward


def home_of(function: object) -> tuple[str, str]:
    """The module, and the class or function in it, where this was written."""
    outermost, _, _ = getattr(function, "__qualname__", "").partition(".")
    return getattr(function, "__module__", ""), outermost
