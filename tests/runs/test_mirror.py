"""Remote copies, against moto's S3 server on loopback."""

import io
import itertools
import logging
import re
import shutil
import threading
from pathlib import Path
from unittest import mock

import boto3
import botocore.exceptions
import fsspec
import pytest
import werkzeug.serving
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.errors import Outage
from jaxlm.network import fetch
from jaxlm.runs import remote, uploader
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import assert_same_bits, stored_weights

BUCKETS = itertools.count()


class S3:
    """`gate(method, path)` sees each request first. It may block, or return False for a 503."""

    def __init__(self):
        self.gate = lambda method, path: True
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, respond):
        if self.gate(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            return self._moto(environ, respond)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond("503 Service Unavailable", [("Content-Length", "0")])
        return []

    def keys(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])]


@pytest.fixture
def s3(monkeypatch, tmp_path):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = S3()
    server = werkzeug.serving.make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(uploader, "RETRY_DELAYS", (0.02, 0.02))
    monkeypatch.chdir(tmp_path)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    app.client, app.bucket = boto3.client("s3"), f"bucket-{next(BUCKETS)}"
    app.client.create_bucket(Bucket=app.bucket)
    app.url = f"s3://{app.bucket}/team/small"
    yield app
    server.shutdown()


def upload(run, url):
    with uploader.Uploader(RunFolder(run), url):
        pass


@pytest.mark.slow
def test_a_folder_made_in_the_console_counts_as_empty(trained_run, s3):
    s3.client.put_object(Bucket=s3.bucket, Key="team/small/")
    assert remote.RemoteRun(s3.url).probe() == (None, [])
    upload(trained_run, s3.url)
    assert remote.RemoteRun(s3.url).probe()[1] == RunFolder(trained_run).steps()


