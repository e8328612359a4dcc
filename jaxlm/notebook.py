"""What jaxlm shows differently in Jupyter, Colab and Kaggle, whose output cells are not terminals."""

import html
import os
import sys
import time
from pathlib import Path

IS_KERNEL = "ipykernel" in sys.modules
"""Whether this process runs a notebook's cells."""
WRITES_TO_CELL = IS_KERNEL or "JPY_PARENT_PID" in os.environ
"""It is also true of a command such as `!jaxlm train`. That gets a terminal, but its cursor cannot move."""

_REDRAW_SECONDS = 0.5


class NotebookBar:
    """A progress bar in an output cell. It needs no widgets."""

    def __init__(self, total: int) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._total = total
        self._drawn_at: float | None = None

    def update(self, done: int, status: str) -> None:
        now = time.perf_counter()
        if self._drawn_at is not None and now - self._drawn_at < _REDRAW_SECONDS and done < self._total:
            return
        text = f"step {done}/{self._total}  {status}"
        bar = f'<pre><progress value="{done}" max="{self._total}"></progress> {html.escape(text)}</pre>'
        draw = self._handle.display if self._drawn_at is None else self._handle.update
        draw({"text/html": bar, "text/plain": text}, raw=True)
        self._drawn_at = now


def show_image(file: Path) -> None:
    """Shows a picture below the running cell. Outside a notebook, it does nothing."""
    if IS_KERNEL:
        from IPython.display import Image, display

        display(Image(filename=str(file)))
