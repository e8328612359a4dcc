"""A run needs only its folder and its data, and a start that failed leaves nothing behind."""

import datetime
import functools
import json
import os
import shutil
import time
from pathlib import Path

import pytest

import jaxlm
from jaxlm.config import updated
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import train_and_die

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    time.tzset()


def test_a_chat_run_resumes_and_branches_on_another_day_elsewhere_without_its_template(config, hf_folder, monkeypatch):
    config = updated(config, {"data.tokenizer": hf_folder})

    def move_to(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()
        return datetime.date.today()

    Path("chat.jinja").write_text("{{ strftime_now('%d') }}" + helpers.PLAIN_TEMPLATE)
    helpers.write_records(Path("chats.jsonl"), [{"prompt": "a", "completion": x} for x in helpers.sentences(60)])
    data = {"task": "chat", "train": "chats.jsonl", "chat_template": "chat.jinja", "cache_dir": "cache"}
    first_day = move_to("AAA+12")
    unbroken = jaxlm.train(config, {"data": data, "run_dir": "unbroken"}).resolve()
    run = jaxlm.train(config, {"data": data, "train.stop_at": 6})

    assert move_to("BBB-14") != first_day
    Path("chat.jinja").unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("chat.jinja").write_text("another file of that name")
    helpers.assert_same_run(jaxlm.train(None, {"branch_from": run, "run_dir": "branch"}), unbroken)
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": run}), unbroken)


def test_a_run_goes_on_when_its_cache_is_deleted_under_it(config, trained_run, monkeypatch):
    helpers.after_step(monkeypatch, 1, lambda: shutil.rmtree("cache"))
    run = jaxlm.train(config, {"data.cache_dir": "cache", "train.stop_at": 7})
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": run}), trained_run)


def test_a_corrected_command_inherits_nothing_from_the_wrong_model(corpus_file, trained_run, hf_folder):
    wrong = shutil.copytree(hf_folder, Path("wrong"))
    (wrong / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.123}))
    command = {"run_dir": "run", "data.train": corpus_file, "train": {"steps": 2, "batch_size": 8}, "sample.every": 0}
    train_and_die(None, command | {"init_from": wrong, "model.max_position_embeddings": 16}, step=1)
    corrected = RunFolder(jaxlm.train(None, command | {"init_from": trained_run}))
    clean = RunFolder(jaxlm.train(None, command | {"init_from": trained_run, "run_dir": "clean"}))
    assert (corrected.config(), corrected.generation_config()) == (clean.config(), clean.generation_config())


def test_a_corrected_branch_inherits_nothing_from_one_that_never_saved(trained_run):
    other = helpers.write_jsonl(Path("other.jsonl"), helpers.sentences(60, seed=1))
    command = {"branch_from": trained_run, "from_step": 6, "run_dir": "branch"}
    train_and_die(None, command | {"optimizer.lr": 5, "data.train": other}, step=7)
    helpers.assert_same_run(jaxlm.train(None, command), trained_run)


def test_a_resume_that_never_saved_changes_no_setting(config, trained_run):
    run = jaxlm.train(config, {"train.stop_at": 3})
    Path("chat.jinja").write_text(helpers.PLAIN_TEMPLATE)
    wrong = {"optimizer.lr": 5, "train.steps": 99, "data.chat_template": "chat.jinja"}
    train_and_die(config, wrong, step=5, allow_changes=True)
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": run}), trained_run)
    assert jaxlm.load(run)[1].chat_template is None


def test_the_tokenizer_is_there_at_every_moment_while_it_gains_a_template(config, monkeypatch):
    run = jaxlm.train(config, {"train.stop_at": 1})
    seen = []
    Path("chat.jinja").write_text(helpers.PLAIN_TEMPLATE)

    def watch(real, *arguments, **options):
        real(*arguments, **options)
        seen.append((run / "tokenizer/tokenizer.json").exists())

    for name in ("replace", "rename", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, functools.partial(watch, getattr(os, name)))
    jaxlm.train(config, {"data.chat_template": "chat.jinja", "train.stop_at": 2})
    assert set(seen) == {True}
    assert jaxlm.load(run)[1].chat_template == helpers.PLAIN_TEMPLATE


def test_an_adapters_base_comes_back_after_a_kill_while_it_was_replaced(config, hf_folder):
    config = updated(config, {"init_from": hf_folder, "adapter.kind": "lora", "train.steps": 2})
    run = jaxlm.train(config, {"train.stop_at": 1})
    (run / "base").rename(run / ".base.replaced")
    assert RunFolder(jaxlm.train(None, {"run_dir": run})).steps()[-1] == 2
