"""A Hub on loopback, with the part of the API that publishing and loading a kernel use."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_mock"  # May write to every repo.
VISITOR_TOKEN = "hf_visitor"  # May only open pull requests.
USER = "someone"


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Refusal(Exception):
    def __init__(self, status, code):
        self.status, self.code = status, code


class PullRequest(NamedTuple):
    branch: str
    commit: str


@dataclass
class Repo:
    id: str
    type: str
    private: bool = False
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    pull_requests: list[PullRequest] = field(default_factory=list)

    @property
    def path(self):
        return f"kernels/{self.id}" if self.type == "kernel" else self.id

    def store(self, files):
        commit = blob_id(uuid.uuid4().bytes)
        self.commits[commit] = files
        return commit

    def commit(self, branch, files):
        """Make `files` the whole content of the branch."""
        self.branches[branch] = self.store(files)
        return self.branches[branch]

    def resolve(self, revision):
        proposed = {f"refs/pr/{number}": request.commit for number, request in enumerate(self.pull_requests, 1)}
        commit = (self.tags | self.branches | proposed).get(re.sub("^refs/(heads|tags)/", "", revision), revision)
        if commit not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit

    def files(self, revision):
        return self.commits[self.resolve(revision)]


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64  # A snapshot is downloaded by several threads.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # (repo id, repo type) -> Repo
        self.grants_kernel_repos = True

    def create(self, repo_id, repo_type, private=False):
        repo = self.repos[repo_id, repo_type] = Repo(repo_id, repo_type, private)
        repo.commit("main", {})
        return repo

    def commit(self, repo_id, branch, files, repo_type="kernel"):
        repo = self.repos.get((repo_id, repo_type)) or self.create(repo_id, repo_type)
        return repo.commit(branch, files)

    def variables(self, home):
        """The environment that points a process here, with its cache in `home` and none of the user's tokens."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": home,
            "HF_HUB_CACHE": home / "hub",
            "HF_HUB_DISABLE_TELEMETRY": "0",  # With telemetry off, kernels 0.16 sends a malformed User-Agent.
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "no_proxy": "127.0.0.1",
        }


