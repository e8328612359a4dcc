"""Checkpoints, through Orbax. Each is separate items: trees of arrays by name, and a record of progress.

Orbax writes a checkpoint, and this commits it: checksums, a sync and a rename. Orbax's manager would show a step before
it has checksums, and it deletes in place.
"""

import contextlib
import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils.epath.gpath import PosixGPath
from flax import traverse_util
from jaxtyping import PyTree

from jaxlm.config import CheckpointConfig
from jaxlm.errors import UserError
from jaxlm.files import flush_to_disk, write_bytes
from jaxlm.models.weights import module_of
from jaxlm.parallel.hosts import is_leader
from jaxlm.runs.folder import SETTINGS, RunFolder, write_checksums
from jaxlm.runs.progress import Progress
from jaxlm.runs.retention import find_expired, survey

_ARRAY_ITEMS = ("params", "buffers", "optimizer")
_TIMEOUT_SECONDS = 3600  # Orbax's own ten minutes are too few for a billion parameters on a slow shared disk


class Keeper(Protocol):
    """Keeps what a checkpoint needs besides its arrays and its progress."""

    def collect_files(self) -> Mapping[str, bytes]:
        """Those that go into it, by relative path."""

    def prepare_folder(self) -> None:
        """Called just before it gets its name."""


class CheckpointWriter(contextlib.AbstractContextManager):
    """Saves in the background. A step gets its name only when it is whole and on disk, and older ones go after that.

    Orbax's `CheckpointManager` would show a step before it has its checksums, and deletes in place.
    """

    def __init__(self, run: RunFolder, keeper: Keeper | None, listeners: Sequence[Callable[[int], None]] = ()) -> None:
        """Only the leader has a `keeper`."""
        self._run, self._keeper, self._listeners = run, keeper, listeners
        self._orbax = ocp.AsyncCheckpointer(_composite(), _TIMEOUT_SECONDS)
        self._committer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._remove_leftovers()

    def save(self, progress: Progress, items: Mapping[str, PyTree], keep: CheckpointConfig) -> None:
        """Returns once the arrays have been copied, so they may be donated."""
        self.wait()
        files = self._keeper.collect_files() if self._keeper else {}
        scratch = self._run.checkpoints / f".{progress.step}.partial"
        with self._failures():
            scratch.parent.mkdir(exist_ok=True)
            self._orbax.save(_LiteralPath(scratch), args=_arguments(progress, items))
        self._pending = self._committer.submit(self._commit, scratch, progress.step, files, keep)

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with self._failures():
                pending.result()

    def __exit__(self, *exception: object) -> None:
        with self._committer, contextlib.closing(self._orbax):
            self.wait()

    def _commit(self, scratch: Path, step: int, files: Mapping[str, bytes], keep: CheckpointConfig) -> None:
        self._orbax.wait_until_finished()
        if self._keeper is None:
            return
        _finish(scratch, files)
        for path in (scratch, self._run.metrics, self._run.samples):
            flush_to_disk(path)
        self._keeper.prepare_folder()
        scratch.rename(self._run.checkpoint(step))
        flush_to_disk(scratch.parent, recursive=False)
        for old in find_expired(self._run, keep, survey(self._run)):
            self._run.remove_step(old)
        for listener in self._listeners:
            listener(step)

    def _remove_leftovers(self) -> None:
        for leftover in self._run.checkpoints.glob(".[0-9]*") if is_leader() else ():
            shutil.rmtree(leftover, ignore_errors=True)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._remove_leftovers()
            code = re.search(r"os_error_code='(\d+)'", str(error))
            raise UserError(
                f"Saving to {self._run.checkpoints} failed: {os.strerror(int(code[1])) if code else error!s:.300}.\n"
                "Earlier checkpoints are whole. Make room on the disk, and run the same command again."
            ) from error


def write_lazily(run: RunFolder, progress: Progress, items: Mapping[str, PyTree]) -> None:
    """Writes a step whose leaves are `functools.partial`s that give the arrays. One array is held at a time."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (functools.partial, _OneByOne(deepcopy_host_arrays=False))
    )
    with ocp.Checkpointer(_composite(type_handler_registry=registry)) as writer:
        writer.save(_LiteralPath(run.checkpoint(progress.step)), args=_arguments(progress, items))
    _finish(run.checkpoint(progress.step), {SETTINGS: run.description().to_bytes()})


def _finish(checkpoint: Path, files: Mapping[str, bytes]) -> None:
    """Where Orbax finds no host's arrays to merge, it only warns, and leaves an item that cannot be read."""
    for item in (checkpoint / name for name in _ARRAY_ITEMS):
        if item.exists() and not (item / "manifest.ocdbt").exists():
            raise OSError(f"Orbax has left {item.name} without its index")
    for name, content in files.items():
        write_bytes(checkpoint / name, content)
    write_checksums(checkpoint)


