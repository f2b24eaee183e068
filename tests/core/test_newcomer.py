"""What a newcomer can get wrong, and whether the message says what to do."""

import errno
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants

from graphs.config import GraphConfig
from graphs.layout import plan
from graphs.serve_file import read_serve_file
from tests import tiny
from tests.manual import ROOT
from triptych.errors import load_failure
from triptych.runtime.checkpoints.allocate import allocate
from triptych.runtime.devices.device import claim, finds_gpu


def failure(source):
    return plan(GraphConfig(models={"m": {"source": str(source)}}), 0)[0].failures["m"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub that knows no model."""

    class Nothing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Nothing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


def test_a_mistyped_model(hub):
    assert "Check the name and the revision" in failure("someone/mistyped")
    assert "Give a folder that exists" in failure("/no/such/folder")


def test_no_network(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot be reached. Check the network" in failure("someone/model")


def test_an_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["BertModel"]}))
    assert "no path runs the architectures ['BertModel']. Tuned: " in failure(tmp_path)


def test_too_little_memory_is_found_before_any_is_taken():
    def huge():
        return torch.nn.Linear(2**22, 2**22, bias=False, device="meta")

    with pytest.raises(MemoryError) as caught:
        allocate(huge, tiny.CPU)
    message = load_failure("m", caught.value).message
    assert "take 70,368.7 GB, but this machine has" in message
    assert "Serve fewer models or a smaller one" in message


def test_a_full_disk():
    assert "set HF_HOME" in load_failure("m", OSError(errno.ENOSPC, "No space left on device")).message


def test_a_key_like_no_other_gets_the_list():
    with pytest.raises(ValueError, match=r"unknown key 'colour'\. The keys are models, pools"):
        GraphConfig(models={"m": {"source": "x"}}, colour=1)


def test_apples_gpu_is_taken_unless_the_stage_has_no_share(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert finds_gpu()
    assert [claim("decoder", "auto", share, tmp_path).torch.type for share in (0.5, 0)] == ["mps", "cpu"]


def test_a_folder_that_holds_no_model(tmp_path):
    assert "has no config.json. Give the folder that holds it" in failure(tmp_path)
    (tmp_path / "model_index.json").write_text("{")
    assert "cannot read" in failure(tmp_path) and "model_index.json" in failure(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("http_options:", "http_option:", "unknown key 'http_option'. Did you mean http_options?"),
        ("port:", "prot:", "Did you mean port?"),
        ("      pools: {}", "    limits: {}\n    args:", "has limits in the wrong place. It goes under"),
        ("applications:", "models: {}\napplications:", "has models in the wrong place"),
    ],
)
def test_a_key_that_serve_would_ignore(tmp_path, old, new, cause):
    (tmp_path / "a.yaml").write_text((ROOT / "serve_config.yaml").read_text().replace(old, new))
    with pytest.raises(ValueError, match=re.escape(cause)):
        read_serve_file(tmp_path / "a.yaml", None, None)
