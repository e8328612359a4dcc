"""Writes a run's metrics and samples as TensorBoard events.

Every start rebuilds the events from metrics.jsonl and samples.jsonl, so after a kill no step is missing or doubled.
"""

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


class TensorBoard(contextlib.AbstractContextManager):
    """A `Sink` that writes to the run's `tensorboard/` folder."""

    def __init__(self, run: RunFolder) -> None:
        with _hide_torch():
            from tensorboardX import event_file_writer, summary
            from tensorboardX.proto import event_pb2

        self._make_text_summary = summary.text
        self._make_event = event_pb2.Event
        folder = run.path.absolute() / "tensorboard"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        self._writer = event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # A START event makes a TensorBoard server that is already running forget the events that it has read.
        self._write(0, time.time(), session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        for record in read_lines(run.metrics):
            self._write_metrics(record)
        for _, records in itertools.groupby(read_lines(run.samples), lambda record: record["step"]):
            self._write_samples(list(records))
        self._writer.flush()  # a flush syncs the disk, so there is only one for all the old records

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
            # TensorBoard renders text as Markdown, where an indented block is shown verbatim.
            text = textwrap.indent(printable(record["prompt"] + record["text"]), "    ")
            self._write(record["step"], time.time(), summary=self._make_text_summary(f"samples/{index}", text))

    def _write(self, step: int, wall_time: float, **content: object) -> None:
        self._writer.write_event(self._make_event(step=step, wall_time=wall_time, **content))


@contextlib.contextmanager
def _hide_torch() -> Iterator[None]:
    """Makes `import torch` fail in the block, unless torch has been imported already.

    tensorboardX imports torch if it is installed, for the sake of one annotation, and that takes three seconds.
    """
    modules: dict[str, Any] = sys.modules
    if "torch" in modules:
        yield
        return
    modules["torch"] = None  # Python raises ImportError for such an entry
    try:
        yield
    finally:
        del modules["torch"]
