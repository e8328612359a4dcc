"""Runs the commands of docs/tutorial.md."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import helpers

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"

# Runs a shell script, but calls its `jaxlm` lines within one process, so that JAX is imported only once.
RUN_SCRIPT = r"""
import gc, re, shlex, subprocess, sys
from jaxlm.cli import main

gc.set_threshold(100_000)  # as in conftest.py
for part in re.split(r"(?m)^(jaxlm .*)$", sys.argv[1].replace("\\\n", "")):
    if part.startswith("jaxlm "):
        print("$", part, flush=True)
        assert main(shlex.split(part)[1:]) == 0, part
    else:
        subprocess.run(["bash", "-ec", part], check=True)
"""


def shrink(script):
    """Pre-trains a smaller model on fewer tokens, and makes every run validate on little and take no samples."""
    smaller = "--train.tokens 4e4 --model.num-hidden-layers 1 --model.vocab-size 512"
    script, count = re.subn(r"--train.tokens \S+", smaller, script)
    assert count == 1
    return script.replace("jaxlm train ", "jaxlm train --validation.tokens 512 --sample.every 0 ")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not installed")
def test_its_commands_lead_to_a_model_that_answers_as_preferred_in_llama_cpp(tmp_path):
    script = shrink("".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE.read_text())))
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "1",
        # With this many steps, the compiler that users get pays for its longer compilation.
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "XLA_FLAGS": "",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = [sys.executable, "-c", RUN_SCRIPT, script]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    before_dpo, after_dpo = re.findall(r"(?m)^\$ jaxlm generate .* --chat .*\n(.*)", done.stdout)
    assert before_dpo.startswith("I guess:")
    assert after_dpo.startswith("In short:")
    exported = helpers.stored_weights(tmp_path / "exports/dpo")
    helpers.assert_same_bits(exported, helpers.stored_weights(tmp_path / "runs/dpo"))
    after_prompt = done.stdout.rpartition("What is math.sqrt?")[2]  # llama.cpp repeats the prompt
    assert "assistant:\nIn short:" in after_prompt
