"""TensorBoard's events. Each start writes them anew from the records, so no step is doubled or lost to a kill."""

import contextlib
import itertools
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlm.console import printable
from jaxlm.files import read_lines
from jaxlm.reporting.records import Record, values_of
from jaxlm.runs.folder import RunFolder


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """tensorboardX imports torch wherever that is installed, for one annotation, which takes three seconds."""
    modules: dict[str, Any] = sys.modules
    hidden = modules.setdefault("torch", None) is None
    try:
        yield
    finally:
        if hidden:
            del modules["torch"]


class TensorBoard(contextlib.AbstractContextManager):
    def __init__(self, run: RunFolder) -> None:
        with _without_torch():
            from tensorboardX import event_file_writer, summary
            from tensorboardX.proto import event_pb2

        self._summary, self._events = summary, event_pb2
        folder = run.path.absolute() / "tensorboard"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        self._writer = event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # This makes a TensorBoard that is already watching forget what it has read.
        self._write(0, time.time(), session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        for record in read_lines(run.metrics):
            self._write_metrics(record)
        for _, records in itertools.groupby(read_lines(run.samples), lambda record: record["step"]):
            self._write_samples(list(records))
        self._writer.flush()  # which syncs the disk

    def metrics(self, record: Record) -> None:
        self._write_metrics(record)
        self._writer.flush()

    def samples(self, records: Sequence[Record]) -> None:
        self._write_samples(records)
        self._writer.flush()

    def __exit__(self, *exception: object) -> None:
        self._writer.close()

    def _write_metrics(self, record: Record) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in values_of(record).items()]
        self._write(record["step"], record.get("time", 0), summary={"value": values})

    def _write_samples(self, records: Sequence[Record]) -> None:
        for index, record in enumerate(records):
            # TensorBoard reads Markdown, in which an indented block is shown as it is.
            text = textwrap.indent(printable(record["prompt"] + record["text"]), "    ")
            self._write(record["step"], time.time(), summary=self._summary.text(f"samples/{index}", text))

    def _write(self, step: int, wall_time: float, **content: object) -> None:
        self._writer.write_event(self._events.Event(step=step, wall_time=wall_time, **content))
