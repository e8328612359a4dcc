"""A mistake on the command line gets exit status 2 and a message that names it, and changes no file."""

import os
import shutil
from pathlib import Path

import pytest

from jaxlm.cli import main
from tests import helpers

TRAIN = "train --config small.py"
SWEEP = "sweep --config small.py"

# Each command, and the values or settings that its message must name.
MISTAKES = {
    "trian": ["trian"],
    "train": ["runs/run"],
    "train --config smal": ["smal", "tiny"],
    "train --branch-from model": ["--run-dir"],
    "train --branch-from model --run-dir new": ["model", "run folder"],
    "train --run-dir file://absent": ["runs/absent"],
    f"{TRAIN} --train.stpes 5": ["--train.steps"],
    f"{TRAIN} --model.num-attention-heads 5": ["num-attention-heads 5"],
    f"{TRAIN} --schedule.warmup 2.5": ["schedule.warmup", "2.5"],
    f"{TRAIN} --step 3": ["--branch-from"],
    f"{TRAIN} --adapter.rank 4": ["--adapter.kind"],
    f"{TRAIN} --time-steps 4": ["--dry-run"],
    f"{TRAIN} --data.train missing.txt": ["missing.txt"],
    f"{TRAIN} --data.train empty.txt": ["empty.txt"],
    f"{TRAIN} --data.train blank.txt": ["blank.txt"],
    f"{TRAIN} --tokenizer model --model.vocab-size 300": ["320", "300"],
    f"{TRAIN} --init-from truncated": ["model.safetensors"],
    f"{TRAIN} --run-dir model": ["model", "run folder"],
    f"{TRAIN} --run-dir caf\udce9": ["caf", "UTF-8"],
    f"{TRAIN} --parallel.device gpu": ["gpu"],
    f"{TRAIN} --parallel.device-count 9": ["device-count", "8"],
    f"{TRAIN} --parallel.device-count 3": ["batch-size", "6", "9"],
    f"{TRAIN} --parallel.device-count 8 --parallel.fsdp 3": ["fsdp", "1, 2, 4, 8"],
    f"{TRAIN} --parallel.host-count 2": ["--parallel.coordinator"],
    f"{TRAIN} --train.micro-batch-size 3": ["micro-batch-size", "1, 2, 4, 8"],
    f"{TRAIN} --kernels.attention cudnn": ["cudnn", "GPU"],
    f"{TRAIN} --sample.prompts {'z' * 40}": ["context"],
    f"{TRAIN} --checkpoint.best-metric val/loss": ["val/holdout/loss"],
    f"{TRAIN} --checkpoint.best-metric train/grad_nrom": ["train/grad-norm"],
    f"{TRAIN} --checkpoint.mirror somewhere": ["somewhere", "URL"],
    f"{TRAIN} --checkpoint.mirror s4://bucket/run": ["s4://"],
    f"{TRAIN} --checkpoint.mirror file://model": ["file://model"],
    f"{TRAIN} --checkpoint.mirror file://blank.txt": ["blank.txt"],
    f"{TRAIN} --lr -1": ["lr", "-1"],
    f"{TRAIN} --epochs 1 --train.steps 5": ["epochs", "--train.steps"],
    SWEEP: ["--vary"],
    f"{SWEEP} --vary lr": ["FIELD=A,B"],
    f"{SWEEP} --vary lr=0.1,fast": ["optimizer.lr", "fast"],
    f"{SWEEP} --vary lr=0.1,1e-1": ["1e-1"],
    f"{SWEEP} --vary lr=0.1 --vary optimizer.lr=0.2": ["optimizer.lr"],
    f"{SWEEP} --vary lr=0.1,0.2 --lr 0.3": ["--optimizer.lr"],
    f"{SWEEP} --vary train.sed=0,1": ["train.seed"],
    f"{SWEEP} --vary run-dir=a,b": ["run-dir"],
    f"{SWEEP} --vary model.num-attention-heads=4,5": ["num-attention-heads 5"],
    f"{SWEEP} --vary train.micro-batch-size=8,3": ["micro-batch-size=3"],
    f"{SWEEP} --vary sample.prompts=the,{'z' * 40}": ["context"],
    "generate model": ["--prompt"],
    "generate model --prompt a --system b": ["--chat"],
    "generate model --prompt a --top-p 0": ["top-p"],
    "generate model --prompt a --step best": ["best"],
    "generate model --prompt a --set hidden_size": ["FIELD=VALUE"],
    "generate model --prompt a --set hidden_size=96": ["96"],
    "generate model --prompt a --set hiden_size=96": ["model.hidden-size"],
    f"generate model --prompt {'z' * 70}": ["70", "64"],
    "generate mamba --prompt a": ["'mamba'"],
    "generate truncated --prompt a": ["model.safetensors"],
    "generate file://absent --prompt a": ["file://absent"],
    "generate model/absent --prompt a": ["model/absent"],
    "generate ~nobody-here/model --prompt a": ["~nobody-here/model"],
    f"generate {'n' * 300} --prompt a": ["too long"],
    "export model truncated": ["truncated", "empty"],
    "export truncated out": ["model.safetensors"],
    "export model empty.txt/out": ["empty.txt"],
    "export model empty.txt --format torch": ["empty.txt"],
    "export model file:///exports/a": ["file:///exports/a", "URL"],
    "export model out.gguf --format hf": ["--format gguf"],
    "export model out.gguf --format torch": ["--format gguf"],
    "export model out.pt --format gguf": ["--format torch"],
    "export model out.bin": [".bin", "--format"],
    "export model out.safetensors": [".safetensors", "folder"],
    "export model out.onnx --format torch": [".onnx"],
    "merge model model --out mean.gguf": ["mean.gguf", "folder"],
    "export model out --dtype q8_0": ["--format gguf"],
    "export model out.gguf --verify": ["--verify"],
    "export model out.gguf --dtype Q4_K_M": ["llama-quantize"],
    "export model out.gguf --dtype q4_0 --data builtin": ["--verify"],
    "export model out.gguf --dtype q4_0 --verify --data missing.txt": ["missing.txt"],
    "vocab model --data builtin --out out": ["--add", "--keep"],
    "vocab model --data builtin --out out --add 0": ["--add"],
    "vocab model --data builtin --out out --keep 100": ["too few", "257"],
    "vocab model --data builtin --out out --keep 1000": ["remove nothing"],
    "vocab model --data builtin --out out.gguf --keep 300": ["folder"],
    "vocab model --data missing.txt --out out --add 5": ["missing.txt"],
    "export model out --push-to-hub a/b/c": ["a/b/c"],
    "import absent.ckpt out": ["absent.ckpt"],
    "import blank.txt out": ["blank.txt"],
    "import model truncated": ["truncated", "empty"],
    "import model file:///runs/a": ["file:///runs/a", "URL"],
    "plot model": ["metrics.jsonl"],
    "plot model --out plot.bmp": ["plot.bmp", ".png"],
    "plot model --metric": ["--metric"],
    "compare": ["run folders"],
    "compare model --json": ["model", "run folder"],
    "plot file:///runs/a": ["file:///runs/a", "URL"],
}

