"""A Hugging Face Hub on loopback, which serves folders and can be made to fail."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        if hub.failure is not None and re.search(hub.failing_paths, path):
            if hub.failure != "disconnect":
                self.reply(hub.failure)
            return
        repo = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        if repo not in hub.repos:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        folder = hub.repos[repo]
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": f.stat().st_size, "oid": "0"} for name, f in files.items()]
            return self.reply(200, body=json.dumps(tree).encode())
        if path.startswith("/api/"):
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, body=json.dumps(info).encode())
        if (name := path.split("/", 5)[5]) not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        body = files[name].read_bytes()
        self.reply(200, {"ETag": hashlib.sha256(body).hexdigest()}, body)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = repos
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.recover()

    def fail(self, failure, paths=""):
        """`failure` is a status or "disconnect", for the paths that match."""
        self.failure = failure
        self.failing_paths = paths

    def recover(self):
        self.fail(None)


@contextmanager
def running_hub(repos):
    with Hub(repos) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
