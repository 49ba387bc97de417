import hashlib
import json
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from tests.bert_support import ROOT


class Handler(BaseHTTPRequestHandler):
    """As much of the hub's protocol as a download takes."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.paths.append(path)
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        if hub.state == "silent":
            hub.closing.wait(30)
        elif hub.state == "private":
            self.answer(401, code="RepoNotFound")
        elif "/tree/" in path:
            self.answer(200, json.dumps([entry(*file) for file in files.items()]).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            model = {"id": "owner/tiny", "sha": hub.commit, "siblings": siblings}
            self.answer(200, json.dumps(model).encode())
        elif hub.state == "gated":
            self.answer(401, code="GatedRepo")
        else:
            self.answer(200, files[path.rpartition("/")[2]])

    do_HEAD = do_GET

    def answer(self, status, content=b"", code=""):
        self.send_response(status)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", code)
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", len(content))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content if self.command == "GET" else b"")


def entry(name, content):
    oid = hashlib.sha1(content).hexdigest()
    return {"type": "file", "path": name, "size": len(content), "oid": oid}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "bert-hub", tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A hub on loopback that serves its `folder` under any name, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.state, server.commit = folder, "open", "c0ffee01" * 5
        server.paths, server.closing = [], threading.Event()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
