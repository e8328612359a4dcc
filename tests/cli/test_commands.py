"""The commands, called inside the test process. tests/test_wheel.py runs each of them in a fresh one."""

import json
import os
import pty
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import rich.console

import jaxlm
from jaxlm import console
from jaxlm.cli import COMMANDS, main
from jaxlm.cli.train import TrainFlags, parse_config_flags
from jaxlm.config import Config
from jaxlm.config.values import flag, flatten
from tests import helpers

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", ["train", "sweep", "prepare"])
def test_help_lists_the_common_flags_and_on_request_one_for_every_field(command, capsys):
    def print_help(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([command, *arguments])
        assert stop.value.code == 0
        return capsys.readouterr().out

    listed = set(re.findall(r"--[\w.-]+", print_help("--help-all")))
    assert {flag(name) for name in flatten(Config())} - listed <= {"--stages"}
    short = print_help("--config", "tiny", "-h")
    common = set(re.findall(r"(?m)^  (--[\w.-]+)", short))
    assert 10 < len(common) <= 20
    assert common < listed
    assert "--help-all" in short
    assert "128" in short  # the preset's data.seq_len


def test_dir_lists_the_interface():
    assert {"train", "load", "compare", "metrics", "nn", "config"} <= set(dir(jaxlm))
    assert "importlib" not in dir(jaxlm)
    assert all(getattr(jaxlm, name) for name in dir(jaxlm))


def test_help_imports_no_heavy_library():
    modules = ", ".join(f"jaxlm.cli.{command.module}" for command in COMMANDS.values())
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tyro" in loaded
    assert not {"jax", "numpy", "pydantic", "transformers", "datasets"} & set(loaded)


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith(f"jaxlm {project['version']},")


@pytest.mark.parametrize(
    ("script", "command"),
    [
        ("train.py", "train"),
        ("prepare_data.py", "prepare"),
        ("generate.py", "generate"),
        ("evaluate.py", "evaluate"),
        ("export_hf.py", "export"),
        ("import_checkpoint.py", "import"),
        ("plot.py", "plot"),
    ],
)
def test_a_script_passes_its_arguments_to_its_command(script, command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "scripts" / script), run_name="__main__")
    assert stop.value.code == 0
    assert f"usage: jaxlm {command} " in capsys.readouterr().out


def test_only_typed_flags_override():
    typed = (
        "--config tiny --train.steps=7 --train.stop-at 2.6E9 --model.tie-word-embeddings false --data.mask-documents "
        "--fresh --data.train a b --set x=1"
    )
    flags, config, overrides = parse_config_flags(TrainFlags, "train", typed.split())
    assert flags.fresh
    assert config.name == "tiny"
    assert overrides == {
        "train.steps": 7,
        "train.stop_at": 2_600_000_000,
        "model.tie_word_embeddings": False,
        "data.mask_documents": True,
        "data.train": ("a", "b"),
        "model.x": "1",
    }


def test_the_short_flags_stand_for_their_settings():
    _, _, overrides = parse_config_flags(TrainFlags, "train", ["--lora", "--lr=2e-4", "--epochs", "1.5"])
    assert overrides == {"adapter.kind": "lora", "optimizer.lr": 2e-4, "train.epochs": 1.5}


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("--step 3", "--from-step 5"),
        ("--set hidden_size=8", "--model.hidden-size 16"),
        ("--tokenizer a", "--data.tokenizer b"),
        ("--lora", "--adapter.kind prompt"),
        ("--lr 0", "--optimizer.lr 0.1"),
        ("--epochs 1", "--train.epochs 2"),
    ],
)
def test_a_flag_that_its_short_form_contradicts_is_refused(short, full):
    with pytest.raises(jaxlm.UserError, match=full.split()[0]):
        parse_config_flags(TrainFlags, "train", f"{short} {full}".split())


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--init-from base --adapter.kind prompt --adapter.length 2", "--config gpt.yaml"])
def test_the_export_that_a_run_recommends_works(config_file, hf_folder, capsys, flags):
    """Neither run can be exported in the default format."""
    shutil.copytree(hf_folder, "base")
    gpt = "{model_type: gpt_rope, num_hidden_layers: 1, num_key_value_heads: null, tie_word_embeddings: false}"
    Path("gpt.yaml").write_text(f"base: {config_file}\nmodel: {gpt}\noptimizer.kind: muon")
    assert main(["train", "--config", config_file, "--train.steps", "1", *flags.split()]) == 0
    words = capsys.readouterr().out.split()
    export = words[words.index("export") :]
    assert main(export) == 0

    trained, _ = jaxlm.load(export[1])
    exported, _ = jaxlm.load(capsys.readouterr().out.strip())
    ids = helpers.random_ids(2, 9)
    helpers.assert_close(exported(ids), trained(ids), 0)


