"""Hub ids, against a server on this machine that answers as the hub does."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from planner import PlannerError, load_model

CONFIG = json.dumps({"model_type": "gpt2", "auto_map": {"AutoModel": "theirs.Model"}}).encode()
REFUSALS = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "absent": (401, {"X-Error-Code": "RepoNotFound"}),
    "expired": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "forbidden": (403, {"X-Error-Message": "This token has no access"}),
    "v9": (404, {"X-Error-Code": "RevisionNotFound"}),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        _, _, name, _, revision, _ = self.path.split("/")
        status, error = REFUSALS.get(name) or REFUSALS.get(revision) or (200, {})
        self.send_response(status)
        headers = error or {"X-Repo-Commit": "a" * 40, "ETag": '"1"'}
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


@pytest.mark.parametrize(
    ("name", "code"),
    [("gated", "gated_model"), ("absent", "unknown_model"), ("expired", "bad_token"), ("forbidden", "bad_token")],
)
def test_a_refusal_names_the_token(hub, name, code):
    with pytest.raises(PlannerError, match="HF_TOKEN") as caught:
        load_model(f"owner/{name}")
    assert caught.value.code == code


def test_a_revision_is_fetched_and_remembered(hub):
    assert load_model("owner/small@v2").hub_id == "owner/small@v2"
    assert hub.paths[0] == "/owner/small/resolve/v2/config.json"
    with pytest.raises(PlannerError, match="no branch, tag or commit 'v9'"):
        load_model("owner/small@v9")
