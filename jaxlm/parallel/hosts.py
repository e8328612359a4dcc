"""Connects the processes of a multi-host run, and lets them agree on small values, on signals and on failures.

This is what `torch.distributed` offers: `connect` is `init_process_group`, and there are `barrier`, `gather` and
`broadcast`. All hosts must call these in the same order. In a single process they cost nothing.

All of them use one small all-gather, so a host that has failed can answer whichever of them the others are in.
JAX's `multihost_utils` cannot replace it. Its collectives wait for their result, which `DelayedMax` must not do, and
they fail if the hosts have different numbers of devices.
"""

import atexit
import contextlib
import functools
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm.config import ParallelConfig
from jaxlm.console import LOGGERS
from jaxlm.errors import Outage, UserError
from jaxlm.files import is_disk_error
from jaxlm.parallel.exits import describe_failed_host, exit_when_another_host_does, first_exit, report_and_exit
from jaxlm.parallel.launchers import Cluster, choose_bind_address, find_cluster
from jaxlm.threads import in_background

log = logging.getLogger(__name__)

T = TypeVar("T")

_HEARTBEAT_SECONDS = 60
_FAILED = -(2**31)
"""A host that has failed sends this plus its exit status, in place of the value that the others expect."""


class LostHost(Outage):
    """Another host has died or lost its connection, without reporting why."""


class CollectiveError(UserError):
    """An error that all hosts raise at the same point, so they can still save a checkpoint and exit together."""

    def __init__(self, message: str, status: int = UserError.status) -> None:
        super().__init__(message)
        self.status = status


def is_leader() -> bool:
    """Returns whether this is host 0. It writes all of a run's files, except the other hosts' checkpoint shards."""
    return jax.process_index() == 0


def is_multihost() -> bool:
    return jax.process_count() > 1


@contextlib.contextmanager
def connect(config: ParallelConfig) -> Iterator[None]:
    """Connects to the other hosts, if there are any. This must come before any other use of JAX.

    If the block fails on one host, all hosts exit with that host's status.
    """
    cluster = find_cluster(config, os.environ)
    if cluster and not jax.distributed.is_initialized():
        _initialize(cluster, config.timeout_seconds)
    if not jax.distributed.is_initialized() or not is_multihost():
        yield
        return

    if not is_leader():
        for logger in LOGGERS:
            logger.setLevel(logging.ERROR)
    try:
        with exit_when_another_host_does():
            _wait_for_all()
            yield
    except (CollectiveError, KeyboardInterrupt):
        _wait_for_all()  # the leader runs the coordinator, and is the last to finish writing
        raise
    except Exception as error:
        # Only this host has the error. JAX's own exit handler would wait for the others, so ours runs before it.
        if _is_lost_connection(error):
            explained = _explain_lost_connection(error)
            atexit.register(report_and_exit, explained.status)
            raise explained from error
        atexit.register(report_and_exit, _exit_status(error))
        raise
    _wait_for_all()


def _initialize(cluster: Cluster, timeout_seconds: int) -> None:
    log.info("Host %d of %d is waiting for the others at %s.", cluster.rank, cluster.size, cluster.coordinator)
    jax.config.update("jax_enable_preemption_service", False)  # it would replace our handler of SIGTERM
    # Only host 0 writes to the compilation cache, and a program from the cache can hang when it meets another host's
    # freshly compiled one.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator_address=cluster.coordinator,
        num_processes=cluster.size,
        process_id=cluster.rank,
        local_device_ids=cluster.local_device,
        cluster_detection_method="deactivate",
        coordinator_bind_address=choose_bind_address(cluster.coordinator) if cluster.rank == 0 else None,
        initialization_timeout=timeout_seconds,
        heartbeat_timeout_seconds=min(_HEARTBEAT_SECONDS, timeout_seconds),
    )


def _exit_status(error: Exception) -> int:
    """Returns the status with which the `jaxlm` command exits after this error."""
    if isinstance(error, UserError):
        return error.status
    return UserError.status if is_disk_error(error) else 1


def _is_lost_connection(error: Exception) -> bool:
    """Returns whether the error is a broken connection between hosts, after which a restart may well succeed.

    NCCL also reports a lack of memory or a wrong driver, and CUDA a GPU that is unavailable. Those would happen again.
    """
    if isinstance(error, UserError):
        return False
    text = str(error).lower()
    from_transport = re.search(r"gloo|nccl|coordination|grpc|barrier", text)
    broken = re.search(r"connect|socket|remote process|timed? ?out|deadline|heartbeat|died|crashed|broken pipe", text)
    return bool(from_transport and broken)


def _explain_lost_connection(error: Exception) -> UserError:
    failed = first_exit()
    if failed:
        return CollectiveError(describe_failed_host(failed.rank), failed.status)
    return LostHost(f"Another host is gone ({str(error).strip():.200}). Run the same command to resume.")


