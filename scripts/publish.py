"""Upload a build to the Hub: the variants and benchmarks to the version branch, and the card to main."""

import argparse
import json
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from build import ROOT, digest, read_config, read_tree

BENCHMARKS = "benchmarks/benchmark*.py"  # What `kernels benchmark` looks for.


def read_build(directory: Path) -> tuple[str, dict[str, bytes]]:
    """The version branch, and the variants' files by their path in the repo. Refuses a build that was edited."""
    manifests = sorted(directory.glob("torch-*/metadata.json"))
    if not manifests or not (directory / "CARD.md").is_file():
        raise ValueError(f"{directory} holds no build; run scripts/build.py first")
    versions: set[int] = set()
    files: dict[str, bytes] = {}
    for manifest in manifests:
        variant = read_tree(manifest.parent)
        files |= {f"build/{manifest.parent.name}/{name}": data for name, data in variant.items()}
        metadata = json.loads(variant.pop(manifest.name))
        if metadata.get("digest") != digest(variant):
            raise ValueError(f"{manifest.parent} does not match its digest; build it again")
        versions.add(metadata["version"])
    if len(versions) > 1:
        raise ValueError(f"{directory} mixes the versions {sorted(versions)}")
    return f"v{versions.pop()}", files


def upload(api: HfApi, repo_id: str, branch: str, files: dict[str, bytes]) -> None:
    """Put `files` on `branch` in one commit, and delete what they supersede."""
    is_new = all(ref.name != branch for ref in api.list_repo_refs(repo_id, repo_type="kernel").branches)
    if is_new:
        api.create_branch(repo_id, branch=branch, repo_type="kernel")
    # A new branch inherits main's builds, which belong to another version. An old one keeps other variants.
    variants = {name.split("/")[1] for name in files if name.startswith("build/")}
    superseded = [BENCHMARKS, *(["build/*"] if is_new else (f"build/{variant}/*" for variant in variants))]
    tree = api.list_repo_tree(repo_id, recursive=True, revision=branch, repo_type="kernel")
    leftovers = [entry.path for entry in tree if isinstance(entry, RepoFile) and entry.path not in files]
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(path) for path in leftovers if any(fnmatch(path, glob) for glob in superseded)),
        *(CommitOperationAdd(path, data) for path, data in sorted(files.items())),
    ]
    api.create_commit(repo_id, operations, commit_message="Upload the build", revision=branch, repo_type="kernel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="default: build")
    parser.add_argument("--repo-id", default=read_config()["hub"]["repo-id"], help="default: %(default)s")
    parser.add_argument("--private", action="store_true", help="if the repo has to be created, make it private")
    args = parser.parse_args()
    try:
        branch, files = read_build(args.build)
    except ValueError as error:
        parser.error(f"--build: {error}")
    if huggingface_hub.__version__.startswith(("0.", "1.")):
        parser.error("huggingface_hub 1 cannot commit to a kernel repo: pip install -U huggingface_hub")
    files |= {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in ROOT.glob(BENCHMARKS)}

    api = HfApi()
    try:
        url = api.create_repo(args.repo_id, repo_type="kernel", private=args.private or None, exist_ok=True)
        upload(api, url.repo_id, branch, files)
        card = CommitOperationAdd("README.md", args.build / "CARD.md")
        api.create_commit(url.repo_id, [card], commit_message="Update the card", repo_type="kernel")
    except HFValidationError as error:
        parser.error(f"--repo-id: {error}")
    except OfflineModeIsEnabled:
        parser.exit(1, "HF_HUB_OFFLINE is set, so nothing can be published.\n")
    except HfHubHTTPError as error:
        parser.exit(1, f"The Hub refused the upload to {args.repo_id}. Is `hf auth login` done?\n{error}\n")
    print(f"Published {len(files)} files to {url}/tree/{branch}")


if __name__ == "__main__":
    main()