@contextlib.contextmanager
def running_hub():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def route(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            self.dispatch(url.path)
        except Refusal as refusal:
            self.reply({"error": refusal.code}, refusal.status, {"X-Error-Code": refusal.code})

    do_GET = do_HEAD = do_POST = route

    def dispatch(self, path):
        if self.command == "POST" and self.token not in (TOKEN, VISITOR_TOKEN):
            raise Refusal(401, "InvalidToken")
        if path.startswith("/forbidden/"):
            raise Refusal(403, "Forbidden")
        for method, pattern, action in ROUTES:
            if method == self.command.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                arguments = {name: unquote(value) for name, value in match.groupdict().items() if value}
                if "repo" in arguments:
                    key = (arguments["repo"], arguments.pop("type", "model"))
                    if key not in self.server.repos:
                        break
                    arguments["repo"] = self.server.repos[key]
                return action(self, **arguments)
        raise Refusal(404, "RepoNotFound")

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *args):
        pass

    def flag(self, name):
        return self.query.get(name, [""])[0].lower() in ("1", "true")

    def require_write_access(self):
        if self.token != TOKEN:
            raise Refusal(403, "Forbidden")

    def whoami(self):
        self.reply({"name": USER})

    def organization(self, name):
        self.reply({"name": name, "trustedKernelPublisher": name == "kernels-community"})

    def validate_card(self):
        self.reply({})

    def create_repo(self):
        self.require_write_access()
        request = json.loads(self.body)
        key = repo_id, repo_type = f"{request['organization']}/{request['name']}", request.get("type", "model")
        if repo_type == "kernel" and not self.server.grants_kernel_repos:
            raise Refusal(403, "Forbidden")
        exists = key in self.server.repos
        if not exists:
            private = request.get("visibility") == "private" or bool(request.get("private"))
            self.server.create(repo_id, repo_type, private)
        self.reply({"url": f"{self.server.url}/{self.server.repos[key].path}"}, 409 if exists else 200)

    def create_ref(self, refs, name, commit):
        self.require_write_access()
        if name in refs:
            raise Refusal(409, "RefExists")
        refs[name] = commit
        self.reply({})

    def create_branch(self, repo, name):
        self.create_ref(repo.branches, name, repo.resolve(json.loads(self.body).get("startingPoint", "main")))

    def create_tag(self, repo, revision):
        self.create_ref(repo.tags, json.loads(self.body)["tag"], repo.resolve(revision))

    def preupload(self, repo, revision):
        """The id of a file that is there lets the client leave it out if it has not changed."""
        present = repo.files(revision)
        entries = []
        for path in (file["path"] for file in json.loads(self.body)["files"]):
            oid = blob_id(present[path]) if path in present else None
            entries.append({"path": path, "uploadMode": "regular", "shouldIgnore": False, "oid": oid})
        self.reply({"files": entries})

    def create_commit(self, repo, branch):
        if branch not in repo.branches:
            raise Refusal(404, "RevisionNotFound")
        files = dict(repo.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile" and files.pop(line["value"]["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        url = f"{self.server.url}/{repo.path}"
        if self.flag("create_pr"):
            commit = repo.store(files)
            repo.pull_requests.append(PullRequest(branch, commit))
            proposal = {"pullRequestUrl": f"{url}/discussions/{len(repo.pull_requests)}"}
        else:
            self.require_write_access()
            commit, proposal = repo.commit(branch, files), {}
        self.reply({"commitOid": commit, "commitUrl": f"{url}/commit/{commit}", **proposal})

    def refs(self, repo):
        def listed(kind, refs):
            return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": refs[name]} for name in refs]

        self.reply({"branches": listed("heads", repo.branches), "tags": listed("tags", repo.tags), "converts": []})

    def info(self, repo, revision="main"):
        siblings = [{"rfilename": path} for path in repo.files(revision)]
        self.reply({"id": repo.id, "sha": repo.resolve(revision), "private": repo.private, "siblings": siblings})

    def tree(self, repo, revision, folder=""):
        entries = {}
        for name, data in repo.files(revision).items():
            path = PurePosixPath(name)
            entries[path] = {"type": "file", "size": len(data), "oid": blob_id(data)}
            entries |= {parent: {"type": "directory", "oid": blob_id(b"")} for parent in path.parents[:-1]}
        top = PurePosixPath(folder)
        if folder and top not in entries:
            raise Refusal(404, "EntryNotFound")
        recursive = self.flag("recursive")
        listed = [path for path in entries if (top in path.parents if recursive else top == path.parent)]
        self.reply([{"path": str(path), **entries[path]} for path in listed])

    def download(self, repo, revision, path):
        data = repo.files(revision).get(path)
        if data is None:
            raise Refusal(404, "EntryNotFound")
        self.reply(data, headers={"ETag": f'"{blob_id(data)}"', "X-Repo-Commit": repo.resolve(revision)})


REPO = "(?P<repo>[^/]+/[^/]+)"
API = f"/api/(?P<type>kernel|model)s/{REPO}"
REVISION = "(?P<revision>[^/]+)"
ROUTES = [
    ("GET", "/api/whoami-v2", Handler.whoami),
    ("GET", "/api/organizations/(?P<name>[^/]+)/overview", Handler.organization),
    ("GET", f"{API}(?:/revision/{REVISION})?", Handler.info),
    ("GET", f"{API}/refs", Handler.refs),
    ("GET", f"{API}/tree/{REVISION}(?:/(?P<folder>.*))?", Handler.tree),
    ("GET", f"/(?:(?P<type>kernel)s/)?{REPO}/resolve/{REVISION}/(?P<path>.+)", Handler.download),
    ("POST", "/api/repos/create", Handler.create_repo),
    ("POST", "/api/validate-yaml", Handler.validate_card),
    ("POST", f"{API}/branch/(?P<name>.+)", Handler.create_branch),
    ("POST", f"{API}/tag/{REVISION}", Handler.create_tag),
    ("POST", f"{API}/preupload/{REVISION}", Handler.preupload),
    ("POST", f"{API}/commit/(?P<branch>.+)", Handler.create_commit),
]
