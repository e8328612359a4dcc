"""Work that the caller may stop waiting for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_NAME = "jaxlm-background"


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a thread that, unlike an executor's, does not keep the process from ending."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again in the thread that asks for the result
            outcome.set_exception(error)

    threading.Thread(target=run, name=_NAME, daemon=True).start()
    return outcome


def any_abandoned() -> bool:
    return any(thread.name == _NAME for thread in threading.enumerate())
