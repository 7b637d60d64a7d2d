"""Running someone else's forward on small CPU tensors, under watch, to learn what it computes.

Agreement on random inputs proves that two functions are the same only if neither has a special case. So a probe
fails if the code branches, uses a torch op that is not plain smooth arithmetic, or reads an attribute that it was
not offered.
"""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any, Generic, TypeAlias, TypeVar

import torch

from .._runtime.private import SMOOTH_OPS, TorchDispatchMode

Formula = TypeVar("Formula")
#: A module's class. Its `forward` is anyone's code.
ModuleClass: TypeAlias = type[torch.nn.Module]
Function = Callable[..., Any]
OTHER_DTYPE = "its result has another dtype than the kernels give"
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


class OnlyKnownOps(TorchDispatchMode):
    """The smooth ones, those that are named, and with `elementwise` all that work on each element by itself."""

    def __init__(self, also: tuple[str, ...] = (), *, elementwise: bool = False) -> None:
        super().__init__()
        self.allowed, self.elementwise = _SMOOTH.union(also), elementwise

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        is_elementwise = self.elementwise and torch.Tag.pointwise in func.tags
        if func.overloadpacket.__name__ not in self.allowed and not is_elementwise:
            raise UnknownForward(f"it uses the operation `{func.overloadpacket.__name__}`")
        return func(*args, **(kwargs or {}))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _require_straight(function: object, seen: tuple[object, ...] = ()) -> None:
    """Neither the function nor a helper that it names may branch or store anything but locals."""
    if not isinstance(function, FunctionType):
        raise UnknownForward(f"it is a {type(function).__name__}, not a Python function")
    if function in seen or (function.__module__ or "").split(".")[0] == "torch":
        return
    if (function.__module__, function.__name__) in _SHAPE_HELPERS:
        return
    named = [cell.cell_contents for cell in function.__closure__ or ()]
    for code in codes_in(function.__code__):
        instructions = [each for each in dis.get_instructions(code) if each.opname != "TO_BOOL"]
        for last, this in itertools.pairwise(instructions):
            if "_IF_" in this.opname and not (last.opname == "LOAD_ATTR" and last.argval in _SWITCHES):
                raise UnknownForward(f"`{function.__code__.co_name}` branches")
            if this.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"):
                raise UnknownForward(f"`{function.__code__.co_name}` assigns to an attribute, an item or a global")
        named += [function.__globals__.get(name) for name in code.co_names]
    for helper in named:
        if isinstance(helper, FunctionType):
            _require_straight(helper, (*seen, function))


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


def noise(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> torch.Tensor:
    """Not from `torch.randn`, which DeepSpeed replaces for all threads while it builds a model."""
    generator = torch.Generator().manual_seed(seed)
    return torch.normal(0.0, 1.0, shape, generator=generator, dtype=dtype).requires_grad_()


def same(got: torch.Tensor, want: torch.Tensor, *inputs: torch.Tensor) -> bool:
    """In value and in gradient, which differs where a forward detaches something."""
    if got.shape != want.shape or not got.requires_grad:
        return False
    upstream = noise(*got.shape, seed=9)
    first, second = (
        (y, *torch.autograd.grad(y, inputs, upstream, retain_graph=True, materialize_grads=True)) for y in (got, want)
    )
    return all((a - b).norm() <= 3e-6 * b.norm() for a, b in zip(first, second, strict=True))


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
    known: dict[tuple[object, ...], Finding[Formula]] = {}

    def finding(cls: ModuleClass, *settings: bool) -> Finding[Formula]:
        key = cls, cls.forward, settings  # a class may be given another forward
        if key not in known:
            known[key] = examine(probe, cls, *settings)
        return known[key]

    return finding


def original_function(cls: ModuleClass) -> Function | None:
    """The function that `kernels` wrapped in this module class, or None for a class that was written as one."""
    if cls.__name__ != "Func":  # a decorator may have a `func` too
        return None
    names, cells = cls.forward.__code__.co_freevars, cls.forward.__closure__
    return cells[names.index("func")].cell_contents if cells and "func" in names else None


def written_forward(cls: ModuleClass) -> Function:
    """What the class's author wrote: its forward, or the function that `kernels` wrapped."""
    return original_function(cls) or cls.forward


def module_of_code(function: object) -> str:
    """Where its own code was written, or "". For a decorator's wrapper, `home_of` would name what that wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def home_of(function: object) -> tuple[str, str]:
    """The module, and the class or function in it, where this was written."""
    outermost, _, _ = getattr(function, "__qualname__", "").partition(".")
    return getattr(function, "__module__", ""), outermost
