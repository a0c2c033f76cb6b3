"""A Hugging Face hub on loopback, which speaks the file protocol and has commits."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.utils import _http


class Hub(ThreadingHTTPServer):
    """`repos` holds each repository's refusal, or its files by revision. `hiccups` are statuses to answer first."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.requests, self.hiccups = {}, [], []

    def commit(self, repo, files, branch="main", commit=None):
        commit = commit or hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def answer(self, path):
        repo, _, rest = path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        held = self.repos.get(repo, (401, "RepoNotFound"))
        if self.hiccups:
            return self.hiccups.pop(0), "", "", b""
        if isinstance(held, tuple):
            return *held, "", b""
        if revision not in held:
            return 404, "RevisionNotFound", "", b""
        commit, files = held[revision]
        return (200, "", commit, files[name]) if name in files else (404, "EntryNotFound", commit, b"")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        status, code, commit, content = self.server.answer(self.path)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        if commit:
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, port, cache):
    """Set HF_ENDPOINT and HF_HUB_CACHE for child processes, and here what they would have set at import."""
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@contextmanager
def serving(monkeypatch, cache):
    """The client retries as ever, but does not wait in between."""
    with Hub() as hub:
        use_hub(monkeypatch, hub.server_port, cache)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
