"""Background threads. jaxlm starts all of its threads here.

They are daemon threads, so that Ctrl-C can end the process during a stuck download or a long compilation.
Python would wait for the threads of a `ThreadPoolExecutor` before it exits.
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
    """Runs `work` in a daemon thread, and returns a future for its result or its exception.

    Give a `name` to a long-lived service, such as a watchdog, so that `any_abandoned` does not count it.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again in the thread that asks for the result
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def any_abandoned() -> bool:
    """Returns whether any unnamed background work is still running. At exit, nobody wants its result any more."""
    return any(thread.name == _NAME for thread in threading.enumerate())


class Lookahead(Iterator[T]):
    """An iterator that can prefetch its next items in the background, in order. No item may be None."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._prefetched: collections.deque[Future[T | None]] = collections.deque()

    def __next__(self) -> T:
        item = self._prefetched.popleft().result() if self._prefetched else next(self._items, None)
        if item is None:
            raise StopIteration
        return item

    def prefetch(self, count: int) -> None:
        """Starts fetching items, until `count` of them are ready or on their way."""
        while len(self._prefetched) < count:
            previous = self._prefetched[-1] if self._prefetched else None
            self._prefetched.append(in_background(functools.partial(self._fetch_after, previous)))

    def _fetch_after(self, previous: Future[T | None] | None) -> T | None:
        if previous:
            previous.result()  # only one thread at a time may advance an iterator
        return next(self._items, None)
