"""Upload a build to the Hub, in every form that a release of `kernels` from 0.11 on looks for."""

import argparse
import json
import re
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalTokenNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

from build import ROOT, digest, read_config, read_tree

BENCHMARKS = "benchmarks/benchmark*.py"  # What `kernels benchmark` looks for.
REPO_TYPES = ("kernel", "model")  # kernels 0.14 and later read the first, and earlier releases the second.
TRUSTED_PUBLISHER = "kernels-community"
REMEDIES = """Is `hf auth login` done? Without write access, pass --create-pr or a --repo-id of your own.
An account must be granted the creation of kernel repos; until then, --repo-type model serves kernels 0.11 to 0.13."""

Files = dict[str, bytes]


@dataclass(frozen=True)
class Build:
    version: int
    variants: dict[str, Files]  # By folder name, such as torch-cuda.
    card: str

    @property
    def version_branch(self) -> str:
        return f"v{self.version}"


@dataclass(frozen=True)
class Repo:
    """One of the two repositories that share an id. A read of one that does not exist raises."""

    api: HfApi
    id: str
    type: str

    def __str__(self) -> str:
        return f"the {self.type} repo {self.id}"

    def url(self, branch: str) -> str:
        prefix = "kernels/" if self.type == "kernel" else ""
        return f"{self.api.endpoint}/{prefix}{self.id}/tree/{branch}"

    def exists(self) -> bool:
        return self.api.repo_exists(self.id, repo_type=self.type)

    def is_private(self) -> bool:
        return bool(self.api.repo_info(self.id, repo_type=self.type).private)

    def branches(self) -> set[str]:
        return {ref.name for ref in self.api.list_repo_refs(self.id, repo_type=self.type).branches}

    def paths(self, branch: str) -> list[str]:
        return self.api.list_repo_files(self.id, revision=branch, repo_type=self.type)

    def read(self, branch: str, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            file = self.api.hf_hub_download(self.id, path, revision=branch, repo_type=self.type, cache_dir=cache)
            return Path(file).read_bytes()

    def commit(self, branch: str, files: Files, deleted: list[str], *, create_pr: bool) -> CommitInfo:
        """One commit, so that no loader sees half a build. The client skips it when nothing would change."""
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(path) for path in deleted),
            *(CommitOperationAdd(path, data) for path, data in sorted(files.items())),
        ]
        message = "Upload the build" if variants_in(list(files)) else "Update the card"
        return self.api.create_commit(
            self.id, operations, commit_message=message, revision=branch, repo_type=self.type, create_pr=create_pr
        )


def read_build(directory: Path) -> Build:
    """Refuses a build that was edited."""
    manifests = sorted(directory.glob("torch-*/metadata.json"))
    if not manifests or not (directory / "CARD.md").is_file():
        raise ValueError(f"{directory} holds no build; run scripts/build.py first")
    versions: set[int] = set()
    variants: dict[str, Files] = {}
    for manifest in manifests:
        files = variants[manifest.parent.name] = read_tree(manifest.parent)
        metadata = parse_metadata(files[manifest.name])
        version = metadata.get("version")
        covered = {name: data for name, data in files.items() if name != manifest.name}
        if metadata.get("digest") != digest(covered) or not isinstance(version, int):
            raise ValueError(f"{manifest.parent} does not match its digest, or has no version; build it again")
        versions.add(version)
    if len(versions) > 1:
        raise ValueError(f"{directory} mixes the versions {sorted(versions)}")
    return Build(versions.pop(), variants, (directory / "CARD.md").read_text(encoding="utf-8"))


def parse_metadata(data: bytes) -> dict[str, object]:
    """A variant's metadata.json. One that is damaged says nothing."""
    try:
        metadata = json.loads(data)
    except ValueError:
        return {}
    return metadata if isinstance(metadata, dict) else {}


def variants_in(paths: list[str]) -> set[str]:
    return {path.split("/")[1] for path in paths if fnmatch(path, "build/*/*")}


def version_of(branch: str) -> int | None:
    return int(branch[1:]) if re.fullmatch(r"v[0-9]+", branch) else None


