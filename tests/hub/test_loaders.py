"""What a plain `publish.py` uploads works in each release of `kernels`, by each way that it has to name a build."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from .harness import PROGRAMS, PUBLISH, REPO_ID, ROOT, build_project, loader_path, python, require_publishing_client
from .mock_hub import running_hub

pytestmark = pytest.mark.slow

OWN_REPO_ID = "someone/fast-norms"
LISTS = Path(__file__).parent / "environments"
RELEASES = sorted(path.stem.removeprefix("kernels-") for path in LISTS.glob("kernels-*.txt"))


class Load(NamedTuple):
    options: dict[str, str | int]
    revision: str


UNVERSIONED = Load({}, "main")
BY_TAG = Load({"version": ">=1,<2"}, "v1.0.0")
BY_BRANCH = Load({"version": 1}, "v1")


class Loader(NamedTuple):
    repo_type: str
    loads: list[Load]
    npu_variant: str


LOADERS = {
    "0.11.0": Loader("model", [BY_TAG, UNVERSIONED], "torch-universal"),
    "0.11": Loader("model", [BY_TAG, UNVERSIONED], "torch-npu"),
    "0.12": Loader("model", [BY_TAG, BY_BRANCH, UNVERSIONED], "torch-npu"),
    "0.13": Loader("model", [BY_TAG, BY_BRANCH, UNVERSIONED], "torch-npu"),
    "0.14": Loader("kernel", [BY_BRANCH, UNVERSIONED], "torch-npu"),
    "0.15": Loader("kernel", [BY_BRANCH], "torch-npu"),
    "0.16": Loader("kernel", [BY_BRANCH], "torch-npu"),
    "0.17": Loader("kernel", [BY_BRANCH], "torch-npu"),
    "0.18": Loader("kernel", [BY_BRANCH], "torch-npu"),
    "0.19": Loader("kernel", [BY_BRANCH], "torch-cann"),
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Loading changes nothing on it, so the tests share one."""
    require_publishing_client()
    folder = tmp_path_factory.mktemp("published")
    build_project(ROOT, folder / "build")
    with running_hub() as server:
        python(PUBLISH, cwd=folder, **server.variables(folder))
        python(PUBLISH, "--repo-id", OWN_REPO_ID, cwd=folder, **server.variables(folder))
        yield server


def assert_loads(release, repo, loads, hub_variables):
    arguments = (repo.id, json.dumps([load.options for load in loads]), repo.resolve("v1"))
    output = python(PROGRAMS / "load.py", *arguments, path=loader_path(release), **hub_variables)
    loaded = json.loads(re.search(r"(?m)^loaded: (.*)", output)[1])
    assert f"{loaded['release']}.".startswith(f"{release}.")
    for load, file in zip(loads, loaded["files"], strict=True):
        assert f"/snapshots/{repo.resolve(load.revision)}/build/" in file
    assert f"/build/{LOADERS[release].npu_variant}/" in loaded["on_npu"]


#: Each is loaded in the same way as a release next to it.
IN_BETWEEN = "0.13", "0.15", "0.17", "0.18"


@pytest.mark.parametrize(
    "release", [pytest.param(each, marks=[pytest.mark.exhaustive] if each in IN_BETWEEN else []) for each in RELEASES]
)
def test_each_release_loads_a_working_build(release, hub, hub_variables):
    loader = LOADERS[release]
    assert_loads(release, hub.repos[REPO_ID, loader.repo_type], loader.loads, hub_variables)


@pytest.mark.parametrize("release", ["0.11.0", "0.19"])
def test_the_call_on_the_card_loads_a_repo_of_another_name(release, hub, hub_variables):
    repo = hub.repos[OWN_REPO_ID, LOADERS[release].repo_type]
    call = re.search(r"get_kernel\(.*\)", repo.files("main")["README.md"].decode())[0]
    repo_id, options = eval(call, {"get_kernel": lambda repo_id, **options: (repo_id, options)})
    assert repo_id == OWN_REPO_ID
    assert_loads(release, repo, [Load(options, "v1")], hub_variables)
