"""A loopback server that answers as the Hub does for dataset and model repositories."""

import hashlib
import json
import math
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

_ROUTE = re.compile(
    r"(?:/api)?(?:/datasets|/models)?/(?P<name>[^/]+/[^/]+)"
    r"(?:/(?P<action>revision|tree|paths-info|resolve)/(?P<revision>[^/]+)/?(?P<path>.*)|/(?P<check>auth-check))?"
)


def commit_of(name, revision):
    return hashlib.sha1(f"{name}@{revision}".encode()).hexdigest()


def _entries(files):
    folders = {path[:end] for path in files for end, letter in enumerate(path) if letter == "/"}
    return [{"type": "directory", "path": path, "oid": "0"} for path in sorted(folders)] + [
        {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for path, data in sorted(files.items())
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        url = urlsplit(self.path)
        route = _ROUTE.fullmatch(url.path)
        if not route or route["name"] not in self.server.repositories:
            return self._missing("RepoNotFound")
        self.server.requests.append((route["name"], route["action"]))
        if wait := self._rate_limit(route["name"]):
            return self._send(429, b"", {"Retry-After": wait, "RateLimit": f'"api";r=0;t={wait}'})
        gated = "gated" in route["name"]
        if gated and (route["check"] or route["path"] not in (None, "", "README.md")):
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        name, revisions = route["name"], self.server.repositories[route["name"]]
        known = (each for each in revisions if unquote(route["revision"] or "main") in (each, commit_of(name, each)))
        if (revision := next(known, None)) is None:
            return self._missing("RevisionNotFound")
        if isinstance(revisions[revision], str):
            revision = revisions[revision]
        files, path, self.commit = revisions[revision], unquote(route["path"] or ""), commit_of(name, revision)
        if route["action"] == "resolve":
            return self._file(files[path]) if path in files else self._missing("EntryNotFound")
        if route["action"] == "tree":
            return self._tree(files, path, "recursive=true" in url.query.lower())
        if route["action"] == "paths-info":
            return self._json([entry for entry in _entries(files) if entry["path"] in parse_qs(body)["paths"]])
        card = yaml.safe_load(files["README.md"].split(b"---")[1]) if "README.md" in files else {}
        siblings = [{"rfilename": path} for path in files]
        return self._json({"id": name, "sha": self.commit, "cardData": card, "siblings": siblings, "gated": gated})

    do_HEAD = do_POST = do_GET

    def _rate_limit(self, name):
        """A repository named `busy-N` asks for a wait of two seconds from its Nth request on."""
        busy = re.search(r"busy-(\d+)", name)
        if not busy or sum(asked == name for asked, _ in self.server.requests) < int(busy[1]):
            return 0
        return max(math.ceil(self.server.waits.setdefault(name, time.monotonic() + 2) - time.monotonic()), 0)

    def _tree(self, files, folder, recursive):
        below = [entry for entry in _entries(files) if not folder or entry["path"].startswith(folder + "/")]
        listed = [entry for entry in below if recursive or entry["path"].rpartition("/")[0] == folder]
        return self._json(listed) if listed else self._missing("EntryNotFound")

    def _file(self, data):
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": self.commit}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self._send(206, data[int(wanted[1]) : int(wanted[2] or len(data)) + 1], headers)
        return self._send(200, data, headers)

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _missing(self, code):
        self._send(404, b"", {"X-Error-Code": code})

    def _send(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(repositories, requests=None):
    """`repositories` maps a name to its revisions, and a revision to its files. Gives the server's address.

    A revision may instead map to another's name, as a branch that can be moved to a new commit.
    Each request is added to `requests`, as its repository and action. A repository with `gated` in its name is gated.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.waits = repositories, {}
        server.requests = [] if requests is None else requests
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