def test_data_is_read_from_a_listing_of_several_pages(s3, tokenizer, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    texts, requests = helpers.sentences(5), []
    s3.client.put_object(Bucket=s3.bucket, Key="team/small/")
    for index, text in enumerate(texts):
        s3.client.put_object(Bucket=s3.bucket, Key=f"team/small/{index}.txt", Body=text.encode())
    s3.gate = lambda method, path: not requests.append((method, path))
    assert helpers.tokens_of(f"{s3.url}/", tokenizer) == helpers.expected_tokens(texts, tokenizer)
    assert requests.count(("GET", f"/{s3.bucket}")) >= 3


def test_what_s3_refuses_for_good_is_not_tried_again(s3):
    list_missing_bucket = mock.Mock(side_effect=lambda: fsspec.filesystem("s3").ls("s3://no-such-bucket"))
    lack_credentials = mock.Mock(side_effect=botocore.exceptions.NoCredentialsError())
    with pytest.raises(UserError, match="404"):
        fetch(list_missing_bucket, "it", pauses=(0,))
    with pytest.raises(UserError, match="credentials"):
        fetch(lack_credentials, "it", pauses=(0,))
    assert list_missing_bucket.call_count == lack_credentials.call_count == 1


@pytest.mark.slow
def test_a_new_machine_resumes_exports_and_samples_from_the_url_alone(config, trained_run, s3, capsys):
    settings = {"checkpoint.mirror": s3.url, "checkpoint.every": 2}
    first = jaxlm.train(config, settings | {"train.stop_at": 5})
    run = jaxlm.train(None, {"run_dir": s3.url, "train.stop_at": 8})
    assert run == Path("runs/small")
    jaxlm.train(config, settings)  # back on the first machine, which is behind
    assert re.findall(r"step (\d+)/", capsys.readouterr().err) == [str(step) for step in range(1, 13)]  # each once
    assert helpers.assert_same_run(first, trained_run) == list(range(1, 13))

    kept = {f"team/small/{file.relative_to(first)}" for file in first.rglob("[!.]*") if file.is_file()}
    kept.add("team/small/.writer")
    assert set(s3.keys()) == kept
    shutil.rmtree(first)
    assert main(["export", s3.url, "out"]) == 0
    assert_same_bits(stored_weights("out"), stored_weights(trained_run))
    expected = jaxlm.generate(*jaxlm.load(trained_run), "the", max_new_tokens=5)
    assert jaxlm.generate(*jaxlm.load(s3.url, step="best"), "the", max_new_tokens=5) == expected
    branch = jaxlm.train(None, {"run_dir": "branch", "branch_from": s3.url, "from_step": 10})
    assert_same_bits(stored_weights(branch), stored_weights(trained_run))
    assert set(s3.keys()) == kept


@pytest.mark.slow
def test_an_outage_is_reported_never_stalls_training_and_is_made_good(config, s3, monkeypatch, capsys):
    """From step 2 the server answers nothing. After the last step it fails each request, until that is reported."""
    down, over, reported = threading.Event(), threading.Event(), threading.Event()
    s3.gate = lambda method, path: not down.is_set() or reported.is_set() or not over.wait(120)
    monkeypatch.setattr(uploader.log, "warning", lambda *said, real=uploader.log.warning: (real(*said), reported.set()))
    helpers.after_step(monkeypatch, 2, down.set)
    helpers.after_step(monkeypatch, 12, over.set)
    run = jaxlm.train(config, {"checkpoint.mirror": s3.url, "checkpoint.every": 1})
    shown = capsys.readouterr().err
    assert shown.index("step 11/12") < shown.index("Warning") < shown.rindex(s3.url)
    assert remote.RemoteRun(s3.url).read_id_and_steps() == (RunFolder(run).id(), [11, 12])


@pytest.mark.slow
def test_a_run_that_ends_in_an_outage_says_so_and_the_same_command_catches_up(config, s3, monkeypatch, capsys):
    run = jaxlm.train(config, {"checkpoint.mirror": s3.url, "train.stop_at": 1})
    s3.gate = lambda method, path: False
    with monkeypatch.context() as patch, pytest.raises(UserError, match=s3.url) as raised:
        patch.setattr(uploader, "CLOSING_PATIENCE_SECONDS", 0.1)
        jaxlm.train(config, {"checkpoint.mirror": s3.url})
    assert raised.value.status == 75
    assert "Warning" in capsys.readouterr().err
    assert RunFolder(run).steps()[-1] == 12
    with pytest.raises(Outage):
        jaxlm.train(config, {"run_dir": s3.url})
    s3.gate = lambda method, path: True
    jaxlm.train(config, {"checkpoint.mirror": s3.url})
    assert_same_bits(stored_weights(s3.url), stored_weights(run))


@pytest.mark.slow
def test_the_copy_is_whole_after_every_request(config, s3):
    settings = {"checkpoint.keep": 1, "checkpoint.keep_best": 0}
    run = jaxlm.train(config, settings | {"train.stop_at": 3})
    upload(run, s3.url)
    sizes = {3: len(helpers.snapshot(run / "checkpoints" / "3"))}
    jaxlm.train(config, settings)
    sizes[12], seen, failures = len(helpers.snapshot(run / "checkpoints" / "12")), [], [False, True, True, False]

    def gate(method, path):
        if method in ("PUT", "POST", "DELETE"):
            keys = s3.keys()
            shown = [step for step in sizes if f"team/small/checkpoints/{step}/checksums.json" in keys]
            seen.append({step: sum(f"/checkpoints/{step}/" in key for key in keys) for step in shown})
        return failures.pop() if method == "PUT" and "/checkpoints/" in path and failures else True

    s3.gate = gate
    upload(run, s3.url)
    assert not failures
    assert all(counts and counts.items() <= sizes.items() for counts in seen)
    assert [list(seen[0]), list(seen[-1])] == [[3], [12]]


def test_damage_on_one_side_is_made_good_from_the_other(trained_run, tmp_path, capsys):
    run, url = shutil.copytree(trained_run, tmp_path / "run"), f"file://{tmp_path}/mirror"
    upload(run, url)
    helpers.flip_a_bit(run / "checkpoints" / "12")
    jaxlm.train(None, {"run_dir": str(run), "checkpoint.mirror": url})
    assert "step 12/12" not in capsys.readouterr().err  # it was downloaded, and not trained again
    assert_same_bits(stored_weights(run, 12), stored_weights(trained_run))

    helpers.flip_a_bit(tmp_path / "mirror" / "checkpoints" / "12")
    assert_same_bits(stored_weights(url), stored_weights(trained_run, 6))
    again = jaxlm.train(None, {"run_dir": str(tmp_path / "again"), "checkpoint.mirror": url})
    helpers.assert_same_run(again, trained_run)
    assert_same_bits(stored_weights(url, 12), stored_weights(trained_run))


@pytest.mark.slow
def test_another_runs_mirror_is_never_overwritten(config, trained_run, tmp_path, monkeypatch):
    url = f"file://{tmp_path}/mirror"
    upload(trained_run, url)
    before = helpers.snapshot(tmp_path / "mirror")
    other = jaxlm.train(config, {"train.stop_at": 1})
    for changes, fresh in [({}, False), ({}, True), ({"branch_from": str(other), "run_dir": f"{other}-b"}, False)]:
        with pytest.raises(UserError, match=r"--checkpoint\.mirror"):
            jaxlm.train(config, changes | {"checkpoint.mirror": url}, fresh=fresh)
    monkeypatch.setattr(uploader, "CLOSING_PATIENCE_SECONDS", 0)
    with pytest.raises(UserError, match="another run"):
        upload(other, url)  # as after an outage at the start
    assert helpers.snapshot(tmp_path / "mirror") == before


@pytest.mark.slow
def test_settings_that_come_from_a_mirror_are_shown(config, tmp_path, capsys):
    run = jaxlm.train(config, {"train.stop_at": 1, "checkpoint.mirror": f"file://{tmp_path}/mirror"})
    copy = shutil.copytree(run, tmp_path / "copy")
    jaxlm.train(None, {"run_dir": copy, "optimizer.lr": 0.1, "train.stop_at": 2}, allow_changes=True)
    capsys.readouterr()
    jaxlm.train(None, {"run_dir": run, "train.stop_at": 2})
    assert "--optimizer.lr: 0.01 -> 0.1" in capsys.readouterr().err


def test_a_new_machine_starts_nothing_while_its_mirror_is_silent(config, s3):
    s3.gate = lambda method, path: False
    with pytest.raises(UserError, match=s3.url) as raised:
        jaxlm.train(config, {"checkpoint.mirror": s3.url})
    assert raised.value.status == 75
    assert not RunFolder(Path(config.run_dir)).is_run()


def test_only_the_latest_of_two_processes_writes_a_step(tmp_path):
    first, second = (remote.RemoteRun(f"file://{tmp_path}") for _ in range(2))
    first.take_lease()
    second.take_lease()
    second.put_step(1, {"a": io.BytesIO(b"second"), "checksums.json": io.BytesIO(b"{}")})
    with pytest.raises(UserError, match="process"):
        first.put_step(1, {"a": io.BytesIO(b"first"), "checksums.json": io.BytesIO(b"{}")})
    assert (tmp_path / "checkpoints/1/a").read_bytes() == b"second"
