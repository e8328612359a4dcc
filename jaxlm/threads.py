"""Work that the caller may stop waiting for.

Compiling, validating and sampling run here, so that a signal never waits for XLA.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_NAME = "jaxlm-background"


def in_background(work: Callable[[], T], name: str = _NAME) -> Future[T]:
    """Runs `work` in a thread that, unlike an executor's, does not keep the process from ending.

    Give a `name` to a long-lived service, such as a watchdog, so that `any_abandoned` does not count it.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again in the thread that asks for the result
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


def any_abandoned() -> bool:
    return any(thread.name == _NAME for thread in threading.enumerate())


class Lookahead(Iterator[T]):
    """An iterator whose next items can be made in the background, in their order. None of them may be None."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._coming: collections.deque[Future[T | None]] = collections.deque()

    def __next__(self) -> T:
        item = self._coming.popleft().result() if self._coming else next(self._items, None)
        if item is None:
            raise StopIteration
        return item

    def prefetch(self, count: int) -> None:
        while len(self._coming) < count:
            before = self._coming[-1] if self._coming else None
            self._coming.append(in_background(functools.partial(self._take_after, before)))

    def _take_after(self, before: Future[T | None] | None) -> T | None:
        if before:
            before.result()
        return next(self._items, None)