# The Hub is a closed port in these tests.
OUTAGES = {
    "generate nobody/model --prompt a": ["nobody/model"],
    "export model out --push-to-hub me/mine": ["Hub"],
}


@pytest.fixture(scope="module")
def folder(base_config, hf_folder, tmp_path_factory):
    """The files that the commands name. All the cases share them, and each case checks that they stay unchanged."""
    folder = tmp_path_factory.mktemp("bad_input")
    (folder / "small.py").write_text(f"from jaxlm.config import *\ndef config():\n    return {base_config!r}\n")
    for name in ("model", "truncated", "mamba"):
        shutil.copytree(hf_folder, folder / name)
    os.truncate(folder / "truncated/model.safetensors", 100_000)
    (folder / "mamba/config.json").write_text('{"model_type": "mamba"}')
    (folder / "empty.txt").touch()
    (folder / "blank.txt").write_text("\n \n")
    return folder


@pytest.mark.parametrize("command", MISTAKES | OUTAGES, ids=lambda command: ascii(command[:100]))
def test_bad_input_gets_a_message_that_names_it_and_changes_nothing(folder, command, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    entries = sorted(Path().iterdir())
    contents = helpers.snapshot(Path())
    try:
        status = main(command.split())
    except SystemExit as stop:  # tyro exits for an unknown flag
        status = stop.code

    output = capsys.readouterr()
    assert status == (75 if command in OUTAGES else 2)
    error = output.err.rpartition("Error: ")[2].replace("_", "-")  # a setting may be spelled as a field or as a flag
    for word in (MISTAKES | OUTAGES)[command]:
        assert word in error
    assert output.out == ""
    assert sorted(Path().iterdir()) == entries
    assert helpers.snapshot(Path()) == contents
