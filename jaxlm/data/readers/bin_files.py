"""The ids in a `.bin` file, which is raw or has one of several tools' headers."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

_BLOCK_TOKENS = 2**18
_START_BYTES = 1024
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first number in its header of 1,024 bytes
_PACKED = struct.Struct("<7sQBQ")  # lit-llama and TinyLlama: LITPKDS, a version, the type's code and a count
_MEGATRON = struct.Struct("<9sQB")  # its .idx: MMIDIDX, a version and the type's code
_TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_ENOUGH_TO_TELL = 8


def blocks(stream: BinaryIO, file: DataFile, asked: str, usual: str) -> Iterator[np.ndarray]:
    """`asked` is `data.bin_dtype`, and `usual` what `auto` means. Either holds unless the file states its own."""
    data, dtype = stream.read(_START_BYTES), usual if asked == "auto" else asked
    if stated := _LLM_C_TYPES.get(int.from_bytes(data[:4], "little")):
        _require_count(file, int.from_bytes(data[8:12], "little"), stated)
        dtype, data = stated, b""
    elif not file.as_first_release:
        layout = _read_layout(data, file)
        if layout is None:
            if asked == "auto":
                _refuse_other_headers(data, file, dtype)
            data += stream.read(_BLOCK_TOKENS * 8)
            _refuse_wider_ids(data, file, dtype)
        dtype, header = layout or (dtype, 0)
        data = data[header:]
    size = np.dtype(dtype).itemsize
    while data := data + stream.read(_BLOCK_TOKENS * size):
        if len(data) % size:
            raise UserError(
                f"{file.location} does not hold a whole number of {np.dtype(dtype)}. Check --data.bin-dtype."
            )
        yield np.frombuffer(data, dtype)
        data = b""


def _require_count(file: DataFile, count: int, dtype: str) -> None:
    held = ((file.size or 0) - _START_BYTES) // np.dtype(dtype).itemsize
    if file.location.endswith(".bin") and 0 < held < count and not file.as_first_release:
        raise UserError(f"{file.location} is cut short: its header counts {count:,} ids, and it has {held:,}.")


def _read_layout(start: bytes, file: DataFile) -> tuple[str, int] | None:
    """The type of the ids and the length of the header, if the file or its index states them."""
    if start.startswith(b"LITPKDS") and len(start) >= _PACKED.size:
        return _look_up_type(_PACKED.unpack_from(start)[2], file.location), _PACKED.size
    index = Path(file.location).with_suffix(".idx")
    if not file.remote and index.is_file():
        with DataFile(str(index), "").open() as stream:
            header = stream.read(_MEGATRON.size)
        if header.startswith(b"MMIDIDX") and len(header) == _MEGATRON.size:
            return _look_up_type(_MEGATRON.unpack(header)[2], str(index)), 0
    return None


def _refuse_wider_ids(start: bytes, file: DataFile, dtype: str) -> None:
    for wider in ("int64", "uint32"):
        size, unit = np.dtype(wider).itemsize, np.dtype(dtype).itemsize
        words = np.frombuffer(start[: len(start) // size * size], np.uint8).reshape(-1, size)
        if size <= unit or np.count_nonzero(words.any(1)) < _ENOUGH_TO_TELL:
            continue
        if not words[:, size // 2 :].any():
            raise UserError(
                f"{file.location} has zeros between its ids, so they are wider than {np.dtype(dtype)}. "
                f"Set --data.bin-dtype {wider}."
            )
        if not words[:, : size // 2].any():
            raise UserError(f"{file.location} seems to hold big-endian ids. Save them as a .npy file.")


def _refuse_other_headers(start: bytes, file: DataFile, dtype: str) -> None:
    words = np.frombuffer(start[: len(start) // 4 * 4], "<u4").tolist()
    if len(words) < _ENOUGH_TO_TELL:
        return
    offsets = words[1 : words[0] + 2]
    if len(offsets) > 1 and offsets[0] == 4 * (words[0] + 2) and all(a < b for a, b in itertools.pairwise(offsets)):
        raise UserError(
            f"{file.location} is a chunk of litdata, with a header of offsets. Save its ids as a .npy file."
        )
    is_like_llm_c = len(start) == _START_BYTES and words[0] and 0 < words[1] < 100 and not any(words[8:])
    is_a_count = words[0] * np.dtype(dtype).itemsize + (4 if words[1] else 8) == file.size
    if is_like_llm_c or is_a_count:
        raise UserError(
            f"{file.location} begins with a header of an unknown kind, whose first number is {words[0]}. Save its ids "
            "as a .npy file or, if that number is ids after all, state their type with --data.bin-dtype."
        )


def _look_up_type(code: int, place: str) -> str:
    if code not in _TYPE_CODES:
        raise UserError(f"The header of {place} gives the type {code}, which is none of the integers.")
    return _TYPE_CODES[code]
