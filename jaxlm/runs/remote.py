"""Reads and writes the copy of a run folder at a URL.

A checkpoint's checksums.json is uploaded last, so a checkpoint is complete exactly when that file exists.
"""

import contextlib
import functools
import glob
import json
import logging
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from jaxlm.errors import Outage, UserError, reason
from jaxlm.files import atomic
from jaxlm.network import fetch, is_denied, is_transient, require_back_end, with_secrets
from jaxlm.runs.folder import (
    CHECKSUMS,
    ENTRIES,
    PROGRESS,
    Description,
    Items,
    RunFolder,
    find_corruption,
    parse_checksums,
    parse_description,
)
from jaxlm.runs.progress import Progress, parse_progress
from jaxlm.threads import in_background
from jaxlm.urls import hide_secrets

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE_SECONDS = 10.0
_DOWNLOAD_PAUSES: tuple[float, ...] = (1, 2, 4, 8)
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs")
"""The protocols of object stores. These need no folders, and creating a folder there could create a bucket."""
_BLOCK_BYTES = 2**24
_LEASE_FILE = ".writer"


class RemoteRun:
    def __init__(self, url: str, on_progress: Callable[[], object] = lambda: None) -> None:
        url = hide_secrets(url)
        self.url = url.rstrip("/")
        self._on_progress = on_progress
        self._protocol = url.partition("://")[0]
        require_back_end(url)
        if glob.has_magic(url):  # fsspec would move and delete whatever matches
            raise UserError(f"{url} would be taken for a pattern. Choose a URL without *, ? or [.")
        self._lease = b""

    def probe(self) -> tuple[str | None, list[int]]:
        """The same as `read_id_and_steps`, with the time limit and the error messages of `request`."""
        return self.request(self.read_id_and_steps)

    def request(self, function: Callable[[], T]) -> T:
        """Runs a function that makes a few small requests, with a time limit. Any failure becomes a `UserError`."""
        try:
            return in_background(function).result(PATIENCE_SECONDS)
        except UserError:
            raise
        except Exception as error:  # each fsspec back end raises its own client library's exceptions
            if isinstance(error, NotADirectoryError):
                raise UserError(f"{self.url} is a file, or a path below a file. Choose another URL.") from error
            if not is_transient(error):
                suspect = "your credentials" if is_denied(error) else "the URL, and that there is room"
                raise UserError(f"Cannot use {self.url}: {reason(error)}. Check {suspect}.") from error
            timed_out = isinstance(error, TimeoutError) and not str(error)
            cause = f"no answer in {PATIENCE_SECONDS:g} seconds" if timed_out else reason(error)
            raise Outage(f"Cannot reach {self.url}: {cause}.") from error

    def read_id_and_steps(self) -> tuple[str | None, list[int]]:
        """Returns the id of the run at the URL and the steps of its complete checkpoints. The id is None if empty."""
        self._fs.invalidate_cache()
        names = [name for name in self._names("") if not name.startswith(".")]
        if not names and self._protocol not in _BUCKETS and self._fs.isfile(self._path("").rstrip("/")):
            raise NotADirectoryError(self.url)
        if not names:
            return None, []
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if "config.json" in names:
                steps = [step for step in self.begun_steps() if self._exists(f"checkpoints/{step}/{CHECKSUMS}")]
                return self._read_json("config.json")["id"], sorted(steps)
        raise UserError(f"{self.url} is not a run's mirror, and is not empty. Choose another URL.")

    def description(self) -> Description:
        return parse_description(self._read_json("config.json"), self.url)

    def progress(self, step: int) -> Progress | None:
        """Reads a checkpoint's progress, or returns None if that is damaged."""
        try:
            return parse_progress(self._read_json(f"checkpoints/{step}/{PROGRESS}"), self.url)
        except (FileNotFoundError, ValueError, UserError):
            return None

    def claim(self, description: Description) -> str | None:
        """Writes the run's config.json unless one exists, and returns the id of whichever run wrote first."""
        if self._protocol not in _BUCKETS:
            self._fs.makedirs(self._path(""), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._fs.pipe_file(self._path("config.json"), description.to_bytes(), mode="create")
        return self.read_id_and_steps()[0]

    def take_lease(self) -> None:
        """Makes this the one process that may write. Two machines could otherwise mix the files of one step."""
        self._lease = uuid.uuid4().hex.encode()
        self._fs.pipe_file(self._path(_LEASE_FILE), self._lease)

    def require_lease(self) -> None:
        self._fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if self._lease and self._fs.cat_file(self._path(_LEASE_FILE)) != self._lease:
                raise UserError("another process has taken this run over")

    def fetch_files(self, run: RunFolder, entries: tuple[str, ...] = ENTRIES) -> None:
        """Downloads these entries of the run folder, which are all but the checkpoints by default."""
        for entry in entries:
            for name in fetch(functools.partial(self.files, entry), self.url, _DOWNLOAD_PAUSES):
                with atomic(run.path / name) as scratch:
                    self._download(name, scratch)

    def fetch_step(self, run: RunFolder, step: int, items: Items = None) -> str | None:
        """Downloads these items of a checkpoint, unless the folder has them.

        If the download is damaged, nothing is kept, and the result says what is wrong. Otherwise the result is None.
        """
        source = f"checkpoints/{step}"
        target = run.checkpoint(step)
        try:
            sums = fetch(lambda: self.checksums(step), self.url, _DOWNLOAD_PAUSES) or b""
            if target.exists() and find_corruption(target, items) is None and (target / CHECKSUMS).read_bytes() == sums:
                return None
            log.info("Downloading step %d from %s.", step, self.url)
            with atomic(target) as scratch:
                for name in (*parse_checksums(sums, items), CHECKSUMS):
                    self._download(f"{source}/{name}", scratch / name)
                if fault := find_corruption(scratch, items):
                    raise ValueError(fault)
                shutil.rmtree(target, ignore_errors=True)
        except ValueError as error:
            return str(error)
        except UserError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            return "a file is missing"
        return None

    def checksums(self, step: int) -> bytes | None:
        path = self._path(f"checkpoints/{step}/{CHECKSUMS}")
        return self._fs.cat_file(path) if self._fs.exists(path) else None

    def files(self, entry: str) -> list[str]:
        names = [path.removeprefix(self._path("")) for path in self._fs.find(self._path(entry))]
        return [name for name in names if not any(part.startswith(".") for part in name.split("/"))]

    def put_file(self, name: str, content: IO[bytes]) -> None:
        """Replaces a file atomically. An object store does that by itself."""
        if self._protocol in _BUCKETS:
            self._upload(name, content)
            return
        scratch = f".{uuid.uuid4().hex[:8]}.tmp"
        self._upload(scratch, content)
        self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        self._fs.mv(self._path(scratch), self._path(name))

    def put_step(self, step: int, files: dict[str, IO[bytes]]) -> None:
        self.remove_step(step)
        for name, content in files.items():
            if name != CHECKSUMS:
                self._upload(f"checkpoints/{step}/{name}", content)
                self.require_lease()
        self.put_file(f"checkpoints/{step}/{CHECKSUMS}", files[CHECKSUMS])

    def remove_step(self, step: int) -> None:
        self.require_lease()
        self.remove(f"checkpoints/{step}/{CHECKSUMS}")
        self.remove(f"checkpoints/{step}")

    def remove(self, name: str) -> None:
        self._fs.invalidate_cache()
        if self._exists(name):
            self._fs.rm(self._path(name), recursive=True)

    def begun_steps(self) -> list[int]:
        """The steps of all checkpoints, including those whose upload never finished."""
        return [int(name) for name in self._names("checkpoints") if name.isdecimal()]

    @functools.cached_property
    def _fs(self) -> fsspec.AbstractFileSystem:
        return fsspec.url_to_fs(with_secrets(self.url), skip_instance_cache=True)[0]

    def _path(self, name: str) -> str:
        return f"{self._fs._strip_protocol(with_secrets(self.url)).rstrip('/')}/{name}"

    def _exists(self, name: str) -> bool:
        return self._fs.exists(self._path(name))

    def _read_json(self, name: str) -> Any:
        return json.loads(self._fs.cat_file(self._path(name)))

    def _names(self, folder: str) -> list[str]:
        try:
            paths = [path.rstrip("/") for path in self._fs.ls(self._path(folder), detail=False)]
        except FileNotFoundError:
            return []
        # A folder that was made in S3's console is an empty object, which is listed as a member of itself.
        return [path.rpartition("/")[2] for path in paths if path + "/" != self._path("")]

    def _download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        fetch(lambda: self._fs.get_file(self._path(name), str(file)), f"{self.url}/{name}", _DOWNLOAD_PAUSES)

    def _upload(self, name: str, content: IO[bytes]) -> None:
        if self._protocol not in _BUCKETS:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        with self._fs.open(self._path(name), "wb") as target:
            while block := content.read(_BLOCK_BYTES):
                target.write(block)
                self._on_progress()
