import ast
import importlib
import json

import pytest

from .harness import (
    PROGRAMS,
    REPO_ID,
    ROOT,
    SOURCE,
    build_project,
    copy_project,
    python,
    read_files,
    release,
    stack_path,
)

BACKEND_OF_VARIANT = {"cann": "cann", "npu": "cann", "cpu": "cpu", "cuda": "cuda", "rocm": "rocm", "xpu": "xpu"}


def kernel_id(build):
    return json.loads((build / "torch-cpu" / "metadata.json").read_text())["id"]


def test_the_parsers_of_kernels_accept_every_variant(build):
    parsers = importlib.import_module("kernels._rust" if release("kernels") >= (0, 19) else "kernels_data")
    assert {path.name for path in build.iterdir()} == {"CARD.md", *(f"torch-{name}" for name in BACKEND_OF_VARIANT)}
    sources = {name: data for name, data in read_files(SOURCE / "liger_kernels").items() if name.endswith(".py")}
    for name, backend in BACKEND_OF_VARIANT.items():
        variant = build / f"torch-{name}"
        metadata = parsers.Metadata.read_from_file(variant / "metadata.json")
        metadata.digest.validate(parsers.Digest.hash_variant(metadata.digest.algorithm, variant))
        assert (metadata.name.python_name, metadata.version, metadata.python_depends) == ("liger_kernels", 1, [])
        assert str(metadata.backend.backend_type) == backend
        assert metadata.id.startswith(f"_liger_kernels_{backend}_")
        files = read_files(variant)
        del files["metadata.json"]
        assert metadata.id in files.pop("_ops.py").decode()
        assert files == sources


def test_the_parser_of_kernels_accepts_build_toml():
    code = "import sys; from kernels._rust import Build; print(Build.open(sys.argv[1]).general.backends)"
    backends = python("-c", code, ROOT, path=stack_path("5.27")).lower()
    assert all(backend in backends for backend in BACKEND_OF_VARIANT.values())


def test_the_card_is_filled_in(build):
    from huggingface_hub import RepoCard

    card = RepoCard.load(build / "CARD.md")
    assert (card.data["library_name"], card.data["license"]) == ("kernels", "bsd-2-clause")
    assert f'get_kernel("{REPO_ID}", version=1)' in card.text
    assert "{{" not in card.content


def test_the_package_never_imports_itself_by_name():
    """The Hub loads it under a generated name, where such an import would fail or reach a pip install."""
    for path in (SOURCE / "liger_kernels").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert all(alias.name.split(".")[0] != "liger_kernels" for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level or node.module.split(".")[0] != "liger_kernels", path


def test_a_build_depends_on_the_content_alone(build, tmp_path):
    project = copy_project(tmp_path / "elsewhere")
    extra = project / "torch-ext" / "liger_kernels" / "ops" / "extra.py"
    extra.write_text("VALUE = 1\n")
    out = build_project(project, tmp_path / "out")
    assert (out / "torch-cpu" / "ops" / "extra.py").is_file()
    assert kernel_id(out) != kernel_id(build)

    extra.unlink()
    (out / "notes.txt").write_text("mine")
    assert read_files(build_project(project, out)) == {**read_files(build), "notes.txt": b"mine"}


@pytest.mark.parametrize("out", [".", "torch-ext/liger_kernels", "LICENSE"])
def test_a_bad_output_directory_is_refused(out, tmp_path):
    project = copy_project(tmp_path)
    before = read_files(project)
    assert "--out must" in python("scripts/build.py", "--out", out, cwd=project, fails=True)
    assert read_files(project) == before


def test_kernels_refuses_an_edited_file(build):
    for layers in build.glob("torch-*/layers.py"):
        layers.write_text(layers.read_text() + "\n# edited\n")
    code = "import kernels, pathlib, sys; kernels.get_local_kernel(pathlib.Path(sys.argv[1]))"
    output = python("-c", code, build, path=stack_path("5.27"), fails=True)
    assert "do not match the digest" in output
    assert "layers.py" in output


@pytest.mark.slow
def test_two_builds_and_the_package_share_a_process(build, tmp_path):
    project = copy_project(tmp_path / "other")
    with (project / "torch-ext" / "liger_kernels" / "__init__.py").open("a") as file:
        file.write("\n# another revision\n")
    python(PROGRAMS / "two_builds.py", build, build_project(project, project / "build"), path=[SOURCE])