def card_for(build: Build, repo: Repo, branch: str) -> bytes:
    """The card, with an example that loads this branch in the releases that read this repo."""
    by_version = repo.type == "kernel" and branch == build.version_branch
    arguments = [f'"{repo.id}"', f"version={build.version}" if by_version else f'revision="{branch}"']
    if repo.type == "kernel" and not repo.id.startswith(f"{TRUSTED_PUBLISHER}/"):
        arguments.append("trust_remote_code=True")
    return re.sub(r'get_kernel\("[^)]*\)', f"get_kernel({', '.join(arguments)})", build.card).encode()


def files_for(build: Build, repo: Repo, card: bytes) -> Files:
    """All that a branch gets, by path in the repo."""
    folders = dict(build.variants)
    if repo.type == "model":
        # kernels 0.11.0 and 0.11.1 know no variant by backend, and want a package that is named after the repo.
        # Any variant will do, as they differ only in their ids.
        package = repo.id.rpartition("/")[2].replace("-", "_")
        folders[f"torch-universal/{package}"] = build.variants[min(build.variants)]
    files = {f"build/{folder}/{name}": data for folder, content in folders.items() for name, data in content.items()}
    benchmarks = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in ROOT.glob(BENCHMARKS)}
    return {**files, **benchmarks, "README.md": card}


def upload(repo: Repo, branch: str, files: Files, *, create_pr: bool) -> CommitInfo:
    """Put a build on `branch`, and delete what it supersedes."""
    is_new = branch not in repo.branches()
    if is_new:
        repo.api.create_branch(repo.id, branch=branch, repo_type=repo.type)
    leftovers = [path for path in repo.paths(branch) if path not in files]
    # A new branch inherits main's builds, which may be of another version. An old one keeps other variants.
    kept = set() if is_new else variants_in(leftovers) - variants_in(list(files))
    superseded = [BENCHMARKS, *(f"build/{variant}/*" for variant in variants_in(leftovers) - kept)]
    deleted = [path for path in leftovers if any(fnmatch(path, glob) for glob in superseded)]
    commit = repo.commit(branch, files, deleted, create_pr=create_pr)
    report(commit, repo.url(branch), "build", create_pr=create_pr)
    if kept:
        print(f"  It keeps {', '.join(sorted(kept))} from an earlier upload, which a loader may pick over this build.")
    return commit


def report(commit: CommitInfo, url: str, what: str, *, create_pr: bool) -> None:
    if commit.pr_url:
        print(f"Proposed the {what} for {url} in {commit.pr_url}")
    elif create_pr:
        print(f"Nothing to propose: {url} has this {what}")
    else:
        print(f"Published the {what} to {url}")


def tag(repo: Repo, version: int, commit: str) -> None:
    """kernels 0.11 finds versions by tag. Users pin tags, so none is moved: a changed build gets the next minor."""
    minors = [-1]
    for ref in repo.api.list_repo_refs(repo.id, repo_type=repo.type).tags:
        if match := re.match(rf"v{version}\.([0-9]+)", ref.name):
            if ref.target_commit == commit:
                return
            minors.append(int(match[1]))
    name = f"v{version}.{max(minors) + 1}.0"
    repo.api.create_tag(repo.id, tag=name, revision=commit, repo_type=repo.type)
    print(f"  Tagged it {name}.")


def main_takes(build: Build, repo: Repo) -> bool:
    """Whether those who load `main`, having named no version, can have this build: it has none, or this version."""
    paths = repo.paths("main")
    if not variants_in(paths):
        return True
    manifests = [f"build/{variant}/metadata.json" for variant in variants_in(paths) & build.variants.keys()]
    return bool(manifests) and all(
        path in paths and parse_metadata(repo.read("main", path)).get("version") == build.version for path in manifests
    )


def publish_to_branch(build: Build, repo: Repo, branch: str, *, create_pr: bool) -> None:
    commit = upload(repo, branch, files_for(build, repo, card_for(build, repo, branch)), create_pr=create_pr)
    if repo.type == "model" and branch == build.version_branch:
        if create_pr:
            print("  A pull request carries no tag. For kernels 0.11, the owner publishes again after the merge.")
        else:
            tag(repo, build.version, commit.oid)


