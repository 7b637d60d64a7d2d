"""Distributions that hold nothing but their metadata, installed in a folder or as wheels."""

import zipfile


def _metadata(name, version, requires):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join(lines + [f"Requires-Dist: {each}" for each in requires]) + "\n"


def _stem(name, version):
    return f"{name.replace('-', '_')}-{version}"


def install(site, name, version, requires=()):
    """Both Tritons write the same library, and triton-ascend a backend beside it."""
    files = {f"{_stem(name, version)}.dist-info/METADATA": _metadata(name, version, requires)}
    if name in ("triton", "triton-ascend"):
        files |= {"triton/__init__.py": "", "triton/_C/libtriton.so": f"the library of {name}"}
    if name == "triton-ascend":
        files["triton/backends/ascend/compiler.py"] = ""
    record = "".join(f"{path},,{len(text)}\n" for path, text in files.items())
    for path, text in {**files, f"{_stem(name, version)}.dist-info/RECORD": record}.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


def publish(index, name, version, requires=()):
    stem = _stem(name, version)
    with zipfile.ZipFile(index / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", _metadata(name, version, requires))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


def install_cann(home, version):
    (home / "aarch64-linux").mkdir(parents=True)
    text = f"package_name=Ascend-cann-toolkit\ninnerversion=V100\nversion={version}\narch=aarch64\n"
    (home / "aarch64-linux" / "ascend_toolkit_install.info").write_text(text)
