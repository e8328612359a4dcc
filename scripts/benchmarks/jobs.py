"""Whole jobs on records of uneven length, through jaxlm's commands and the peers' own trainers.

Each is timed from the command to its exit, in a new process with empty caches. `peer_jobs.py` has the peers' side.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.processes import in_fresh_process, require_torch
from benchmarks.table import Row
from jaxlm.cli.huge_pages import huge_page_environment
from jaxlm.data.builtin import builtin_jsonl
from jaxlm.errors import UserError
from jaxlm.files import json_line, read_lines

Kind = Literal["dpo", "lora", "answer", "piqa", "grpo"]

_JAXLM = (sys.executable, "-m", "jaxlm")
_PEER = (sys.executable, str(Path(__file__).with_name("peer_jobs.py")))
_RECORDS = {"dpo": 24, "lora": 96, "answer": 200, "piqa": 400, "grpo": 12}
_VALIDATION_RECORDS = 4
_BATCH_RECORDS = 8
_BATCH_PROMPTS = 4
_MAX_NEW_TOKENS = 128
_PEER_BATCH_SIZES = {"dpo": (1, 2), "lora": (1, 4), "answer": (16, 64), "piqa": (8, 32), "grpo": (2, 8)}
_STEP_TARGETS = {"dpo": 4, "lora": 3, "grpo": 3}
_COMMAND_TARGETS = {"dpo": 1.6, "lora": 1.6, "answer": 3, "piqa": 1.5}
_QUESTIONS = (
    "Is this about Python? Answer yes or no.",
    "Give this a title.",
    "Summarize this in one sentence.",
    "Explain this.",
)


class _Outcome(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


class _Job(NamedTuple):
    work: str
    peer_name: str
    ours: list[str]
    """The arguments of jaxlm's command. It runs in an empty folder beside the job's files, as the peer's does."""
    results: Callable[[Path, str], dict[str, float]]
    """Reads what the peer prints as JSON from jaxlm's folder and output. `check` has to agree between the two."""
    tolerance: float


