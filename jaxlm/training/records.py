"""What a run writes down: metrics and samples as JSON Lines and for TensorBoard, and its log."""

import contextlib
import json
import logging.handlers
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm.console import LOGGERS, printable
from jaxlm.files import write_bytes


class Records(contextlib.AbstractContextManager):
    def __init__(self, folder: Path, step: int) -> None:
        """Forgets what was recorded after `step`, since those steps will be taken again."""
        from tensorboardX import SummaryWriter  # late, as it imports torch wherever that is installed

        self._metrics, self._samples = folder / "metrics.jsonl", folder / "samples.jsonl"
        for file in (self._metrics, self._samples):
            _keep_up_to(file, step)
        self._board = SummaryWriter(str(folder.absolute() / "tensorboard"), purge_step=step + 1, flush_secs=30)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        _append(self._metrics, {"step": step, **values})
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def sample(self, step: int, index: int, prompt: str, text: str) -> None:
        _append(self._samples, {"step": step, "prompt": prompt, "text": text})
        # TensorBoard reads Markdown, in which an indented block is shown as it is.
        self._board.add_text(f"samples/{index}", textwrap.indent(printable(prompt + text), "    "), step)

    def __exit__(self, *exception: object) -> None:
        self._board.close()


@contextlib.contextmanager
def log_kept() -> Iterator[Callable[[Path], None]]:
    """Holds the log from the start of a command. Call what this yields with a file, once that may be written."""
    held = logging.handlers.MemoryHandler(capacity=0)
    with contextlib.ExitStack() as stack:

        def write_to(file: Path) -> None:
            target = stack.enter_context(
                contextlib.closing(logging.FileHandler(file, encoding="utf-8", errors="replace"))
            )
            target.setFormatter(_Stamped())
            held.setTarget(target)
            held.flush()

        for logger in LOGGERS:
            logger.addHandler(held)
            stack.callback(logger.removeHandler, held)
        yield write_to


class _Stamped(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {printable(record.getMessage())}"


def _append(file: Path, record: Mapping[str, Any]) -> None:
    line = json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS)
    with file.open("a", encoding="utf-8") as stream:
        stream.write(line + "\n")


_LINE_BREAKS = {
    code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)
}  # legal in JSON, but splitlines() breaks there


def _keep_up_to(file: Path, step: int) -> None:
    kept = []
    for line in file.read_bytes().splitlines(keepends=True) if file.exists() else []:
        with contextlib.suppress(ValueError):  # a kill can cut the last line short
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                kept.append(line)
    write_bytes(file, b"".join(kept))
