import contextlib
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.cli.settings import parse_settings
from jaxlm.cli.train import Flags
from jaxlm.config import Config
from jaxlm.config.values import flag, flatten
from tests import helpers

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_every_field_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert set(map(flag, flatten(Config()))) - {"--stages"} <= set(re.findall(r"--[\w.-]+", capsys.readouterr().out))


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((SCRIPTS.parent / "pyproject.toml").read_text())["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith(f"jaxlm {project['version']},")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--init-from base --adapter.kind prompt --adapter.length 2", "--config gpt.yaml"])
def test_the_export_that_a_run_recommends_works(config_file, hf_folder, capsys, flags):
    shutil.copytree(hf_folder, "base")
    gpt = "{model_type: gpt_rope, num_key_value_heads: null, tie_word_embeddings: false}"
    Path("gpt.yaml").write_text(f"base: {config_file}\nmodel: {gpt}\noptimizer.kind: muon")
    assert main(["train", "--config", config_file, "--train.steps", "1", *flags.split()]) == 0
    words = capsys.readouterr().out.split()
    assert main(words[words.index("export") :]) == 0
    ids, out = helpers.random_ids(2, 9), capsys.readouterr().out.strip()
    helpers.assert_close(jaxlm.load(out)[0](ids), jaxlm.load(words[words.index("export") + 1])[0](ids), 0)


def test_an_export_fills_the_working_directory_in_place(hf_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(hf_folder), "."]) == 0
    helpers.assert_same_bits(helpers.stored_weights("."), helpers.stored_weights(hf_folder))
    assert not list(Path().glob(".*"))


def test_only_typed_flags_override():
    typed = "--config tiny --train.steps=7 --model.tie-word-embeddings false --data.mask-documents --fresh"
    flags, config, overrides = parse_settings(
        Flags, "train", [*typed.split(), "--data.train", "a", "b", "--set", "x=1"]
    )
    assert (flags.fresh, config.name) == (True, "tiny")
    assert overrides == {
        "train.steps": 7,
        "model.tie_word_embeddings": False,
        "data.mask_documents": True,
        "data.train": ("a", "b"),
        "model.x": "1",
    }


@pytest.mark.slow
def test_the_scripts_work_with_no_torch_and_show_a_bar_on_a_terminal(config_file, trained_run):
    Path("blocked/torch").mkdir(parents=True)
    Path("blocked/torch/__init__.py").write_text("raise ImportError('no torch here')")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(["blocked", *sys.path]),
        "TERM": "xterm",
        "COLUMNS": "120",
    }

    def script(name, *arguments):
        command = [sys.executable, SCRIPTS / name, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        assert done.stderr == b""  # no library has anything to say
        return done.stdout.decode()

    screen, terminal = pty.openpty()
    command = [sys.executable, SCRIPTS / "train.py", "--config", config_file]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=terminal, text=True) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:  # as the terminal closes
            while chunk := reader.read(4096):
                shown += chunk
        hint = shlex.split(process.stdout.read())
    assert process.returncode == 0
    assert re.search(r"━.*/12.*loss \d.*tokens/s.*ETA", shown.decode())
    assert hint[-3:] == ["export", "runs/small", "exports/small"]

    assert script("export_hf.py", *hint[-2:]) == "exports/small\n"
    helpers.assert_same_bits(helpers.stored_weights("exports/small"), helpers.stored_weights(trained_run))
    expected = jaxlm.generate(*jaxlm.load(trained_run), "the", max_new_tokens=9, seed=5)
    arguments = ["--prompt", "the", "--max-new-tokens", "9", "--seed", "5"]
    assert script("generate.py", "exports/small", *arguments) == f"the{expected}\n"


def test_help_imports_no_heavy_library():
    code = "import sys, jaxlm.cli.train, jaxlm.cli.generate, jaxlm.cli.export, jaxlm.cli.plot; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tyro" in loaded
    assert not {"jax", "numpy", "transformers", "datasets"} & set(loaded)


