"""A run folder. It describes itself and holds no path to itself, so it can be moved.

- `config.json`: the latest settings, `format_version`, the run's `id`, and the names of any own code.
- `checkpoints/STEP/`: the Orbax items `params`, `buffers`, `optimizer` (`mu` and `nu` by parameter name, or an own
  optimizer's state by key path) and `progress`; `settings/config.json` as it was at that step; `catalog/chunks.json`,
  the cached chunks that the run has come by; and `checksums.json`.
- `config-v1.json`: the settings of any checkpoints of version 1, which have none of their own.
- `tokenizer/`: the tokenizer, as transformers reads it.
- `data/`: the `builtin` text, the files and commit of each Hub data set, the training files' identity, the holdout,
  the date for chat templates, and which data jaxlm 0.1 began.
- `base/`: the frozen models of an adapter or an objective, or their commits on the Hub.
- `source/`: the keys, groups and RoPE tables of the PyTorch file that the run came from, for exports.
- `imported.json`: what `jaxlm import` made the folder from.
- `generation_config.json`: that of the model given to `--init-from`, for exports.
- `wandb/`, `profile/`: written on request, and not mirrored.

Each checkpoint lists the size and CRC-32 of its files. Orbax alone would restore a flipped bit without a word.

A run's `config.json`. Each checkpoint has a copy of it as it was then.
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
from jaxlm.runs.migration import FORMAT_VERSION, migrate_settings
from jaxlm.runs.progress import Progress, parse_progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import tokenizer_in
from jaxlm.urls import hide_secrets

CHECKSUMS = "checksums.json"
WEIGHTS = ("params", "buffers", "progress", "settings")
"""The items that a model needs. Only training needs the rest."""

Items = Collection[str] | None


def write_checksums(checkpoint: Path) -> None:
    files = sorted(file for file in checkpoint.rglob("*") if file.is_file())
    sums = {file.relative_to(checkpoint).as_posix(): _checksum(file) for file in files}
    (checkpoint / CHECKSUMS).write_bytes(json_bytes(sums))


def parse_checksums(content: bytes, items: Items = None) -> dict[str, str]:
    """The checksums of these items' files, by relative path. Raises `ValueError` if the list itself is damaged."""
    sums = json.loads(content)
    if not isinstance(sums, dict) or not sums or any(name.startswith("/") or ".." in name for name in sums):
        raise ValueError("not a list of files")
    return {name: value for name, value in sums.items() if items is None or PurePosixPath(name).parts[0] in items}


def find_corruption(checkpoint: Path, items: Items = None) -> str | None:
    """What is wrong with these items of a checkpoint, if anything."""
    name = CHECKSUMS
    try:
        for name, expected in parse_checksums((checkpoint / CHECKSUMS).read_bytes(), items).items():
            found = _checksum(checkpoint / name)
            if found != expected:
                return f"{name} has {found}, and was saved with {expected}"
    except OSError as error:
        return f"{name}: {error.strerror}"
    except ValueError as error:
        return f"{name}: {error}"
    return None


def _checksum(file: Path) -> str:
    size = crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return f"{size} bytes, crc32 {crc:08x}"


@dataclass(frozen=True)
class Description:
    config: Config
    id: str
    """Tells a run's copies from other runs, and is its id in Weights & Biases."""
    code: dict[str, str] = field(default_factory=dict)
    """The names of the Python objects that it was trained with, by their argument to `train`."""
    uncut_stages: tuple[Stage, ...] = ()
    """All the stages, if `train.steps` has cut some off."""
    since: int = 0
    """The step from which these settings have held."""
    failed_starts: tuple[str, ...] = ()
    """The ids of earlier starts in this folder that never saved. Their mirror passes to this one."""
    hub_base: str | None = None
    """The id of `init_from`, if that was on the Hub and not a folder of such a name."""

    @property
    def borrowed_step(self) -> int | None:
        """The checkpoint that a branch has from its origin."""
        step = self.config.from_step
        return step if self.config.branch_from and isinstance(step, int) else None

    def owns(self, run_id: str, steps: Collection[int]) -> bool:
        """Whether a mirror with this id and these steps is the run's to write to."""
        return run_id == self.id or (run_id in self.failed_starts and set(steps) <= {self.borrowed_step})

    def to_bytes(self) -> bytes:
        values = dataclasses.asdict(dataclasses.replace(self, config=persistent_config(self.config)))
        settings = values.pop("config")
        return json_bytes({"format_version": FORMAT_VERSION, **values, **settings})


