"""A function of records as a torch custom op, whose schema allows only flat arguments. The annotations give it."""

import importlib.util
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, cast, get_args, get_origin

import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_SCHEMA_TYPES = {
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
}

if importlib.util.find_spec(".._ops", __package__):  # a Hub build has one, so that two builds can share a process
    _qualify = importlib.import_module(".._ops", __package__).add_op_namespace_prefix
else:
    _qualify = "liger_kernels::{}".format


class _Record(NamedTuple):
    """A NamedTuple or a tuple, and what each of its fields is: another record, or a type of the schema."""

    kind: type
    fields: tuple["_Record | str", ...]


def _described(hint: Any) -> _Record | str:
    if get_origin(hint) is tuple:
        return _Record(tuple, tuple(map(_described, get_args(hint))))
    if get_origin(hint) is Literal:
        return "str"
    if NoneType in get_args(hint):
        (inner,) = set(get_args(hint)) - {NoneType}
        return f"{_SCHEMA_TYPES[inner]}?"
    if issubclass(hint, tuple):
        return _Record(hint, tuple(map(_described, inspect.get_annotations(hint).values())))
    return _SCHEMA_TYPES[hint]


def _schema_types(described: _Record | str) -> Iterator[str]:
    if isinstance(described, str):
        yield described
    else:
        for field in described.fields:
            yield from _schema_types(field)


def _flattened(values: Iterable[object]) -> list[object]:
    flat: list[object] = []
    for value in values:
        flat += _flattened(value) if isinstance(value, tuple) else [value]
    return flat


def _rebuilt(described: _Record | str, flat: list[object]) -> Any:
    """Takes what it needs from the front of `flat`."""
    if isinstance(described, str):
        return flat.pop(0)
    values = [_rebuilt(field, flat) for field in described.fields]
    return tuple(values) if described.kind is tuple else described.kind(*values)


def as_custom_op(
    name: str, function: Callable[Parameters, Result], outputs: Callable[..., object]
) -> Callable[Parameters, Result]:
    """`function` as torch.compile may trace it. `outputs` stands in for it on fake tensors."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    names, defaults = tuple(signature.parameters), {p.name: p.default for p in parameters if p.default is not p.empty}
    takes = _Record(tuple, tuple(_described(p.annotation) for p in parameters))
    gives = _described(signature.return_annotation)

    def with_flat_arguments(target: Callable[..., object]) -> Callable[..., object]:
        def call(*flat: object) -> object:
            result = target(**dict(zip(names, _rebuilt(takes, list(flat)), strict=True)))
            return tuple(_flattened(result)) if isinstance(result, tuple) else result

        return call

    qualified = _qualify(name)
    namespace = getattr(torch.ops, qualified.partition("::")[0])
    if not hasattr(namespace, name):  # one build may be imported twice
        inputs = ", ".join(f"{kind} argument_{i}" for i, kind in enumerate(_schema_types(takes)))
        # torch.library.custom_op would put several layers of Python around every call.
        schema = f"({inputs}) -> ({', '.join(_schema_types(gives))})"
        torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(qualified, "CompositeExplicitAutograd", with_flat_arguments(function))
        torch.library.register_fake(qualified, with_flat_arguments(outputs))
    overload = getattr(namespace, name).default

    def traced(*arguments: object, **named: object) -> object:
        rest = [named[key] if key in named else defaults[key] for key in names[len(arguments) :]]
        result = overload(*_flattened([*arguments, *rest]))
        return result if isinstance(gives, str) else _rebuilt(gives, list(result))

    return cast(Callable[Parameters, Result], traced)
