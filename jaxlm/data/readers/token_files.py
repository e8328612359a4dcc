"""Files that hold ids already: `.npy`, `.bin` and `.pt`.

Each row of a matrix is a document: it loses its padding and ends with one end token. A flat array is taken as it is,
but for runs of padding or of end tokens. Rows whose labels mask some ids are refused here, and are for the task
`tokenized`.

A `.bin` file is raw, of `data.bin_dtype`. The headers of llm.c and lit-llama state their own type, and so does
Megatron's `.idx` beside a local file. Ids of a wider type, and litdata's chunks, are refused. A `.pt` file holds a
tensor, a list of them, or a dict with `input_ids`. Nothing in it is run.

The ids in a `.bin` file, which is raw or has one of several tools' headers.
"""

import contextlib
import io
import itertools
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import bridge
from jaxlm.data.readers.columns import LABELS, MASK, Columns, IdRow, named_column, plain, warn_of_unused
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

_BLOCK_TOKENS = 2**18
_START_BYTES = 1024
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first number in its header of 1,024 bytes
_PACKED = struct.Struct("<7sQBQ")  # lit-llama and TinyLlama: LITPKDS, a version, the type's code and a count
_MEGATRON = struct.Struct("<9sQB")  # its .idx: MMIDIDX, a version and the type's code
_TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_ENOUGH_TO_TELL = 8


def _bin_blocks(stream: BinaryIO, file: DataFile, asked: str, usual: str) -> Iterator[np.ndarray]:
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


_IGNORED_LABEL = -100
_ENOUGH_TO_JUDGE = 64  # ids
_MAGIC = {"npy": b"\x93NUMPY", "pt": b"PK\x03\x04"}


def arrays(file: DataFile, tokenizer: Tokenizer, pad_id: int | None, bin_dtype: str) -> Iterator[np.ndarray]:
    """The file's ids, in runs that are ready to be put end to end."""
    check = FillerCheck(file, pad_id)
    pad_id = tokenizer.pad_id if pad_id is None else pad_id
    with file.open() as stream:
        format = file.format
        if format == "bin" and not file.as_first_release:  # np.save and torch.save write under any name
            format = next((name for name, magic in _MAGIC.items() if stream.peek(6).startswith(magic)), "bin")
        if format == "npy":
            blocks = _npy(stream, file)
        elif format == "bin":
            blocks = _bin_blocks(stream, file, bin_dtype, tokenizer.dtype)
        else:
            blocks = _pt(stream, file)
        for block in blocks:
            if block.dtype.kind not in "iu" or block.ndim not in (1, 2):
                raise UserError(
                    f"{file.location} holds {block.dtype} in {block.ndim} axes. Ids are integers in 1 or 2."
                )
            ids = block if block.ndim == 1 else _strip_padding(block, pad_id, tokenizer.end_id)
            if file.rules >= 3:
                ids = _drop_runs(ids, pad_id, tokenizer.end_id, is_flat=block.ndim == 1)
            require_in_vocabulary(ids, tokenizer, file.location)
            check.add(ids)
            if ids.size:
                yield ids
    check.finish()


def read_row(row: IdRow, tokenizer: Tokenizer, pad_id: int | None, file: DataFile, place: str) -> np.ndarray | None:
    """From a table's column of ids, as a row of a matrix. None if it is empty."""
    pad_id = tokenizer.pad_id if pad_id is None else pad_id
    try:
        ids, is_real = _read_ids(row)
        if file.rules >= 3:
            _require_all_learnt(row, ids, is_real & (ids != pad_id) & (ids != tokenizer.end_id))
    except UserError as error:
        raise UserError(f"{place}: {error}.") from None
    if not is_real.any():
        return None
    ids = _strip_padding(ids[is_real][None], pad_id if row.mask is None else None, tokenizer.end_id)
    if file.rules >= 3:
        ids = _drop_runs(ids, None, tokenizer.end_id, is_flat=False)
    require_in_vocabulary(ids, tokenizer, place)
    return ids


