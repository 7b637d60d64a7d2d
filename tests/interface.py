"""The public names and their arguments. `make interface` adds the new ones to the record, and never drops any."""

import inspect
import json
import sys
from pathlib import Path

import liger_kernels

RECORD = Path(__file__).with_name("interface.json")


def arguments(function):
    """As they are written, without annotations. "*" stands before those that must be named."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        written.append(str(parameter.replace(annotation=parameter.empty)))
    return [text for text in written if text != "self"]


def _entries(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from _entries(f"{path}.{name}", getattr(value, name))
        return
    yield path, arguments(value) if callable(value) else []
    for method in ("forward", "apply") if inspect.isclass(value) else ():
        if getattr(getattr(value, method, None), "__module__", "").startswith("liger_kernels"):
            yield f"{path}.{method}", arguments(getattr(value, method))


def current():
    return dict(sorted(_entries("liger_kernels", liger_kernels)))


def positional(written):
    return written[: next((i for i, text in enumerate(written) if text.startswith("*")), len(written))]


def breaks(old, new):
    """The changes that would stop a call which worked before, or give it another meaning."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        before, now = old[name], new[name]
        found += [f"{name} has lost {text}" for text in before if text not in now and text != "*"]
        found += [f"{name} now needs {text}" for text in now if text not in before and not {"=", "*"} & set(text)]
        if positional(now)[: len(positional(before))] != positional(before):
            found.append(f"{name} no longer takes {', '.join(positional(before))} in this order")
    return found


def recorded():
    return json.loads(RECORD.read_text(encoding="utf-8"))


if __name__ == "__main__":
    if found := breaks(recorded(), current()):
        sys.exit("\n".join(found))
    lines = (f"{json.dumps(name)}: {json.dumps(written)}" for name, written in current().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
