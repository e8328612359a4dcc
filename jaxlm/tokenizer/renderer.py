"""Renders chat templates in a process of their own, with a limit on time, memory and the length of the text.

A template is someone else's program. Jinja's sandbox keeps it from files, but not from `"x" * 10**10` or a loop of
loops, and only the operating system can stop every such expression. The process runs this file as a script, so the
file imports nothing of jaxlm's.
"""

import atexit
import contextlib
import functools
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from typing import Any

SECONDS = 5
"""Of CPU time for one conversation, so a busy machine does not count."""
MEMORY_BYTES = 2**30
CHARACTERS = 2**20
"""A text may have this many, and `_GROWTH` more for each byte of the conversation and the template."""
_GROWTH = 8


class TemplateFailed(Exception):
    """The template raised an error for this conversation."""


class LimitExceeded(Exception):
    """The message says which limit."""


def render(messages: list[Any], options: dict[str, Any]) -> tuple[str, list[tuple[int, int]]]:
    """The text, and the spans between generation tags. `options` are those of transformers' `render_jinja_template`."""
    result = _renderer_of(os.getpid()).ask(pickle.dumps((messages, options)))
    if result["outcome"] == "failed":
        raise TemplateFailed(result["reason"])
    if result["outcome"] == "exceeded":
        raise LimitExceeded(result["reason"])
    return result["text"], result["spans"]


class _Renderer:
    """Starts the process when it is needed, and again after it has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, request: bytes) -> dict[str, Any]:
        with self._lock:
            if self._process is None:
                script = [sys.executable, "-P", __file__]  # -P: this folder's sentencepiece.py is not the library
                self._process = subprocess.Popen(
                    script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
                )
            process, result = self._process, None
            assert process.stdin and process.stdout
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                result = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError) as error:
                if process.wait() == -signal.SIGPROF:
                    return {"outcome": "exceeded", "reason": f"it takes more than {SECONDS} seconds"}
                raise RuntimeError(f"The renderer of chat templates ended with status {process.returncode}.") from error
            finally:
                if result is None:  # after an interrupt too, as its answer would be taken for the next one
                    self._stop()
            return result

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def _renderer_of(pid: int) -> _Renderer:
    """A forked process must not share its parent's pipes."""
    return _Renderer()


def _serve() -> None:
    # A scheduler sends these to all of a job's processes, and the run still needs this one while it saves.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would take seconds to import it

    import psutil
    from transformers.utils.chat_template_utils import render_jinja_template

    most_memory = psutil.Process().memory_info().vms + MEMORY_BYTES
    with contextlib.suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (most_memory, most_memory))

    def answer(request: bytes) -> dict[str, Any]:
        try:
            messages, options = pickle.loads(request)
            (text,), spans = render_jinja_template([messages], **options)
        except MemoryError:
            return {"outcome": "exceeded", "reason": f"it needs more than {MEMORY_BYTES >> 20:,} MB of memory"}
        except Exception as error:  # noqa: BLE001 - a template can raise whatever Python's operations can
            return {"outcome": "failed", "reason": str(error)[:1000]}
        if len(text) > CHARACTERS + _GROWTH * len(request):
            return {"outcome": "exceeded", "reason": f"it writes {len(text):,} characters"}
        return {"outcome": "rendered", "text": text, "spans": spans[0] if spans else []}

    with contextlib.suppress(EOFError, BrokenPipeError):  # jaxlm has ended
        while True:
            request = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, SECONDS)  # SIGPROF ends the process, even inside one long operation
            pickle.dump(answer(request), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
