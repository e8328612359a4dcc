"""Finds the data files at a path, a glob or a URL, or in a data set on the Hugging Face Hub."""

import functools
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from jaxlm import hub
from jaxlm.console import abridge
from jaxlm.data.readers.files import FORMATS, DataFile
from jaxlm.errors import UserError
from jaxlm.files import expand_home, read_json
from jaxlm.network import START_UP_PAUSES, fetch, open_file_system, require_back_end
from jaxlm.urls import hide_secrets

log = logging.getLogger(__name__)

_DOCUMENTATION_STEMS = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_JUNK_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__")
_UNSUPPORTED_COMPRESSIONS = (".bz2", ".xz", ".lz4", ".lzma", ".zip", ".7z")
_SPLIT_OF_WORD = {
    "train": "train", "training": "train",
    "test": "test", "testing": "test", "eval": "test",
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation",
}  # fmt: skip
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF_WORD)})(?![a-z])", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_.]?(?:[0-9a-f]{8,}|\d+|of(?=[-_]))", re.IGNORECASE)
_VERSION_KEYS = ("size", "etag", "mtime", "last-modified", "lastmodified", "last_modified", "updated", "blob_id")


def find_files(location: str) -> list[DataFile]:
    """Returns the file at a path or a URL, or the data files in a folder or under a glob, sorted by name."""
    found = _list_remote(location) if "://" in location else _list_local(location)
    if isinstance(found, DataFile):  # a file that is named directly is read whatever its suffix
        if found.size == 0:
            raise UserError(f"{location} is empty. Give a file that holds text.")
        return [found]

    files = _select_data_files(found, location)
    skipped = set(found) - set(files)
    _refuse_unsupported_compression(skipped, files)
    megatron_indices = {file.location.removesuffix(".bin") + ".idx" for file in files if not file.remote}
    names = sorted(file.name.name for file in skipped if file.location not in megatron_indices)
    if names:
        log.warning("Skipping %d file(s) in %s that are not data: %s", len(names), location, ", ".join(names[:5]))
    return sorted(files, key=lambda file: file.location)


def choose_split(files: list[DataFile], splits: tuple[str, ...], location: str) -> list[DataFile]:
    """Of `train-00000.parquet` and `test-00000.parquet`, keeps only the one whose split comes first in `splits`.

    Files are splits of one data set if their paths differ only in such a word and in the shard's number.
    """
    root = os.path.commonprefix([file.location for file in files]).rpartition("/")[0]  # noqa: RUF071
    data_sets: dict[tuple[str, str], dict[str, list[DataFile]]] = {}
    for file in files:
        path = file.location.removeprefix(root)
        word = _SPLIT_WORD.search(path)
        if word is None:
            continue
        after = path[word.end() :]
        names_a_folder = "/" in after
        rest = "/" if names_a_folder else _SHARD_NUMBER.sub("", after.partition(".")[0])
        files_by_split = data_sets.setdefault((path[: word.start()], rest), {})
        files_by_split.setdefault(_SPLIT_OF_WORD[word[0].lower()], []).append(file)

    left_out: set[DataFile] = set()
    for files_by_split in data_sets.values():
        present = [split for split in splits if split in files_by_split]
        if present:
            del files_by_split[present[0]]
            left_out.update(*files_by_split.values())
    if left_out:
        names = abridge(sorted(file.location.removeprefix(f"{root}/") for file in left_out))
        log.info("Leaving the other splits of %s out: %s. To read such a file, name it.", location, names)
    return [file for file in files if file not in left_out]


def find_saved_data_set(location: str, splits: tuple[str, ...]) -> list[DataFile]:
    """If `datasets`' `save_to_disk` wrote this folder, returns the files of the first of `splits` that it has."""
    folder = expand_home(location)
    # `Path.is_file` would raise an error for a very long URL.
    if os.path.isfile(folder / "dataset_dict.json"):  # noqa: PTH113
        present = read_json(folder / "dataset_dict.json").get("splits", [])
        matching = [split for split in splits if split in present]
        if not matching:
            raise UserError(f"{location} has no split {splits[0]}. Name one of its folders: {', '.join(present)}.")
        folder /= matching[0]
    if not os.path.isfile(folder / "state.json"):  # noqa: PTH113
        return []
    entries = read_json(folder / "state.json").get("_data_files", [])
    return [find_files(str(folder / entry["filename"]))[0] for entry in entries]


def list_hub_files(name: str, subset: str | None, splits: tuple[str, ...], revision: str | None) -> dict[str, Any]:
    """Lists the first of `splits` that a Hub data set has.

    The result has the `urls` of its files, which include the commit, and `by_line`: whether a line is a document.
    """
    import huggingface_hub

    try:
        info = hub.request(lambda: huggingface_hub.dataset_info(name, revision=revision))
    except ConnectionError as error:
        raise hub.refusal(
            error,
            f"Cannot reach the data set {name} on the Hugging Face Hub ({error}). "
            "Check the name and the network, and run `hf auth login` for a private or gated data set.",
        ) from error
    script = f"{name.rpartition('/')[2]}.py"
    if any(file.rfilename == script for file in info.siblings or ()):
        raise UserError(f"The data set {name} is built by a script, {script}, which is never run. Use a Parquet copy.")

    import datasets

    datasets.disable_progress_bars()
    # `datasets` only reads the card, to learn the configs and splits. jaxlm's own readers stream the rows: they fetch
    # only the text column, and retry a single range after pauses that start short.
    builder = fetch(lambda: datasets.load_dataset_builder(name, subset, revision=info.sha), f"the data set {name}")
    urls_by_split = {str(split): list(urls) for split, urls in (builder.config.data_files or {}).items()}
    urls = next((urls_by_split[split] for split in splits if split in urls_by_split), None)
    if not urls:
        raise UserError(f"The data set {name} has no split {splits[0]}. Its splits: {', '.join(urls_by_split)}.")
    for url in urls:
        if DataFile(url, "").format is None:
            raise UserError(f"The data set {name} is stored in a format that jaxlm cannot read: {url}.")
    return {"urls": urls, "by_line": getattr(builder.config, "sample_by", None) == "line"}


