"""Files that hold ids already: `.npy`, `.bin` and `.pt`.

A flat array is taken as it is. Each row of a matrix is a document: it loses its padding and gains an end token.

A `.bin` file is raw, of `data.bin_dtype`. The headers of llm.c and lit-llama state their own type, and so does
Megatron's `.idx` beside a local file. Ids of a wider type, and litdata's chunks, are refused. A `.pt` file holds a
tensor, a list of them, or a dict with `input_ids`. Nothing in it is run.
"""

import contextlib
import io
import logging
import mmap
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

import bridge
from jaxlm.data.readers import bin_files
from jaxlm.data.readers.columns import MASK, Columns, IdRow, named_column, say_once, warn_of_unused
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

_BLOCK_TOKENS = 2**18
_MAGIC = {"npy": b"\x93NUMPY", "pt": b"PK\x03\x04"}


def arrays(file: DataFile, tokenizer: Tokenizer, pad_id: int | None, bin_dtype: str) -> Iterator[np.ndarray]:
    """The file's ids, in runs that are ready to be put end to end."""
    pad_id = tokenizer.pad_id if pad_id is None else pad_id
    with file.open() as stream:
        format = file.format
        if format == "bin" and not file.as_first_release:  # np.save and torch.save write under any name
            format = next((name for name, magic in _MAGIC.items() if stream.peek(6).startswith(magic)), "bin")
        if format == "npy":
            blocks = _npy(stream, file)
        elif format == "bin":
            blocks = bin_files.blocks(stream, file, bin_dtype, tokenizer.dtype)
        else:
            blocks = _pt(stream, file)
        for block in blocks:
            if block.dtype.kind not in "iu" or block.ndim not in (1, 2):
                raise UserError(
                    f"{file.location} holds {block.dtype} in {block.ndim} axes. Ids are integers in 1 or 2."
                )
            ids = block if block.ndim == 1 else _strip_padding(block, pad_id, tokenizer.end_id)
            require_in_vocabulary(ids, tokenizer, file.location)
            _warn_of_filler(ids)
            yield ids


def read_row(row: IdRow, tokenizer: Tokenizer, pad_id: int | None, place: str) -> np.ndarray | None:
    """From a table's column of ids, as a row of a matrix. None if it is empty."""
    try:
        ids = _as_array(row.ids)
    except (ValueError, OverflowError):
        raise UserError(f"{place}: expected a flat list of ids, not {row.ids!r:.60}.") from None
    ids = ids if row.mask is None else _apply_mask(ids, row.mask, place)
    if not ids.size:
        return None
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise UserError(f"{place}: expected a flat list of ids, not {row.ids!r:.60}.")
    pad_id = tokenizer.pad_id if pad_id is None else pad_id
    ids = _strip_padding(ids[None], pad_id if row.mask is None else None, tokenizer.end_id)
    require_in_vocabulary(ids, tokenizer, place)
    _warn_of_filler(ids)
    return ids


def _warn_of_filler(ids: np.ndarray) -> None:
    if np.count_nonzero(ids[1:] == ids[:-1]) > max(len(ids) // 4, 16):
        say_once(
            logging.WARNING,
            "Some ids repeat over long stretches, as padding or a mask does, and are learnt. "
            "Name padding with --data.pad-id, and keep masks out of the data.",
        )


def _apply_mask(ids: np.ndarray, mask: object, place: str) -> np.ndarray:
    with contextlib.suppress(ValueError, OverflowError):
        kept = _as_array(mask)
        if kept.shape == ids.shape and kept.dtype.kind in "biuf" and (kept >= 0).all():
            return ids[kept > 0]
    raise UserError(f"{place}: its {MASK} must have a 0 or a 1 for each of its {ids.size} ids, not {mask!r:.60}.")


def _as_array(value: object) -> np.ndarray:
    """A cell of text has its numbers as `[1, 2]` or `1 2`."""
    return np.asarray(
        [int(x) for x in re.findall(r"[^\s,\[\]]+", value)]
        if isinstance(value, str)
        else []
        if value is None
        else value
    )


def require_tokenizer(tokenizer: Tokenizer | None, place: str) -> Tokenizer:
    if tokenizer is None:
        raise UserError(f"{place} holds ids. Name the tokenizer that made them with --data.tokenizer.")
    return tokenizer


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
    mask = None
    if isinstance(content, dict):
        names, name = list(map(str, content)), "input_ids" if "input_ids" in content else "tokens"
        warn_of_unused(Columns(names, (), [name]), name, None)
        mask = None if file.as_first_release else content.get(named_column(names, MASK))
        content = content.get(name)
    is_list = isinstance(content, list | tuple) and all(isinstance(row, np.ndarray) for row in content)
    if not is_list and not (isinstance(content, np.ndarray) and content.ndim):
        raise UserError(f"{file.location} must hold a tensor of ids, a list of them, or a dict with input_ids.")
    if mask is not None and (is_list or content.ndim > 1):
        return (row[None] for row in _mask_rows(content, mask, file.location))
    if is_list:
        return (row[None] for row in content)
    content = content if mask is None else _apply_mask(content, mask, file.location)
    return iter(np.array_split(content, min(content.size // _BLOCK_TOKENS, len(content)) or 1))


def _mask_rows(rows: Sequence[np.ndarray], masks: object, place: str) -> list[np.ndarray]:
    if not np.iterable(masks) or len(list(masks)) != len(rows):
        raise UserError(f"{place}: its {MASK} must have a row for each of its {len(rows)} rows of ids.")
    return [_apply_mask(row, mask, place) for row, mask in zip(rows, masks, strict=True)]
