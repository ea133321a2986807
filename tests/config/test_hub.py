"""Models by their hub ids, from a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.servers import EXACT, LAUNCH, serve

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` under any id. Like the real one, it lists even a gated model."""

    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(f"{self.command} {path}")
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if "/private" in path:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": "m", "sha": COMMIT, "siblings": siblings}).encode())
        elif "/gated/" in path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif "/forbidden/" in path:
            self.reply(403, b"")
        else:
            data = files[path.rpartition("/")[2]]
            self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(data)}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(checkpoint, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = checkpoint("qwen2")
        server.requests = []
        server.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_node_asks_the_hub_once_for_all_its_ranks(hub):
    flags = ["--model-path", "org/model", *EXACT, "--dp-size", 2]
    with serve(*flags, env=hub.environment) as server:
        assert server.call("/v1/completions", prompt=[5], max_tokens=1)["model"] == "org/model"
    assert hub.requests.count("GET /api/models/org/model/revision/main") == 1
    assert len(hub.requests) == len(set(hub.requests))


def test_kimis_vocabulary_is_fetched_but_not_its_code(hub, tmp_path_factory):
    hub.folder = tmp_path_factory.mktemp("kimi")
    for name in ("config.json", "tiktoken.model", "tokenization_kimi.py"):
        (hub.folder / name).write_text(name)
    program = "from finback.config import model_folder; print(model_folder('org/kimi'))"
    folder = subprocess.check_output([sys.executable, "-c", program], env=hub.environment)
    assert sorted(os.listdir(folder.decode().strip())) == ["config.json", "tiktoken.model"]


@pytest.mark.parametrize("name", ["org/gated", "org/private", "org/forbidden"])
def test_a_model_that_needs_a_token_names_hf_token(hub, name):
    command = [*LAUNCH, "--model-path", name]
    done = subprocess.run(command, env=hub.environment, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert name in line
    assert "HF_TOKEN" in line
