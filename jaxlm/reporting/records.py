"""Writes a run's metrics and samples to metrics.jsonl and samples.jsonl, and forwards them to TensorBoard and W&B.

The two files are the source of truth. A record is one line, such as `{"step": 10, "time": ..., "train/loss": 3.2}`.
"""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jaxlm.files import append_line, json_line, read_lines, write_bytes
from jaxlm.parallel.hosts import broadcast, is_leader
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.retention import list_main_results

Record = Mapping[str, Any]


class Sink(Protocol):
    """A logger that gets a copy of every record, such as TensorBoard or W&B."""

    def metrics(self, record: Record) -> None: ...

    def samples(self, records: Sequence[Record]) -> None: ...


class Records:
    """Logs the metrics and samples of one run. Every host has one, but only the leader's writes anything."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._sinks: Sequence[Sink] = ()
        self._require_folder: Callable[[], None] = lambda: None
        self._latest: dict[str, Any] = {}  # all records of the latest step, merged
        self.validated = -1
        """The last step that was validated. With it, a resume neither repeats a validation nor misses one."""
        self.sampled = -1
        """The last step at which samples were generated."""

    def open(self, sinks: Sequence[Sink], require_folder: Callable[[], None]) -> None:
        """Starts logging. All hosts must call this together, after `rewind`.

        `require_folder` is called before each write, and raises if the folder no longer belongs to this run.
        """
        self._sinks = sinks
        self._require_folder = require_folder
        sampled_steps = [record["step"] for record in read_lines(self._run.samples)]
        self.validated = broadcast(last_validated(self._run))
        self.sampled = broadcast(max(sampled_steps, default=-1))

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Logs numbers for a step. JSON has no NaN, so a value that is not finite is written as null."""
        record: dict[str, Any] = {"step": step, "time": round(time.time(), 3)}
        for name, value in values.items():
            record[name] = value if math.isfinite(value) else None
        if self._latest.get("step") != step:
            self._latest = {}
        self._latest |= record

        if is_leader():
            self._require_folder()
            append_line(self._run.metrics, record)
        for sink in self._sinks:
            sink.metrics(record)

    def values_at(self, step: int) -> dict[str, float]:
        """Returns all metrics that have been logged for `step`, which must be the current step."""
        return values_of(self._latest) if self._latest.get("step") == step else {}

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        """Logs pairs of a prompt and the text that the model generated for it. Only the leader calls this."""
        records = [{"step": step, "prompt": prompt, "text": text} for prompt, text in samples]
        self._require_folder()
        for record in records:
            append_line(self._run.samples, record)
        for sink in self._sinks:
            sink.samples(records)

    def answers(self, step: int, answers: Sequence[Record]) -> None:
        """Logs the scored answers that a step has trained on, to rollouts.jsonl."""
        if answers and is_leader():
            self._require_folder()
            for answer in answers:
                append_line(self._run.rollouts, {"step": step, **answer})


def values_of(record: Record) -> dict[str, float]:
    """Returns a record's finite metrics, without its step and its time."""
    return {name: value for name, value in record.items() if name not in ("step", "time") and value is not None}


def last_validated(run: RunFolder) -> int:
    """Returns the last step that has a validation in metrics.jsonl, or -1 if there is none."""
    records = read_lines(run.metrics, containing='"val/')
    return max((record["step"] for record in records if list_main_results(record)), default=-1)


def rewind(run: RunFolder, source: RunFolder, step: int, other_data: bool = False) -> None:
    """Replaces the records of `run` with those of `source` up to `step`, since later steps will be trained again.

    For a resume, `source` is the run itself. For a branch, it is the parent. If the branch has `other_data`, the
    parent's `val/dev/loss` becomes `val/dev-origin/loss`, so that it is never ranked against the branch's own losses.
    """
    for source_file, file in ((source.metrics, run.metrics), (source.samples, run.samples)):
        records = [record for record in read_lines(source_file) if record["step"] <= step]
        if other_data:
            records = [_rename_validation_sets(record) for record in records]
        write_bytes(file, b"".join(map(json_line, records)))
    if source.rollouts.exists():
        answers = (record for record in read_lines(source.rollouts) if record["step"] <= step)
        write_bytes(run.rollouts, b"".join(map(json_line, answers)))


def _rename_validation_sets(record: Record) -> dict[str, Any]:
    return {re.sub("^val/([^/]*)", r"val/\1-origin", name): value for name, value in record.items()}
