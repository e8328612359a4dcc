"""Runs the guides of docs/guides and the notebook, with tiny models in place of the released ones."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import transformers

from tests import helpers

pytestmark = pytest.mark.slow
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not installed")

ROOT = Path(__file__).parents[1]
RELEASED_MODEL = re.compile(r"HuggingFaceTB/SmolLM2-135M(-Instruct)?|openai-community/gpt2")
ENVIRONMENT = {"JAX_NUM_CPU_DEVICES": "1", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

# Runs a shell script, but calls its `jaxlm` lines within one process, so that JAX is imported only once.
RUN_SCRIPT = r"""
import gc, re, shlex, subprocess, sys
from jaxlm.cli import main

gc.set_threshold(100_000)  # as in conftest.py
for part in re.split(r"(?m)^(jaxlm .*)$", sys.argv[1].replace("\\\n", "")):
    if part.startswith("jaxlm "):
        print("$", part, flush=True)
        assert main(shlex.split(part)[1:]) == 0, part
        sys.stdout.flush()
    else:
        subprocess.run(["bash", "-ec", part], check=True)
"""


@pytest.fixture(scope="module")
def small_model(chatty, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small-model")
    tokenizer, _ = chatty
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=tokenizer.vocab_size, initializer_range=0.1, **sizes)
    config.update({"bos_token_id": None, "eos_token_id": tokenizer.eos_id})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def follow(guide, folder, model, changes, environment=None):
    """Saves a guide's Python files and runs its commands, after making each of `changes`. Returns the outcome."""
    page = RELEASED_MODEL.sub(str(model), (ROOT / "docs/guides" / guide).read_text())
    for pattern, replacement in changes.items():
        page, count = re.subn(pattern, replacement, page)
        assert count, pattern
    for name, code in re.findall(r"(?s)as\s`(\w+\.py)`[^`]*```python\n(.*?)```", page):
        (folder / name).write_text(code)
    command = [sys.executable, "-c", RUN_SCRIPT, "".join(re.findall(r"(?s)```sh\n(.*?)```", page))]
    environment = os.environ | ENVIRONMENT | (environment or {})
    done = subprocess.run(command, cwd=folder, env=environment, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_every_guide_has_a_test():
    source = Path(__file__).read_text()
    assert [page.name for page in ROOT.glob("docs/guides/*.md") if f'follow("{page.name}"' not in source] == []


def test_fine_tuning_teaches_the_answers(small_model, tmp_path):
    follow("fine-tune.md", tmp_path, small_model, {r"modules.jsonl --lora": "modules.jsonl --lora --lr 0.03"})
    answers = helpers.read_jsonl(tmp_path / "answers.jsonl")
    assert sum(record["answer"] == record["completion"] for record in answers) > len(answers) / 6
    assert (tmp_path / "exports/modules/model.safetensors").exists()


@needs_llama_cpp
def test_pre_training_leads_to_a_model_that_answers_as_preferred_in_llama_cpp(tmp_path):
    changes = {
        r"--train.tokens 6e5": "--train.tokens 4e4 --model.num-hidden-layers 1 --model.vocab-size 512",
        "jaxlm train ": "jaxlm train --validation.tokens 512 --sample.every 0 ",
    }
    # With this many steps, the compiler that users get pays for its longer compilation.
    done = follow("pre-train.md", tmp_path, None, changes, {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""})
    before_dpo, after_dpo = re.findall(r"(?m)^\$ jaxlm generate .* --chat .*\n(.*)", done.stdout)
    assert before_dpo.startswith("I guess:")
    assert after_dpo.startswith("In short:")
    exported = helpers.stored_weights(tmp_path / "exports/dpo")
    helpers.assert_same_bits(exported, helpers.stored_weights(tmp_path / "runs/dpo"))
    after_prompt = done.stdout.rpartition("What is math.sqrt?")[2]  # llama.cpp repeats the prompt
    assert "assistant:\nIn short:" in after_prompt


def test_the_reward_scores_the_sampled_answers(small_model, tmp_path):
    follow("reward.md", tmp_path, small_model, {"--epochs 1": "--train.steps 6 --validation.answers 8"})
    assert len(helpers.logged(tmp_path / "runs/sums", "train/reward/is_right")) == 6
    assert helpers.logged(tmp_path / "runs/sums", "val/test/reward").keys() == {0, 6}


@needs_llama_cpp
def test_a_new_language_is_added_learnt_trimmed_and_run_in_llama_cpp(small_model, tmp_path):
    words = np.random.default_rng(0).choice(list("αβγδεικλμνοπρστ"), (60, 5))
    lines = np.random.default_rng(1).choice(["".join(word) for word in words], (1400, 6))
    (tmp_path / "all.txt").write_text("\n".join(map(" ".join, lines)), encoding="utf-8")
    changes = {"--add 6000": "--add 100", "--keep 12000": "--keep 380", "--train.minutes 3": "--train.steps 40"}
    done = follow("new-language.md", tmp_path, small_model, changes)
    before, *_, after = helpers.logged(tmp_path / "runs/greek", "val/test/bits_per_byte").values()
    assert after < 0.9 * before
    assert "KL divergence" in done.stdout
    assert "Το σύστημα" in done.stdout


def test_a_run_goes_from_pytorch_to_jaxlm_and_back(small_model, tmp_path):
    done = follow("pytorch.md", tmp_path, small_model, {})
    in_torch = {int(step): float(loss) for step, loss in re.findall(r"(?m)^step (\d+)  loss (\S+)", done.stdout)}
    assert list(in_torch) == [1, 50, 151, 200]
    in_jaxlm = helpers.logged(tmp_path / "runs/moved", "train/loss")
    assert (min(in_jaxlm), max(in_jaxlm)) == (60, 150)
    assert max(in_jaxlm[60], in_torch[151]) < in_torch[1] - 2


def test_an_idea_is_compared_with_its_baseline(tmp_path):
    smaller = '"train.steps": 4, "model.num_hidden_layers": 1, "model.vocab_size": 300, "validation.tokens": 512'
    done = follow("python.md", tmp_path, None, {'"train.steps": 150': smaller})
    (row,) = re.findall(r"(?m)^val/holdout/loss, last  +(.*)", done.stdout)
    assert len(set(row.split())) == 4
    assert (tmp_path / "gate.png").exists()


def test_the_notebook_runs_and_shows_a_bar_a_plot_and_a_plain_error(small_model, tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    text = RELEASED_MODEL.sub(str(small_model), (ROOT / "notebooks/fine_tune.ipynb").read_text())
    notebook = nbformat.reads(text, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "install" not in cell.metadata.get("tags", ())]
    mistake = "jaxlm.load('no/such/folder')"
    notebook.cells.append(nbformat.v4.new_code_cell(mistake, metadata={"tags": ["raises-exception"]}))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.text for output in outputs if output.output_type == "stream")
    assert "Finished at step" in printed
    assert "\x1b" not in printed
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    bar, plot = (output.data for output in outputs if output.output_type == "display_data")
    steps = json.loads((tmp_path / "runs/modules/config.json").read_text())["train"]["steps"]
    assert f'<progress value="{steps}" max="{steps}">' in bar["text/html"]
    assert "image/png" in plot
    assert [line.partition(":")[0] for line in outputs[-1].traceback] == ["UserError"]
    assert (tmp_path / "modules.gguf").exists()
