"""Turns SIGINT and SIGTERM into an exception, raised only where the state is whole."""

import concurrent.futures
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Self, TypeVar

from jaxlm.parallel import hosts
from jaxlm.threads import in_background

T = TypeVar("T")

_ECHO_SECONDS = 0.1  # wrappers such as timeout pass one signal on twice, to the process and to its group


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


class Interrupts(contextlib.AbstractContextManager):
    """A signal raises at once, except inside `deferred`. A second SIGINT ends the process.

    Several hosts always defer, and raise together once they have told each other. None can abandon a collective.
    """

    def __init__(self, timeout_seconds: int) -> None:
        self.watchdog = hosts.Watchdog(timeout_seconds)
        self._received: int | None = None
        self._deferring, self._several = False, hosts.is_multihost()
        self._poll = hosts.Poll()
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        self.watchdog.beat()
        if number := max(hosts.gather(self._received or 0)):
            raise Interrupted(number)

    def poll(self, wish: bool) -> bool:
        """As `check`, without making a device wait. It also tells whether any host has `wish`."""
        self.watchdog.beat()
        number, wished = self._poll([self._received or 0, wish])
        if number:
            raise Interrupted(number)
        return bool(wished)

    @contextlib.contextmanager
    def deferred(self, deferring: bool = True) -> Iterator[None]:
        before, self._deferring = self._deferring, deferring
        try:
            if not self._several:
                self.check()
            yield
        finally:
            self._deferring = before

    def wait_for(self, work: Callable[[], T]) -> T:
        """Does long work that changes nothing, and abandons it on a signal.

        It runs in a thread, because Python handles no signal while its main thread is inside XLA.
        """
        self.check()
        if self._several:
            result = work()
            self.check()
            return result
        outcome = in_background(work)
        while not concurrent.futures.wait([outcome], timeout=0.05).done:
            self.check()
        return outcome.result()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._received is None:
            self._received = number
            time.sleep(_ECHO_SECONDS)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with contextlib.suppress(OSError):  # print is not re-entrant, and the terminal may be gone
                os.write(2, b"\nSaving and stopping. Press Ctrl-C to quit at once.\n")
            if not (self._deferring or self._several):
                raise Interrupted(number)
