"""A run folder holds everything that a run needs besides its data. It stores no path to itself, so it can be moved.

- `config.json`: the latest settings, the `format_version`, the run's `id`, and the names of the user's own functions.
- `checkpoints/STEP/`: one checkpoint, with
  - the Orbax items `params`, `buffers`, `optimizer` and `progress`. The optimizer's state is `mu` and `nu` by parameter
    name or, for the user's own optimizer, its arrays by key path;
  - `settings/config.json`, a copy of `config.json` as it was at that step;
  - `catalog/chunks.json`, a list of the token cache's chunks that the run has read;
  - `checksums.json`, the size and CRC-32 of each file. Orbax alone would not notice a flipped bit.
- `config-v1.json`: the settings for checkpoints of format version 1, which have no copy of their own.
- `tokenizer/`: the tokenizer, in the format of transformers.
- `data/`: what a resume needs to see the same data: the `builtin` text, the files and the commit of each Hub data set,
  the identity of the training files, the holdout, the date for chat templates, and which data jaxlm 0.1 began to read.
- `base/`: the frozen models of an adapter or an objective, or their commits on the Hub.
- `source/`: the keys, parameter groups and RoPE tables of the PyTorch file that the run came from, for exports.
- `imported.json`: the model or checkpoint from which `jaxlm import` made the folder.
- `generation_config.json`: a copy from the model that was given to `--init-from`, for exports.
- `wandb/`, `profile/`: written on request, and not mirrored.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import filelock

import bridge
from jaxlm.config import Config, DebugConfig, Stage, updated
from jaxlm.config.loading import RUN_KEYS
from jaxlm.data.cache import Catalog
from jaxlm.errors import UserError
from jaxlm.files import atomic, json_bytes, read_json, read_json_if_any, write_bytes
from jaxlm.runs import migration
from jaxlm.runs.migration import FORMAT_VERSION, V1_SETTINGS
from jaxlm.runs.progress import Progress, parse_progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import tokenizer_in
from jaxlm.urls import hide_secrets

# Paths within a checkpoint
CHECKSUMS = "checksums.json"
SETTINGS = "settings/config.json"
CATALOG = "catalog/chunks.json"
PROGRESS = "progress/progress.json"

Items = Collection[str] | None
"""Names of a checkpoint's subfolders, such as `params`. None means all of them."""
WEIGHTS = ("params", "buffers", "progress", "settings")
"""The items that are needed to load a model. Only training needs the others."""

ENTRIES = (
    "config.json", V1_SETTINGS, "generation_config.json", "tokenizer", "data", "source", "base",
    "imported.json", "launches.jsonl", "metrics.jsonl", "samples.jsonl", "train.log", "tensorboard", "summary.txt",
    "plot.png", "rollouts.jsonl",
)  # fmt: skip
"""The files and folders that a copy of a run holds, besides its checkpoints."""

_LOCK = ".lock"
_REPLACED_BASE = ".base.replaced"
_NOT_HIDDEN = "[!.]*"  # a glob pattern. Files that are still being written have a name that starts with a dot.


@dataclass(frozen=True)
class Description:
    """The content of a run's config.json. The field names are keys in that file, so renaming one needs a migration."""

    config: Config
    id: str
    """A random id that all copies of the run share. It is also the run's id in Weights & Biases."""
    code: dict[str, str] = field(default_factory=dict)
    """The names of the user's own objects by their argument to `jaxlm.train`, such as `{"objective": "mine.loss"}`."""
    uncut_stages: tuple[Stage, ...] = ()
    """All the stages as they were given, if `train.steps` has cut some of them off."""
    since: int = 0
    """The step from which these settings have applied."""
    failed_starts: tuple[str, ...] = ()
    """The ids of earlier attempts in this folder that never saved a checkpoint. This run may take over their mirror."""
    hub_base: str | None = None
    """The Hub id of `init_from`, if the model came from the Hub and not from a local folder with such a name."""

    @property
    def parent_step(self) -> int | None:
        """For a branch, the step of the checkpoint that it copied from its parent. Otherwise None."""
        step = self.config.from_step
        if self.config.branch_from and isinstance(step, int):
            return step
        return None

    def to_bytes(self) -> bytes:
        values = dataclasses.asdict(dataclasses.replace(self, config=persistent_config(self.config)))
        settings = values.pop("config")
        return json_bytes({"format_version": FORMAT_VERSION, **values, **settings})


