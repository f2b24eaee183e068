"""An OpenAI-compatible server on loopback whose replies a test chooses, and a remote model's stages in this process."""

import json
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.pipeline import PAGES, THREADS
from tests.servers import _running, reply
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, TaskContext
from triptych.graph.media_stage import MediaStage
from triptych.kinds import resolve_model
from triptych.settings import Limits, ModelSettings

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
END = f"data: {json.dumps({'choices': [], 'usage': USAGE})}\n\ndata: [DONE]\n\n".encode()


def event(index=0, finish_reason=None, logprobs=None, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason, "logprobs": logprobs}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\r\n\r\n".encode()


def says(*texts):
    return [HEAD, event(role="assistant"), *(event(content=text) for text in texts), event(finish_reason="stop"), END]


def refuses(status, message="no", headers=None, **fields):
    return [reply(status, json.dumps({"error": {"message": message, **fields}}).encode(), **(headers or {}))]


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def remote_server(answer):
    """`answer(body, count)` gives the pieces of the count-th reply. Yields the URL and a list of the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(self)
            with suppress(ConnectionError):
                for piece in answer(self.body, len(requests)):
                    self.wfile.write(piece)

    with _running(Server(("127.0.0.1", 0), Handler)) as url:
        yield f"{url}/v1", requests


@asynccontextmanager
async def remote_context(url, source="their/model", **settings):
    kind = resolve_model("far", ModelSettings(source=source, engine="remote", url=url, **settings))
    stages = dict(kind.load_stages(("decoder",), Hardware(0, None)).stages)
    stages["media"] = MediaStage(kind.load_processor(Limits(), PAGES), THREADS)
    try:
        yield TaskContext(kind.model, StageClient(LocalBackend(stages)), Limits())
    finally:
        await stages["decoder"].engine.close()