def test_json_gives_one_object_a_prompt(hf_folder, capsys):
    arguments = ["--prompt", "a", "b", "--prompt", "c", "--temperature", "0", "--max-new-tokens", "4", "--json"]
    assert main(["generate", str(hf_folder), *arguments]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = jaxlm.generate(*jaxlm.load(hf_folder), list("abc"), temperature=0, max_new_tokens=4)
    assert [(record["prompt"], record["text"]) for record in printed] == list(zip("abc", expected, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer_at_hand", [True, False])
def test_an_unreachable_data_set_gets_a_command_that_works(config_file, capsys, tokenizer_at_hand):
    if not tokenizer_at_hand:
        Path(config_file).write_text(Path(config_file).read_text().replace("'bpe'", "'nobody/tokenizer'"))
    assert main(["train", "--config", config_file, "--data.train", "hf:nobody/corpus"]) == 75
    message = capsys.readouterr().err
    assert "Cannot reach the data set nobody/corpus" in message
    assert not Path("runs").exists()
    suggested = shlex.split(message.splitlines()[-1])
    suggested = suggested[suggested.index("train") :]
    if tokenizer_at_hand:
        assert main(suggested) == 0
        assert Path("runs/small_builtin/checkpoints/20").is_dir()
    else:
        assert suggested == ["train", "--config", "tiny"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "no command 'trian'"),
        ("train --config small.py --train.stpes 5", "--train.steps"),
        ("train --config smal", "The presets: .*tiny"),
        ("train", "no run in runs/run"),
        ("train --config small.py --model.num-attention-heads 5", "5 does not divide"),
        ("train --config small.py --data.train missing.txt", "missing.txt does not exist"),
        ("train --config small.py --data.train empty.txt", "empty.txt is empty"),
        ("train --config small.py --data.train blank.txt", "blank.txt.* holds no text"),
        ("train --config small.py --tokenizer model --model.vocab-size 300", "320 tokens.*only 300 rows"),
        ("train --config small.py --parallel.device gpu", "finds no such device"),
        ("train --config small.py --parallel.device-count 9", "finds 8 cpu"),
        ("train --config small.py --parallel.device-count 3", "Use 6 or 9"),
        ("train --config small.py --parallel.fsdp 2", "fsdp 2 does not divide"),
        ("train --config small.py --train.micro-batch-size 3", "These do: 1, 2, 4, 8"),
        ("train --config small.py --kernels.attention cudnn", "needs an NVIDIA GPU"),
        ("train --config small.py --run-dir model", "not a run folder"),
        ("train --config small.py --init-from truncated", "model.safetensors is truncated"),
        ("train --config small.py --sample.prompts " + "z" * 40, "beyond the model's context"),
        ("train --config small.py --checkpoint.best-metric val/loss", "closest are val/holdout/loss"),
        ("train --config small.py --checkpoint.best-metric train/grad_nrom", "closest are train/grad_norm"),
        ("train --config small.py --checkpoint.mirror somewhere", "not a URL"),
        ("train --config small.py --checkpoint.mirror s4://bucket/run", "Cannot use s4://"),
        ("train --config small.py --checkpoint.mirror file://model", "not a run's mirror"),
        ("train --config small.py --schedule.warmup 2.5", "schedule.warmup cannot be 2.5"),
        ("train --config small.py --step 3", "needs --branch-from"),
        ("train --branch-from model", "folder of its own"),
        ("train --branch-from model --run-dir new", "model is not a run folder"),
        ("train --run-dir file://absent", "no run in runs/absent"),
        ("plot model", "has no metrics.jsonl"),
        ("plot model --out plot.bmp", "does not end in .png"),
        ("generate file://absent --prompt a", "no run at file://absent"),
        ("generate model --prompt a --step best", "not one"),
        ("train --config small.py --parallel.device-count 8 --parallel.fsdp 3", "These do: 1, 2, 4, 8"),
        ("train --config small.py --parallel.host-count 2", "need --parallel.coordinator"),
        ("generate mamba --prompt a", "'mamba' is not supported"),
        ("generate truncated --prompt a", "model.safetensors is truncated"),
        ("generate nobody/model --prompt a", "not a local path"),
        ("generate model/absent --prompt a", "does not exist"),
        ("generate model --prompt " + "z" * 70, "70 tokens, beyond the model's context of 64"),
        ("generate model --prompt a --top-p 0", "top_p cannot be 0"),
        ("generate model --prompt a --set hidden_size=96", "but the config calls for"),
        ("generate model --prompt a --set hiden_size=96", "Did you mean model.hidden_size"),
        ("generate model", "no prompt"),
        ("export model truncated", "not an empty folder"),
        ("export truncated out", "model.safetensors is truncated"),
        ("export model empty.txt/out", "Cannot create"),
        ("export model empty.txt --format torch", "empty.txt exists"),
        ("export model out --dtype q8_0", "q8_0 with --format gguf"),
        ("export model out --push-to-hub me/mine", "Cannot sign in"),
        ("export model out --push-to-hub a/b/c", "not a repository's name"),
        ("import absent.ckpt out", "absent.ckpt does not exist"),
        ("import blank.txt out", "not a whole file from torch.save"),
        ("import model truncated", "not an empty folder"),
        ("import model file:///runs/a", "is a URL"),
        ("export model file:///exports/a", "is a URL"),
        ("plot file:///runs/a", "is a URL"),
        ("export model out.gguf", "Use --format gguf"),
        ("generate ~nobody-here/model --prompt a", "~nobody-here/model does not exist"),
        (f"generate {'n' * 300} --prompt a", "name too long"),
        ("generate model --prompt a --system b", "Add --chat"),
        ("train --config small.py --run-dir caf\udce9", "not valid UTF-8"),
        ("train --config small.py --adapter.rank 4", "Add --adapter.kind"),
        ("train --config small.py --checkpoint.mirror file://blank.txt", "is a file"),
    ],
)
def test_bad_input_gets_one_clear_message_and_changes_nothing(config_file, hf_folder, capsys, command, message):
    for name in ("model", "truncated", "mamba"):
        shutil.copytree(hf_folder, name)
    os.truncate("truncated/model.safetensors", 100_000)
    Path("mamba/config.json").write_text('{"model_type": "mamba"}')
    Path("empty.txt").touch()
    Path("blank.txt").write_text("\n \n")
    before = helpers.snapshot(Path()), sorted(Path().iterdir())
    try:
        status = main(command.split())
    except SystemExit as stop:
        status = stop.code
    output = capsys.readouterr()
    assert status == (75 if message in ("not a local path", "Cannot sign in") else 2)  # no Hub answers here
    assert re.search(message, output.err)
    assert output.out == ""
    assert (helpers.snapshot(Path()), sorted(Path().iterdir())) == before
