"""A loopback server that speaks enough of the Hub's protocol for the real client.

    from support.hub import hub  # noqa: F401

    def test_something(hub):
        push(store, "hf://acme/graphs")        # This process is pointed at the server,
        subprocess.run(["cachectl", "pull", ...])  # and so are its children.

Routes: create, info, tree, resolve, download, preupload, batch, upload, token, validate, commit;
and bucket_create, _info, _tree, _paths, _resolve, _token and _batch. A bucket's bytes go through
the real Xet client, to a store of its own in a folder.
"""

import base64
import hashlib
import json
import math
import re
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from support.loopback import Loopback, Reply, Request
from support.loopback import error_reply as _error
from support.loopback import json_reply as _json

TOKEN = "hf_madeUpWriteTokenForTests"
READ_TOKEN = "hf_madeUpReadTokenForTests"

_REPO = r"(?P<repo_id>[^/]+/[^/]+)"
_ROUTES = [
    ("POST", "bucket_create", f"/api/buckets/{_REPO}"),
    ("GET", "bucket_info", f"/api/buckets/{_REPO}"),
    ("GET", "bucket_tree", f"/api/buckets/{_REPO}/tree/?(?P<folder>.*)"),
    ("POST", "bucket_paths", f"/api/buckets/{_REPO}/paths-info"),
    ("POST", "bucket_batch", f"/api/buckets/{_REPO}/batch"),
    ("GET", "bucket_token", f"/api/buckets/{_REPO}/xet-write-token"),
    ("GET", "bucket_resolve", f"/buckets/{_REPO}/resolve/(?P<path>.+)"),
    ("POST", "create", "/api/repos/create"),
    ("POST", "validate", "/api/validate-yaml"),
    ("GET", "info", f"/api/models/{_REPO}(?:/revision/(?P<revision>[^/]+))?"),
    ("GET", "tree", f"/api/models/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)"),
    ("POST", "preupload", f"/api/models/{_REPO}/preupload/(?P<revision>[^/]+)"),
    ("POST", "commit", f"/api/models/{_REPO}/commit/(?P<revision>[^/]+)"),
    ("GET", "token", f"/api/models/{_REPO}/xet-write-token/(?P<revision>[^/]+)"),
    ("POST", "batch", rf"/{_REPO}\.git/info/lfs/objects/batch"),
    ("PUT", "upload", "/lfs/(?P<digest>[0-9a-f]{64})"),
    ("GET", "download", "/lfs/(?P<digest>[0-9a-f]{64})"),
    ("GET", "resolve", f"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
]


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


class Quotas:
    """The Hub's rate limits, in fixed windows. All tokens and repos share them.

    The kinds are "api", "resolvers" and "commits". `used` and `refused` count requests by
    `(kind, window)`, where a window is named by the clock's time at its start. A commit is an API
    request too, and it counts even if it then loses a race.
    """

    def __init__(self, clock, limits):
        self.used, self.refused = Counter(), Counter()
        self._clock, self._limits = clock, limits

    def charge(self, route):
        """Counts a request, or raises the reply that refuses it."""
        if route in ("upload", "download"):  # These go to storage, and not to the Hub.
            return
        if route in ("resolve", "bucket_resolve"):
            self._charge("resolvers", 300)
        else:
            self._charge("api", 300)
        if route == "commit":
            self._charge("commits", 3600)

    def _charge(self, kind, length):
        now = self._clock()
        window = int(now // length) * length
        if self.used[kind, window] >= self._limits[kind]:
            self.refused[kind, window] += 1
            raise self._refusal(kind, length, math.ceil(window + length - now))
        self.used[kind, window] += 1

    def _refusal(self, kind, length, seconds):
        limit = self._limits[kind]
        if kind == "commits":
            minutes = math.ceil(seconds / 60)
            wait = "about 1 hour" if minutes == 60 else f"{minutes} minutes"
            message = (
                f"You have exceeded the rate limit for repository commits ({limit} per hour). "
                f"You can retry this action in {wait}."
            )
            return _error(429, message=message)
        reply = _error(429, message="Too Many Requests")
        reply.headers["RateLimit"] = f'"{kind}";r=0;t={seconds}'
        reply.headers["RateLimit-Policy"] = f'"fixed window";"{kind}";q={limit};w={length}'
        return reply


def _is_binary(data):
    return b"\0" in data[:512]


def _git_digest(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class FakeHub(Loopback):
    def __init__(self, xet_folder=None):
        super().__init__()
        self.repos = {}
        self.buckets = {}
        """For each bucket and path, the file's bytes, its Xet hash and its time."""
        self.public_buckets = set()
        self.write_token = TOKEN
        """A test that renews the token sets this. The one before is then refused."""
        self.page_size = 50
        self.quotas = None
        self._lfs = {}
        self._xet = f"local://{xet_folder}"

    def environment(self, home):
        """The variables that point a new process at this server."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_TOKEN_PATH": f"{home}/token",
            "HF_XET_CACHE": f"{home}/xet",
            "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",  # Its own pauses follow no simulated clock.
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def add_repo(self, repo_id, *, private=True):
        self.repos[repo_id] = repo = Repo(private)
        repo.commit({".gitattributes": b""})
        return repo

    def expect_through_xet(self, data):
        """Lets a commit name these bytes. Xet's store can't be searched by a commit's digests."""
        self._lfs[hashlib.sha256(data).hexdigest()] = data

    def enforce_quotas(self, clock, api=1000, resolvers=5000, commits=128):
        """Starts to limit requests, by the seconds of `clock()`. Returns the counts' keeper."""
        self.quotas = Quotas(clock, {"api": api, "resolvers": resolvers, "commits": commits})
        return self.quotas

    def handle(self, method, url, headers, body):
        token = headers.get("Authorization", "").removeprefix("Bearer ") or None
        for verb, route, pattern in _ROUTES:
            if verb == method and (match := re.fullmatch(pattern, urlsplit(url).path)):
                parts = {name: unquote(part) for name, part in match.groupdict().items() if part}
                request = Request(route, url, token, body)
                return self.serve(request, partial(self._answer, request, parts))
        return _error(404)

    def _answer(self, request, parts):
        with self._lock:
            try:
                if self.quotas:
                    self.quotas.charge(request.route)
                return getattr(self, f"_{request.route}")(request, **parts)
            except Reply as reply:
                return reply

    def _authorize(self, request, *, write):
        if request.token not in (self.write_token, READ_TOKEN) and (write or request.token):
            raise _error(401, message="Invalid credentials in Authorization header")
        if write and request.token != self.write_token:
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
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.add_repo(repo_id, private=is_private)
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
                rows[path] = {"type": "file", "size": len(data), "oid": _git_digest(data)}
                for slash in re.finditer("/", path[len(prefix) :]):
                    rows[path[: len(prefix) + slash.start()]] = {"type": "directory", "size": 0}
        if not rows:
            raise _error(404, "EntryNotFound", f"{folder} does not exist")
        recursive = query.get("recursive", ["false"])[0].lower()
        paths = sorted(p for p in rows if recursive == "true" or "/" not in p[len(prefix) :])
        return self._page(request, [{"path": path, **rows[path]} for path in paths])

    def _page(self, request, rows):
        url = urlsplit(request.url)
        query = parse_qs(url.query)
        start = int(query.get("cursor", [0])[0])
        end = start + self.page_size
        recursive = query.get("recursive", ["false"])[0]
        link = f'<{self.url}{url.path}?recursive={recursive}&cursor={end}>; rel="next"'
        return _json(rows[start:end], headers={"Link": link} if end < len(rows) else {})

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
        asked = json.loads(request.body)
        objects = asked["objects"]
        if "xet" in asked["transfers"]:
            return _json({"transfer": "xet", "objects": objects})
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
            if "content" in file
            else None
            for file in files
        }
        if any(data is None and path not in repo.commits[sha] for path, data in changes.items()):
            raise _error(404, "EntryNotFound", "A file with this name doesn't exist")
        sha = repo.commit(changes, revision)
        return _json({"commitOid": sha, "commitUrl": f"{self.url}/{repo_id}/commit/{sha}"})

    def _open_bucket(self, request, repo_id, *, write=False):
        self._authorize(request, write=write)
        is_hidden = not request.token and repo_id not in self.public_buckets
        if repo_id not in self.buckets or is_hidden:
            raise _error(404 if request.token else 401, "RepoNotFound", "Repository not found")
        return self.buckets[repo_id]

    def _bucket_create(self, request, repo_id):
        self._authorize(request, write=True)
        status = 409 if repo_id in self.buckets else 200
        self.buckets.setdefault(repo_id, {})
        return _json({"url": f"{self.url}/buckets/{repo_id}"}, status=status)

    def _bucket_info(self, request, repo_id):
        count = len(self._open_bucket(request, repo_id))
        is_private = repo_id not in self.public_buckets
        facts = {"private": is_private, "createdAt": _date(0), "size": 0, "totalFiles": count}
        return _json({"id": repo_id, **facts})

    def _bucket_tree(self, request, repo_id, folder=""):
        files = self._open_bucket(request, repo_id)
        paths = sorted(path for path in files if path.startswith(folder))
        return self._page(request, [_bucket_row(path, *files[path]) for path in paths])

    def _bucket_paths(self, request, repo_id):
        files = self._open_bucket(request, repo_id)
        paths = json.loads(request.body)["paths"]
        return _json([_bucket_row(path, *files[path]) for path in paths if path in files])

    def _bucket_resolve(self, request, repo_id, path):
        if path not in (files := self._open_bucket(request, repo_id)):
            raise _error(404, "EntryNotFound", "Entry not found")
        return Reply(body=files[path][0])

    def _bucket_token(self, request, repo_id):
        self._open_bucket(request, repo_id, write=True)
        return self._xet_token()

    def _token(self, request, repo_id, revision):
        self._open(request, repo_id, revision, write=True)
        return self._xet_token()

    def _xet_token(self):
        token = {"accessToken": "made-up", "exp": int(time.time()) + 3600, "casUrl": self._xet}
        names = ("X-Xet-Access-Token", "X-Xet-Token-Expiration", "X-Xet-Cas-Url")
        return _json(token, headers=dict(zip(names, token.values(), strict=True)))

    def _bucket_batch(self, request, repo_id):
        import hf_xet

        files = self._open_bucket(request, repo_id, write=True)
        for each in map(json.loads, request.body.splitlines()):
            if each["type"] == "deleteFile":
                files.pop(each["path"], None)
                continue
            known = {digest: data for data, digest, _ in files.values()} | {"0" * 64: b""}
            if (data := known.get(each["xetHash"])) is None:
                group = hf_xet.XetSession().new_download_stream_group(endpoint=self._xet)
                data = b"".join(group.download_stream(hf_xet.XetFileInfo(each["xetHash"])))
            files[each["path"]] = data, each["xetHash"], time.time()
        return _json({"failed": []})


def _date(seconds):
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"


def _bucket_row(path, data, digest, seconds):
    facts = {"size": len(data), "xetHash": digest, "uploadedAt": _date(seconds)}
    return {"type": "file", "path": path, **facts}


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with pointed_at_fake_hub(monkeypatch, tmp_path_factory.mktemp("hub")) as server:
        yield server


@contextmanager
def pointed_at_fake_hub(monkeypatch, folder):
    """A running `FakeHub`. Until the patches are undone, this process and its children use it."""
    # Imported before the patches: its default client would keep this server's address for good.
    from huggingface_hub import constants, hf_api, utils

    for name in ("xet", "home"):
        (folder / name).mkdir()
    with FakeHub(folder / "xet") as server, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Use 'content=")  # The client's own LFS upload.
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        environment = server.environment(folder / "home")
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        # The client read these from the environment when it was imported.
        for name, value in {
            "ENDPOINT": server.url,
            "HF_TOKEN_PATH": environment["HF_TOKEN_PATH"],
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        # A 0.x client keeps a session for each thread id, and one that was made offline stays so.
        if hasattr(utils, "reset_sessions"):
            utils.reset_sessions()
        yield server
