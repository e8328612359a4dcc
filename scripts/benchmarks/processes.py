"""Runs each contender in a fresh process, so that none inherits another's memory, threads or compiled code."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from jaxlm.cli.huge_pages import huge_page_environment

T = TypeVar("T")


class Work(NamedTuple):
    step: Callable[[], float]
    peak_bytes: Callable[[], int]


class Contender(NamedTuple):
    build: Callable[[], Work]
    huge_pages: bool = False


class Lap(NamedTuple):
    seconds: float
    result: float
    peak_bytes: int


_built: list[Work] = []  # in a contender's own process


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with _process(huge_pages=True) as process:
        return process.submit(function, *arguments).result()


def race(contenders: dict[str, Contender], laps: int, together: bool) -> dict[str, list[Lap]]:
    """Times `laps` steps of each contender, one at a time.

    With `together`, all stay in memory and take turns step by step, in alternating order, so that a machine whose
    speed drifts slows them alike.
    """
    timings: dict[str, list[Lap]] = {name: [] for name in contenders}
    for heat in [list(contenders)] if together else [[name] for name in contenders]:
        with contextlib.ExitStack() as stack:
            processes = {name: stack.enter_context(_process(contenders[name].huge_pages)) for name in heat}
            for lap in range(laps):
                for name in heat[::-1] if lap % 2 else heat:
                    timings[name].append(processes[name].submit(_lap, contenders[name]).result())
                    print(f"{lap + 1}/{laps} {name}: {timings[name][-1].seconds:.3f} s", file=sys.stderr)
    return timings


def _process(huge_pages: bool) -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, huge_page_environment() if huge_pages else {}):
        process.submit(int).result()  # starts it, with this environment
    return process


def _lap(contender: Contender) -> Lap:
    if not _built:
        _built.append(contender.build())
    start = time.perf_counter()
    result = _built[0].step()
    return Lap(time.perf_counter() - start, result, _built[0].peak_bytes())