def test_an_export_fills_the_working_directory_in_place(hf_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(hf_folder), "."]) == 0
    helpers.assert_same_bits(helpers.stored_weights("."), helpers.stored_weights(hf_folder))
    assert not list(Path().glob(".*"))


def test_generate_prints_what_the_python_function_returns(hf_folder, capsys):
    model, tokenizer = jaxlm.load(hf_folder)
    generate = ["generate", str(hf_folder), "--max-new-tokens", "4", "--seed", "5"]

    assert main([*generate, "--prompt", "a"]) == 0
    assert capsys.readouterr().out == f"a{jaxlm.generate(model, tokenizer, 'a', max_new_tokens=4, seed=5)}\n"

    assert main([*generate, "--prompt", "a", "b", "--prompt", "c", "--json"]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = jaxlm.generate(model, tokenizer, ["a", "b", "c"], max_new_tokens=4, seed=5)
    assert [record["prompt"] for record in printed] == ["a", "b", "c"]
    assert [record["text"] for record in printed] == expected


def test_a_line_typed_into_a_chat_can_be_edited():
    code = "from jaxlm.cli.inference import _typed_lines; print(list(_typed_lines()))"
    keyboard, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", code], stdin=terminal, stdout=terminal, env=environment):
        os.close(terminal)
        for keys in (b"fox\x01the \r", b"\x04"):  # Ctrl-A moves to the start of the line, and Ctrl-D ends the input
            read_until(keyboard, b"> ")
            os.write(keyboard, keys)
        assert b"['the fox']" in read_until(keyboard, b"']")
    os.close(keyboard)


def read_until(descriptor, text):
    seen = b""
    while text not in seen:
        seen += os.read(descriptor, 1024)
    return seen


def test_a_name_stays_text_in_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(console, "console", rich.console.Console(force_terminal=True, width=120, stderr=True))
    assert list(console.track([1, 2], "news[red]part\x1b]0;title\x1b\\")) == [1, 2]
    shown = capsys.readouterr().err
    assert "news[red]part" in shown
    assert "\x1b]" not in shown


def suggestion_after_an_outage(config_file, capsys):
    """Trains on a data set of the Hub, which is a closed port here, and returns the command that the error offers."""
    assert main(["train", "--config", config_file, "--data.train", "hf:nobody/corpus"]) == 75
    message = capsys.readouterr().err
    assert "nobody/corpus" in message
    assert not Path("runs").exists()
    words = shlex.split(message.splitlines()[-1])
    return words[words.index("train") :]


@pytest.mark.slow
def test_an_unreachable_data_set_gets_a_command_that_works(config_file, capsys):
    assert main(suggestion_after_an_outage(config_file, capsys)) == 0
    assert Path("runs/small_builtin/checkpoints/20").is_dir()


def test_if_the_tokenizer_is_unreachable_too_that_command_trains_the_tiny_preset(config_file, capsys):
    Path(config_file).write_text(Path(config_file).read_text().replace("'bpe'", "'nobody/tokenizer'"))
    assert suggestion_after_an_outage(config_file, capsys) == ["train", "--config", "tiny"]


@pytest.mark.slow
def test_a_resume_does_not_sync_the_disk_for_each_line_of_its_log(trained_run, tmp_path, monkeypatch):
    run = shutil.copytree(trained_run, tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 12, "mine": 1}\n' * 2000)
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    assert main(["train", "--run-dir", str(run), "--train.steps", "13"]) == 0
    assert 0 < len(syncs) < 300
