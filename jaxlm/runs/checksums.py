"""Each checkpoint lists the size and CRC-32 of its files. Orbax alone would restore a flipped bit without a word."""

import json
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from jaxlm.files import json_bytes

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