def parse_description(values: Mapping[str, Any], place: object) -> Description:
    """Builds a `Description` from the content of a config.json, in any format version. `place` is for errors."""
    values = migration.migrate_description(values, place)
    settings = {key: value for key, value in values.items() if key not in RUN_KEYS}
    uncut_stages: tuple[Stage, ...] = ()
    if values.get("uncut_stages"):
        uncut_stages = updated(Config(), {"stages": values["uncut_stages"]}).stages
    return Description(
        config=updated(Config(), settings),
        id=values["id"],
        code=values.get("code", {}),
        uncut_stages=uncut_stages,
        since=values.get("since", 0),
        failed_starts=tuple(values.get("failed_starts", ())),
        hub_base=values.get("hub_base"),
    )


def persistent_config(config: Config) -> Config:
    """Returns the config as a run stores it, without the settings that apply to a single invocation."""
    no_cluster = {"coordinator": None, "host_count": None, "host_rank": None}
    return updated(config, {"run_dir": None, "train.stop_at": None, "debug": DebugConfig(), "parallel": no_cluster})


def new_id() -> str:
    return os.urandom(6).hex()


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the files of a run folder. The arrays in its checkpoints are left to `runs/store.py`."""

    path: Path

    # The folder as a whole

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def rollouts(self) -> Path:
        """The answers that GRPO has sampled. Other runs lack this file."""
        return self.path / "rollouts.jsonl"

    def files(self) -> dict[str, Path]:
        """Returns every file in `ENTRIES` and below, by its path relative to the folder."""
        paths = []
        for entry in ENTRIES:
            paths.append(self.path / entry)
            paths.extend((self.path / entry).rglob(_NOT_HIDDEN))
        return {path.relative_to(self.path).as_posix(): path for path in paths if path.is_file()}

    def is_run(self) -> bool:
        """Returns whether the folder holds a run. Every command asks this first, so it also refuses a newer format."""
        values = read_json_if_any(self.path / "config.json")
        migration.require_known_version(values, self.path)
        return "format_version" in values

    def require_run_or_vacant(self) -> None:
        """Refuses a path that holds something other than a run."""
        has_content = any(self.path.glob(_NOT_HIDDEN))
        if self.path.is_file() or (has_content and not self.is_run()):
            raise UserError(f"{self.path} is not a run folder, and is not empty. Choose another --run-dir.")

    def require_id(self, run_id: str) -> None:
        """Raises unless the folder still holds this run.

        The lock does not ensure that. If the folder is moved or deleted, the lock goes with it, and another run can
        start at the same path.
        """
        if read_json_if_any(self.path / "config.json").get("id") != run_id:
            raise UserError(
                f"{self.path} no longer holds this run: it was moved, deleted or replaced during training. "
                "Resume from where it is now, or from its mirror."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other trainers out. The system releases the lock however the process ends."""
        try:
            self.path.resolve().mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or choose another --run-dir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --run-dir.") from error
        with lock:
            self._recover_base()
            yield

    def clear(self) -> None:
        """Removes the files of an attempt that never saved a checkpoint of its own. Only config.json is kept."""
        copied_step = self.description().parent_step
        if copied_step is not None and self.steps() == [copied_step]:
            self.remove_step(copied_step)
        for entry in ENTRIES:
            path = self.path / entry
            if path.is_dir():
                shutil.rmtree(path)
            elif entry != "config.json":
                path.unlink(missing_ok=True)

    def set_aside(self) -> Path:
        """Renames the folder to NAME.old-N, to make room for a fresh start. Returns the new path."""
        return _rename_aside(self.path.resolve(), "old")

    # Settings

    def id(self) -> str:
        return read_json(self.path / "config.json")["id"]

    def description(self, step: int | None = None) -> Description:
        """Returns the run's latest description or, given a step, the one with which that checkpoint was saved."""
        if not self.is_run():
            raise UserError(f"{self.path} is not a run folder. Give one that `jaxlm train` wrote.")
        if step is None:
            file = self.path / "config.json"
        elif self._has_settings(step):
            file = self.checkpoint(step) / SETTINGS
        else:
            file = migration.find_v1_settings(self.path)
        return parse_description(read_json(file), self.path)

    def config(self, step: int | None = None) -> Config:
        return self.description(step).config

    def write_description(self, description: Description) -> None:
        if self.steps():
            migration.preserve_v1_settings(self.path)
        write_bytes(self.path / "config.json", description.to_bytes())

    def _has_settings(self, step: int) -> bool:
        return (self.checkpoint(step) / SETTINGS).exists()

    # Checkpoints

    @property
    def checkpoints(self) -> Path:
        # Orbax needs an absolute path, and it would simplify a `..` without following symbolic links.
        return self.path.resolve() / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, in order. One that is still being written has another name."""
        return sorted(int(entry.name) for entry in self.checkpoints.glob("*") if entry.name.isdecimal())

    def progress(self, step: int) -> Progress:
        return parse_progress(read_json(self.checkpoint(step) / PROGRESS), self.checkpoint(step))

    def catalog(self, step: int) -> Catalog:
        """Returns the list of the token cache's chunks that the run had read by this step."""
        file = self.checkpoint(step) / CATALOG
        return Catalog(file.read_bytes()) if file.exists() else Catalog()

    def is_own(self, step: int) -> bool:
        """Returns False for a checkpoint that someone has copied in from another run. A branch owns its first one."""
        saved_by = read_json_if_any(self.checkpoint(step) / SETTINGS).get("id")
        if saved_by is None or saved_by == self.id():
            return True
        return step == self.description().parent_step

    def copy_step(self, source: "RunFolder", step: int) -> None:
        """Copies a checkpoint from another run. Its files never change, so they are hard links where possible."""
        if not source._has_settings(step):
            migration.copy_v1_settings(source.path, self.path)
        with atomic(self.checkpoint(step)) as scratch:
            shutil.copytree(source.checkpoint(step), scratch, copy_function=_link_or_copy)

    def remove_step(self, step: int) -> None:
        """Deletes a checkpoint. It is renamed first, so that a kill cannot leave half of it under a valid name."""
        hidden = self.checkpoint(step).rename(self.checkpoints / f".{step}.expired")
        shutil.rmtree(hidden)

    def set_step_aside(self, step: int) -> Path:
        """Renames a damaged checkpoint to STEP.damaged-N, and returns the new path."""
        return _rename_aside(self.checkpoint(step), "damaged")

    # The tokenizer and the data

    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_in(self.path / "tokenizer", of_a_run=True)

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        folder = self.path / "tokenizer"
        if not folder.exists():
            with atomic(folder) as scratch:
                tokenizer.save(scratch)
            return
        # Only the chat template of an existing tokenizer can change. So its files can be replaced one at a time,
        # and a kill never leaves the run without a tokenizer.
        with tempfile.TemporaryDirectory() as temporary:
            tokenizer.save(Path(temporary))
            for file in Path(temporary).iterdir():
                write_bytes(folder / file.name, file.read_bytes())

    def pins(self) -> dict[str, bytes]:
        """Returns the files in `data/` by name. They pin the run's data, for example to a commit on the Hub."""
        return {file.name: file.read_bytes() for file in (self.path / "data").glob(_NOT_HIDDEN)}

    def write_pins(self, pins: Mapping[str, bytes]) -> None:
        """Replaces all files in `data/` with these."""
        for name in self.pins().keys() - pins.keys():
            (self.path / "data" / name).unlink()
        for name, content in pins.items():
            write_bytes(self.path / "data" / name, content)

    # The model that the run started from

    @contextlib.contextmanager
    def replacing_base(self) -> Iterator[Path]:
        """Yields a path at which to write a new `base/`, which replaces the old one when the block ends."""
        base = self.path / "base"
        replaced = self.path / _REPLACED_BASE
        with atomic(base) as scratch:
            yield scratch
            if base.exists():
                base.rename(replaced)
        shutil.rmtree(replaced, ignore_errors=True)

    def _recover_base(self) -> None:
        """Brings the old `base/` back if a kill came between the two renames in `replacing_base`."""
        base = self.path / "base"
        replaced = self.path / _REPLACED_BASE
        if replaced.exists() and not base.exists():
            replaced.rename(base)
        shutil.rmtree(replaced, ignore_errors=True)

    def generation_config(self) -> dict[str, Any]:
        """Returns the generation_config.json of the model that the run started from. Exports include it."""
        return read_json_if_any(self.path / "generation_config.json")

    def write_generation_config(self, settings: Mapping[str, object]) -> None:
        write_bytes(self.path / "generation_config.json", json_bytes(settings))

    def layout(self) -> bridge.Layout | None:
        """Returns the layout of the PyTorch file that the run came from, if any. An export can reproduce it."""
        folder = self.path / "source"
        if not (folder / "layout.json").is_file():
            return None
        values = read_json(folder / "layout.json")
        values["buffers"] = dict(bridge.read_safetensors(folder)) if values["buffers"] else {}
        return bridge.Layout(**values)

    def write_layout(self, layout: bridge.Layout | None) -> None:
        if not layout:
            return
        values = vars(layout) | {"buffers": list(layout.buffers)}  # the JSON file lists only the buffers' names
        with atomic(self.path / "source") as scratch:
            scratch.mkdir()
            (scratch / "layout.json").write_bytes(json_bytes(values))
            if layout.buffers:
                bridge.write_safetensors(layout.buffers, scratch)

    def imported_from(self) -> str | None:
        """Returns the model or file from which `jaxlm import` made this folder, or None for any other run."""
        return read_json_if_any(self.path / "imported.json").get("from")

    def write_imported_from(self, ref: str) -> None:
        write_bytes(self.path / "imported.json", json_bytes({"from": hide_secrets(ref)}))


