"""What is beyond a limit is refused by a real process with little memory and time, and so is a full disk."""

import gzip
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import rich.console

from jaxlm import UserError, console
from jaxlm.cli import main
from jaxlm.cli.settings import Settings, parse_settings
from jaxlm.config import load_config

ALIASES = ["&a0 [x, x]", *(f"&a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 10))]
FILES = {
    "blank.txt.gz": lambda: gzip.compress(b"\n" * 2**24) * 16,
    "model/config.json": lambda: b'{"model_type": "llama", "extra": %s}' % (b"[" * 10**5 + b"]" * 10**5),
    "aliases.yaml": lambda: f"train.steps: [{', '.join(ALIASES)}]".encode(),
    "deep.yaml": lambda: b"train.steps: " + b"[" * 10**5,
}
CAPPED = """
import resource, sys
from jaxlm.cli import main

limit, size, *commands = sys.argv[1:]
resource.setrlimit(int(limit), (int(size), int(size)))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for command in commands:
    print("status", main(command.split()), file=sys.stderr)
"""


def run_capped(limit, size, commands, stdout=None):
    """What each command said. One process runs them all, as starting takes longer than any of them may."""
    variables = {"PYTHONDONTWRITEBYTECODE": "1", "JAX_ENABLE_COMPILATION_CACHE": "0", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", CAPPED, str(limit), str(size), *commands]
    said = subprocess.run(command, env=os.environ | variables, stdout=stdout, stderr=subprocess.PIPE, text=True).stderr
    assert "Traceback" not in said
    *messages, rest = said.split("status 2\n")
    assert (len(messages), rest) == (len(commands), ""), said
    return [message.rpartition("Error: ")[2] for message in messages]


@pytest.mark.slow
def test_absurd_sizes_and_files_are_refused_by_name(config_file):
    for name, make in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(make())
    train = f"train --config {config_file}"
    causes = {
        f"{train} --model.hidden-size 1000000000": "model.hidden_size",
        f"{train} --model.num-hidden-layers 100000000": "model.num_hidden_layers",
        f"{train} --model.vocab-size 1e11": "model.vocab_size",
        f"{train} --model.hidden-size 262144 --model.intermediate-size 262144": "parameters",
        f"{train} --train.batch-size 4000000 --data.seq-len 1024 --model.max-position-embeddings 1024": "in a step",
        f"{train} --data.train blank.txt.gz": "250 times its size",
        "generate model --prompt a": "64 levels",
        "train --config deep.yaml": "64 levels",
        "train --config aliases.yaml": "1,000,000 values",
    }
    for message, cause in zip(run_capped(resource.RLIMIT_DATA, 4 * 2**30, causes), causes.values(), strict=True):
        assert cause in message
        assert len(message) < 400


@pytest.mark.slow
def test_every_command_explains_a_full_disk(trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [f"export {trained_run} {rest}" for rest in ("out", "out.pt --format torch", "out.gguf --format gguf")]
    commands += [f"import {trained_run} imported", f"plot {trained_run} --out curves.png"]
    commands += [f"train --run-dir file://{trained_run}", f"generate {trained_run} --prompt a --max-new-tokens 2"]
    with Path("/dev/full").open("w") as full:
        messages = run_capped(resource.RLIMIT_FSIZE, 4096, commands, full)
    assert all("too large" in message or "No space" in message for message in messages), messages
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_a_count_may_be_written_with_an_exponent(tmp_path):
    (tmp_path / "long.yaml").write_text("train.steps: 1e4\nstages: [{steps: 2.5e3}]")
    config = load_config(tmp_path / "long.yaml")
    assert (config.train.steps, config.stages[0].steps) == (10_000, 2500)
    typed = parse_settings(Settings, "train", ["--train.steps", "1e4", "--train.stop-at=2.6E9"])[2]
    assert typed == {"train.steps": 10_000, "train.stop_at": 2_600_000_000}
    (tmp_path / "half.yaml").write_text("train.steps: 1.5e0")
    with pytest.raises(UserError, match=r"train\.steps"):
        load_config(tmp_path / "half.yaml")


def test_a_name_stays_text_in_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(console, "console", rich.console.Console(force_terminal=True, width=120, stderr=True))
    assert list(console.track([1, 2], "news[red]part\x1b]0;title\x1b\\")) == [1, 2]
    shown = capsys.readouterr().err
    assert "news[red]part" in shown
    assert "\x1b]" not in shown


@pytest.mark.slow
def test_a_resume_does_not_sync_the_disk_for_each_line_of_its_log(config_file, monkeypatch):
    assert main(["train", "--config", config_file, "--train.stop-at", "1"]) == 0
    with Path("runs/small/metrics.jsonl").open("a") as log:
        log.write('{"step": 1, "mine": 1}\n' * 2000)
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    assert main(["train", "--config", config_file, "--train.stop-at", "2"]) == 0
    assert 0 < len(syncs) < 300