def read_example(row: IdRow, tokenizer: Tokenizer, pad_id: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Its ids without their padding, and which of them are to be learnt."""
    ids, is_real = _read_ids(row)
    is_learnt = np.ones(len(ids), bool)
    for name, value in row.labels.items():
        is_learnt &= _read_labels(name, value, ids)
    if row.mask is None:
        pad_id = tokenizer.pad_id if pad_id is None else pad_id
        text = np.flatnonzero((ids != pad_id) & (ids != tokenizer.end_id))
        start, stop = (text[0], text[-1] + 1) if text.size else (0, 0)
        stop += tokenizer.end_id in ids[stop : stop + 1]
        is_real[:start] = is_real[stop:] = False
    require_in_vocabulary(ids[is_real], tokenizer, "it")
    return ids[is_real].astype(np.int32), is_learnt[is_real]


class FillerCheck:
    """Refuses a file that begins with long runs of one id. That is padding, but nothing says so."""

    def __init__(self, file: DataFile, pad_id: int | None) -> None:
        self._file, self._is_done = file, pad_id is not None or file.rules < 3
        self._ids: list[np.ndarray] = []

    def add(self, ids: np.ndarray) -> None:
        if not self._is_done:
            self._ids.append(ids)
            if sum(map(len, self._ids)) >= _BLOCK_TOKENS or len(self._ids) == 100:
                self.finish()

    def finish(self) -> None:
        ids = np.concatenate([np.empty(0, np.int64), *self._ids])
        self._is_done, self._ids = True, []
        values, counts = np.unique(ids[2:][(ids[2:] == ids[1:-1]) & (ids[2:] == ids[:-2])], return_counts=True)
        if len(ids) >= _ENOUGH_TO_JUDGE and counts.max(initial=0) > len(ids) // 4:
            filler = values[counts.argmax()]
            raise UserError(
                f"{self._file.location} has long runs of the id {filler}, which is not the tokenizer's padding. "
                f"If it is padding, add --data.pad-id {filler}. If it is text, add --data.pad-id=-1."
            )


def _read_ids(row: IdRow) -> tuple[np.ndarray, np.ndarray]:
    """With which of them the attention mask keeps."""
    try:
        ids = _as_array(row.ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError
    except (ValueError, OverflowError):
        raise UserError(f"expected a flat list of ids, not {row.ids!r:.60}") from None
    return ids, np.ones(len(ids), bool) if row.mask is None else _read_mask(MASK, row.mask, ids)


def _read_mask(name: str, mask: object, ids: np.ndarray) -> np.ndarray:
    with contextlib.suppress(ValueError, OverflowError):
        kept = _as_array(mask)
        if kept.shape == ids.shape and kept.dtype.kind in "biuf" and (kept >= 0).all():
            return kept > 0
    raise UserError(f"its {name} must have a 0 or a 1 for each of its {ids.size} ids, not {mask!r:.60}")


def _read_labels(name: str, value: object, ids: np.ndarray) -> np.ndarray:
    """Which of the ids they ask to be learnt."""
    if name != "labels":
        return _read_mask(name, value, ids)
    with contextlib.suppress(ValueError, OverflowError):
        labels = _as_array(value)
        if labels.shape == ids.shape:
            is_given = labels != _IGNORED_LABEL
            if np.array_equal(labels[is_given], ids[is_given]):
                return is_given
            if np.array_equal(labels[:-1][is_given[:-1]], ids[1:][is_given[:-1]]):  # they are shifted already
                return np.insert(is_given[:-1], 0, False)
    raise UserError(
        f"its labels must repeat its {ids.size} ids, with -100 for those not to learn, and are {value!r:.60}"
    )


def _require_all_learnt(row: IdRow, ids: np.ndarray, is_text: np.ndarray) -> None:
    """Running text has no mask. The first id of a row is nobody's target, and one label for a row is its class."""
    for name, value in row.labels.items():
        is_a_class = np.isscalar(value) and len(str(value).replace(",", " ").split()) < 2
        if not is_a_class and (is_text & ~_read_labels(name, value, ids))[1:].any():
            raise UserError(f"its {name} leave some ids out of the loss. Train on such rows with --data.task tokenized")


def _drop_runs(ids: np.ndarray, pad_id: int | None, end_id: int, is_flat: bool) -> np.ndarray:
    """A run of end tokens is padding, and one of them stays. A row never begins with one."""
    if is_flat and pad_id is not None and pad_id != end_id:
        is_pad = ids == pad_id
        in_a_run = is_pad & (np.roll(is_pad, 1) | np.roll(is_pad, -1))
        ids = np.where(in_a_run, np.int64(end_id), ids) if in_a_run.any() else ids
    is_end = ids == end_id
    return ids[~(is_end & np.insert(is_end[:-1], 0, not is_flat)[: len(ids)])]


def _apply_mask(ids: np.ndarray, mask: object, place: str) -> np.ndarray:
    try:
        return ids[_read_mask(MASK, mask, ids)]
    except UserError as error:
        raise UserError(f"{place}: {error}.") from None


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
        if file.rules >= 3:
            _require_no_labels(content, name, mask, file.location)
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


def _require_no_labels(content: dict, column: str, masks: Any, place: str) -> None:
    for name in (name for name in content if plain(str(name)) in LABELS and np.iterable(content[name])):
        for index, labels in enumerate(map(np.atleast_1d, content[name])):
            is_masked = labels == (_IGNORED_LABEL if plain(name) == "labels" else 0)
            if masks is not None and np.shape(masks[index]) == labels.shape:
                is_masked &= np.asarray(masks[index]) > 0
            if is_masked[1:].any() and not is_masked[is_masked.argmax() :].all():  # at the end, it is only padding
                raise UserError(
                    f"{place}: its {name} leave some of its {column} out of the loss. Save the rows as Parquet or "
                    "JSON Lines, and train on them with --data.task tokenized."
                )


def _mask_rows(rows: Sequence[np.ndarray], masks: object, place: str) -> list[np.ndarray]:
    if not np.iterable(masks) or len(list(masks)) != len(rows):
        raise UserError(f"{place}: its {MASK} must have a row for each of its {len(rows)} rows of ids.")
    return [_apply_mask(row, mask, place) for row, mask in zip(rows, masks, strict=True)]
