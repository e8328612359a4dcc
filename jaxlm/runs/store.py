"""Saves and reads the arrays of checkpoints, with Orbax.

A checkpoint consists of items: `params`, `buffers` and `optimizer` are trees of arrays by name, and `progress` is JSON.

Orbax writes the items to a hidden folder. jaxlm then adds checksums, syncs the folder to disk, and renames it to its
step. So a kill at any moment leaves either a complete checkpoint or none. Orbax's own `CheckpointManager` is not used,
because it would make a step visible before it has checksums, and it deletes old steps without renaming them first.
"""

import contextlib
import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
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
from jaxlm.runs.retention import find_expired, read_progress_by_step
from jaxlm.threads import in_background

_ARRAY_ITEMS = ("params", "buffers", "optimizer")
_TIMEOUT_SECONDS = 3600  # Orbax's default of ten minutes is too short for a billion parameters on a slow shared disk


# Writing


class MetadataWriter(Protocol):
    """Supplies what a checkpoint needs besides its arrays and its progress."""

    def collect_files(self) -> Mapping[str, bytes]:
        """Returns further files to put into the checkpoint, by relative path."""

    def prepare_folder(self) -> None:
        """Updates the rest of the run folder. It is called just before the checkpoint is renamed to its step."""


class CheckpointWriter(contextlib.AbstractContextManager):
    """Saves checkpoints in the background, one at a time. Old ones are deleted only once the new one is on disk.

    Every host has a writer, and writes its own shards. Only the leader has `metadata`, and completes the checkpoint.
    Each of the `listeners` is then called with the step, in the background thread.
    """

    def __init__(
        self, run: RunFolder, metadata: MetadataWriter | None, listeners: Sequence[Callable[[int], None]] = ()
    ) -> None:
        self._run = run
        self._metadata = metadata
        self._listeners = listeners
        self._orbax = ocp.AsyncCheckpointer(_checkpoint_handler(), _TIMEOUT_SECONDS)
        self._pending: Future[None] | None = None
        self._remove_unfinished()

    def save(self, progress: Progress, items: Mapping[str, PyTree], keep: CheckpointConfig) -> None:
        """Starts a save. It returns once the arrays have been copied, so the next step may overwrite them."""
        self.wait()
        files = self._metadata.collect_files() if self._metadata else {}
        scratch = self._run.checkpoints / f".{progress.step}.partial"
        with self._explain_write_errors():
            scratch.parent.mkdir(exist_ok=True)
            self._orbax.save(_LiteralPath(scratch), args=_save_arguments(progress, items))
        self._pending = in_background(lambda: self._commit(scratch, progress.step, files, keep), name="checkpoint")

    def check(self) -> None:
        """Raises if the last save has failed. It does not wait for one that is still running."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the last save to finish, and raises if it has failed."""
        pending = self._pending
        self._pending = None
        if pending:
            with self._explain_write_errors():
                pending.result()

    def __exit__(self, *exception: object) -> None:
        with contextlib.closing(self._orbax):
            self.wait()

    def _commit(self, scratch: Path, step: int, files: Mapping[str, bytes], keep: CheckpointConfig) -> None:
        self._orbax.wait_until_finished()
        if self._metadata is None:
            return
        _add_files_and_checksums(scratch, files)
        for path in (scratch, self._run.metrics, self._run.samples, self._run.rollouts):
            flush_to_disk(path)
        self._metadata.prepare_folder()
        scratch.rename(self._run.checkpoint(step))
        flush_to_disk(self._run.checkpoints, recursive=False)  # makes the rename survive a power cut

        for expired in find_expired(self._run, keep, read_progress_by_step(self._run)):
            self._run.remove_step(expired)
        for listener in self._listeners:
            listener(step)

    def _remove_unfinished(self) -> None:
        """Removes the hidden folders that an interrupted save or deletion has left behind."""
        if is_leader():
            for folder in self._run.checkpoints.glob(".[0-9]*"):
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Orbax's TensorStore reports a full disk as a ValueError
            self._remove_unfinished()
            error_code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(error_code[1])) if error_code else str(error)[:300]
            raise UserError(
                f"Saving to {self._run.checkpoints} failed: {cause}.\n"
                "Earlier checkpoints are intact. Make room on the disk, and run the same command again."
            ) from error


def write_lazily(run: RunFolder, progress: Progress, items: Mapping[str, PyTree]) -> None:
    """Writes a checkpoint with one array in memory at a time. Each leaf is a `functools.partial` that loads one."""
    lazy_handler = _LazyArrayHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((functools.partial, lazy_handler))
    checkpoint = run.checkpoint(progress.step)
    with ocp.Checkpointer(_checkpoint_handler(type_handler_registry=registry)) as writer:
        writer.save(_LiteralPath(checkpoint), args=_save_arguments(progress, items))
    _add_files_and_checksums(checkpoint, {SETTINGS: run.description().to_bytes()})