def write_checksums(checkpoint: Path) -> None:
    """Records the size and CRC-32 of every file in the folder, in its checksums.json."""
    files = sorted(file for file in checkpoint.rglob("*") if file.is_file())
    checksums = {file.relative_to(checkpoint).as_posix(): _checksum(file) for file in files}
    (checkpoint / CHECKSUMS).write_bytes(json_bytes(checksums))


def parse_checksums(content: bytes, items: Items = None) -> dict[str, str]:
    """Returns the checksums of these items' files, by relative path. Raises `ValueError` if the list is damaged."""
    checksums = json.loads(content)
    if not isinstance(checksums, dict) or not checksums:
        raise ValueError("not a list of files")
    if any(name.startswith("/") or ".." in name for name in checksums):  # a download writes to these paths
        raise ValueError("lists a file outside the checkpoint")
    if items is None:
        return checksums
    return {name: checksum for name, checksum in checksums.items() if PurePosixPath(name).parts[0] in items}


def find_corruption(checkpoint: Path, items: Items = None) -> str | None:
    """Verifies these items of a checkpoint. Returns a description of the first damage, or None if there is none."""
    name = CHECKSUMS  # the file that is being read, for the message
    try:
        checksums = parse_checksums((checkpoint / CHECKSUMS).read_bytes(), items)
        for name, expected in checksums.items():
            found = _checksum(checkpoint / name)
            if found != expected:
                return f"{name} has {found}, and was saved with {expected}"
    except OSError as error:
        return f"{name}: {error.strerror}"
    except ValueError as error:
        return f"{name}: {error}"
    return None


def _checksum(file: Path) -> str:
    size = 0
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            size += len(block)
            crc = zlib.crc32(block, crc)
    return f"{size} bytes, crc32 {crc:08x}"


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the two are on different disks, or the file system has no hard links
        shutil.copyfile(source, target)


def _rename_aside(path: Path, label: str) -> Path:
    """Renames NAME to NAME.LABEL-N, with the lowest number N that is free."""
    candidates = (path.with_name(f"{path.name}.{label}-{number}") for number in itertools.count(1))
    free_name = next(candidate for candidate in candidates if not candidate.exists())
    return path.rename(free_name)
