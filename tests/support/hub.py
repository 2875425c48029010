"""A stand-in for the Hugging Face hub, by default on loopback. It has one repository, and at first no file listing."""

import hashlib
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "some/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, repository=REPOSITORY, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url, self.repository = f"http://{host}:{self.server_port}", repository
        self.commits, self.refs = {}, {}
        self.requests = []  # of (method, file's name, first byte)
        self.faults = defaultdict(list)  # by (method, file's name): statuses, or "cut", each for one request
        self.status = None  # of every answer
        self.explains_404 = True  # as the real hub does, and a plain mirror doesn't
        self.has_listing = False  # the real hub has one, and some mirrors have none
        self.cdn = None  # another Hub, to which a file's look-up sends the client
        self.before_get = lambda name: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, files, ref="main"):
        """`files` is a folder, or contents by name."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        commit = self.refs[ref] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def environment(self, home):
        caches = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_ASSETS_CACHE": str(home / "assets")}
        return caches | {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}

    def serve_this_process(self, monkeypatch, home):
        """The client reads HF_ENDPOINT and HF_HOME on import."""
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)

    def downloads(self):
        return sorted(name for method, name, _ in self.requests if method == "GET")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) * 3 // 4] if is_cut else body)

    def _list(self, kind, revision):
        hub = self.server
        if hub.status:
            return self._answer(hub.status, {})
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        listing = {"id": hub.repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if kind == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha256(content).hexdigest()}
                for name, content in files.items()
            ]
        return self._answer(200, {"Content-Type": "application/json"}, json.dumps(listing).encode())

    def do_GET(self):
        hub = self.server
        listed = re.fullmatch(rf"/api/models/{hub.repository}/(revision|tree)/([^/]+)", urlsplit(self.path).path)
        if listed and hub.has_listing:
            return self._list(*map(unquote, listed.groups()))
        if not (found := re.fullmatch(rf"/{hub.repository}/resolve/([^/]+)/(.+)", self.path)):
            return self._answer(401 if "/resolve/" in self.path else 404, {})
        revision, name = map(unquote, found.groups())
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        hub.requests.append((self.command, name, start))
        faults = hub.faults[self.command, name]
        fault = hub.status or (faults.pop(0) if faults else None)
        if isinstance(fault, int):
            return self._answer(fault, {})
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"} if hub.explains_404 else {})
        headers = {"X-Repo-Commit": commit}
        if (content := hub.commits[commit].get(name)) is None:
            return self._answer(404, headers | {"X-Error-Code": "EntryNotFound"} if hub.explains_404 else {})
        if self.command == "GET":
            hub.before_get(name)
        headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        if hub.cdn:
            headers["Location"] = hub.cdn.url + self.path
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self._answer(206 if start else 200, headers, content[start:], fault == "cut")

    do_HEAD = do_GET
