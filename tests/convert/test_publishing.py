"""Uploads, with the real client, to a stand-in for the Hub on loopback."""

import base64
import http.server
import json
import threading

import pytest

from jaxlm.cli import main
from tests import helpers


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        old = [{"type": "file", "path": "model-00001-of-00002.safetensors", "size": 1, "oid": "0"}]
        self.reply(old if "/tree/" in self.path else {"name": "me", "id": "me/mine", "sha": "0" * 40, "siblings": []})

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"{self.server.url}/me/mine"
        if self.path.endswith("/create"):
            self.server.created = json.loads(body)
        if "/commit/" in self.path:
            if self.server.refusing:
                return self.reply({"error": "no room"}, 403)
            self.server.commit += [json.loads(line) for line in body.splitlines()]
        files = json.loads(body)["files"] if "/preupload/" in self.path else []
        modes = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
        return self.reply({"url": url, "files": modes, "commitUrl": f"{url}/commit/{'1' * 40}", "commitOid": "1" * 40})

    def reply(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.commit, server.refusing = f"http://127.0.0.1:{server.server_port}", [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        helpers.point_hub_at(monkeypatch, server.url)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        yield server
        server.shutdown()


def test_an_export_is_pushed_whole_to_a_private_repository(hub, hf_folder, tmp_path, capsys):
    assert main(["export", str(hf_folder), str(tmp_path / "out"), "--push-to-hub", "me/mine"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == f"{hub.url}/me/mine"
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    sent = {x["value"]["path"]: base64.b64decode(x["value"]["content"]) for x in hub.commit if x["key"] == "file"}
    assert sent == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert [x["value"]["path"] for x in hub.commit if x["key"] == "deletedFile"] == ["model-00001-of-00002.safetensors"]


def test_a_failed_upload_leaves_the_export(hub, hf_folder, tmp_path, capsys):
    hub.refusing = True
    assert (
        main(["export", str(hf_folder), str(tmp_path / "a.gguf"), "--format", "gguf", "--push-to-hub", "me/mine"]) == 2
    )
    assert f"hf upload --private me/mine {tmp_path}/a.gguf" in capsys.readouterr().err
    assert (tmp_path / "a.gguf").is_file()
