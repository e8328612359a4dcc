"""Runs each contender in a fresh process, so that none inherits another's memory, threads or compiled code."""

import contextlib
import importlib.util
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from jaxlm.cli.huge_pages import huge_page_environment
from jaxlm.errors import UserError, install_command

T = TypeVar("T")


class Work(NamedTuple):
    step: Callable[[], float]
    """Does the work once, and returns a result such as the loss."""
    peak_bytes: Callable[[], int] = lambda: 0


class Contender(NamedTuple):
    """One side of a comparison, such as jaxlm or transformers."""

    build: Callable[[], Work]
    """It is called once, in the contender's own process."""
    huge_pages: bool = False


class Lap(NamedTuple):
    """The measurement of one step."""

    seconds: float
    result: float
    peak_bytes: int


_STEPS_IN_A_TURN = 3
_work: Work | None = None  # set only in a contender's own process


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UserError(f"The peers need PyTorch. Install it with: {install_command('torch')}")


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with _start_process(huge_pages=True) as process:
        return process.submit(function, *arguments).result()


def race(contenders: dict[str, Contender], turns: int, together: bool = True) -> dict[str, list[Lap]]:
    """Gives each contender `turns` turns of three steps. Only one contender runs at a time.

    With `together`, all stay in memory and alternate, so that a machine whose speed drifts slows them alike.
    """
    if not together:
        return {name: race({name: contender}, turns)[name] for name, contender in contenders.items()}

    laps: dict[str, list[Lap]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, contender in contenders.items():
            processes[name] = stack.enter_context(_start_process(contender.huge_pages))
        order = list(contenders)
        for turn in range(turns):
            for name in order:
                new = [processes[name].submit(_time_step, contenders[name]).result() for _ in range(_STEPS_IN_A_TURN)]
                laps[name] += new
                seconds = ", ".join(f"{lap.seconds:.3f}" for lap in new)
                print(f"Turn {turn + 1} of {turns}, {name}: {seconds} s", file=sys.stderr)
            order.reverse()
    return laps


def without_warmup(laps: list[Lap]) -> list[Lap]:
    """Drops the first step of each turn. It compiles, or finds its memory cold, which a step of a real run does not."""
    return [lap for index, lap in enumerate(laps) if index % _STEPS_IN_A_TURN]


def _start_process(huge_pages: bool) -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, huge_page_environment() if huge_pages else {}):
        process.submit(int).result()  # the first task starts the process, which inherits this environment
    return process


def _time_step(contender: Contender) -> Lap:
    global _work
    if _work is None:
        _work = contender.build()
    start = time.perf_counter()
    result = _work.step()
    return Lap(time.perf_counter() - start, result, _work.peak_bytes())
