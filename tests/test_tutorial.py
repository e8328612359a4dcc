import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlm

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not installed")
def test_its_commands_lead_to_a_model_that_answers_as_preferred_in_llama_cpp(tmp_path):
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE.read_text()))
    script, count = re.subn(r"--train.tokens \S+", "--train.tokens 6e4", script)
    assert count == 1
    one_device = {"JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    environment = os.environ | one_device | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    question = [{"role": "user", "content": "What is math.sqrt?"}]
    before, after = (
        jaxlm.generate(*jaxlm.load(tmp_path / model), question, temperature=0, max_new_tokens=8)
        for model in ("runs/chat", "exports/dpo")
    )
    assert before.startswith("I guess:")
    assert after.startswith("In short:")
    assert "assistant:\nIn short:" in done.stdout.rpartition("What is math.sqrt?")[2]  # llama.cpp repeats the prompt
