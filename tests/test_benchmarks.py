import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from benchmarks import gpu
from benchmarks.table import Row, table

from jaxlm import UserError


def test_a_target_is_judged_against_the_best_peer_in_the_direction_of_its_unit():
    figures = {"jaxlm": [9, 12, 30], "peer, slow": [4], "peer, fast": [10], "limit": [24]}
    text = table([Row("a", "tokens/s", figures, {"peer": 1.3, "limit": 0.5}), Row("b", "GB", figures, {"peer": 1})])
    cells = [[cell.strip() for cell in line.split("|")[-3:-1]] for line in text.splitlines()[2:]]
    assert cells[1:4] == [["3.00", ""], ["1.20", "1.3: **missed**"], ["0.50", "0.5: met"]]
    assert cells[5:] == [["0.33", "1: **missed**"], ["0.83", ""], ["2.00", ""]]


def fail(job):
    job.note("first", "known")
    raise ValueError("no such kernel")


def hang(job):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    job.note("child", str(child.pid))
    time.sleep(600)


def succeed(job):
    job.note("last", "known")


@pytest.mark.slow
def test_a_gpu_part_that_fails_or_hangs_keeps_its_rows_and_the_next_one_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_PARTS", {"kernels": (fail, 100), "run": (hang, 1), "speed": (succeed, 29)})
    monkeypatch.setattr(gpu, "in_fresh_process", lambda *_: "card")
    out = tmp_path / "rows.md"
    out.write_text("earlier\n")
    with pytest.raises(UserError, match=r"--parts kernels run$"):
        gpu.measure(minutes=5, out=out)
    earlier, *rows = (line for line in out.read_text().splitlines() if line.startswith(("earlier", "- ")))
    child = int(rows.pop(2).removeprefix("- child: "))
    assert [earlier, *rows] == ["earlier", "- first: known", "- ValueError: no such kernel", "- last: known"]
    assert re.search(r"\brun\b.*out of time", out.read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_torch_is_never_installed_beside_jaxs_cuda_libraries(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.1, 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["make", "--dry-run", "--always-make", "install", "test"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=variables, text=True).splitlines()
    installs = {line.split()[-1]: line.split("/")[0] for line in lines if "pip install" in line}
    assert installs == {"'.[cuda13]'": ".venv", "'.[dev]'": ".venv-dev"}
