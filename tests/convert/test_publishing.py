"""Uploads, with the real client, to a stand-in for the Hub on loopback."""

import base64

import pytest
import torch

from jaxlm.cli import main
from tests import helpers
from tests.convert.upload_server import serve_uploads


@pytest.fixture
def hub(monkeypatch):
    with serve_uploads() as server:
        helpers.point_hub_at(monkeypatch, server.url)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        yield server


def test_an_export_is_pushed_whole_to_a_private_repository(hub, hf_folder, tmp_path, capsys):
    stale = ["chat_template.jinja", "model-00001-of-00002.safetensors"]
    hub.files = [*stale, "notes.txt"]
    assert main(["export", str(hf_folder), str(tmp_path / "out"), "--push-to-hub", "me/mine"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == f"{hub.url}/me/mine"
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    sent = {x["value"]["path"]: base64.b64decode(x["value"]["content"]) for x in hub.commit if x["key"] == "file"}
    assert sent == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert b"\n# mine\n" in sent["README.md"]
    assert sorted(x["value"]["path"] for x in hub.commit if x["key"] == "deletedFile") == stale


@pytest.mark.parametrize(("format", "held"), [("hf", "adapter_config.json"), ("peft", "config.json")])
def test_a_model_and_an_adapter_never_share_a_repository(hub, hf_folder, tmp_path, capsys, format, held):
    hub.files = [held]
    torch.save(torch.ones(3, 48), tmp_path / "prompt.pt")
    flags = ["--format", "peft", "--adapter", str(tmp_path / "prompt.pt")] if format == "peft" else []
    assert main(["export", str(hf_folder), str(tmp_path / "out"), "--push-to-hub", "me/mine", *flags]) == 2
    assert f"delete {held}" in capsys.readouterr().err
    assert not hub.commit
    assert not (tmp_path / "out").exists()


def test_a_failed_upload_leaves_the_export(hub, hf_folder, tmp_path, capsys):
    hub.refusing = True
    flags = ["--format", "gguf", "--push-to-hub", "me/mine"]
    assert main(["export", str(hf_folder), str(tmp_path / "a.gguf"), *flags]) == 2
    assert f"hf upload --private me/mine {tmp_path}/a.gguf" in capsys.readouterr().err
    assert (tmp_path / "a.gguf").is_file()
