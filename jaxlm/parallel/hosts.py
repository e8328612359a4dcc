"""The processes of a run, and how they agree. It goes through JAX's collectives, and is free for one process.

Signals and timed saves travel by one tiny collective that is read a step late, so that no device waits for a host.

Has every host exit with the status of the one that failed.

`srun` reports the highest status of its tasks, so a peer's "lost host" would get a mistake requeued. The others may be
stuck in a collective, so the word goes through the key-value store of JAX's coordinator, which host 0 runs.
"""

import atexit
import contextlib
import functools
import ipaddress
import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm.config import ParallelConfig
from jaxlm.console import LOGGERS
from jaxlm.errors import Outage, UserError
from jaxlm.files import is_disk_error
from jaxlm.parallel.launchers import find_cluster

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


_HEARTBEAT_SECONDS = 60
_FAILED = -(2**31)
"""A host that has failed adds its exit status to this, and gives that in place of a value."""

T = TypeVar("T")


class LostHost(Outage):
    """Another host has gone without saying why."""


class CollectiveError(UserError):
    """A failure that every host meets at the same point, so that they can still save and part together."""

    def __init__(self, message: str, status: int = UserError.status) -> None:
        super().__init__(message)
        self.status = status


def is_leader() -> bool:
    """The host that writes everything but its peers' shards of a checkpoint."""
    return jax.process_index() == 0


def is_multihost() -> bool:
    return jax.process_count() > 1


def choose_bind_address(coordinator: str) -> str:
    """The coordinator asks for no password, so it listens only on the address that the other hosts were given."""
    host, _, port = coordinator.rpartition(":")
    host = host.strip("[]")
    try:
        addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError as error:
        raise UserError(f"The coordinator's name, {host}, is unknown here ({error}). Give its IP address.") from error
    outward = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    if not outward and "127.0.1.1" in addresses and host != "127.0.1.1":  # Debian's stand-in for a machine's own name
        raise UserError(
            f"On the coordinator, {host} means 127.0.1.1, which other hosts cannot reach. "
            f"Give its address on their network, with --parallel.coordinator IP:{port}."
        )
    address = min(outward or addresses, key=lambda address: ":" in address)
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


@contextlib.contextmanager
def connect(config: ParallelConfig) -> Iterator[None]:
    """Joins the other hosts, if there are any. This has to come before any other use of JAX."""
    cluster = find_cluster(config, os.environ)
    if cluster and not jax.distributed.is_initialized():
        log.info("Host %d of %d is waiting for the others at %s.", cluster.rank, cluster.size, cluster.coordinator)
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
        # Only host 0 fills the cache, and a cached program can wait for ever on a peer's freshly compiled one.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.distributed.initialize(
            *cluster,
            cluster_detection_method="deactivate",
            coordinator_bind_address=choose_bind_address(cluster.coordinator) if cluster.rank == 0 else None,
            initialization_timeout=config.timeout_seconds,
            heartbeat_timeout_seconds=min(_HEARTBEAT_SECONDS, config.timeout_seconds),
        )
    if not jax.distributed.is_initialized() or not is_multihost():
        yield
        return
    for logger in LOGGERS if not is_leader() else ():
        logger.setLevel(logging.ERROR)
    try:
        with follow_others():
            gather(0)
            yield
    except (CollectiveError, KeyboardInterrupt):
        gather(0)  # the leader is the coordinator, and the last to be done
        raise
    except Exception as error:
        failure = _explain_loss(error) if _is_lost_connection(error) else error
        status = getattr(failure, "status", UserError.status if is_disk_error(error) else 1)
        atexit.register(leave, status)  # JAX's own exit handler would wait for peers that are not coming
        if failure is error:
            raise
        raise failure from error
    gather(0)


def _explain_loss(error: Exception) -> UserError:
    if first := find_first():
        return CollectiveError(blame(first.rank), first.status)
    return LostHost(f"Another host is gone ({str(error).strip():.200}). Run the same command to resume.")


