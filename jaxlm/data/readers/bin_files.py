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


def blocks(stream: BinaryIO, file: DataFile, dtype: str) -> Iterator[np.ndarray]:
    """`dtype` holds unless the file states its own."""
    data = stream.read(_START_BYTES)
    if stated := _LLM_C_TYPES.get(int.from_bytes(data[:4], "little")):
        dtype, data = stated, b""
    elif not file.as_first_release:
        dtype, header = _read_layout(data, file, dtype)
        data = data[header:]
    size = np.dtype(dtype).itemsize
    while data := data + stream.read(_BLOCK_TOKENS * size):
        if len(data) % size:
            raise UserError(
                f"{file.location} does not hold a whole number of {np.dtype(dtype)}. Check --data.bin-dtype."
            )
        yield np.frombuffer(data, dtype)
        data = b""


def _read_layout(start: bytes, file: DataFile, dtype: str) -> tuple[str, int]:
    """The type of the ids, and the length of the header."""
    if start.startswith(b"LITPKDS") and len(start) >= _PACKED.size:
        return _look_up_type(_PACKED.unpack_from(start)[2], file.location), _PACKED.size
    index = Path(file.location).with_suffix(".idx")
    if not file.remote and index.is_file():
        with DataFile(str(index), "").open() as stream:
            header = stream.read(_MEGATRON.size)
        if header.startswith(b"MMIDIDX") and len(header) == _MEGATRON.size:
            return _look_up_type(_MEGATRON.unpack(header)[2], str(index)), 0
    _refuse_other_headers(start, file)
    for wider in ("int64", "uint32"):
        size, unit = np.dtype(wider).itemsize, np.dtype(dtype).itemsize
        words = np.frombuffer(start[: len(start) // size * size], np.uint8).reshape(-1, size)
        if size > unit and len(words) >= _ENOUGH_TO_TELL and words.any() and not words[:, size // 2 :].any():
            raise UserError(
                f"{file.location} has zeros between its ids, so they are wider than {np.dtype(dtype)}. "
                f"Set --data.bin-dtype {wider}."
            )
    return dtype, 0


def _refuse_other_headers(start: bytes, file: DataFile) -> None:
    words = np.frombuffer(start[: len(start) // 4 * 4], "<u4").tolist()
    offsets = words[1 : words[0] + 2] if words else []
    if len(offsets) > 1 and offsets[0] == 4 * (words[0] + 2) and all(a < b for a, b in itertools.pairwise(offsets)):
        raise UserError(
            f"{file.location} is a chunk of litdata, with a header of offsets. Save its ids as a .npy file."
        )
    if len(start) == _START_BYTES and words[0] >= 2**24 and not any(words[8:]):
        raise UserError(
            f"{file.location} begins with a header of an unknown kind, whose first number is {words[0]}. "
            "Save its ids as a .npy file."
        )


def _look_up_type(code: int, place: str) -> str:
    if code not in _TYPE_CODES:
        raise UserError(f"The header of {place} gives the type {code}, which is none of the integers.")
    return _TYPE_CODES[code]
