"""Runs every command as a user does: from a wheel, in a fresh process, with only the extras that it needs.

Inside pytest's process, a missing import or dependency would be hidden by what the tests have imported. The wheel's
dependencies are not downloaded again. They are links into the environment that runs the tests.
"""

import contextlib
import importlib.metadata
import json
import os
import pty
import re
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from packaging.requirements import Requirement

from jaxlm.cli import COMMANDS
from tests import helpers
from tests.chats import turns
from tests.convert.upload_server import serve_uploads

ROOT = Path(__file__).parents[1]
CONFIG = {
    "base": "tiny",
    "model": {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1},
    "model.num_attention_heads": 2,
    "model.num_key_value_heads": 2,
    "data": {"train": ["chats.jsonl"], "task": "chat", "chat_template": "chat.jinja", "seq_len": 64},
    "train": {"steps": 2, "batch_size": 2},
    "log.every": 1,
}
HARNESS_TASK = {
    "task": "mine",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": "task.jsonl"},
    "test_split": "train",
    "output_type": "loglikelihood",
    "doc_to_text": "text",
    "doc_to_target": "text",
    "metric_list": [{"metric": "acc"}],
}


class Step(NamedTuple):
    arguments: str
    prints: str
    """A text that must be on stdout."""
    extra: str = ""
    """The extra that the command needs. No other is installed, so most commands run without PyTorch."""
    is_quiet: bool = False
    """Whether stderr must be empty, which shows that no library prints warnings of its own."""
    on_terminal: bool = False


STEPS = [
    Step("prepare --config small.json --show 1", "⟦"),
    Step("train --config small.json --run-dir run", "export run exports/run", on_terminal=True),
    Step("sweep --config small.json --vary train.steps=1 --json", "finished"),
    Step("generate run --chat --prompt the --max-new-tokens 2 --json", "token_ids", is_quiet=True),
    Step("export run hf --push-to-hub me/mine", "/me/mine"),
    Step("export run model.gguf", "model.gguf", extra="gguf"),
    Step("export run model.pt --format torch --verify", "logit", extra="torch"),
    Step("import model.pt imported", "imported"),
    Step("evaluate hf --data task.jsonl", "perplexity"),
    Step("evaluate hf --tasks task.yaml", "mine: acc", extra="eval"),
    Step("merge hf imported --out merged", "merged"),
    Step("vocab hf --data task.jsonl --keep 300 --out trimmed", "Tokens per byte"),
    Step("plot run", ".png", is_quiet=True),
    Step("compare run", "run", is_quiet=True),
]


def link_dependencies(package, extra, folder):
    """Links everything that pip would install for `package[extra]` into `folder`."""
    waiting = [(package, extra)]
    seen = set()
    while waiting:
        distribution, extra = waiting.pop()
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            dependency = importlib.metadata.distribution(requirement.name)
            if (dependency.name, "") not in seen:
                link_files(dependency, folder)
            for its_extra in ("", *requirement.extras):
                if (dependency.name, its_extra) not in seen:
                    seen.add((dependency.name, its_extra))
                    waiting.append((dependency, its_extra))


def link_files(distribution, folder):
    paths = distribution.read_text("RECORD").splitlines()  # `distribution.files` takes seconds for PyTorch
    for name in {re.split("[/,]", path.lstrip('"'))[0] for path in paths} - {"..", "__pycache__"}:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(distribution.locate_file(name))


def install_wheel(folder):
    """Returns the installed `jaxlm` program. For each extra, `folder / extra` holds what to add to PYTHONPATH."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    venv.create(folder / "venv", symlinks=True)
    install = ["--python", folder / "venv/bin/python", "install", "--no-deps", "--no-index", "--ignore-installed"]
    subprocess.run([*pip, *install, wheel], check=True)

    (site_packages,) = folder.glob("venv/lib/*/site-packages")
    (package,) = importlib.metadata.distributions(name="jaxlm", path=[str(site_packages)])
    link_dependencies(package, "", site_packages)
    # As in conftest.py, collecting garbage less often makes each command's imports faster.
    (site_packages / "sitecustomize.py").write_text("import gc; gc.set_threshold(100_000)")
    for extra in {step.extra for step in STEPS if step.extra}:
        (folder / extra).mkdir()
        link_dependencies(package, extra, folder / extra)
    return folder / "venv/bin/jaxlm"


def run_on_terminal(command, environment):
    """Works like `subprocess.run`, but the command's stderr is a terminal."""
    screen, terminal = pty.openpty()
    environment = environment | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=terminal, text=True) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):  # raised when it closes
            while chunk := reader.read(4096):
                shown += chunk
        printed = process.stdout.read()
    return subprocess.CompletedProcess(command, process.returncode, printed, shown.decode())


def test_the_steps_cover_every_command():
    assert {step.arguments.split()[0] for step in STEPS} == set(COMMANDS)


@pytest.mark.slow
def test_every_command_runs_from_the_wheel(tmp_path, monkeypatch):
    program = install_wheel(tmp_path / "installed")
    monkeypatch.chdir(tmp_path)
    texts = helpers.sentences(40)
    helpers.write_records(Path("chats.jsonl"), [{"messages": turns(text[:20], "a dog")} for text in texts])
    helpers.write_jsonl(Path("task.jsonl"), texts[:2])
    Path("chat.jinja").write_text(helpers.PLAIN_TEMPLATE)
    Path("small.json").write_text(json.dumps(CONFIG))
    Path("task.yaml").write_text(json.dumps(HARNESS_TASK))

    def run(step):
        environment = os.environ | {
            "PYTHONPATH": str(tmp_path / "installed" / step.extra) if step.extra else "",
            "JAX_NUM_CPU_DEVICES": "1",
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": "dummy",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HOME": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        command = [program, *step.arguments.split()]
        if step.on_terminal:
            return run_on_terminal(command, environment)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with serve_uploads() as hub:
        for step in STEPS:
            done = run(step)
            assert done.returncode == 0, f"{step.arguments}\n{done.stderr}"
            assert step.prints in done.stdout, step.arguments
            if step.is_quiet:
                assert done.stderr == "", step.arguments
            if step.on_terminal:
                assert re.search(r"━.*/2.*loss \d.*ETA", done.stderr)  # the progress bar
        without_extra = run(Step("export run other.pt --format torch", ""))
    assert without_extra.returncode == 2
    assert "pip install 'torch" in without_extra.stderr
    assert "model.safetensors" in [entry["value"].get("path") for entry in hub.commit]
