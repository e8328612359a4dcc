"""Finds the data files at a path, glob or URL."""

import functools
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from jaxlm.console import abridge
from jaxlm.data.readers.files import FORMATS, DataFile
from jaxlm.errors import UserError
from jaxlm.files import expand_home, read_json
from jaxlm.network import START_UP_PAUSES, fetch, open_file_system, require_back_end
from jaxlm.urls import hide_secrets

log = logging.getLogger(__name__)

_PAPERWORK = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__")
_OTHER_COMPRESSIONS = (".bz2", ".xz", ".lz4", ".lzma", ".zip", ".7z")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_SPLIT_IN_A_PATH = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_.]?(?:[0-9a-f]{8,}|\d+|of(?=[-_]))", re.IGNORECASE)
_VERSION_KEYS = ("size", "etag", "mtime", "last-modified", "lastmodified", "last_modified", "updated", "blob_id")


def find_files(location: str) -> list[DataFile]:
    """The file at a path or URL, or the data files in a folder or under a glob, in order of their names."""
    found, named = _remote_files(location) if "://" in location else _local_files(location)
    if named:
        if found[0].size == 0:
            raise UserError(f"{location} is empty. Give a file that holds text.")
        return found
    # A glob that spells out a suffix means those files, whatever the suffix is.
    wanted = PurePosixPath(location).suffix if glob.has_magic(location) else ""
    files = [file for file in found if file.format or (wanted and file.location.endswith(wanted))]
    files = [file for file in files if file.name.stem.lower() not in _PAPERWORK] or files
    if not files:
        raise UserError(f"{location} holds no data files. The suffixes looked for: {' '.join(FORMATS)}.")
    for file in set(found) - set(files):
        if file.name.suffix.lower() in _OTHER_COMPRESSIONS and PurePosixPath(file.name.stem).suffix.lower() in FORMATS:
            unpacked = file.location.removesuffix(file.name.suffix)
            if not any(other.location == unpacked for other in files):
                raise UserError(f"{file.location} is data in a compression that jaxlm cannot read. Unpack it first.")
    indices = {file.location.removesuffix(".bin") + ".idx" for file in files if not file.remote}  # Megatron's
    if skipped := sorted(file.name.name for file in set(found) - set(files) if file.location not in indices):
        log.warning("Skipping %d file(s) in %s that are not data: %s", len(skipped), location, ", ".join(skipped[:5]))
    return sorted(files, key=lambda file: file.location)


def choose_split(files: list[DataFile], splits: tuple[str, ...], location: str) -> list[DataFile]:
    """Where names such as train-00000.parquet and test-00000.parquet show a data set, only the first of `splits`.

    Files are splits of one data set if their paths differ only in such a word, and in the shard's number.
    """
    root = os.path.commonprefix([file.location for file in files]).rpartition("/")[0]  # noqa: RUF071
    data_sets: dict[tuple[str, str], dict[str, list[DataFile]]] = {}
    for file in files:
        before, *found = _SPLIT_IN_A_PATH.split(file.location.removeprefix(root), maxsplit=1)
        if found:
            word, after = found
            rest = "/" if "/" in after else _SHARD_NUMBER.sub("", after.partition(".")[0])
            data_sets.setdefault((before, rest), {}).setdefault(_SPLITS[word.lower()], []).append(file)
    left_out: set[DataFile] = set()
    for by_split in data_sets.values():
        if chosen := next((split for split in splits if split in by_split), None):
            left_out.update(file for split, members in by_split.items() if split != chosen for file in members)
    if left_out:
        names = abridge(sorted(file.location.removeprefix(f"{root}/") for file in left_out))
        log.info("Leaving the other splits of %s out: %s. To read such a file, name it.", location, names)
    return [file for file in files if file not in left_out]


def saved_data_set(location: str, splits: tuple[str, ...]) -> list[DataFile] | None:
    """The files of a folder from `datasets`' `save_to_disk`, for the first of `splits` that it has."""
    folder = expand_home(location)
    if os.path.isfile(folder / "dataset_dict.json"):  # noqa: PTH113 - false, and not an error, for a very long URL
        present = read_json(folder / "dataset_dict.json").get("splits", [])
        if not (matching := [split for split in splits if split in present]):
            raise UserError(f"{location} has no split {splits[0]}. Name one of its folders: {', '.join(present)}.")
        folder /= matching[0]
    state = read_json(folder / "state.json") if os.path.isfile(folder / "state.json") else {}  # noqa: PTH113
    return [find_files(str(folder / entry["filename"]))[0] for entry in state.get("_data_files", [])] or None


def _local_files(location: str) -> tuple[list[DataFile], bool]:
    path = expand_home(location)
    if path.is_file():
        return [_local_file(path)], True
    matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not matches:
        raise UserError(f"{location} does not exist. A source is builtin, a file, a folder, a glob, a URL or hf:NAME.")
    root = path if path.is_dir() else Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    holds_output = functools.cache(_holds_output)
    files: dict[Path, Path] = {}  # by real path, so that a link repeats nothing
    found = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
    for file in sorted(found, key=lambda file: (len(file.parts), file)):
        if _is_litter(file.name) or any(holds_output(root / x) for x in file.relative_to(root).parents[:-1]):
            continue
        real = Path(os.path.realpath(file))
        if real.is_file():
            files.setdefault(real, file)
        elif file.is_symlink() and not real.exists() and DataFile(str(file), "").format:
            raise UserError(f"{file} is a link to {file.readlink()}, which is not there. Restore or remove it.")
    return [_local_file(file) for file in files.values()], False


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        yield from (Path(parent, name) for name in names)


def _holds_output(folder: Path) -> bool:
    """A run, a model or a token cache. Training on `.` puts those among the data."""
    is_run = (folder / "config.json").exists() and any((folder / x).is_dir() for x in ("checkpoints", "tokenizer"))
    is_cache = (folder / "000000.npy").exists() and folder.parent.name == "v1"
    return is_run or is_cache or any(folder.glob("*model*.safetensors"))


def _local_file(path: Path) -> DataFile:
    stat = path.stat()
    # Copying tools preserve mtime; nothing preserves ctime.
    return DataFile(os.path.abspath(path), f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", stat.st_size)  # noqa: PTH100


def _remote_files(url: str) -> tuple[list[DataFile], bool]:
    require_back_end(url)

    def listing() -> tuple[list[DataFile], bool]:
        fs, path = open_file_system(url)
        named = None if "*" in path or path.endswith("/") else fs.info(path)
        if named and named["type"] == "file":
            return [_remote_file(url, named)], True
        entries = fs.glob(path, detail=True) if "*" in path else fs.find(path, detail=True)
        root = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
        return [
            _remote_file(hide_secrets(fs.unstrip_protocol(name)), fs.info(name) if info.get("size") is None else info)
            for name, info in entries.items()
            if info["type"] == "file"
            and not name.endswith("/")  # how S3's console marks a folder
            and not any(map(_is_litter, name.removeprefix(root).split("/")))
        ], False

    return fetch(listing, url, START_UP_PAUSES)


def _remote_file(url: str, info: dict[str, Any]) -> DataFile:
    version = " ".join(str(info[key]) for key in sorted(info) if key.lower() in _VERSION_KEYS)
    return DataFile(url, version, info.get("size"))


def _is_litter(name: str) -> bool:
    """What operating systems and editors leave in folders."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _LITTER