def _select_data_files(found: list[DataFile], location: str) -> list[DataFile]:
    suffix = PurePosixPath(location).suffix
    if suffix and glob.has_magic(location):  # `*.log` means those files, although jaxlm does not know the suffix
        files = [file for file in found if file.format or file.location.endswith(suffix)]
    else:
        files = [file for file in found if file.format]
    if not files:
        raise UserError(f"{location} holds no data files. The suffixes looked for: {' '.join(FORMATS)}.")
    without_documentation = [file for file in files if file.name.stem.lower() not in _DOCUMENTATION_STEMS]
    return without_documentation or files


def _refuse_unsupported_compression(skipped: set[DataFile], files: list[DataFile]) -> None:
    """Refuses to skip a file such as `a.jsonl.xz`, unless `a.jsonl` is there too."""
    locations = {file.location for file in files}
    for file in skipped:
        is_compressed = file.name.suffix.lower() in _UNSUPPORTED_COMPRESSIONS
        holds_data = PurePosixPath(file.name.stem).suffix.lower() in FORMATS
        if is_compressed and holds_data and file.location.removesuffix(file.name.suffix) not in locations:
            raise UserError(f"{file.location} is compressed in a format that jaxlm cannot read. Unpack it first.")


def _list_local(location: str) -> DataFile | list[DataFile]:
    path = expand_home(location)
    if path.is_file():
        return _describe_local_file(path)
    if path.is_dir():
        root = path
        matches = [path]
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not matches:
        raise UserError(f"{location} does not exist. A source is builtin, a file, a folder, a glob, a URL or hf:NAME.")

    candidates: list[Path] = []
    for match in matches:
        candidates += _walk(match) if match.is_dir() else [match]
    candidates.sort(key=lambda file: (len(file.parts), file))
    is_output_folder = functools.cache(_is_output_folder)
    by_real_path: dict[Path, Path] = {}  # so that a link does not repeat a file
    for file in candidates:
        folders = file.relative_to(root).parents[:-1]
        if _is_junk(file.name) or any(is_output_folder(root / folder) for folder in folders):
            continue
        real_path = Path(os.path.realpath(file))
        if real_path.is_file():
            by_real_path.setdefault(real_path, file)
        elif file.is_symlink() and not real_path.exists() and DataFile(str(file), "").format:
            raise UserError(f"{file} is a link to {file.readlink()}, which is not there. Restore or remove it.")
    return [_describe_local_file(file) for file in by_real_path.values()]


def _walk(folder: Path) -> Iterator[Path]:
    """Yields all files under a folder. Links are followed, but no folder is entered twice."""
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real_path = Path(parent).resolve()
        if real_path in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not _is_junk(name))
        yield from (Path(parent, name) for name in names)


def _is_output_folder(folder: Path) -> bool:
    """Returns whether a folder is a run, a model or a token cache. Training on `.` puts those among the data."""
    has_run_folders = (folder / "checkpoints").is_dir() or (folder / "tokenizer").is_dir()
    is_run = has_run_folders and (folder / "config.json").exists()
    is_cache = folder.parent.name == "v1" and (folder / "000000.npy").exists()
    return is_run or is_cache or any(folder.glob("*model*.safetensors"))


def _describe_local_file(path: Path) -> DataFile:
    stat = path.stat()
    version = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"  # a copying tool can keep mtime, but not ctime
    return DataFile(os.path.abspath(path), version, stat.st_size)  # noqa: PTH100


def _list_remote(url: str) -> DataFile | list[DataFile]:
    require_back_end(url)
    return fetch(lambda: _request_listing(url), url, START_UP_PAUSES)


def _request_listing(url: str) -> DataFile | list[DataFile]:
    fs, path = open_file_system(url)
    if "*" in path:
        root = path.partition("*")[0].rpartition("/")[0]
        entries = fs.glob(path, detail=True)
    else:
        if not path.endswith("/"):
            info = fs.info(path)
            if info["type"] == "file":
                return _describe_remote_file(url, info)
        root = path
        entries = fs.find(path, detail=True)

    files = []
    for name, info in entries.items():
        is_file = info["type"] == "file" and not name.endswith("/")  # S3's console marks a folder with such a file
        if not is_file or any(map(_is_junk, name.removeprefix(root).split("/"))):
            continue
        if info.get("size") is None:
            info = fs.info(name)
        files.append(_describe_remote_file(hide_secrets(fs.unstrip_protocol(name)), info))
    return files


def _describe_remote_file(url: str, info: dict[str, Any]) -> DataFile:
    version = " ".join(str(info[key]) for key in sorted(info) if key.lower() in _VERSION_KEYS)
    return DataFile(url, version, info.get("size"))


def _is_junk(name: str) -> bool:
    """Returns whether a file or a folder is hidden, or was left by an operating system or an editor."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _JUNK_NAMES
