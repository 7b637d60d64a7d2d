"""A Hub on loopback, with the part of the API that publishing and loading a kernel repo use."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_mock"


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches = {}  # repo id -> branch -> commit id
        self.commits = {}  # commit id -> path -> bytes
        self.private = set()

    def commit(self, repo, branch, files):
        commit_id = blob_id(str(len(self.commits)).encode())
        self.commits[commit_id] = files
        self.branches.setdefault(repo, {})[branch] = commit_id
        return commit_id

    def resolve(self, repo, revision):
        return self.branches[repo].get(revision.removeprefix("refs/heads/"), revision)

    def files(self, repo, revision):
        return self.commits[self.resolve(repo, revision)]


class Handler(BaseHTTPRequestHandler):
    def route(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid token"}, 401)
        if url.path.startswith("/forbidden/"):
            return self.reply({"error": "Forbidden"}, 403)
        for method, pattern, action in ROUTES:
            if method == self.command.replace("HEAD", "GET") and (match := re.fullmatch(pattern, url.path)):
                try:
                    return action(self, *(unquote(group or "") for group in match.groups()))
                except KeyError:
                    return self.reply({"error": "Not found"}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply({"error": "Not found"}, 404, {"X-Error-Code": "RepoNotFound"})

    do_GET = do_HEAD = do_POST = route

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

    def organization(self, name):
        self.reply({"name": name, "trustedKernelPublisher": name == "kernels-community"})

    def validate_card(self):
        self.reply({})

    def create_repo(self):
        request = json.loads(self.body)
        assert request["type"] == "kernel"
        repo = f"{request['organization']}/{request['name']}"
        exists = repo in self.server.branches
        if not exists:
            self.server.commit(repo, "main", {})
            if request.get("visibility") == "private":
                self.server.private.add(repo)
        self.reply({"url": f"{self.server.url}/kernels/{repo}"}, 409 if exists else 200)

    def create_branch(self, repo, name):
        branches = self.server.branches[repo]
        status = 409 if name in branches else 200
        branches.setdefault(name, branches["main"])
        self.reply({}, status)

    def preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        self.reply({"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]})

    def create_commit(self, repo, branch):
        files = dict(self.server.files(repo, branch))
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit_id = self.server.commit(repo, branch, files)
        self.reply({"commitOid": commit_id, "commitUrl": f"{self.server.url}/kernels/{repo}/commit/{commit_id}"})

    def refs(self, repo):
        branches = self.server.branches[repo].items()
        refs = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit} for name, commit in branches]
        self.reply({"branches": refs, "tags": [], "converts": []})

    def info(self, repo, revision):
        self.reply({"id": repo, "sha": self.server.resolve(repo, revision or "main")})

    def tree(self, repo, revision, folder):
        entries = {}
        for name, data in self.server.files(repo, revision).items():
            path = PurePosixPath(name)
            entries[path] = {"type": "file", "size": len(data), "oid": blob_id(data)}
            entries |= {parent: {"type": "directory", "oid": blob_id(b"")} for parent in path.parents[:-1]}
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        folder = PurePosixPath(folder)
        listed = [path for path in entries if (folder in path.parents if recursive else folder == path.parent)]
        self.reply([{"path": str(path), **entries[path]} for path in listed])

    def download(self, repo, revision, path):
        data = self.server.files(repo, revision)[path]
        self.reply(data, headers={"ETag": f'"{blob_id(data)}"', "X-Repo-Commit": self.server.resolve(repo, revision)})


REPO = "kernels/([^/]+/[^/]+)"
ROUTES = [
    ("GET", "/api/organizations/([^/]+)/overview", Handler.organization),
    ("GET", f"/api/{REPO}(?:/revision/([^/]+))?", Handler.info),
    ("GET", f"/api/{REPO}/refs", Handler.refs),
    ("GET", f"/api/{REPO}/tree/([^/]+)(?:/(.*))?", Handler.tree),
    ("GET", f"/{REPO}/resolve/([^/]+)/(.+)", Handler.download),
    ("POST", "/api/repos/create", Handler.create_repo),
    ("POST", "/api/validate-yaml", Handler.validate_card),
    ("POST", f"/api/{REPO}/branch/(.+)", Handler.create_branch),
    ("POST", "/api/kernels/.+/preupload/.+", Handler.preupload),
    ("POST", f"/api/{REPO}/commit/(.+)", Handler.create_commit),
]
