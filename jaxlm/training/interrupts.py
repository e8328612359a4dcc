"""Turns SIGINT and SIGTERM into an exception that is raised only between steps, where the state can be saved."""

import concurrent.futures
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self, TypeVar

from jaxlm.parallel import hosts
from jaxlm.threads import in_background

T = TypeVar("T")

# A wrapper such as `timeout` sends one signal twice: to the process, and to its group. The repeat comes within this
# time, and must not count as a second Ctrl-C.
_REPEAT_SECONDS = 0.1


class Interrupted(KeyboardInterrupt):
    """The process has received SIGINT or SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


class Interrupts(contextlib.AbstractContextManager):
    """Handles SIGINT and SIGTERM while its `with` block runs.

    The first signal raises `Interrupted` at once or, inside `deferred()`, at the next `check` or `poll`.
    A second SIGINT ends the process without saving.

    With several hosts a signal is always deferred, because a host that left a collective would block the others.
    They tell each other in `check` and `poll`, and all raise there together.
    """

    def __init__(self, timeout_seconds: int) -> None:
        self.watchdog = hosts.Watchdog(timeout_seconds)
        self._signal_number = 0  # 0 until a signal has come
        self._deferring = False
        self._is_multihost = hosts.is_multihost()
        self._max_over_hosts = hosts.DelayedMax()
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raises `Interrupted` if any host has received a signal. All hosts must call it together."""
        self.watchdog.reset()
        signal_number = max(hosts.gather(self._signal_number))
        if signal_number:
            raise Interrupted(signal_number)

    def poll(self, wants_save: bool) -> bool:
        """Does what `check` does, but never makes a device wait: several hosts hear of a signal one call later.

        The same collective carries `wants_save`. Returns whether any host has passed True for it.
        """
        self.watchdog.reset()
        signal_number, any_wants_save = self._max_over_hosts([self._signal_number, wants_save])
        if signal_number:
            raise Interrupted(signal_number)
        return bool(any_wants_save)

    def deferred(self) -> contextlib.AbstractContextManager[None]:
        """Holds signals back until `check` or `poll`."""
        return self._set_deferring(True)

    def immediate(self) -> contextlib.AbstractContextManager[None]:
        """Inside `deferred`, lets signals through again."""
        return self._set_deferring(False)

    @contextlib.contextmanager
    def _set_deferring(self, deferring: bool) -> Iterator[None]:
        was_deferring = self._deferring
        self._deferring = deferring
        try:
            if not self._is_multihost:
                self.check()
            yield
        finally:
            self._deferring = was_deferring

    def wait_for(self, work: Callable[[], T]) -> T:
        """Runs slow work without side effects, such as a compilation or a validation, and abandons it on a signal.

        The work runs in a thread, because Python handles no signal while its main thread is inside XLA.
        Several hosts cannot abandon a collective, so they finish the work first.
        """
        self.check()
        if self._is_multihost:
            result = work()
            self.check()
            return result
        future = in_background(work)
        while not concurrent.futures.wait([future], timeout=0.05).done:
            self.check()
        return future.result()

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal_number:
            return
        self._signal_number = number
        time.sleep(_REPEAT_SECONDS)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with contextlib.suppress(OSError):  # the terminal may be gone
            os.write(2, b"\nSaving and stopping. Press Ctrl-C to quit at once.\n")  # print is not re-entrant
        if not (self._deferring or self._is_multihost):
            raise Interrupted(number)
