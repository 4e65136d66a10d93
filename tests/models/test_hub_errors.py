"""What `load` says when the hub refuses, against a server on the loopback interface."""

import functools
import http.server
import json
import socketserver
import threading

import huggingface_hub as hub
import pytest

import specjax as sj
from specjax_models.files import Files

SAID = "Your token has expired."


@pytest.fixture
def answer(monkeypatch, tmp_path):
    """Sets the status and the error code with which the server answers every request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Message", SAID)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(json.dumps({"error": SAID}).encode() * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def choose(*chosen):
        nonlocal status, code
        status, code = chosen

    status = code = None
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        own = {"endpoint": f"http://127.0.0.1:{server.server_address[1]}", "token": False}
        for name in "snapshot_download", "hf_hub_download":
            local = functools.partial(getattr(hub, name), cache_dir=tmp_path, **own)
            monkeypatch.setattr(hub, name, local)
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub.close_session()  # the next one reads the proxy settings again
        yield choose
        hub.close_session()
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("code", ["", "RepoNotFound", "GatedRepo"])
def test_a_refusal_quotes_the_server_and_says_how_to_log_in(
    answer, status, code, monkeypatch, tmp_path
):
    answer(status, code)
    with pytest.raises(sj.CheckpointError) as of_the_model:
        sj.load("owner/model")
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: tmp_path / ("a" * 40))
    with pytest.raises(sj.CheckpointError, match=r"model\.safetensors") as of_the_weights:
        Files("owner/model").weights("model.safetensors")
    for message in str(of_the_model.value), str(of_the_weights.value):
        assert f"HTTP {status}: {SAID}" in message and "hf auth login" in message
        assert ("gated" in message) == (code == "GatedRepo")
        assert not any(words in message for words in ("no such", "has no", "not exist", "\n"))


@pytest.mark.parametrize(
    ("code", "cause"),
    [("RepoNotFound", "no such folder"), ("RevisionNotFound", "no such revision")],
)
def test_only_a_404_says_that_something_is_missing(answer, code, cause):
    answer(404, code)
    with pytest.raises(sj.CheckpointError, match=cause):
        sj.load("owner/model")
