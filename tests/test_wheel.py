"""Every command as a user runs it: from a wheel, in a fresh process, with only the extras that it needs.

Inside pytest's process, a missing import or dependency is hidden by what the tests have imported. The wheel's
dependencies are not downloaded again: they are links into the environment that runs the tests.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jaxlm.cli import COMMANDS
from tests import helpers
from tests.chats import turns
from tests.convert.upload_server import serve_uploads

ROOT = Path(__file__).parents[1]
SMALL = {
    "model": {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1},
    "model.num_attention_heads": 2,
    "model.num_key_value_heads": 2,
    "data": {"train": ["chats.jsonl"], "task": "chat", "chat_template": "chat.jinja", "seq_len": 64},
    "train": {"steps": 2, "batch_size": 2},
}
TASK = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": "task.jsonl"}, "test_split": "train"}
TASK |= {"output_type": "loglikelihood", "doc_to_text": "text", "doc_to_target": "text"}
TASK |= {"metric_list": [{"metric": "acc"}]}

# The extra that each needs, its arguments, and a text in its output.
STEPS = [
    (None, "prepare --config small.json --show 1", "⟦"),
    (None, "train --config small.json --run-dir run", "run"),
    (None, "generate run --chat --prompt the --max-new-tokens 2 --json", "token_ids"),
    (None, "export run hf --push-to-hub me/mine", "/me/mine"),
    ("gguf", "export run model.gguf --format gguf", "model.gguf"),
    ("torch", "export run model.pt --format torch --verify", "Largest logit difference"),
    (None, "import model.pt imported", "imported"),
    (None, "evaluate hf --data task.jsonl", "perplexity"),
    ("eval", "evaluate hf --tasks task.yaml", "mine: acc"),
    (None, "merge hf imported --out merged", "merged"),
    (None, "plot run", ".png"),
    (None, "compare run", "run"),
]


def link_dependencies(package, extra, folder):
    """Links all that pip would install for `package[extra]` into `folder`."""
    waiting, seen = [(package, extra)], set()
    while waiting:
        distribution, extra = waiting.pop()
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            needed = importlib.metadata.distribution(requirement.name)
            extras = {(needed.name, one) for one in ("", *requirement.extras)} - seen
            seen |= extras
            waiting += [(needed, one) for _, one in extras]
            for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"} if extras else ():
                if not (folder / name).is_symlink():
                    (folder / name).symlink_to(needed.locate_file(name))


def install_wheel(folder):
    """Returns the command, and by extra the folder that adds it to PYTHONPATH."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    venv.create(folder / "venv", symlinks=True)
    (wheel,), (site,) = folder.glob("*.whl"), folder.glob("venv/lib/*/site-packages")
    install = ["--python", folder / "venv/bin/python", "install", "--no-deps", "--no-index", "--ignore-installed"]
    subprocess.run([*pip, *install, wheel], check=True)
    (package,) = importlib.metadata.distributions(name="jaxlm", path=[str(site)])
    link_dependencies(package, "", site)
    extras = {extra: folder / extra for extra, _, _ in STEPS if extra}
    for extra, place in extras.items():
        place.mkdir()
        link_dependencies(package, extra, place)
    return folder / "venv/bin/jaxlm", extras


def test_the_steps_cover_every_command():
    assert {arguments.split()[0] for _, arguments, _ in STEPS} == set(COMMANDS)


@pytest.mark.slow
def test_every_command_runs_from_the_wheel(tmp_path):
    command, extras = install_wheel(tmp_path / "installed")
    texts = helpers.sentences(40)
    helpers.write_records(tmp_path / "chats.jsonl", [{"messages": turns(text[:20], "a dog")} for text in texts])
    helpers.write_jsonl(tmp_path / "task.jsonl", texts[:2])
    (tmp_path / "chat.jinja").write_text(helpers.PLAIN_TEMPLATE)
    (tmp_path / "small.json").write_text(json.dumps({"base": "tiny"} | SMALL))
    (tmp_path / "task.yaml").write_text(json.dumps(TASK))

    with serve_uploads() as hub:
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "dummy", "HF_HUB_DISABLE_XET": "1"}
        environment |= {"HF_HOME": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        environment |= {"JAX_NUM_CPU_DEVICES": "1"}

        def run(extra, arguments):
            path = {"PYTHONPATH": str(extras.get(extra, ""))}
            options = {"cwd": tmp_path, "env": environment | path, "capture_output": True, "text": True}
            return subprocess.run([command, *arguments.split()], **options)

        for extra, arguments, expected in STEPS:
            done = run(extra, arguments)
            assert done.returncode == 0, f"{arguments}\n{done.stderr}"
            assert expected in done.stdout, arguments
        refused = run(None, "export run other.pt --format torch")
    assert (refused.returncode, "needs torch" in refused.stderr) == (2, True)
    assert "model.safetensors" in [entry["value"].get("path") for entry in hub.commit]
