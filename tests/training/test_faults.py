"""Signals, full disks, divergence and too little memory, each provoked for real."""

import contextlib
import errno
import functools
import os
import re
import resource
import signal
import threading
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.callbacks import builtin, validation
from jaxlm.cli import main
from jaxlm.data.corpus import Corpus
from jaxlm.models import layers
from jaxlm.runs import store
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged


@contextlib.contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_signal_between_steps_saves_and_stops(config, trained_run, monkeypatch):
    for step, number in [(2, signal.SIGINT), (4, signal.SIGTERM)]:
        with monkeypatch.context() as patch:
            helpers.after_step(patch, step, functools.partial(os.kill, os.getpid(), number))
            with pytest.raises(KeyboardInterrupt, match=number.name):
                jaxlm.train(config)
        assert RunFolder(Path(config.run_dir)).steps()[-1] == step
        assert Path(config.run_dir, "summary.txt").read_text().startswith("Interrupted")
    helpers.assert_same_run(jaxlm.train(config), trained_run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "call", "saved"),
    [
        (jax.stages.Lowered, "compile", 1, []),
        (validation, "add_up", 1, [6]),
        (validation, "add_up", 2, [6, 12]),
        (builtin, "complete", 1, [5]),
        (Corpus, "batch", 5, None),
    ],
)
def test_a_signal_does_not_wait_for_long_work(config, trained_run, monkeypatch, owner, name, call, saved):
    """The given call of the work sends a signal, and then hangs until the run has stopped."""
    real = getattr(owner, name)
    run = RunFolder(Path(config.run_dir))
    stopped = threading.Event()
    calls = []
    gave_up = []

    def stuck(*arguments, **options):
        calls.append(name)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
            if not stopped.wait(60):
                gave_up.append(name)
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, stuck)
        with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
            jaxlm.train(config, {"sample.every": 5})
        stopped.set()
    assert not gave_up
    assert saved is None or run.steps() == saved
    helpers.assert_same_run(jaxlm.train(config, {"sample.every": 5}), trained_run)
    assert [sample["step"] for sample in helpers.read_jsonl(run.samples)] == [5, 10, 12]


@pytest.mark.slow
def test_a_signal_during_a_save_lets_it_end(config, monkeypatch):
    def write_checksums(folder, real=store.write_checksums):
        os.kill(os.getpid(), signal.SIGTERM)
        real(folder)

    monkeypatch.setattr(store, "write_checksums", write_checksums)
    with pytest.raises(KeyboardInterrupt):
        jaxlm.train(config, {"train.steps": 10_000, "checkpoint.every": 3})
    step = max(logged(Path(config.run_dir), "train/loss"))
    assert RunFolder(Path(config.run_dir)).steps()[-1] == step
    helpers.stored_weights(config.run_dir, step)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # TensorStore's writes that end late
@pytest.mark.parametrize("most_bytes", [20_000, 100])
def test_a_full_disk_ends_the_run_and_leaves_the_earlier_checkpoint(config, trained_run, monkeypatch, most_bytes):
    """With room for 20,000 bytes a file the checkpoint fails, in the background, and with 100 the logs do."""
    run = jaxlm.train(config, {"train.stop_at": 2})
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        helpers.after_step(patch, 4, lambda: stack.enter_context(limit(resource.RLIMIT_FSIZE, most_bytes)))
        patch.setattr("jaxlm.console.console.quiet", True)  # pytest holds the output in a file
        with pytest.raises(UserError, match=os.strerror(errno.EFBIG)):
            jaxlm.train(config, {"checkpoint.keep": 1, "checkpoint.keep_best": 0, "checkpoint.every": 5})
    assert [entry.name for entry in (run / "checkpoints").iterdir()] == ["2"]
    helpers.assert_same_run(jaxlm.train(config), trained_run)


@pytest.mark.slow
def test_a_save_that_orbax_leaves_unreadable_ends_the_run(config, monkeypatch):
    run = jaxlm.train(config, {"train.stop_at": 2})
    monkeypatch.setattr(store._LiteralPath, "glob", lambda self, pattern: iter(()))
    with pytest.raises(UserError, match="index"):
        jaxlm.train(config, {"checkpoint.keep": 1, "checkpoint.keep_best": 0})
    assert RunFolder(run).steps() == [2]


