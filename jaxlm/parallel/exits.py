"""Makes every host exit with the status of the host that failed first.

`srun` reports the highest exit status of its tasks. If host 1 exited with 2 for a user's mistake, and the others with
75 for having lost a host, the job would be requeued, and would fail again.

The other hosts may be stuck in a collective, so the status travels through the key-value store of JAX's coordinator.
Host 0 runs that store.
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

from jaxlm.threads import in_background

log = logging.getLogger(__name__)

_KEY_PREFIX = "jaxlm/exits/"
_POLL_SECONDS = 0.5
_STORE_LINGER_SECONDS = 5  # how long host 0 keeps the store up, so that the others can read its status
_LEADER_CLEANUP_SECONDS = 30  # how long host 0 gets to finish its uploads. A lost heartbeat aborts it after 60 s.


class HostExit(NamedTuple):
    order: int
    """How many hosts had exited before this one."""
    status: int
    rank: int


def first_exit() -> HostExit | None:
    """Returns the exit of the host that failed first, or None if no host has reported one."""
    return min(_read_exits(), default=None)


def describe_failed_host(rank: int) -> str:
    return f"Host {rank} has failed, and its own output says why."


def report_and_exit(status: int) -> NoReturn:
    """Tells the other hosts this exit status, and ends the process without running any exit handler."""
    sys.stdout.flush()
    rank = jax.process_index()
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator may be gone
        _store().key_value_set(f"{_KEY_PREFIX}{rank}", f"{len(_read_exits())} {status}")
    if rank == 0:
        deadline = time.monotonic() + _STORE_LINGER_SECONDS
        while len(_read_exits()) < jax.process_count() and time.monotonic() < deadline:
            time.sleep(0.05)
    os._exit(status)


@contextlib.contextmanager
def exit_when_another_host_does() -> Iterator[None]:
    """Watches the other hosts during the block. If one reports an exit, this process ends with the same status."""
    block_ended = threading.Event()
    cleanup_seconds = _LEADER_CLEANUP_SECONDS if jax.process_index() == 0 else 0

    def watch() -> None:
        while not block_ended.wait(_POLL_SECONDS):
            failed = first_exit()
            if failed and not block_ended.wait(cleanup_seconds):
                log.error("%s", describe_failed_host(failed.rank))
                report_and_exit(failed.status)

    in_background(watch, name="other-hosts")
    try:
        yield
    finally:
        block_ended.set()


def _read_exits() -> list[HostExit]:
    try:
        entries = _store().key_value_dir_get(_KEY_PREFIX)
    except jax.errors.JaxRuntimeError:  # the coordinator may be gone
        return []
    exits = []
    for key, value in entries:
        order, status = value.split()
        rank = key.rpartition("/")[2]
        exits.append(HostExit(int(order), int(status), int(rank)))
    return exits


def _store() -> Any:
    """Returns the client of the coordinator's key-value store, for which JAX has no public interface."""
    return distributed.global_state.client