class _LazyArrayHandler(ocp.type_handlers.NumpyHandler):
    """Takes functions that load arrays, and finishes writing each array before it loads the next."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        for load, info, arg in zip(values, infos, args, strict=True):
            for commit in await super().serialize([load()], [info], [arg]):
                commit.result()
        return []


def _save_arguments(progress: Progress, items: Mapping[str, PyTree]) -> ocp.args.Composite:
    arrays = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items() if tree}
    return ocp.args.Composite(progress=ocp.args.JsonSave(dataclasses.asdict(progress)), **arrays)


def _add_files_and_checksums(checkpoint: Path, files: Mapping[str, bytes]) -> None:
    # Orbax merges the hosts' arrays into one index. If it finds none, it only warns, and the item cannot be read.
    for item in _ARRAY_ITEMS:
        folder = checkpoint / item
        if folder.exists() and not (folder / "manifest.ocdbt").exists():
            raise OSError(f"Orbax has left {item} without its index")
    for name, content in files.items():
        write_bytes(checkpoint / name, content)
    write_checksums(checkpoint)


# Reading


def read_item(run: RunFolder, step: int, item: str, like: PyTree) -> PyTree:
    """Reads one item of a checkpoint onto the devices, with the structure, dtypes and shardings of `like`."""
    if not like:
        return {}
    folder = run.checkpoint(step) / item
    with _explain_read_errors(folder):
        return _restore(folder, like, ocp.checkpoint_utils.construct_restore_args(like))


def read_shapes(run: RunFolder, step: int, item: str) -> dict[tuple[str, ...], jax.ShapeDtypeStruct]:
    """Returns the shape and dtype of each array in an item, by key path, without reading the arrays."""
    folder = run.checkpoint(step) / item
    if not folder.exists():  # an item without arrays is not stored
        return {}
    metadata = traverse_util.flatten_dict(_read_metadata(folder))
    return {path: jax.ShapeDtypeStruct(array.shape, array.dtype) for path, array in metadata.items()}


def read_lazily(run: RunFolder, step: int, item: str, branch: str | None = None) -> dict[str, Callable[[], np.ndarray]]:
    """Returns a function for each array of an item, which reads it. `branch` selects a subtree, such as Adam's `mu`.

    Every read has a high fixed cost. So the arrays of a layer are read together, and the last layer read is cached.
    """
    folder = run.checkpoint(step) / item
    if item == "buffers" and not folder.exists():  # most models have none
        return {}
    metadata = _read_metadata(folder)
    if branch:
        metadata = metadata[branch]

    @functools.lru_cache(maxsize=1)
    def read_module(module: str) -> dict[str, np.ndarray]:
        wanted = {name: like for name, like in metadata.items() if module_of(name) == module}
        if branch:
            return _read_numpy(folder, {branch: wanted})[branch]
        return _read_numpy(folder, wanted)

    def read_array(name: str) -> np.ndarray:
        return read_module(module_of(name))[name]

    return {name: functools.partial(read_array, name) for name in metadata}


def read_updates(run: RunFolder, step: int) -> int:
    """Returns the optimizer's count of updates, which is the `step` in PyTorch's Adam. Skipped steps are not in it."""
    return int(_read_numpy(run.checkpoint(step) / "optimizer", {"updates": 0})["updates"])


def _read_metadata(folder: Path) -> PyTree:
    with _explain_read_errors(folder):
        return _item_handler().metadata(_LiteralPath(folder)).tree


def _read_numpy(folder: Path, like: PyTree) -> PyTree:
    """Reads the arrays that `like` names as NumPy arrays, in their stored dtypes."""
    restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), like)
    with _explain_read_errors(folder):
        return _restore(folder, like, restore_args)


def _restore(folder: Path, like: PyTree, restore_args: PyTree) -> PyTree:
    # This uses the handler directly. A `Checkpointer` would wait for all hosts, but some reads are the leader's alone.
    arguments = ocp.args.PyTreeRestore(like, restore_args=restore_args, partial_restore=True)
    with contextlib.closing(_item_handler()) as handler:
        return handler.restore(_LiteralPath(folder), args=arguments)


@contextlib.contextmanager
def _explain_read_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps TensorStore's failures in a bare Exception
        cause = str(error.__cause__ or error)[:300]
        raise UserError(
            f"The checkpoint {folder} cannot be read: {cause}\n"
            f"Move {folder.parent} away to fall back on an earlier step."
        ) from error


# Orbax's handlers, for both writing and reading


def _checkpoint_handler(**options: object) -> ocp.CompositeCheckpointHandler:
    handlers: dict[str, Any] = {item: _item_handler(**options) for item in _ARRAY_ITEMS}
    return ocp.CompositeCheckpointHandler(progress=ocp.JsonCheckpointHandler(filename="progress.json"), **handlers)


def _item_handler(**options: object) -> ocp.PyTreeCheckpointHandler:
    # Weights barely compress, and trying would keep a core busy.
    return ocp.PyTreeCheckpointHandler(use_compression=False, **options)


class _LiteralPath(PosixGPath):
    """A path for Orbax that works in a folder such as `runs/a[1]`.

    Orbax finds each host's arrays with `glob`, and its own path class would read those brackets as a pattern.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), Path(self).glob(pattern))