class _LiteralPath(PosixGPath):
    """Orbax finds each host's arrays by a glob, in which epath takes any [ ] in the folder's own path for a pattern."""

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), Path(self).glob(pattern))


class _OneByOne(ocp.type_handlers.NumpyHandler):
    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        for load, info, arg in zip(values, infos, args, strict=True):
            for commit in await super().serialize([load()], [info], [arg]):
                commit.result()
        return []


def _arguments(progress: Progress, items: Mapping[str, PyTree]) -> ocp.args.Composite:
    arrays = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items() if tree}
    return ocp.args.Composite(progress=ocp.args.JsonSave(dataclasses.asdict(progress)), **arrays)


def _composite(**options: object) -> ocp.CompositeCheckpointHandler:
    handlers: dict[str, Any] = {item: _handler(**options) for item in _ARRAY_ITEMS}
    return ocp.CompositeCheckpointHandler(progress=ocp.JsonCheckpointHandler(filename="progress.json"), **handlers)


def read_item(run: RunFolder, step: int, item: str, like: PyTree) -> PyTree:
    """One tree of a checkpoint, with the dtypes and shardings of `like`."""
    folder = run.checkpoint(step) / item
    with _reading(folder):
        return _restore(folder, like, ocp.checkpoint_utils.construct_restore_args(like)) if like else {}


def read_shapes(run: RunFolder, step: int, item: str) -> dict[tuple[str, ...], jax.ShapeDtypeStruct]:
    """Of each array of an item, by key path. An item with no arrays is not stored."""
    folder = run.checkpoint(step) / item
    with _reading(folder):
        tree = _handler().metadata(_LiteralPath(folder)).tree if folder.exists() else {}
    return {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in traverse_util.flatten_dict(tree).items()}


def read_lazily(run: RunFolder, step: int, item: str, branch: str | None = None) -> dict[str, Callable[[], np.ndarray]]:
    """A loader for each array of an item, or of one branch of it. Only one layer's arrays are held at a time."""
    folder = run.checkpoint(step) / item
    if item == "buffers" and not folder.exists():
        return {}
    with _reading(folder):
        tree = _handler().metadata(_LiteralPath(folder)).tree
    arrays = tree[branch] if branch else tree

    @functools.lru_cache(maxsize=1)  # a read has a fixed cost that is too high for each array
    def module(name: str) -> dict[str, np.ndarray]:
        part = {key: like for key, like in arrays.items() if module_of(key) == name}
        with _reading(folder):
            return _as_stored(folder, {branch: part})[branch] if branch else _as_stored(folder, part)

    return {key: functools.partial(lambda key: module(module_of(key))[key], key) for key in arrays}


def read_updates(run: RunFolder, step: int) -> int:
    folder = run.checkpoint(step) / "optimizer"
    with _reading(folder):
        return int(_as_stored(folder, {"updates": 0})["updates"])


def _as_stored(folder: Path, like: PyTree) -> PyTree:
    return _restore(folder, like, jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), like))


def _restore(folder: Path, like: PyTree, args: PyTree) -> PyTree:
    """Through the handler alone. A `Checkpointer` would wait for every host, and some reads are the leader's only."""
    with contextlib.closing(_handler()) as handler:
        return handler.restore(
            _LiteralPath(folder), args=ocp.args.PyTreeRestore(like, restore_args=args, partial_restore=True)
        )


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps TensorStore's failures in a bare Exception
        raise UserError(
            f"The checkpoint {folder} cannot be read: {str(error.__cause__ or error)[:300]}\n"
            f"Move {folder.parent} away to fall back on an earlier step."
        ) from error


def _handler(**options: object) -> ocp.PyTreeCheckpointHandler:
    # Weights barely compress, and trying costs a core.
    return ocp.PyTreeCheckpointHandler(use_compression=False, **options)
