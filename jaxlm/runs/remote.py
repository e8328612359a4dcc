"""A run folder's copy at a URL. A step is there once its list of checksums is, which is written last."""

import contextlib
import glob
import json
import logging
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

import fsspec

from jaxlm.errors import Outage, UserError, reason
from jaxlm.files import atomic
from jaxlm.network import fetch, is_denied, may_pass, require_back_end, with_secrets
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
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs")  # they need no folders, and asking for one would make a bucket
_BLOCK = 2**24
_WRITER = ".writer"


class RemoteRun:
    def __init__(self, url: str, on_progress: Callable[[], object] = lambda: None) -> None:
        url = hide_secrets(url)
        self.url, self._on_progress = url.rstrip("/"), on_progress
        self._protocol = url.partition("://")[0]
        require_back_end(url)
        if glob.has_magic(url):  # fsspec would move and delete whatever matches
            raise UserError(f"{url} would be taken for a pattern. Choose a URL without *, ? or [.")
        self._connection: tuple[fsspec.AbstractFileSystem, str] | None = None
        self._turn = b""

    def probe(self) -> tuple[str | None, list[int]]:
        return self.ask(self.look)

    def ask(self, question: Callable[[], T]) -> T:
        """Makes a few small requests. It answers within seconds, and explains any failure."""
        try:
            return in_background(question).result(PATIENCE_SECONDS)
        except UserError:
            raise
        except Exception as error:  # each fsspec back end raises its own client library's exceptions
            if isinstance(error, NotADirectoryError):
                raise UserError(f"{self.url} is a file, or lies in one. Choose another URL.") from error
            if not may_pass(error):
                doubtful = "your credentials" if is_denied(error) else "the URL, and that there is room"
                raise UserError(f"Cannot use {self.url}: {reason(error)}. Check {doubtful}.") from error
            cause = reason(error) if str(error) else f"no answer in {PATIENCE_SECONDS:g} seconds"
            raise Outage(f"Cannot reach {self.url}: {cause}.") from error

    def look(self) -> tuple[str | None, list[int]]:
        """The id of the run that is there, if any, and its steps."""
        self._fs.invalidate_cache()
        names = [name for name in self._names("") if not name.startswith(".")]
        if not names and self._protocol not in _BUCKETS and self._fs.isfile(self._at("").rstrip("/")):
            raise NotADirectoryError(self.url)
        if not names:
            return None, []
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if "config.json" in names:
                steps = [int(name) for name in self._names("checkpoints") if name.isdecimal()]
                whole = [step for step in steps if self._fs.exists(self._at(f"checkpoints/{step}/{CHECKSUMS}"))]
                return json.loads(self._fs.cat_file(self._at("config.json")))["id"], sorted(whole)
        raise UserError(f"{self.url} is not a run's mirror, and is not empty. Choose another URL.")

    def description(self) -> Description:
        return parse_description(json.loads(self._fs.cat_file(self._at("config.json"))), self.url)

    def progress(self, step: int) -> Progress | None:
        """None if it is damaged."""
        try:
            return parse_progress(json.loads(self._fs.cat_file(self._at(f"checkpoints/{step}/{PROGRESS}"))), self.url)
        except (FileNotFoundError, ValueError, UserError):
            return None

    def claim(self, description: Description) -> str | None:
        """Describes a vacant place as this run's, and returns the id of the run that came first."""
        if self._protocol not in _BUCKETS:
            self._fs.makedirs(self._at(""), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._fs.pipe_file(self._at("config.json"), description.to_bytes(), mode="create")
        return self.look()[0]

    def take_turn(self) -> None:
        """Makes this the one process that may write. Two machines could otherwise mix the files of one step."""
        self._turn = uuid.uuid4().hex.encode()
        self._fs.pipe_file(self._at(_WRITER), self._turn)

    def require_turn(self) -> None:
        self._fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if self._turn and self._fs.cat_file(self._at(_WRITER)) != self._turn:
                raise UserError("another process has taken this run over")

    def fetch_files(self, run: RunFolder, entries: tuple[str, ...] = ENTRIES) -> None:
        """Downloads these entries of the run folder, which are all but the checkpoints by default."""
        for entry in entries:
            for name in fetch(lambda entry=entry: self.files(entry), self.url, _DOWNLOAD_PAUSES):  # type: ignore[misc]
                with atomic(run.path / name) as scratch:
                    self._download(name, scratch)

    def fetch_step(self, run: RunFolder, step: int, items: Items = None) -> str | None:
        """Downloads these items of a step unless the folder has them. Returns their damage, and then keeps nothing."""
        source, target = f"checkpoints/{step}", run.checkpoint(step)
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
        path = self._at(f"checkpoints/{step}/{CHECKSUMS}")
        return self._fs.cat_file(path) if self._fs.exists(path) else None

    def files(self, entry: str) -> list[str]:
        names = [path.removeprefix(self._at("")) for path in self._fs.find(self._at(entry))]
        return [name for name in names if not any(part.startswith(".") for part in name.split("/"))]

    def put_file(self, name: str, content: IO[bytes]) -> None:
        """Replaces a file at once. A bucket does that by itself."""
        if self._protocol in _BUCKETS:
            self._upload(name, content)
            return
        scratch = f".{uuid.uuid4().hex[:8]}.tmp"
        self._upload(scratch, content)
        self._fs.makedirs(self._at(name).rpartition("/")[0], exist_ok=True)
        self._fs.mv(self._at(scratch), self._at(name))

    def put_step(self, step: int, files: dict[str, IO[bytes]]) -> None:
        self.remove_step(step)
        for name, content in files.items():
            if name != CHECKSUMS:
                self._upload(f"checkpoints/{step}/{name}", content)
                self.require_turn()
        self.put_file(f"checkpoints/{step}/{CHECKSUMS}", files[CHECKSUMS])

    def remove_step(self, step: int) -> None:
        self.require_turn()
        self.remove(f"checkpoints/{step}/{CHECKSUMS}")
        self.remove(f"checkpoints/{step}")

    def remove(self, name: str) -> None:
        self._fs.invalidate_cache()
        if self._fs.exists(self._at(name)):
            self._fs.rm(self._at(name), recursive=True)

    def begun_steps(self) -> list[int]:
        """Also those whose upload never ended."""
        return [int(name) for name in self._names("checkpoints") if name.isdecimal()]

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        self._connection = self._connection or fsspec.url_to_fs(with_secrets(self.url), skip_instance_cache=True)
        return self._connection[0]

    def _at(self, name: str) -> str:
        return f"{self._fs._strip_protocol(with_secrets(self.url)).rstrip('/')}/{name}"

    def _names(self, folder: str) -> list[str]:
        try:
            paths = [path.rstrip("/") for path in self._fs.ls(self._at(folder), detail=False)]
        except FileNotFoundError:
            return []
        # A folder that was made in S3's console is an empty object, which is listed as a member of itself.
        return [path.rpartition("/")[2] for path in paths if path + "/" != self._at("")]

    def _download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        fetch(lambda: self._fs.get_file(self._at(name), str(file)), f"{self.url}/{name}", _DOWNLOAD_PAUSES)

    def _upload(self, name: str, content: IO[bytes]) -> None:
        if self._protocol not in _BUCKETS:
            self._fs.makedirs(self._at(name).rpartition("/")[0], exist_ok=True)
        with self._fs.open(self._at(name), "wb") as target:
            while block := content.read(_BLOCK):
                target.write(block)
                self._on_progress()
