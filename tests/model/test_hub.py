"""Hub ids, against a server on this machine that answers as the hub does."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from planner import PlannerError, load_model

CONFIG = json.dumps({"model_type": "gpt2", "auto_map": {"AutoModel": "theirs.Model"}}).encode()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        error = {"gated": "GatedRepo", "absent": "RepoNotFound"}.get(self.path.split("/")[2])
        self.send_response(401 if error else 200)
        headers = {"X-Error-Code": error} if error else {"X-Repo-Commit": "a" * 40, "ETag": '"1"'}
        for name, value in (headers | {"Content-Length": 0 if error else len(CONFIG)}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.paths, address = [], f"http://127.0.0.1:{server.server_port}"
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_config_is_fetched_and_it_then_serves_offline(hub):
    assert load_model("owner/small").parameters == 124_439_808
    assert {path.rpartition("/")[2] for path in hub.paths} == {"config.json"}
    hub.shutdown()
    hub.server_close()
    assert "auto_map" not in load_model("owner/small").config
    with pytest.raises(PlannerError, match="cannot be reached"):
        load_model("owner/other")


@pytest.mark.parametrize(("name", "code"), [("gated", "gated_model"), ("absent", "unknown_model")])
def test_a_refusal_names_the_token(hub, name, code):
    with pytest.raises(PlannerError, match="HF_TOKEN") as caught:
        load_model(f"owner/{name}")
    assert caught.value.code == code
