"""Whether an Ascend machine's CANN, torch, torch_npu and triton-ascend fit together.

A mismatch can stop `import torch` or `import triton`, and this package with them. So this file reads only metadata,
needs only the standard library, and also runs as a script.
"""

import csv
import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from typing import Literal, NamedTuple

HUAWEI_INDEX = "https://mirrors.huaweicloud.com/ascend/repos/pypi"
OLDEST_TORCH = (2, 7)
_LIBRARY = "triton/_C/libtriton.so"  # triton and triton-ascend each install their own


class Pairing(NamedTuple):
    """The releases that are made for a series of CANN."""

    cann: str
    triton_ascend: str
    torch_npu: tuple[str, ...]


PAIRINGS = (
    Pairing("8.5", "3.2.0", ("2.7.1.post2", "2.8.0.post2", "2.9.0")),
    Pairing("9.0", "3.2.1", ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2", "2.10.0.post2")),
    Pairing("9.1", "3.2.2", ("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0")),
)


class Stack(NamedTuple):
    """Versions, each empty where none is found."""

    cann: str
    torch: str
    torch_npu: str
    triton: str
    triton_ascend: str
    has_backend: bool  #: whether the `triton` package has an Ascend backend, from whichever distribution
    is_overwritten: bool  #: whether triton-ascend's library is not the one that it installed


class Finding(NamedTuple):
    kind: Literal["Mismatch", "Untested"]  #: known not to work, or merely not known to
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


def version_of(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def cann_version() -> str:
    """That of the toolkit whose set_env.sh has been sourced."""
    home = os.environ.get("ASCEND_HOME_PATH")
    for info in Path(home).glob("*-linux/ascend_toolkit_install.info") if home else ():
        if os.access(info, os.R_OK) and (found := re.search(r"(?m)^version=(\S+)", info.read_text(errors="replace"))):
            return found[1]
    return ""


def _has_backend() -> bool:
    spec = util.find_spec("triton")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "backends", "ascend", "compiler.py").exists() for folder in folders or ())


def _is_overwritten(distribution: metadata.Distribution) -> bool:
    """Reads the record itself, since from Python 3.12 on `files` leaves out those that are gone."""
    library = Path(str(distribution.locate_file(_LIBRARY)))
    size_now = str(library.stat().st_size) if library.exists() else None
    record = csv.DictReader((distribution.read_text("RECORD") or "").splitlines(), ("path", "hash", "size"))
    return any(file["path"] == _LIBRARY and file["size"] not in ("", size_now) for file in record)


def installed() -> Stack:
    triton_ascend = version_of("triton-ascend")
    return Stack(
        cann=cann_version(),
        torch=version_of("torch"),
        torch_npu=version_of("torch_npu"),
        triton=version_of("triton"),
        triton_ascend=triton_ascend,
        has_backend=_has_backend(),
        is_overwritten=bool(triton_ascend) and _is_overwritten(metadata.distribution("triton-ascend")),
    )


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers: (2, 7, 1) of 2.7.1.post4 and of 2.7.1+cpu."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def _public(version: str) -> str:
    return version.partition("+")[0]


def _pairing(stack: Stack) -> Pairing | None:
    return next((each for each in PAIRINGS if _release(each.cann) == _release(stack.cann)[:2]), None)


def _triton_remedy(stack: Stack) -> str:
    pairing = _pairing(stack)
    version = pairing.triton_ascend if pairing else "<the release for your CANN>"
    removal = "pip uninstall -y triton triton-ascend && " if stack.triton or stack.triton_ascend else ""
    return f"Run `{removal}pip install triton-ascend=={version} --extra-index-url {HUAWEI_INDEX}`."


def _of_torch(stack: Stack) -> Iterator[Finding]:
    if not stack.torch:
        yield Finding("Mismatch", "torch is not installed.")
    elif _release(stack.torch) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        yield Finding("Mismatch", f"liger_kernels needs torch {oldest} or later, not {stack.torch}.")
    if not stack.torch_npu:
        yield Finding("Untested", "no distribution named torch_npu is installed.")
    elif stack.torch and (wanted := _release(stack.torch_npu)[:3]) != _release(stack.torch)[:3]:
        text = f"torch_npu {stack.torch_npu} is built for torch {'.'.join(map(str, wanted))}, not {stack.torch}."
        yield Finding("Untested" if wanted[:2] == _release(stack.torch)[:2] else "Mismatch", text)


def _of_triton(stack: Stack) -> Iterator[Finding]:
    ours, remedy = f"triton-ascend {stack.triton_ascend}", _triton_remedy(stack)
    if stack.is_overwritten:
        cause = f"triton {stack.triton} has overwritten" if stack.triton else "something has removed or changed"
        yield Finding("Mismatch", f"{cause} the files of {ours}. {remedy}")
    elif not stack.has_backend:
        yield Finding("Mismatch", f"no Triton with an Ascend backend is installed. {remedy}")
    elif not stack.triton_ascend:
        yield Finding("Untested", "Triton's Ascend backend is from no distribution named triton-ascend.")
    elif _release(stack.triton_ascend) <= (3, 2, 0):  # later ones depend on triton, and install themselves over it
        if _release(stack.cann) >= (9,):
            yield Finding("Mismatch", f"{ours} cannot build its driver against CANN {stack.cann}. {remedy}")
        elif stack.triton:
            yield Finding("Untested", f"{ours} is not made to share its folder with triton {stack.triton}. {remedy}")


def _of_cann(stack: Stack) -> Iterator[Finding]:
    pairing = _pairing(stack)
    if not stack.cann:
        yield Finding("Untested", "CANN's version is not found under ASCEND_HOME_PATH, which its set_env.sh sets.")
    elif pairing is None:
        yield Finding("Untested", f"CANN {stack.cann} is none of {', '.join(each.cann for each in PAIRINGS)}.")
    else:
        for name, version, known in (
            ("triton-ascend", stack.triton_ascend, (pairing.triton_ascend,)),
            ("torch_npu", stack.torch_npu, pairing.torch_npu),
        ):
            if version and _public(version) not in known:
                yield Finding("Untested", f"{name} {version} on CANN {stack.cann}, which takes {' or '.join(known)}.")


def findings(stack: Stack) -> list[Finding]:
    """What stands between this stack and an NPU."""
    return [*_of_torch(stack), *_of_triton(stack), *_of_cann(stack)]


def has_mismatch(found: list[Finding]) -> bool:
    return any(finding.kind == "Mismatch" for finding in found)


def main() -> int:
    found = findings(installed())
    print("\n".join(map(str, found)) or "CANN, torch, torch_npu and triton-ascend are made for each other.")
    return 2 if has_mismatch(found) else 0


if __name__ == "__main__":
    sys.exit(main())
