"""Servers on loopback whose faults a test chooses: moto's S3, and a web server."""

import threading
from collections import Counter
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from werkzeug.serving import make_server


@contextmanager
def _running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class S3:
    """`fault(method, key)` may return an HTTP status, S3's error code and a message, to answer in moto's place."""

    def __init__(self):
        from moto.server import create_backend_app

        # A job remembers each bucket's endpoint, so every server has a bucket of its own.
        self.name = f"bucket-{uuid4().hex}"
        self.uri = f"s3://{self.name}"
        self.requests = []
        self.fault = lambda method, key: None
        self._app = create_backend_app("s3")
        self._client = self._app.test_client()
        self._client.put(f"/{self.name}")

    def put(self, key, data):
        assert self._client.put(f"/{self.name}/{key}", data=data).status_code == 200

    def __call__(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"].removeprefix(f"/{self.name}").lstrip("/")
        self.requests.append(request)
        if not (fault := self.fault(*request)):
            return self._app(environ, start_response)
        status, code, *message = fault
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(f"{status} {HTTPStatus(status).phrase}", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{''.join(message)}</Message></Error>".encode()]


@contextmanager
def s3_server(monkeypatch):
    s3 = S3()
    with _running(make_server("127.0.0.1", 0, s3, threaded=True)) as url:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, url)
        for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
            monkeypatch.setenv(name, "us-east-1")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield s3


def reply(status=200, body=b"", **headers):
    """An HTTP response, byte for byte. An underscore in a header's name stands for a hyphen."""
    headers = {"Content_Length": len(body), "Connection": "close"} | headers
    lines = [f"HTTP/1.1 {status} Test", *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


@contextmanager
def web_server(answer):
    """`answer(target, count)` gives the `reply` to the count-th request for a target. Yields the URL and the counts."""
    counts = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            target = self.requestline.split()[1]
            counts[target] += 1
            self.wfile.write(answer(target, counts[target]))

    with _running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        yield url, counts