class Watchdog(contextlib.AbstractContextManager):
    """Ends the process if `reset` is not called for `seconds` during the `with` block.

    Without it, a host that hangs would block the others in a collective for ever. A single process is not watched.
    """

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self._last_reset = time.monotonic()
        self._block_ended = threading.Event()

    def __enter__(self) -> Self:
        self.reset()
        self._block_ended = threading.Event()  # each block has its own, since the last block's thread may still run
        if is_multihost():
            in_background(functools.partial(self._watch, self._block_ended), name="watchdog")
        return self

    def __exit__(self, *exception: object) -> None:
        self._block_ended.set()

    def reset(self) -> None:
        self._last_reset = time.monotonic()

    def _watch(self, block_ended: threading.Event) -> None:
        while not block_ended.wait(0.5):
            if time.monotonic() - self._last_reset > self._seconds:
                log.error(
                    "There has been no progress for %d seconds, so a host has stalled. Run the same command to resume, "
                    "or raise --parallel.timeout-seconds if the work really takes that long.",
                    self._seconds,
                )
                report_and_exit(LostHost.status)


@contextlib.contextmanager
def barrier(watchdog: Watchdog) -> Iterator[None]:
    """Waits for all hosts at the end of the block. A `UserError` on one host becomes a `CollectiveError` on all."""
    try:
        yield
    except UserError as error:
        if isinstance(error, CollectiveError) or not is_multihost():
            raise
        with watchdog:
            _start_all_gather([_FAILED + error.status]).block_until_ready()
        raise CollectiveError(str(error), error.status) from error
    with watchdog:
        _wait_for_all()


def gather(value: int) -> list[int]:
    """Returns every host's value, by rank. Raises `CollectiveError` if a host has failed inside a `barrier`."""
    if not is_multihost():
        return [value]
    values = np.asarray(_start_all_gather([value]))[:, 0].tolist()
    lowest = min(values)
    if lowest < _FAILED + 256:  # exit statuses are below 256
        raise CollectiveError(describe_failed_host(values.index(lowest)), status=lowest - _FAILED)
    return values


def broadcast(value: int) -> int:
    """Returns the leader's value on every host."""
    return gather(value)[0]


def gather_results(compute: Callable[[], Any]) -> list[Any]:
    """Returns every host's result of `compute`, by rank. The results travel as JSON, so a tuple may become a list.

    If `compute` raises a `UserError` on one host, all raise it as a `CollectiveError`, and so can still save.
    """
    if not is_multihost():
        return [compute()]
    try:
        outcome = {"result": compute()}
    except UserError as error:
        outcome = {"error": str(error), "status": error.status}
    text = json.dumps(outcome).encode()
    size = 4 << max(gather(len(text) // 4)).bit_length()  # a power of two, since each size is compiled
    words = np.asarray(_start_all_gather(np.frombuffer(text.ljust(size), np.int32)))
    outcomes = [json.loads(of_host.tobytes()) for of_host in words]
    for outcome in outcomes:
        if "error" in outcome:
            raise CollectiveError(outcome["error"], outcome["status"])
    return [outcome["result"] for outcome in outcomes]


class DelayedMax:
    """Takes the maximum of some integers over all hosts, without waiting for the devices.

    A collective queues behind the step that is running. So each call starts one, and returns the result of the call
    before, which is ready by then. The first call returns zeros. A single process gets its own values back at once.
    """

    def __init__(self) -> None:
        self._pending: jax.Array | None = None

    def __call__(self, values: Sequence[int]) -> list[int]:
        if not is_multihost():
            return list(values)
        previous = self._pending
        self._pending = _start_all_gather(values)
        if previous is None:
            return [0] * len(values)
        return np.asarray(previous).max(axis=0).tolist()


def fail_together(items: Iterator[T]) -> Iterator[T]:
    """Yields `items`. If one host gets a `UserError` instead of its n-th item, all hosts raise at their n-th item.

    Each host reads one item ahead, because `DelayedMax` tells the others of an error one call late.
    """
    if not is_multihost():
        yield from items
        return

    def read_next() -> tuple[T | None, UserError | None]:
        try:
            return next(items, None), None
        except UserError as error:
            return None, error

    worst_status = DelayedMax()
    item, error = read_next()
    worst_status([error.status if error else 0])
    while item is not None:
        next_item, error = read_next()
        [status_of_item] = worst_status([error.status if error else 0])
        if status_of_item:
            raise CollectiveError("Another host cannot read its data, and its own output says why.", status_of_item)
        yield item
        item = next_item
    if error:
        [status] = worst_status([0])  # the other hosts hear of the error in this same call
        raise CollectiveError(str(error), status) from error


def _wait_for_all() -> None:
    gather(0)


def _start_all_gather(values: Sequence[int] | np.ndarray) -> jax.Array:
    """Starts gathering these values from all hosts, into an array with a row for each host. It does not wait."""
    by_host, replicate = _all_gather_program()
    return replicate(jax.make_array_from_process_local_data(by_host, np.array([values], np.int32)))


@functools.cache
def _all_gather_program() -> tuple[NamedSharding, jax.stages.Wrapped]:
    """Returns the sharding of the all-gather's input, and its jitted function. It uses one device of each host."""
    mesh = Mesh([jax.local_devices(rank)[0] for rank in range(jax.process_count())], "hosts")
    replicate = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("hosts")), replicate