def publish_to_main(build: Build, repo: Repo, *, create_pr: bool) -> None:
    """`main` stays on the version that it has, and shows the card of the newest version."""
    card = card_for(build, repo, build.version_branch)
    is_newest = all((version_of(branch) or 0) <= build.version for branch in repo.branches())
    if main_takes(build, repo):
        files = files_for(build, repo, card)
        if not is_newest:
            del files["README.md"]
        upload(repo, "main", files, create_pr=create_pr)
        return
    if is_newest:
        commit = repo.commit("main", {"README.md": card}, [], create_pr=create_pr)
        report(commit, repo.url("main"), "card", create_pr=create_pr)
    print(
        f"  main of {repo} keeps its build, which is not of version {build.version}. "
        "To move those who load without a version, publish with --branch main."
    )


def create(repo: Repo, *, private: bool) -> None:
    """Make the repo if it is missing. It is private if its twin is, since it would give the same code away."""
    if repo.exists():
        return
    known_types = REPO_TYPES if hasattr(HfApi, "kernel_info") else ("model",)  # Old clients know no kernel repos.
    twins = [Repo(repo.api, repo.id, repo_type) for repo_type in known_types if repo_type != repo.type]
    private = private or any(twin.exists() and twin.is_private() for twin in twins)
    repo.api.create_repo(repo.id, repo_type=repo.type, private=private or None, exist_ok=True)
    print(f"Created {repo}{', private' if private else ''}")


def missing_target(repo: Repo, branch: str) -> str | None:
    """Why no pull request can be opened against `branch`, if so."""
    try:
        if branch not in repo.branches():
            return f"{repo} has no branch {branch}; ask its owner to create it, or name another with --branch"
    except RepositoryNotFoundError:
        return f"{repo} does not exist, or is hidden from you; check --repo-id, or leave it out with --repo-type"
    return None


def branch_name(name: str) -> str:
    """The plain names among those that git accepts."""
    is_plain = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", name, re.ASCII)
    if not is_plain or re.search(r"^refs/|^HEAD$|\.\.|\.$|\.lock(/|$)", name):
        raise argparse.ArgumentTypeError(f"must be the name of a branch, such as staging, got {name!r}")
    return name


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="default: build")
    parser.add_argument("--repo-id", default=read_config()["hub"]["repo-id"], help="default: %(default)s")
    parser.add_argument(
        "--repo-type",
        choices=(*REPO_TYPES, "both"),
        default="both",
        help="kernels 0.14 and later read a kernel repo, and earlier releases a model repo; default: both",
    )
    parser.add_argument(
        "--branch", type=branch_name, help="write this branch alone; default: the version's branch, and main"
    )
    access = parser.add_mutually_exclusive_group()
    access.add_argument("--private", action="store_true", help="if a repo has to be created, make it private")
    access.add_argument("--create-pr", action="store_true", help="open pull requests, which needs no write access")
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    try:
        build = read_build(args.build)
    except ValueError as error:
        parser.error(f"--build: {error}")
    try:
        validate_repo_id(args.repo_id)
    except HFValidationError as error:
        parser.error(f"--repo-id: {error}")
    branch = args.branch or build.version_branch
    if version_of(branch) is not None and branch != build.version_branch:
        parser.error(f"--branch {branch} names another version than the build's, which goes to {build.version_branch}")
    repo_types = REPO_TYPES if args.repo_type == "both" else (args.repo_type,)
    if "kernel" in repo_types and huggingface_hub.__version__.startswith(("0.", "1.")):
        parser.error("a kernel repo needs huggingface_hub 2: upgrade it, or pass --repo-type model")

    api = HfApi()
    target = args.repo_id
    try:
        repo_id = args.repo_id if "/" in args.repo_id else api.get_full_repo_name(args.repo_id)
        repos = [Repo(api, repo_id, repo_type) for repo_type in repo_types]
        # Both repos are settled before either gets a commit.
        for target in repos:
            if not args.create_pr:
                create(target, private=args.private)
            elif reason := missing_target(target, branch):
                parser.error(f"--create-pr: {reason}")
        for target in repos:
            publish_to_branch(build, target, branch, create_pr=args.create_pr)
            if not args.branch:
                publish_to_main(build, target, create_pr=args.create_pr)
    except OfflineModeIsEnabled:
        parser.exit(1, "HF_HUB_OFFLINE is set, so nothing can be published.\n")
    except (HfHubHTTPError, LocalTokenNotFoundError) as error:
        parser.exit(1, f"The Hub refused the upload to {target}.\n{error}\n{REMEDIES}\n")


if __name__ == "__main__":
    main()
