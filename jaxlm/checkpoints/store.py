"""Checkpoints, through Orbax. Each is separate items: trees of arrays by name, and a record of progress."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.errors import UserError
from jaxlm.files import read_json

_ARRAY_ITEMS = ("params", "buffers", "optimizer")


@dataclass(frozen=True)
class Progress:
    step: int = 0
    """Optimizer steps done."""
    position: int = 0
    """Rows of training data used."""
    tokens: int = 0
    """Tokens trained on."""
    micro_batch_size: int | None = None
    remat: bool | None = None
    """The two speed settings that depend on the free memory. A resume reuses them, to give the same bits."""


class CheckpointWriter(contextlib.AbstractContextManager):
    """Saves in the background. A step becomes visible only when it is whole, and older ones go only after that."""

    def __init__(self, run: RunFolder, keep: int) -> None:
        self._folder = run.checkpoints
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep), cleanup_tmp_directories=True
        )
        handlers: dict[str, Any] = {item: _handler() for item in _ARRAY_ITEMS}
        handlers["progress"] = ocp.JsonCheckpointHandler(filename="progress.json")
        self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)

    def save(self, progress: Progress, items: Mapping[str, Any]) -> None:
        """Returns once the arrays have been copied, so they may be donated straight away."""
        arrays = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items() if tree}
        args = ocp.args.Composite(progress=ocp.args.JsonSave(dataclasses.asdict(progress)), **arrays)
        with self._failures():
            if not self._manager.save(progress.step, args=args, force=True):
                raise OSError(f"step {progress.step} was declined")

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        with self._failures():
            self._manager.check_for_errors()

    def __exit__(self, *exception: object) -> None:
        with self._failures():
            self._manager.close()

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise UserError(
                f"Saving to {self._folder} failed: {str(error)[:300]}\n"
                "Earlier checkpoints are whole. Check the disk, and run the same command again."
            ) from error


def read_progress(run: RunFolder, step: int) -> Progress:
    return Progress(**read_json(run.checkpoints / str(step) / "progress" / "progress.json"))


def read_item(run: RunFolder, step: int, item: str, like: Any = None) -> Any:
    """One tree of a checkpoint: with the dtypes and shardings of `like`, or as stored, in NumPy arrays."""
    folder = run.checkpoints / str(step) / item
    if like == {} or (like is None and item == "buffers" and not folder.exists()):
        return {}
    try:
        handler = _handler()
        with ocp.Checkpointer(handler) as reader:
            if like is None:
                like = handler.metadata(epath.Path(folder)).tree
                args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), like)
            else:
                args = ocp.checkpoint_utils.construct_restore_args(like)
            return reader.restore(folder, args=ocp.args.PyTreeRestore(like, restore_args=args))
    except Exception as error:  # Orbax wraps TensorStore's failures in a bare Exception
        raise UserError(
            f"The checkpoint {folder} cannot be read: {str(error.__cause__ or error)[:300]}\n"
            f"Move {folder.parent} away to fall back on an earlier step."
        ) from error


def _handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(use_compression=False)  # weights barely compress, and trying costs a core