def poison(monkeypatch, steps):
    def batch(self, start, *rest, real=Corpus.batch):
        found = real(self, start, *rest)
        return found._replace(weights=found.weights * np.inf) if start // 8 + 1 in steps else found

    monkeypatch.setattr(Corpus, "batch", batch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value")
def test_steps_that_are_not_finite_are_skipped_and_counted(config, monkeypatch):
    poison(monkeypatch, {3, 4, 8})
    settings = {"optimizer.kind": "muon", "train.max_skipped_steps": 2, "checkpoint.every": 1, "checkpoint.keep": 99}
    run = RunFolder(jaxlm.train(helpers.one_layer_deepseek(config), settings))
    for item in ("params", "buffers", "optimizer"):
        before, after, later = (jax.tree.leaves(helpers.saved(run, step, item)) for step in (2, 4, 5))
        assert all(map(np.array_equal, before, after))
        assert not all(map(np.array_equal, before, later))
    losses = logged(run.path, "train/loss")
    assert [step for step, loss in losses.items() if loss is None] == [3, 4, 8]
    assert list(logged(run.path, "train/skipped_steps").values()) == [0, 0, 1, 2, 2, 2, 2, 3, 3, 3, 3, 3]
    finite = [loss for loss in losses.values() if loss]
    smoothed = np.average(finite, weights=0.95 ** np.arange(len(finite))[::-1])
    assert logged(run.path, "train/smoothed_loss")[12] == pytest.approx(smoothed)
    assert re.search(r"skipped\W+3 ", (run.path / "summary.txt").read_text())


@pytest.mark.filterwarnings("ignore:invalid value")
def test_past_the_limit_the_run_stops_with_its_last_good_state(config, trained_run, monkeypatch):
    poison(monkeypatch, range(7, 13))
    with pytest.raises(UserError, match=r"train\.max_skipped_steps"):
        jaxlm.train(
            config,
            {"train.max_skipped_steps": 2, "checkpoint.keep": 1, "checkpoint.keep_best": 0, "checkpoint.every": 5},
        )
    run = RunFolder(Path(config.run_dir))
    assert run.steps() == [5, 10]
    helpers.assert_same_bits(helpers.stored_weights(run.path), helpers.stored_weights(trained_run, 6))
    assert (run.path / "summary.txt").read_text().startswith("Diverged")


@pytest.mark.slow
def test_weights_that_overflow_are_never_saved(config):
    with pytest.raises(UserError, match="weights of step 1"):
        jaxlm.train(config, {"optimizer.lr": 1e38, "optimizer.weight_decay": 1e9, "checkpoint.every": 1})
    assert RunFolder(Path(config.run_dir)).steps() == []


@pytest.mark.slow
def test_the_debug_switch_names_the_operation_and_its_line(config, monkeypatch):
    def call(self, x, real=layers.GatedMLP.__call__):
        return real(self, x) + jax.numpy.sqrt(x)

    monkeypatch.setattr(layers.GatedMLP, "__call__", call)
    model = {"num_hidden_layers": 1, "intermediate_size": 21}  # a size that no other test has traced
    with pytest.raises(UserError, match=r"(?s)Step 1 .*`sqrt`.*decoder\.py, line \d+"):
        jaxlm.train(config, {"debug.nans": True, "model": model})


@pytest.mark.slow
def test_out_of_memory_names_the_settings(config_file, capsys):
    huge = "--data.seq-len 65536 --model.max-position-embeddings 65536 --kernels.attention reference"
    huge += " --model.num-hidden-layers 1"
    with limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 2**35):
        assert main(["train", "--config", config_file, *huge.split(), "--train.micro-batch-size", "8"]) == 2
    message = capsys.readouterr().err.partition("Error:")[2]
    for part in ("memory", "--train.micro-batch-size", "--kernels.attention", "--data.seq-len", "65536"):
        assert part in message
