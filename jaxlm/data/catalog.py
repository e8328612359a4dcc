"""The chunks that a run has come by. A checkpoint keeps the list, so a resume finds its place without the cache."""

import json
import threading
from pathlib import Path

from jaxlm.data.chunk_files import Chunk
from jaxlm.data.chunks import Cursor


class Catalog:
    """For each part, by its folder's name: its first chunks, whether those are all, and their held-out tokens."""

    def __init__(self, stored: bytes = b"{}") -> None:
        self._parts = json.loads(stored)
        self._lock = threading.Lock()

    def chunks(self, folder: Path) -> list[Chunk]:
        rows = self._parts.get(folder.name, {"chunks": []})["chunks"][:]
        return [
            Chunk(folder, n, tokens, checksum, end and Cursor(*end)) for n, (tokens, checksum, end) in enumerate(rows)
        ]

    def is_complete(self, folder: Path) -> bool:
        return self._parts.get(folder.name, {}).get("complete", False)

    def add(self, chunk: Chunk) -> None:
        with self._lock:
            rows = self._parts.setdefault(chunk.folder.name, {"chunks": []})["chunks"]
            if chunk.number == len(rows):
                rows.append((chunk.tokens, chunk.checksum, chunk.end))

    def close(self, folder: Path, count: int) -> bool:
        """Notes that the part has this many chunks, and returns whether all of them are listed."""
        with self._lock:
            part = self._parts.setdefault(folder.name, {"chunks": []})
            part["complete"] = len(part["chunks"]) == count
            return part["complete"]

    def count_held_out(self, chunk: Chunk, holdout: str) -> int | None:
        """The chunk's tokens that belong to the holdout with this fingerprint, if those have been counted."""
        return self._parts.get(chunk.folder.name, {}).get(holdout, {}).get(str(chunk.number))

    def note_held_out(self, chunk: Chunk, holdout: str, count: int) -> None:
        with self._lock:
            part = self._parts.setdefault(chunk.folder.name, {"chunks": []})
            part.setdefault(holdout, {})[str(chunk.number)] = count

    def to_bytes(self) -> bytes:
        with self._lock:
            return json.dumps(self._parts, separators=(",", ":")).encode()