def compare(
    kinds: tuple[Kind, ...] = ("dpo", "lora", "answer", "grpo"),
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    turns: int = 2,
    records: int | None = None,
    peer_batch_sizes: tuple[int, ...] | None = None,
    piqa: tuple[Path, Path] | None = None,
) -> list[Row]:
    """Times an epoch of DPO, an epoch of LoRA, answering a file, PIQA and steps of GRPO, in bf16 if the CPU has it.

    Args:
        kinds: The jobs.
        model: A Hugging Face model with a chat template.
        turns: How often each contender runs each job. They alternate.
        records: The size of each job. By default there are 24 pairs, 96 chats, 200 prompts to answer, 400 questions,
            and 12 prompts for GRPO.
        peer_batch_sizes: The peer runs once with each. In training it accumulates these to jaxlm's batch.
        piqa: PIQA's valid.jsonl and valid-labels.lst, which that job needs.
    """
    require_torch()
    if "piqa" in kinds and piqa is None:
        raise UserError("The job piqa needs its questions and its labels. Name the two files with --piqa.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    precision = "bf16" if in_fresh_process(has_bf16) else "fp32"
    rows = []
    for kind in kinds:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            count = records or _RECORDS[kind]
            if kind == "piqa":
                assert piqa is not None
                job = _prepare_piqa(folder, model, count, precision, *piqa)
            elif kind == "grpo":
                job = _prepare_grpo(folder, model, count, precision)
            elif kind == "answer":
                job = _prepare_answers(folder, model, count, precision)
            else:
                job = _prepare_training(folder, model, count, precision, kind)
            commands = {"jaxlm": [*_JAXLM, *job.ours]}
            for size in peer_batch_sizes or _PEER_BATCH_SIZES[kind]:
                commands[f"{job.peer_name}, {size} at a time"] = [*_PEER, kind, model, precision, str(size)]
            rows += _race(kind, job._replace(work=f"{job.work}, {precision}"), commands, folder, turns)
    return rows


def has_bf16() -> bool:
    import jax

    from jaxlm.parallel import devices

    return devices.has_bf16(jax.devices()[0])


def _race(kind: Kind, job: _Job, commands: dict[str, list[str]], folder: Path, turns: int) -> list[Row]:
    results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    order = list(commands)
    for turn in range(turns):
        for name in order:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                outcome = _run(commands[name], Path(scratch))
                if name == "jaxlm":
                    result = job.results(Path(scratch), outcome.output)
                else:
                    result = json.loads(outcome.output.splitlines()[-1])
            results[name].append(result | {"command": outcome.seconds, "peak": outcome.peak_gb})
            print(f"Turn {turn + 1} of {turns}, {kind}, {name}: {results[name][-1]}", file=sys.stderr)
        order.reverse()

    def figures(key: str) -> dict[str, list[float]]:
        return {name: [result[key] for result in runs] for name, runs in results.items()}

    checks = figures("check")
    if not np.allclose(list(checks.values()), checks["jaxlm"][0], rtol=job.tolerance):
        raise UserError(f"The contenders do not do the same work in {kind}. Their results are {checks}.")
    rows = []
    if kind in _STEP_TARGETS:
        rows.append(Row(f"{job.work}: the steps", "s", figures("steps"), {job.peer_name: _STEP_TARGETS[kind]}))
    if kind in _COMMAND_TARGETS:
        rows.append(Row(f"{job.work}: the command", "s", figures("command"), {job.peer_name: _COMMAND_TARGETS[kind]}))
    return [*rows, Row(f"{job.work}: peak memory", "GB", figures("peak"), {job.peer_name: 1})]


def _run(command: list[str], scratch: Path) -> _Outcome:
    """Both sides get huge pages."""
    caches = {"JAXLM_CACHE": str(scratch / "cache"), "HF_DATASETS_CACHE": str(scratch / "datasets")}
    variables = os.environ | huge_page_environment() | caches | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    with (scratch / "out").open("w") as out, (scratch / "log").open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=scratch, env=variables, stdout=out, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise UserError(f"{' '.join(command)} failed:\n{(scratch / 'log').read_text()[-2000:]}")
    unit = 1 if sys.platform == "darwin" else 1024
    return _Outcome(seconds, usage.ru_maxrss * unit / 1e9, (scratch / "out").read_text())


class _Texts:
    """Cuts passages out of Python's documentation. Their lengths are log-normal, as those of real records are."""

    def __init__(self) -> None:
        self._words = " ".join(json.loads(line)["text"] for line in builtin_jsonl().splitlines()).split()
        self._random = np.random.default_rng(0)

    def draw(self, median_words: int) -> str:
        count = int(np.clip(self._random.lognormal(np.log(median_words), 0.8), 2, 300))
        start = self._random.integers(len(self._words) - count)
        return " ".join(self._words[start : start + count])

    def message(self, role: str, median_words: int) -> list[dict[str, str]]:
        return [{"role": role, "content": self.draw(median_words)}]


def _write(path: Path, records: Iterable[dict[str, object]]) -> None:
    path.write_bytes(b"".join(map(json_line, records)))


def _prepare_training(folder: Path, model: str, count: int, precision: str, kind: Kind) -> _Job:
    """Both sides train for an epoch, validate once and save. At this rate, the validation losses have to agree."""
    texts = _Texts()

    def make_record() -> dict[str, object]:
        prompt = texts.message("user", 40)
        if kind == "lora":
            return {"prompt": prompt, "completion": texts.message("assistant", 12)}
        return {"prompt": prompt, "chosen": texts.message("assistant", 45), "rejected": texts.message("assistant", 45)}

    _write(folder / "train.jsonl", [make_record() for _ in range(count)])
    _write(folder / "validation.jsonl", [make_record() for _ in range(_VALIDATION_RECORDS)])
    arguments = ["train", "--init-from", model, "--run-dir", "run", "--train.precision", precision]
    arguments += ["--data.train", "../train.jsonl", "--data.validation", "../validation.jsonl"]
    arguments += ["--epochs", "1", "--lr", "1e-7", "--log.every", "1", "--sample.every", "0"]
    arguments += ["--validation.at-start", "false", "--validation.every", "0"]
    if kind == "lora":  # a row of this length holds about eight of the chats
        arguments += ["--lora", "--data.seq-len", "1024", "--train.batch-size", "1"]
    else:
        arguments += ["--train.batch-size", str(_BATCH_RECORDS)]

    def read_results(scratch: Path, _: str) -> dict[str, float]:
        lines = list(read_lines(scratch / "run" / "metrics.jsonl"))
        (loss,) = (line["val/validation/loss"] for line in lines if "val/validation/loss" in line)
        return {"steps": sum(line.get("perf/step_seconds", 0) for line in lines), "check": loss}

    work = f"LoRA on {count} chats" if kind == "lora" else f"DPO on {count} pairs"
    return _Job(work, "TRL", arguments, read_results, tolerance=0.15)  # TRL also scores what follows the end token


def _prepare_answers(folder: Path, model: str, count: int, precision: str) -> _Job:
    """Both sides answer greedily, so their answers have to be about equally long.

    In bf16, rounding sends many answers another way. Two batch sizes of transformers differ by 3% in their mean length.
    """
    _write(folder / "prompts.jsonl", _make_questions(count, median_words=40))
    arguments = ["generate", model, "--input", "../prompts.jsonl", "--temperature", "0", "--precision", precision]
    arguments += ["--max-new-tokens", str(_MAX_NEW_TOKENS)]

    def read_results(_: Path, output: str) -> dict[str, float]:
        return {"check": statistics.mean(len(json.loads(line)["answer"]) for line in output.split("\n")[:-1])}

    return _Job(f"Answering {count} prompts", "transformers", arguments, read_results, tolerance=0.15)


def _make_questions(count: int, median_words: int) -> list[dict[str, object]]:
    texts = _Texts()
    return [{"prompt": f"{texts.draw(median_words)}\n\n{_QUESTIONS[n % len(_QUESTIONS)]}"} for n in range(count)]


def _prepare_grpo(folder: Path, model: str, count: int, precision: str) -> _Job:
    """Times the steps after the first, in which jaxlm compiles its decoding. Their sampling is included.

    The reward differs within every group, so no group is skipped. The two sides draw different samples, so their
    answers can agree only roughly in length.
    """
    *training, held_out = _make_questions(count + 1, median_words=25)
    _write(folder / "train.jsonl", training)
    _write(folder / "validation.jsonl", [held_out])
    arguments = ["train", "--init-from", model, "--run-dir", "run", "--train.precision", precision]
    arguments += ["--data.train", "../train.jsonl", "--data.validation", "../validation.jsonl"]
    arguments += ["--objective.kind", "grpo", "--objective.reward", f"{_PEER[1]}:brevity"]
    arguments += ["--objective.sample-tokens", str(_MAX_NEW_TOKENS), "--train.batch-size", str(_BATCH_PROMPTS)]
    arguments += ["--epochs", "1", "--lr", "1e-7", "--sample.every", "0", "--validation.at-start", "false"]

    def read_results(scratch: Path, _: str) -> dict[str, float]:
        steps = [line for line in read_lines(scratch / "run" / "metrics.jsonl") if "train/reward" in line]
        return {
            "steps": sum(line["perf/step_seconds"] for line in steps[1:]),
            "check": statistics.mean(line["train/answer_tokens"] for line in steps),
        }

    return _Job(f"GRPO on {count} prompts", "TRL", arguments, read_results, tolerance=0.3)


def _prepare_piqa(folder: Path, model: str, count: int, precision: str, questions: Path, labels: Path) -> _Job:
    records = [json.loads(line) for line in questions.read_text().splitlines()[:count]]
    labelled = zip(records, labels.read_text().split(), strict=False)
    _write(folder / "piqa.jsonl", [record | {"label": int(label)} for record, label in labelled])
    task = {
        "task": "local_piqa",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "piqa.jsonl")},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "piqa.yaml").write_text(json.dumps(task))
    arguments = ["evaluate", model, "--tasks", "../piqa.yaml", "--json", "--precision", precision]

    def read_results(_: Path, output: str) -> dict[str, float]:
        return {"check": json.loads(output)["tasks"]["local_piqa"]["acc"]}

    return _Job(f"PIQA, {len(records)} questions", "the harness", arguments, read_results, tolerance=0.02)
