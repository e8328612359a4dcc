"""Metrics and samples. Their JSON Lines files are the record, and every other sink follows them."""

import fnmatch
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jaxlm.files import append_line, json_line, read_lines, write_bytes
from jaxlm.parallel.hosts import broadcast, is_leader
from jaxlm.runs.folder import RunFolder

Record = Mapping[str, Any]


class Sink(Protocol):
    def metrics(self, record: Record) -> None: ...

    def samples(self, records: Sequence[Record]) -> None: ...


class Records:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._sinks: Sequence[Sink] = ()
        self._require_folder: Callable[[], None] = lambda: None
        self._latest: dict[str, Any] = {}
        self.validated = self.sampled = -1
        """The last steps with a validation and with a sample, so that a resume neither repeats nor misses one."""

    def open(self, sinks: Sequence[Sink], require_folder: Callable[[], None]) -> None:
        """For all hosts together, once the folder has been rewound. `require_folder` is called before each write."""
        self._sinks, self._require_folder = sinks, require_folder
        self.validated = broadcast(last_validated(self._run))
        self.sampled = broadcast(max((record["step"] for record in read_lines(self._run.samples)), default=-1))

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        record = {"step": step, "time": round(time.time(), 3), **finite}
        self._latest = (self._latest if self._latest.get("step") == step else {}) | record
        if is_leader():
            self._require_folder()
            append_line(self._run.metrics, record)
        for sink in self._sinks:
            sink.metrics(record)

    def values_at(self, step: int) -> dict[str, float]:
        """What has been logged at the present step."""
        return values_of(self._latest) if self._latest.get("step") == step else {}

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        records = [{"step": step, "prompt": prompt, "text": text} for prompt, text in samples]
        self._require_folder()
        for record in records:
            append_line(self._run.samples, record)
        for sink in self._sinks:
            sink.samples(records)


def last_validated(run: RunFolder) -> int:
    records = read_lines(run.metrics, containing='"val/')
    return max((record["step"] for record in records if fnmatch.filter(record, "val/*/loss")), default=-1)


def rewind(run: RunFolder, source: RunFolder, step: int, other_data: bool = False) -> None:
    """Leaves `run` with the records of `source` up to `step`. Later steps will be taken again.

    Validations on `other_data` get other names, so that they are never ranked against those to come.
    """

    def rename(record: Record) -> Record:
        return {re.sub("^val/([^/]*)", r"val/\1-origin", name) if other_data else name: x for name, x in record.items()}

    for old, new in ((source.metrics, run.metrics), (source.samples, run.samples)):
        write_bytes(new, b"".join(json_line(rename(record)) for record in read_lines(old) if record["step"] <= step))


def values_of(record: Record) -> dict[str, float]:
    return {name: value for name, value in record.items() if name not in ("step", "time") and value is not None}
