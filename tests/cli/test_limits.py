"""Absurd input and a full disk get a clear error, in a real process whose memory, time and file sizes are limited."""

import gzip
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

RUN_WITH_LIMIT = """
import resource, sys
from jaxlm.cli import main

limit, size, *commands = sys.argv[1:]
resource.setrlimit(int(limit), (int(size), int(size)))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for command in commands:
    print("status", main(command.split()), file=sys.stderr)
"""


def errors_under_limit(limit, size, commands, stdout=None):
    """Returns the error of each command. One process runs them all, because starting it is the slow part."""
    variables = {"PYTHONDONTWRITEBYTECODE": "1", "JAX_ENABLE_COMPILATION_CACHE": "0", "JAX_NUM_CPU_DEVICES": "1"}
    arguments = [sys.executable, "-c", RUN_WITH_LIMIT, str(limit), str(size), *commands]
    done = subprocess.run(arguments, env=os.environ | variables, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert "Traceback" not in done.stderr
    *messages, rest = done.stderr.split("status 2\n")
    assert len(messages) == len(commands), done.stderr
    assert rest == ""
    return [message.rpartition("Error: ")[2] for message in messages]


@pytest.mark.slow
def test_absurd_sizes_and_files_are_refused_by_name(config_file):
    Path("blank.txt.gz").write_bytes(gzip.compress(b"\n" * 2**24) * 16)
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama", "extra": ' + "[" * 10**5 + "]" * 10**5 + "}")
    Path("deep.yaml").write_text("train.steps: " + "[" * 10**5)
    aliases = ["&a0 [x, x]"]
    for level in range(1, 10):  # each list holds the one before it ten times
        aliases.append(f"&a{level} [{', '.join([f'*a{level - 1}'] * 10)}]")
    Path("aliases.yaml").write_text(f"train.steps: [{', '.join(aliases)}]")

    train = f"train --config {config_file}"
    causes = {
        f"{train} --model.hidden-size 1000000000": "model.hidden_size",
        f"{train} --model.num-hidden-layers 100000000": "model.num_hidden_layers",
        f"{train} --model.vocab-size 1e11": "model.vocab_size",
        f"{train} --model.hidden-size 262144 --model.intermediate-size 262144": "parameters",
        f"{train} --train.batch-size 4000000 --data.seq-len 1024 --model.max-position-embeddings 1024": "batch",
        f"{train} --data.train blank.txt.gz": "250",
        "generate model --prompt a": "64",
        "train --config deep.yaml": "64",
        "train --config aliases.yaml": "1,000,000",
    }
    errors = errors_under_limit(resource.RLIMIT_DATA, 4 * 2**30, causes)
    for error, cause in zip(errors, causes.values(), strict=True):
        assert cause in error
        assert len(error) < 400


@pytest.mark.slow
def test_every_command_explains_a_full_disk(trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [
        f"export {trained_run} out",
        f"export {trained_run} out.pt --format torch",
        f"export {trained_run} out.gguf --format gguf",
        f"import {trained_run} imported",
        f"plot {trained_run} --out curves.png",
        f"train --run-dir file://{trained_run}",
        f"generate {trained_run} --prompt a --max-new-tokens 2",
    ]
    with Path("/dev/full").open("w") as full:
        errors = errors_under_limit(resource.RLIMIT_FSIZE, 4096, commands, stdout=full)
    for error in errors:
        assert "too large" in error or "No space" in error  # the operating system's words
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
