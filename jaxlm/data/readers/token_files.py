"""Files that hold ids already: `.npy`, `.bin` and `.pt`.

A flat array is taken as it is. Each row of a matrix is a document: it loses its padding and gains an end token.
"""

import io
import mmap
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

import bridge
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

_BLOCK_TOKENS = 2**18
# llm.c's shards begin with 1,024 bytes, of which the first four are one of these.
_LLM_C_HEADERS = {20240520: "<u2", 20240801: "<u4"}


def arrays(file: DataFile, tokenizer: Tokenizer, pad_id: int | None, bin_dtype: str) -> Iterator[np.ndarray]:
    """The file's ids, in runs that are ready to be put end to end."""
    pad_id = tokenizer.pad_id if pad_id is None else pad_id
    with file.open() as stream:
        if file.format == "npy":
            blocks = _npy(stream, file)
        elif file.format == "bin":
            blocks = _bin(stream, file, bin_dtype if bin_dtype != "auto" else tokenizer.dtype)
        else:
            blocks = _pt(stream, file)
        for block in blocks:
            if block.dtype.kind not in "iu" or block.ndim not in (1, 2):
                raise UserError(
                    f"{file.location} holds {block.dtype} in {block.ndim} axes. Ids are integers in 1 or 2."
                )
            ids = block if block.ndim == 1 else _strip_padding(block, pad_id, tokenizer.end_id)
            require_in_vocabulary(ids, tokenizer, file.location)
            yield ids


def require_in_vocabulary(ids: np.ndarray, tokenizer: Tokenizer, place: str) -> None:
    wrong = ids[(ids < 0) | (ids >= tokenizer.vocab_size)]
    if wrong.size:
        raise UserError(
            f"{place} holds the id {wrong[0]}, but the tokenizer has {tokenizer.vocab_size} tokens. "
            "Check --data.tokenizer, and --data.pad-id for a matrix or --data.bin-dtype for a .bin file."
        )


def _strip_padding(matrix: np.ndarray, pad_id: int | None, end_id: int) -> np.ndarray:
    rows = [np.empty(0, np.int64)]
    for row in matrix.astype(np.int64):
        real = np.flatnonzero(row != pad_id)
        if real.size:
            rows.append(row[real[0] : real[-1] + 1])
            if rows[-1][-1] != end_id:
                rows.append(np.array([end_id]))
    return np.concatenate(rows)


def _npy(stream: BinaryIO, file: DataFile) -> Iterator[np.ndarray]:
    try:
        major, _ = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
        if dtype.hasobject or not shape:
            raise ValueError("it holds Python objects or a single value")
        rows = shape[0] if by_columns else max(_BLOCK_TOKENS // max(int(np.prod(shape[1:])), 1), 1)
        for start in range(0, shape[0], rows):
            part = (min(rows, shape[0] - start), *shape[1:])
            data = stream.read(int(np.prod(part)) * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape(part, order="F" if by_columns else "C")
    except ValueError as error:
        raise UserError(f"{file.location} is cut short, or is not a NumPy array of ids ({error}).") from error


def _bin(stream: BinaryIO, file: DataFile, dtype: str) -> Iterator[np.ndarray]:
    data = stream.read(1024)
    if header := _LLM_C_HEADERS.get(int.from_bytes(data[:4], "little")):
        dtype, data = header, b""
    size = np.dtype(dtype).itemsize
    while data := data + stream.read(_BLOCK_TOKENS * size):
        if len(data) % size:
            raise UserError(
                f"{file.location} does not hold a whole number of {np.dtype(dtype)}. Check --data.bin-dtype."
            )
        ids, data = np.frombuffer(data, dtype), b""
        if size == 2 and len(ids) >= 64 and ids[::2].any() and not ids[1::2].any():
            raise UserError(f"Every second id in {file.location} is 0, as in 32-bit ids. Set --data.bin-dtype uint32.")
        yield ids


def _pt(stream: BinaryIO, file: DataFile) -> Iterator[np.ndarray]:
    on_disk = isinstance(getattr(stream, "raw", None), io.FileIO)
    try:
        content = bridge.read_torch(
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if on_disk else stream.read()
        )
    except (bridge.BridgeError, ValueError) as error:
        raise UserError(f"{file.location}: {error}") from error
    if isinstance(content, bridge.StandIn):  # such as a tokenizer's BatchEncoding
        content = content.state.get("data", content) if isinstance(content.state, dict) else content
    if isinstance(content, bridge.StandIn):
        raise UserError(f"{file.location} holds a {content.name}. Save plain tensors, alone or in a list or a dict.")
    if isinstance(content, dict):
        content = content.get("input_ids", content.get("tokens"))
    if isinstance(content, list | tuple) and all(isinstance(row, np.ndarray) for row in content):
        return (row[None] for row in content)
    if not isinstance(content, np.ndarray) or not content.ndim:
        raise UserError(f"{file.location} must hold a tensor of ids, a list of them, or a dict with input_ids.")
    return iter(np.array_split(content, min(content.size // _BLOCK_TOKENS, len(content)) or 1))
