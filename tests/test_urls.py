import base64
import functools
import http.server
import sys
import threading

import pytest

from jaxlm import UserError, urls
from jaxlm.cli import main
from jaxlm.config import Config, updated
from jaxlm.urls import hide_secrets, redact, reveal
from tests import helpers


@pytest.mark.parametrize(
    "url",
    [
        "https://bucket.example/a.txt?X-Amz-Credential=SECRET&X-Amz-Expires=60&X-Amz-Signature=SECRET",
        "https://blob.example/c/a.txt?sv=2024&se=2027&sp=r&sig=SECRET%3D@0.5",
        "https://example.org/get?id=7&unheard_of=SECRET",
        "https://example.org/my file.txt?SECRET",
        "http://ada:SECRET@example.org:80/a.txt",
        "https://SECRET@example.org/a.txt",
        "simplecache::sftp://ada:SEC@RET@example.org/runs/a",
    ],
)
def test_a_config_keeps_only_the_clean_form_and_a_request_gets_the_whole(url):
    config = updated(Config(), {"data.train": [url], "stages": [{"steps": 1, "settings": {"data.validation": [url]}}]})
    (clean,) = config.data.train
    assert "SEC" not in repr(config) + repr(urls._secrets)
    assert (reveal(clean), hide_secrets(clean)) == (url, clean)


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/a?.txt",
        "hf://datasets/a/b@main/c.txt",
        "abfs://files@account/a",
        "https://a.example/b?download=true",
    ],
)
def test_a_url_without_a_secret_is_left_alone(url):
    assert hide_secrets(url) == reveal(url) == redact(url) == url


def test_a_new_signature_is_the_same_source_and_another_id_is_not():
    first, renewed, other = (
        hide_secrets(f"https://a.example/get?id={n}&sig={x}") for n, x in ((1, "a"), (1, "b"), (2, "a"))
    )
    assert first == renewed != other


def test_an_error_quotes_no_secret():
    assert "SECRET" not in str(UserError("403, url='https://ada:SECRET@a.example/b?sig=SECRET', and so on"))


class Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        password = "Basic " + base64.b64encode(b"ada:PASSWORD7").decode()
        if "sig=SIGNATURE7" in self.path or self.headers["Authorization"] == password:
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_run_stores_no_secret_and_resumes_when_it_is_given_again(
    config_file, tmp_path, tmp_path_factory, monkeypatch, capsys
):
    served = tmp_path_factory.mktemp("served")
    for seed, name in enumerate(("train", "dev")):
        helpers.write_jsonl(served / f"{name}.jsonl", helpers.sentences(200, seed))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        data = [
            f"--data.train=http://{host}/train.jsonl?sig=SIGNATURE7",
            "--data.validation",
            f"http://ada:PASSWORD7@{host}/dev.jsonl",
        ]
        outputs = ["--checkpoint.mirror", f"file://{tmp_path}/mirror", "--wandb.project", "p", "--wandb.offline"]
        command = ["train", "--config", config_file, "--run-dir", "run", *data, *outputs]
        for name in ("argv", "orig_argv"):
            monkeypatch.setattr(sys, name, ["jaxlm", *command])
        assert main([*command, "--train.stop-at", "2"]) == 0
        monkeypatch.setattr(urls, "_secrets", {})  # as in a new process
        assert main(["train", "--run-dir", "run"]) == 2
        assert main(["train", "--run-dir", "run", *data]) == 0
        assert main([*command, "--run-dir", "other", "--data.train", f"http://{host}/train.jsonl?sig=SIGNATURE8"]) == 2
        server.shutdown()
    assert main(["export", "run", "out"]) == 0
    said = capsys.readouterr().err
    assert "signature" in said
    stored = helpers.snapshot(tmp_path) | {"the terminal": said.encode()}
    assert [name for name, content in stored.items() if b"SIGNATURE" in content or b"PASSWORD" in content] == []