def _is_lost_connection(error: Exception) -> bool:
    """NCCL also reports a lack of memory or a wrong driver, and CUDA a card that is unavailable. Those would repeat."""
    text = str(error).lower()
    from_transport = re.search(r"gloo|nccl|coordination|grpc|barrier", text)
    broken = re.search(r"connect|socket|remote process|timed? ?out|deadline|heartbeat|died|crashed|broken pipe", text)
    return not isinstance(error, UserError) and bool(from_transport and broken)


@contextlib.contextmanager
def barrier(watchdog: "Watchdog") -> Iterator[None]:
    """Waits for every host at the end. If the block fails on one, it fails on all."""
    try:
        yield
    except UserError as error:
        if isinstance(error, CollectiveError) or not is_multihost():
            raise
        with watchdog:
            _dispatch([_FAILED + error.status]).block_until_ready()
        raise CollectiveError(str(error), error.status) from error
    with watchdog:
        gather(0)


def gather(value: int) -> list[int]:
    """Each host's value, by rank."""
    values = [row[0] for row in _read(_dispatch([value]))] if is_multihost() else [value]
    if (status := min(values) - _FAILED) < 256:
        raise CollectiveError(blame(values.index(min(values))), status)
    return values


def broadcast(value: int) -> int:
    return gather(value)[0]


class Poll:
    """Asks the hosts something before each step, and reads the answer a step later, so that no device ever idles."""

    def __init__(self) -> None:
        self._asked: jax.Array | None = None

    def __call__(self, values: Sequence[int]) -> list[int]:
        """The largest of each value: at once for one process, and else as of the call before."""
        if not is_multihost():
            return list(values)
        before, self._asked = self._asked, _dispatch(values)
        return [0] * len(values) if before is None else [max(column) for column in zip(*_read(before), strict=True)]


def fail_together(items: Iterator[T]) -> Iterator[T]:
    """Where one host cannot make an item, all raise in its place. They read one ahead, to hear of it in time."""
    if not is_multihost():
        yield from items
        return
    poll = Poll()

    def attempt() -> T | UserError | None:
        try:
            return next(items, None)
        except UserError as error:
            return error

    def report(outcome: T | UserError | None) -> int:
        """Returns the worst status of the outcomes before."""
        return poll([outcome.status if isinstance(outcome, UserError) else 0])[0]

    outcome = attempt()
    report(outcome)
    while outcome is not None:
        following = None if isinstance(outcome, UserError) else attempt()
        status = report(following)
        if isinstance(outcome, UserError):
            raise CollectiveError(str(outcome), status) from outcome
        if status:
            raise CollectiveError("Another host cannot read its data, and its own output says why.", status)
        yield outcome
        outcome = following


class Watchdog(contextlib.AbstractContextManager):
    """Ends the process if `beat` is not called in time. A peer that hangs would block a collective for ever."""

    def __init__(self, seconds: int) -> None:
        self._seconds, self._last, self._over = seconds, time.monotonic(), threading.Event()

    def __enter__(self) -> "Watchdog":
        self._last, self._over = time.monotonic(), threading.Event()
        if is_multihost():
            threading.Thread(target=self._watch, args=(self._over,), name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._over.set()

    def beat(self) -> None:
        self._last = time.monotonic()

    def _watch(self, over: threading.Event) -> None:
        while not over.wait(0.5):
            if time.monotonic() - self._last > self._seconds:
                log.error(
                    "Nothing has moved for %d seconds, so a host has stalled. Run the same command to resume, or "
                    "raise --parallel.timeout-seconds if the work really takes that long.",
                    self._seconds,
                )
                leave(LostHost.status)


def _dispatch(values: Sequence[int]) -> jax.Array:
    sharded, replicate = _exchange()
    return replicate(jax.make_array_from_process_local_data(sharded, np.array([values], np.int32)))


def _read(answer: jax.Array) -> list[list[int]]:
    return np.asarray(answer).tolist()


@functools.cache
def _exchange() -> tuple[NamedSharding, jax.stages.Wrapped]:
    """Among the first device of each host."""
    mesh = Mesh([jax.local_devices(rank)[0] for rank in range(jax.process_count())], "hosts")
    replicate = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("hosts")), replicate
