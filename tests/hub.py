"""A stand-in for the Hugging Face Hub on loopback. Like the Hub, it redirects every download.

A test file gets the fixture with `pytest_plugins = ["hub"]`.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=dict)  # each one's files, by name
    refs: dict = field(default_factory=dict)  # each one's commit; all but main are tags

    def files(self, revision="main"):
        return self.commits[self.refs.get(revision, revision)]


class Hub(ThreadingHTTPServer):
    def __init__(self, patch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.patch = patch
        self.repos = {}
        self.blobs = {}
        self.requests = []  # as in "GET /owner/model/resolve/main/config.json"
        self.tokens = set()  # the Authorization headers that came with requests for files
        # Faults.
        self.refuse_once = {}  # a status, for the next request whose path ends so
        self.delay = 0  # seconds before each answer
        self.breaks = 0  # how many of the next downloads break off
        self.limited_for = 0  # seconds that a client has to sleep until it gets anything but 429

    def commit(self, name, files, ref="main"):
        """Point `ref` at just these files."""
        repo = self.repos.setdefault(name, Repo())
        repo.refs[ref] = hashlib.sha1(f"{name} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[repo.refs[ref]] = files
        return repo.refs[ref]

    def skip_sleeping(self):
        """In this process, sleeping takes no time, but it does count towards `limited_for`."""

        def sleep(seconds):
            self.limited_for -= seconds

        self.patch.setattr("time.sleep", sleep)

    def set_offline(self, offline):
        self.patch.setenv("HF_HUB_OFFLINE", str(int(offline)))
        self.tell_client("constants.HF_HUB_OFFLINE", offline)

    def tell_client(self, name, value):
        """It reads the environment only once, when it is imported."""
        if find_spec("huggingface_hub"):
            self.patch.setattr(f"huggingface_hub.{name}", value)


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(f"{self.command} {path}")
        threading.Event().wait(hub.delay)
        if hub.limited_for > 0:
            return self.answer({}, 429, {"RateLimit": f'"api";r=0;t={hub.limited_for:.0f}'})
        for ending in filter(path.endswith, list(hub.refuse_once)):
            return self.answer({"error": "refused"}, hub.refuse_once.pop(ending))
        if path.startswith("/cdn/"):
            return self.send_file(hub.blobs[path.split("/")[2]])
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path == "/api/validate-yaml":
            return self.answer({})
        parts = re.fullmatch(r"(?:/api/models)?/((?:datasets/)?[^/]+/[^/]+)/?(\w*)/?(.*)", path)
        if not parts or parts[1] not in hub.repos:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        self.name, action, rest = parts.groups()
        getattr(self, f"on_{action or 'info'}")(hub.repos[self.name], rest, body)

    do_HEAD = do_POST = do_PUT = do_GET

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        exists = name in self.server.repos
        if not exists:
            self.server.commit(name, {})
            private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repos[name].private = private
        self.answer({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def on_info(self, repo, revision, body):
        commit = repo.refs.get(revision or "main", revision)
        info = {"id": self.name, "private": repo.private, "sha": commit}
        self.answer(info | {"siblings": [{"rfilename": name} for name in repo.files(commit)]})

    on_revision = on_info

    def on_tree(self, repo, rest, body):
        revision, _, folder = rest.partition("/")
        if folder:
            return self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})
        files = repo.files(revision).items()
        self.answer([dict(type="file", path=n, size=len(c), oid=blob_id(c)) for n, c in files])

    def on_settings(self, repo, rest, body):
        asked = json.loads(body)
        repo.private = asked.get("private") or asked.get("visibility") == "private"
        self.answer({})

    def on_refs(self, repo, rest, body):
        listed = {"branches": [], "tags": [], "converts": []}
        for name, commit in repo.refs.items():
            kind = "branches" if name == "main" else "tags"
            listed[kind].append({"name": name, "ref": name, "targetCommit": commit})
        self.answer(listed)

    def on_tag(self, repo, commit, body):
        repo.refs[json.loads(body)["tag"]] = commit
        self.answer({})

    def on_preupload(self, repo, revision, body):
        files = json.loads(body)["files"]
        for file in files:
            file |= {"uploadMode": "regular", "shouldIgnore": False}
            if file["path"] in repo.files():
                file["oid"] = blob_id(repo.files()[file["path"]])
        self.answer({"files": files})

    def on_commit(self, repo, revision, body):
        header, *parts = (json.loads(line)["value"] for line in body.splitlines())
        if header.get("parentCommit", repo.refs["main"]) != repo.refs["main"]:
            return self.answer({"error": "A commit has happened since"}, 412)
        files = {part["path"]: base64.b64decode(part["content"]) for part in parts}
        commit = self.server.commit(self.name, repo.files() | files)
        url = f"{self.server.url}/{self.name}/commit/{commit}"
        self.answer({"commitOid": commit, "commitUrl": url})

    def on_resolve(self, repo, rest, body):
        self.server.tokens.add(self.headers.get("Authorization"))
        revision, name = rest.split("/")
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return self.answer({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if name not in repo.files(commit):
            return self.answer({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = repo.files(commit)[name]
        self.server.blobs[blob_id(content)] = content
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": blob_id(content)}
        host = f"http://localhost:{self.server.server_port}"  # this server, under another name
        location = {"Location": f"{host}/cdn/{blob_id(content)}/{name}/content"}
        self.answer(b"", 302, headers | location | {"X-Linked-Size": len(content)})

    def send_file(self, content):
        skip = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        self.server.breaks -= 1
        cut = -1 if self.server.breaks >= 0 else None
        self.answer(content[skip:], 206 if skip else 200, cut=cut)

    def answer(self, body, status=200, headers=None, cut=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):  # the client has stopped waiting
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub and empty caches, for this process and for those that it starts."""
    with Hub(monkeypatch) as hub:
        # The client first, or it would keep this test's environment for all later ones.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        hub.tell_client("constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        hub.tell_client("hf_api.api.endpoint", hub.url)
        hub.tell_client("constants.ENDPOINT", hub.url)
        hub.tell_client("constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        hub.tell_client("constants.HF_HUB_DISABLE_TELEMETRY", True)
        hub.set_offline(False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("FLATGPT_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("TIKTOKEN_CACHE_DIR", raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
