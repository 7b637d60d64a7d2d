import json

import pytest

from .harness import PROGRAMS, REPO_ID, ROOT, build_project, copy_project, python, read_files, release, unavailable

PUBLISH = ROOT / "scripts" / "publish.py"


@pytest.fixture(autouse=True)
def hub_client_that_commits_to_kernel_repos():
    if release("huggingface_hub") < (2, 0):
        unavailable("publishing needs huggingface_hub 2")


def variant_files(build):
    return {f"build/{name}": data for name, data in read_files(build).items() if name != "CARD.md"}


@pytest.mark.slow
def test_a_published_build_loads_through_get_kernel(build, hub, hub_variables, stack):
    assert f"{REPO_ID}/tree/v1" in python(PUBLISH, "--build", build, **hub_variables)
    assert hub.files(REPO_ID, "main") == {"README.md": (build / "CARD.md").read_bytes()}
    assert hub.files(REPO_ID, "v1").items() >= variant_files(build).items()
    assert not hub.private
    loaded_from = python(PROGRAMS / "run_ops.py", REPO_ID, path=stack, **hub_variables)
    assert str(hub_variables["HF_HUB_CACHE"]) in loaded_from
    assert hub.resolve(REPO_ID, "v1") in loaded_from


def test_publishing_deletes_only_what_it_supersedes(hub, hub_variables, tmp_path):
    project = copy_project(tmp_path / "project")
    (project / "benchmarks").mkdir()
    (project / "benchmarks" / "benchmark.py").write_text("# timed")
    (project / "benchmarks" / "chart.py").write_text("# not for the Hub")
    expected = {**variant_files(build_project(project, project / "build")), "benchmarks/benchmark.py": b"# timed"}

    hub.commit(REPO_ID, "main", {"build/torch-universal/__init__.py": b"", ".gitattributes": b""})
    python("scripts/publish.py", cwd=project, **hub_variables)
    assert hub.files(REPO_ID, "v1") == {**expected, ".gitattributes": b""}
    assert "build/torch-universal/__init__.py" in hub.files(REPO_ID, "main")

    kept = {"build/torch-metal/__init__.py": b""}
    stale = {"build/torch-cpu/gone.py": b"", "build/torch-cpu/layers.py": b"", "benchmarks/benchmark_gone.py": b""}
    hub.commit(REPO_ID, "v1", {**kept, **stale})
    python("scripts/publish.py", cwd=project, **hub_variables)
    assert hub.files(REPO_ID, "v1") == {**expected, **kept}


def test_publishing_to_a_private_repo_of_another_name(build, hub, hub_variables):
    python(PUBLISH, "--build", build, "--repo-id", "someone/norms", "--private", **hub_variables)
    assert hub.private == set(hub.branches) == {"someone/norms"}
    assert hub.files("someone/norms", "v1").items() >= variant_files(build).items()


def test_bad_input_is_named_and_nothing_is_uploaded(build, hub, hub_variables, tmp_path):
    def refusal(*arguments, **variables):
        output = python(PUBLISH, "--build", build, *arguments, fails=True, **hub_variables | variables)
        assert "Traceback" not in output
        return output

    assert "holds no build" in refusal("--build", tmp_path / "missing")
    assert "error: --repo-id" in refusal("--repo-id", "a/b/c")
    assert "hf auth login" in refusal(HF_TOKEN="hf_wrong")
    manifest = build / "torch-xpu" / "metadata.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    assert "mixes the versions [1, 2]" in refusal()
    (build / "torch-cuda" / "layers.py").write_text("")
    assert "torch-cuda does not match its digest" in refusal()
    assert not hub.branches
