"""A loopback server that speaks enough of the Hub's protocol for the real client.

    from support.hub import hub  # noqa: F401

    def test_something(hub):
        push(store, "hf://acme/graphs")        # This process is pointed at the server,
        subprocess.run(["cachectl", "pull", ...])  # and so are its children.

Routes: create, info, tree, resolve, download, preupload, batch, upload, validate, commit.
"""

import base64
import hashlib
import json
import re
import socket
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

TOKEN = "hf_madeUpWriteTokenForTests"
READ_TOKEN = "hf_madeUpReadTokenForTests"

_REPO = r"(?P<repo_id>[^/]+/[^/]+)"
_ROUTES = [
    ("POST", "create", "/api/repos/create"),
    ("POST", "validate", "/api/validate-yaml"),
    ("GET", "info", f"/api/models/{_REPO}(?:/revision/(?P<revision>[^/]+))?"),
    ("GET", "tree", f"/api/models/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)"),
    ("POST", "preupload", f"/api/models/{_REPO}/preupload/(?P<revision>[^/]+)"),
    ("POST", "commit", f"/api/models/{_REPO}/commit/(?P<revision>[^/]+)"),
    ("POST", "batch", rf"/{_REPO}\.git/info/lfs/objects/batch"),
    ("PUT", "upload", "/lfs/(?P<digest>[0-9a-f]{64})"),
    ("GET", "download", "/lfs/(?P<digest>[0-9a-f]{64})"),
    ("GET", "resolve", f"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
]


@dataclass
class Request:
    route: str
    url: str
    token: str | None
    body: bytes


@dataclass
class Reply(Exception):
    status: int = 200
    body: bytes = b"{}"
    headers: dict = field(default_factory=dict)
    cut: bool = False


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    """The files of each commit, oldest first."""
    branches: dict = field(default_factory=dict)

    @property
    def files(self):
        return self.commits[self.branches["main"]]

    def commit(self, changes, branch="main"):
        """Adds files, or deletes those given as None."""
        files = {**self.commits.get(self.branches.get(branch), {}), **changes}
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = {path: data for path, data in files.items() if data is not None}
        self.branches[branch] = sha
        return sha


@dataclass
class _Fault:
    route: str
    matching: str
    times: float
    act: Callable


def _json(value, **options):
    return Reply(body=json.dumps(value).encode(), **options)


def _error(status, code="", message="refused"):
    headers = {"X-Error-Code": code, "X-Error-Message": message}
    return _json({"error": message}, status=status, headers=headers)


def _is_binary(data):
    return b"\0" in data[:512]


class FakeHub:
    def __init__(self):
        self.repos = {}
        self.requests = []
        self.page_size = 50
        self._lfs = {}
        self._faults = []
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """From now on connections are refused."""
        if not self._closed.is_set():
            self._closed.set()
            self._server.shutdown()
            self._server.server_close()

    def environment(self, home):
        """The variables that point a new process at this server."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_TOKEN_PATH": f"{home}/token",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def add_repo(self, repo_id, *, private=True):
        self.repos[repo_id] = repo = Repo(private)
        repo.commit({".gitattributes": b""})
        return repo

    def seen(self, route, matching=""):
        return [each for each in self.requests if each.route == route and matching in each.url]

    # Faults. Each meets the next `times` requests to a route ("*": any) whose URL has `matching`.

    def intercept(self, route, act, *, times=1, matching=""):
        """`act(answer)` returns the reply; `answer()` handles the request as usual."""
        self._faults.append(_Fault(route, matching, times, act))

    def fail(self, route, status, *, message="refused", headers=None, landed=False, **which):
        """With `landed`, the request takes effect all the same."""

        def act(answer):
            if landed:
                answer()
            reply = _error(status, message=message)
            reply.headers.update(headers or {})
            return reply

        self.intercept(route, act, **which)

    def hang(self, route="*", **which):
        def act(_):
            self._closed.wait()
            return _error(503)

        self.intercept(route, act, **{"times": float("inf"), **which})

    def cut(self, route="download", **which):
        """Closes the connection half way through the body."""
        self.intercept(route, lambda answer: Reply(body=answer().body, cut=True), **which)

    def corrupt(self, route="download", **which):
        """Sends other bytes of the right length."""
        self.intercept(route, lambda answer: Reply(body=answer().body[::-1]), **which)

    def heal(self):
        self._faults.clear()

    def handle(self, method, url, token, body):
        for verb, route, pattern in _ROUTES:
            if verb == method and (match := re.fullmatch(pattern, urlsplit(url).path)):
                parts = {name: unquote(part) for name, part in match.groupdict().items() if part}
                return self._serve(Request(route, url, token, body), parts)
        return _error(404)

    def _serve(self, request, parts):
        def answer():
            with self._lock:
                try:
                    return getattr(self, f"_{request.route}")(request, **parts)
                except Reply as reply:
                    return reply

        act = None
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                hit = fault.route in ("*", request.route) and fault.matching in request.url
                if hit and fault.times > 0:
                    fault.times -= 1
                    act = fault.act
                    break
        return act(answer) if act else answer()

    def _authorize(self, request, *, write):
        if request.token not in (TOKEN, READ_TOKEN) and (write or request.token):
            raise _error(401, message="Invalid credentials in Authorization header")
        if write and request.token != TOKEN:
            raise _error(403, message="You don't have the rights to write here")

    def _open(self, request, repo_id, revision="main", *, write=False):
        self._authorize(request, write=write)
        repo = self.repos.get(repo_id)
        if repo is None or (repo.private and not request.token):
            raise _error(404 if request.token else 401, "RepoNotFound", "Repository not found")
        sha = repo.branches.get(revision, None if write else revision)
        if sha not in repo.commits:
            raise _error(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        return repo, sha

    def _create(self, request):
        self._authorize(request, write=True)
        asked = json.loads(request.body)
        repo_id = f"{asked['organization']}/{asked['name']}"
        exists = repo_id in self.repos
        if not exists:
            self.add_repo(repo_id, private=asked.get("visibility") == "private")
        return _json({"url": f"{self.url}/{repo_id}"}, status=409 if exists else 200)

    def _validate(self, request):
        return _json({"errors": [], "warnings": []})

    def _info(self, request, repo_id, revision="main"):
        repo, sha = self._open(request, repo_id, revision)
        return _json({"id": repo_id, "sha": sha, "private": repo.private})

    def _tree(self, request, repo_id, revision, folder=""):
        repo, sha = self._open(request, repo_id, revision)
        query = parse_qs(urlsplit(request.url).query)
        prefix = f"{folder}/" if folder else ""
        rows = {}
        for path, data in repo.commits[sha].items():
            if path.startswith(prefix):
                rows[path] = {"type": "file", "size": len(data)}
                for slash in re.finditer("/", path[len(prefix) :]):
                    rows[path[: len(prefix) + slash.start()]] = {"type": "directory", "size": 0}
        if not rows:
            raise _error(404, "EntryNotFound", f"{folder} does not exist")
        recursive = query.get("recursive", ["false"])[0].lower()
        paths = sorted(p for p in rows if recursive == "true" or "/" not in p[len(prefix) :])
        start = int(query.get("cursor", [0])[0])
        end = start + self.page_size
        link = f"{self.url}{urlsplit(request.url).path}?recursive={recursive}&cursor={end}"
        return _json(
            [{"path": path, "oid": "0" * 40, **rows[path]} for path in paths[start:end]],
            headers={"Link": f'<{link}>; rel="next"'} if end < len(paths) else {},
        )

    def _resolve(self, request, repo_id, revision, path):
        repo, sha = self._open(request, repo_id, revision)
        if (data := repo.commits[sha].get(path)) is None:
            raise _error(404, "EntryNotFound", "Entry not found")
        if not _is_binary(data):
            return Reply(body=data)
        digest = hashlib.sha256(data).hexdigest()
        self._lfs[digest] = data
        return Reply(302, b"", {"Location": f"{self.url}/lfs/{digest}"})

    def _download(self, request, digest):
        return Reply(body=self._lfs[digest])

    def _preupload(self, request, repo_id, revision):
        repo, sha = self._open(request, repo_id, revision, write=True)
        asked = json.loads(request.body)
        ignored = asked.get("gitIgnore") or repo.commits[sha].get(".gitignore", b"").decode()
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if _is_binary(base64.b64decode(file["sample"])) else "regular",
                "shouldIgnore": bool(set(file["path"].split("/")) & set(ignored.splitlines())),
            }
            for file in asked["files"]
        ]
        return _json({"files": files})

    def _batch(self, request, repo_id):
        self._open(request, repo_id, write=True)
        objects = json.loads(request.body)["objects"]
        for each in objects:
            if each["oid"] not in self._lfs:
                each["actions"] = {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}
        return _json({"transfer": "basic", "objects": objects})

    def _upload(self, request, digest):
        if hashlib.sha256(request.body).hexdigest() != digest:
            raise _error(400, message="the upload does not match its digest")
        self._lfs[digest] = request.body
        return Reply()

    def _commit(self, request, repo_id, revision):
        repo, sha = self._open(request, repo_id, revision, write=True)
        header, *files = (json.loads(line)["value"] for line in request.body.splitlines())
        if header.get("parentCommit", sha) != sha:
            raise _error(412, message="A commit has happened since. Please refresh and try again.")
        changes = {
            file["path"]: self._lfs[oid]
            if (oid := file.get("oid"))
            else base64.b64decode(file["content"])
            for file in files
        }
        sha = repo.commit(changes, revision)
        return _json({"commitOid": sha, "commitUrl": f"{self.url}/{repo_id}/commit/{sha}"})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def _respond(self):
        hub = self.server.hub
        if hub._closed.is_set():
            raise ConnectionAbortedError
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        reply = hub.handle(self.command, self.path, token, body)
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)
        if reply.cut:
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True

    do_GET = do_POST = do_PUT = _respond

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A running `FakeHub`. For this test only, this process and its children talk to no other."""
    # Imported before the patches: its default client would keep this server's address for good.
    from huggingface_hub import constants, hf_api

    with FakeHub() as server, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Use 'content=")  # The client's own LFS upload.
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        environment = server.environment(tmp_path_factory.mktemp("hf-home"))
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        # The client read these from the environment when it was imported.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": environment["HF_TOKEN_PATH"],
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
