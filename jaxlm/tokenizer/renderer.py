"""Renders chat templates in a child process, with limits on its time, its memory and the length of its output.

A downloaded template is someone else's code. Jinja's sandbox keeps it away from files, but does not stop
`"x" * 10**10` or nested loops. Only the operating system can stop every such expression.

The child runs this file as a script, so the file imports nothing from jaxlm.
"""

import atexit
import contextlib
import functools
import importlib.util
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

MAX_SECONDS = 5
"""The limit for one conversation. It counts CPU time, so that a busy machine does not exceed it."""
MAX_MEMORY_BYTES = 2**30
MAX_CHARACTERS = 2**20
"""The output may have this many characters, plus `MAX_GROWTH` for each byte of the conversation and the template."""
MAX_GROWTH = 8


class TemplateFailed(Exception):
    """The template raised an error for this conversation."""


class LimitExceeded(Exception):
    """The template exceeded a limit. The message is a clause that names it, such as "it takes more than 5 seconds"."""


def render(messages: list[Any], options: dict[str, Any]) -> tuple[str, list[tuple[int, int]]]:
    """Returns a conversation's text, and the spans of it that lie between `{% generation %}` tags.

    `options` are the keyword arguments of transformers' `render_jinja_template`.
    """
    reply = _child_of(os.getpid()).send(pickle.dumps((messages, options)))
    if reply["outcome"] == "failed":
        raise TemplateFailed(reply["reason"])
    if reply["outcome"] == "exceeded":
        raise LimitExceeded(reply["reason"])
    return reply["text"], reply["spans"]


class _Child:
    """The parent's handle on the child process. It starts the child on first use, and again if it was killed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def send(self, request: bytes) -> dict[str, Any]:
        with self._lock:
            if self._process is None:
                # -P keeps this folder off the path, where its sentencepiece.py would hide the library of that name.
                command = [sys.executable, "-P", __file__]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
                )
            process = self._process
            assert process.stdin and process.stdout
            reply = None
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                reply = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError) as error:
                if process.wait() == -signal.SIGPROF:
                    return {"outcome": "exceeded", "reason": f"it takes more than {MAX_SECONDS} seconds"}
                raise RuntimeError(f"The renderer of chat templates ended with status {process.returncode}.") from error
            finally:
                if reply is None:  # this includes Ctrl-C, after which a late reply would be taken for the next one
                    self._stop()
            return reply

    def _stop(self) -> None:
        process = self._process
        self._process = None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def _child_of(pid: int) -> _Child:
    """Gives each process its own child, because a forked process must not share its parent's pipes."""
    return _Child()


# The rest of this file runs in the child.


def _serve() -> None:
    # A scheduler sends these signals to every process of a job, and the run still needs this one while it saves.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    render_jinja_template = _import_from_transformers()
    _limit_memory()

    with contextlib.suppress(EOFError, BrokenPipeError):  # the parent has ended
        while True:
            request = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # SIGPROF kills the process even within one operation
            pickle.dump(_answer(request, render_jinja_template), sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _import_from_transformers() -> Callable[..., Any]:
    """Imports transformers' renderer, which brings its sandbox, without the rest of that library.

    An ordinary import first runs the `__init__.py` of `transformers` and of `transformers.utils`. Those scan every
    model's source and load the Hub client, which is two thirds of this process's start-up time. Registering the two
    packages without running them skips that, and their submodules can still be imported.
    """
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # it imports NumPy, which would start a thread for each core
    for unneeded in ("torch", "PIL"):
        sys.modules[unneeded] = None  # type: ignore[assignment]  # so that transformers takes it for not installed
    for package in ("transformers", "transformers.utils"):
        spec = importlib.util.find_spec(package)
        assert spec is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)

    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def _limit_memory() -> None:
    import psutil

    limit = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    with contextlib.suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _answer(request: bytes, render_jinja_template: Callable[..., Any]) -> dict[str, Any]:
    try:
        messages, options = pickle.loads(request)
        (text,), spans = render_jinja_template([messages], **options)
    except MemoryError:
        return {"outcome": "exceeded", "reason": f"it needs more than {MAX_MEMORY_BYTES // 2**20:,} MB of memory"}
    except Exception as error:  # noqa: BLE001 - a template can raise any error that a Python operation can
        return {"outcome": "failed", "reason": str(error)[:1000]}
    if len(text) > MAX_CHARACTERS + MAX_GROWTH * len(request):
        return {"outcome": "exceeded", "reason": f"it writes {len(text):,} characters"}
    return {"outcome": "rendered", "text": text, "spans": spans[0] if spans else []}


if __name__ == "__main__":
    _serve()
