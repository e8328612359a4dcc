"""A run folder. It describes itself and holds no path to itself, so it can be moved."""

import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

import bridge
from jaxlm.config import Config, DebugConfig, updated
from jaxlm.config.loading import RUN_KEYS
from jaxlm.errors import UserError
from jaxlm.files import atomic, json_bytes, read_json, read_json_if_any, write_bytes
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import tokenizer_in

FORMAT_VERSION = 2
"""Version 2 only adds fields, each with a default that stands for what version 1 did."""
ENTRIES = (
    "config.json", "generation_config.json", "tokenizer", "data", "source", "base", "imported.json",
    "launches.jsonl", "metrics.jsonl", "samples.jsonl", "train.log", "tensorboard", "summary.txt", "plot.png",
)  # fmt: skip
"""What a copy of a run holds besides checkpoints."""
_LOCK = ".lock"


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
        version = read_json_if_any(self.path / "config.json").get("format_version")
        if version not in (None, *range(1, FORMAT_VERSION + 1)):
            raise UserError(
                f"{self.path} has format version {version}, and this jaxlm reads {FORMAT_VERSION} and earlier. "
                "Upgrade jaxlm."
            )
        return version is not None

    def require_run_or_vacant(self) -> None:
        if self.path.is_file() or (any(self.path.glob("[!.]*")) and not self.is_run()):
            raise UserError(f"{self.path} is not a run folder, and is not empty. Choose another --run-dir.")

    def steps(self) -> list[int]:
        """The finished checkpoints. One that is still being written has another name."""
        return sorted(int(entry.name) for entry in self.checkpoints.glob("*") if entry.name.isdecimal())

    def progress(self, step: int) -> Progress:
        values = read_json(self.checkpoint(step) / "progress" / "progress.json")
        try:
            return Progress(**values)
        except TypeError as error:
            raise UserError(f"The progress in {self.checkpoint(step)} cannot be read: {error}.") from error

    def id(self) -> str:
        """Tells a run's copies from other runs, and is its id in Weights & Biases."""
        return read_json(self.path / "config.json")["id"]

    def config(self) -> Config:
        if not self.is_run():
            raise UserError(f"{self.path} is not a run folder. Give one that `jaxlm train` wrote.")
        values = read_json(self.path / "config.json")
        return updated(Config(), {key: value for key, value in values.items() if key not in RUN_KEYS})

    def code(self) -> dict[str, str]:
        """The names of the Python objects that it was trained with, by their argument to `train`."""
        return read_json(self.path / "config.json").get("code", {})

    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_in(self.path / "tokenizer")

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

    def write_config(self, config: Config, run_id: str, code: Mapping[str, str] | None = None) -> None:
        values = {"format_version": FORMAT_VERSION, "id": run_id, "code": code or {}}
        values |= dataclasses.asdict(persistent_config(config))
        write_bytes(self.path / "config.json", json_bytes(values))

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        with atomic(self.path / "tokenizer") as scratch:
            tokenizer.save(scratch)
            shutil.rmtree(self.path / "tokenizer", ignore_errors=True)

    def write_generation_config(self, settings: Mapping[str, object]) -> None:
        write_bytes(self.path / "generation_config.json", json_bytes(settings))

    def write_layout(self, layout: bridge.Layout | None) -> None:
        shutil.rmtree(self.path / "source", ignore_errors=True)
        if layout:
            with atomic(self.path / "source") as scratch:
                scratch.mkdir()
                (scratch / "layout.json").write_bytes(json_bytes(vars(layout) | {"buffers": list(layout.buffers)}))
                if layout.buffers:
                    bridge.write_safetensors(layout.buffers, scratch)

    def write_imported_from(self, ref: str) -> None:
        write_bytes(self.path / "imported.json", json_bytes({"from": ref}))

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
            yield


def persistent_config(config: Config) -> Config:
    """Without the settings that hold for one invocation."""
    hosts = dict.fromkeys(("coordinator", "host_count", "host_rank"))
    return updated(config, {"run_dir": None, "train.stop_at": None, "debug": DebugConfig(), "parallel": hosts})


def new_id() -> str:
    return os.urandom(6).hex()


def _rename_aside(path: Path, label: str) -> Path:
    names = (path.with_name(f"{path.name}.{label}-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