def parse_description(values: Mapping[str, Any], place: object) -> Description:
    require_known_version(values, place)
    settings = {key: value for key, value in values.items() if key not in RUN_KEYS}
    return Description(
        config=updated(Config(), migrate_settings(settings, values.get("format_version"))),
        id=values["id"],
        code=values.get("code", {}),
        uncut_stages=updated(Config(), {"stages": values["uncut_stages"]}).stages if values.get("uncut_stages") else (),
        since=values.get("since", 0),
        failed_starts=tuple(values.get("failed_starts", ())),
        hub_base=values.get("hub_base"),
    )


def require_known_version(values: Mapping[str, Any], place: object) -> None:
    version = values.get("format_version")
    if version not in (None, *range(1, FORMAT_VERSION + 1)):
        raise UserError(
            f"{place} has format version {version}, and this jaxlm reads {FORMAT_VERSION} and earlier. Upgrade jaxlm."
        )


def persistent_config(config: Config) -> Config:
    """Without the settings that hold for one invocation."""
    hosts = dict.fromkeys(("coordinator", "host_count", "host_rank"))
    return updated(config, {"run_dir": None, "train.stop_at": None, "debug": DebugConfig(), "parallel": hosts})


SETTINGS = "settings/config.json"
CATALOG = "catalog/chunks.json"
PROGRESS = "progress/progress.json"
"""Within a checkpoint."""
FIRST_RELEASE_SETTINGS = "config-v1.json"
"""Stands for the settings of checkpoints of format version 1, which hold none."""
ENTRIES = (
    "config.json", FIRST_RELEASE_SETTINGS, "generation_config.json", "tokenizer", "data", "source", "base",
    "imported.json", "launches.jsonl", "metrics.jsonl", "samples.jsonl", "train.log", "tensorboard", "summary.txt",
    "plot.png",
)  # fmt: skip
"""What a copy of a run holds besides checkpoints."""
_LOCK = ".lock"
_OLD_BASE = ".base.replaced"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path.resolve() / "checkpoints"  # Orbax wants it absolute, and folds a `..` without regard to links

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def files(self) -> dict[str, Path]:
        """The files of `ENTRIES`, by relative path."""
        found = (file for entry in ENTRIES for file in (self.path / entry, *(self.path / entry).rglob("[!.]*")))
        return {file.relative_to(self.path).as_posix(): file for file in found if file.is_file()}

    def is_run(self) -> bool:
        """Every use of a folder starts here, so this is where one from a later release is refused."""
        values = read_json_if_any(self.path / "config.json")
        require_known_version(values, self.path)
        return "format_version" in values

    def require_run_or_vacant(self) -> None:
        if self.path.is_file() or (any(self.path.glob("[!.]*")) and not self.is_run()):
            raise UserError(f"{self.path} is not a run folder, and is not empty. Choose another --run-dir.")

    def steps(self) -> list[int]:
        """The finished checkpoints. One that is still being written has another name."""
        return sorted(int(entry.name) for entry in self.checkpoints.glob("*") if entry.name.isdecimal())

    def progress(self, step: int) -> Progress:
        return parse_progress(read_json(self.checkpoint(step) / PROGRESS), self.checkpoint(step))

    def id(self) -> str:
        return read_json(self.path / "config.json")["id"]

    def description(self, step: int | None = None) -> Description:
        """The latest, or that under which a checkpoint was made."""
        if not self.is_run():
            raise UserError(f"{self.path} is not a run folder. Give one that `jaxlm train` wrote.")
        files = [] if step is None else [self.checkpoint(step) / SETTINGS, self.path / FIRST_RELEASE_SETTINGS]
        file = next((file for file in files if file.exists()), self.path / "config.json")
        return parse_description(read_json(file), self.path)

    def config(self, step: int | None = None) -> Config:
        return self.description(step).config

    def is_own(self, step: int) -> bool:
        """False for a checkpoint that was copied in from another run."""
        maker = read_json_if_any(self.checkpoint(step) / SETTINGS).get("id")
        return maker in (None, self.id()) or step == self.description().borrowed_step

    def require_id(self, run_id: str) -> None:
        """The lock stays with a folder that is moved or deleted, and so leaves its path open to another run."""
        if read_json_if_any(self.path / "config.json").get("id") != run_id:
            raise UserError(
                f"{self.path} no longer holds this run: it was moved, deleted or replaced during training. "
                "Resume from where it is now, or from its mirror."
            )

    def catalog(self, step: int) -> Catalog:
        file = self.checkpoint(step) / CATALOG
        return Catalog(file.read_bytes()) if file.exists() else Catalog()

    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_in(self.path / "tokenizer", of_a_run=True)

    def generation_config(self) -> dict[str, Any]:
        """That of the model which the run started from, kept for its exports."""
        return read_json_if_any(self.path / "generation_config.json")

    def layout(self) -> bridge.Layout | None:
        """That of the PyTorch file which the run came from, kept for its exports."""
        file = self.path / "source" / "layout.json"
        if not file.is_file():
            return None
        values = read_json(file)
        values["buffers"] = dict(bridge.read_safetensors(file.parent)) if values["buffers"] else {}
        return bridge.Layout(**values)

    def imported_from(self) -> str | None:
        return read_json_if_any(self.path / "imported.json").get("from")

    def pins(self) -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in (self.path / "data").glob("[!.]*")}

    def write_description(self, description: Description) -> None:
        file = self.path / "config.json"
        if read_json_if_any(file).get("format_version") == 1 and self.steps():
            write_bytes(self.path / FIRST_RELEASE_SETTINGS, file.read_bytes())
        write_bytes(file, description.to_bytes())

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        """One that is there gains only a chat template, so its files can be replaced one by one."""
        folder = self.path / "tokenizer"
        if not folder.exists():
            with atomic(folder) as scratch:
                tokenizer.save(scratch)
            return
        with tempfile.TemporaryDirectory() as files:
            tokenizer.save(Path(files))
            for file in Path(files).iterdir():
                write_bytes(folder / file.name, file.read_bytes())

    @contextlib.contextmanager
    def replacing_base(self) -> Iterator[Path]:
        """Yields a path for the new `base/`. After a kill between the renames, `locked` restores the old."""
        base, old = self.path / "base", self.path / _OLD_BASE
        with atomic(base) as scratch:
            yield scratch
            if base.exists():
                base.rename(old)
        shutil.rmtree(old, ignore_errors=True)

    def clear(self) -> None:
        """Removes what a start that never saved has left, but for its description."""
        borrowed = self.description().borrowed_step
        if borrowed is not None and self.steps() == [borrowed]:
            self.remove_step(borrowed)
        for path in (self.path / entry for entry in ENTRIES if entry != "config.json"):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)

    def write_generation_config(self, settings: Mapping[str, object]) -> None:
        write_bytes(self.path / "generation_config.json", json_bytes(settings))

    def write_layout(self, layout: bridge.Layout | None) -> None:
        if layout:
            with atomic(self.path / "source") as scratch:
                scratch.mkdir()
                (scratch / "layout.json").write_bytes(json_bytes(vars(layout) | {"buffers": list(layout.buffers)}))
                if layout.buffers:
                    bridge.write_safetensors(layout.buffers, scratch)

    def write_imported_from(self, ref: str) -> None:
        write_bytes(self.path / "imported.json", json_bytes({"from": hide_secrets(ref)}))

    def write_pins(self, pins: Mapping[str, bytes]) -> None:
        for name in self.pins().keys() - pins.keys():
            (self.path / "data" / name).unlink()
        for name, content in pins.items():
            write_bytes(self.path / "data" / name, content)

    def copy_step(self, source: "RunFolder", step: int) -> None:
        """Takes a checkpoint from another folder. Its files never change, so on one disk the two share them."""

        def link_or_copy(old: str, new: str) -> None:
            try:
                os.link(old, new)
            except OSError:
                shutil.copyfile(old, new)

        with atomic(self.checkpoint(step)) as scratch:
            shutil.copytree(source.checkpoint(step), scratch, copy_function=link_or_copy)

    def remove_step(self, step: int) -> None:
        """Hides it first, so that a kill never leaves half a checkpoint under its name."""
        shutil.rmtree(self.checkpoint(step).rename(self.checkpoints / f".{step}.expired"))

    def set_step_aside(self, step: int) -> Path:
        return _rename_aside(self.checkpoint(step), "damaged")

    def set_aside(self) -> Path:
        """Renames the folder, to make room for a fresh start."""
        return _rename_aside(self.path.resolve(), "old")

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
            old = self.path / _OLD_BASE
            if old.exists() and not (self.path / "base").exists():
                old.rename(self.path / "base")
            shutil.rmtree(old, ignore_errors=True)
            yield


def new_id() -> str:
    return os.urandom(6).hex()


def _rename_aside(path: Path, label: str) -> Path:
    names = (path.with_name(f"{path.name}.{label}-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
