"""Runs each contender in a fresh process, so that none inherits another's memory, threads or compiled code."""

import contextlib
import importlib.util
import multiprocessing
import os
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
    peak_bytes: Callable[[], int] = int


class Contender(NamedTuple):
    build: Callable[[], Work]
    huge_pages: bool = False


class Lap(NamedTuple):
    seconds: float
    result: float
    peak_bytes: int


_TURN = 3
_built: list[Work] = []  # in a contender's own process


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UserError(f"The peers need PyTorch. Install it with: {install_command('torch')}")


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with _process(huge_pages=True) as process:
        return process.submit(function, *arguments).result()


def race(contenders: dict[str, Contender], turns: int, together: bool = True) -> dict[str, list[Lap]]:
    """Gives each contender `turns` turns of three steps, one contender at a time.

    With `together`, all stay in memory and alternate, so that a machine whose speed drifts slows them alike.
    """
    laps: dict[str, list[Lap]] = {name: [] for name in contenders}
    for heat in [list(contenders)] if together else [[name] for name in contenders]:
        with contextlib.ExitStack() as stack:
            processes = {name: stack.enter_context(_process(contenders[name].huge_pages)) for name in heat}
            for turn in range(turns):
                for name in heat[::-1] if turn % 2 else heat:
                    laps[name] += [processes[name].submit(_lap, contenders[name]).result() for _ in range(_TURN)]
                    seconds = ", ".join(f"{lap.seconds:.3f}" for lap in laps[name][-_TURN:])
                    print(f"Turn {turn + 1} of {turns}, {name}: {seconds} s", file=sys.stderr)
    return laps


def steady(laps: list[Lap]) -> list[Lap]:
    """All but the first of each turn, which compiles or finds its memory gone cold, as no step of a real run does."""
    return [lap for index, lap in enumerate(laps) if index % _TURN]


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
