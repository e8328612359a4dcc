"""Has every host exit with the status of the one that failed.

`srun` reports the highest status of its tasks, so a peer's "lost host" would get a mistake requeued. The others may be
stuck in a collective, so the word goes through the key-value store of JAX's coordinator, which host 0 runs.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
from jax._src import distributed

log = logging.getLogger(__name__)

_KEYS = "jaxlm/exits/"
_POLL_SECONDS = 0.5
_PARTING_SECONDS = 5  # for which host 0 keeps the store up
_UNWINDING_SECONDS = 30  # for host 0 to finish its uploads; a lost heartbeat would abort it after 60


class Exit(NamedTuple):
    rank: int
    status: int


def blame(rank: int) -> str:
    return f"Host {rank} has failed, and its own output says why."


def find_first() -> Exit | None:
    """The host that left first, if any has."""
    return next(iter(_read_exits()), None)


def leave(status: int) -> NoReturn:
    """Tells the others, and ends the process."""
    sys.stdout.flush()
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator is gone
        _store().key_value_set(f"{_KEYS}{jax.process_index()}", f"{len(_read_exits())} {status}")
    end = time.monotonic() + _PARTING_SECONDS
    while jax.process_index() == 0 and len(_read_exits()) < jax.process_count() and time.monotonic() < end:
        time.sleep(0.05)
    os._exit(status)


@contextlib.contextmanager
def follow_others() -> Iterator[None]:
    """Ends this process once another has left."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            first = find_first()
            if first and not over.wait(_UNWINDING_SECONDS if jax.process_index() == 0 else 0):
                log.error("%s", blame(first.rank))
                leave(first.status)

    threading.Thread(target=watch, name="other-hosts", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _read_exits() -> list[Exit]:
    """In their order."""
    try:
        entries = [(*value.split(), key.rpartition("/")[2]) for key, value in _store().key_value_dir_get(_KEYS)]
    except jax.errors.JaxRuntimeError:
        return []
    return [Exit(rank, status) for _, status, rank in sorted(tuple(map(int, entry)) for entry in entries)]


def _store() -> Any:
    return distributed.global_state.client
