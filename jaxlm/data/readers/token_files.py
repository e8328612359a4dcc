"""Reads data that is already tokenized: `.npy`, `.bin` and `.pt` files, and columns of ids.

Each row of a matrix is one document. Its padding is removed, and it ends with one end token. A flat array is used as it
is, except that a run of padding or of end tokens becomes a single end token. Rows whose labels leave some ids out of
the loss are refused as plain text, and need `--data.task tokenized`.

A `.bin` file holds raw ids of the type `data.bin_dtype`. That setting is not needed if the file has the header of llm.c
or lit-llama, or if it is local and has Megatron's `.idx` file beside it. A file whose ids are wider than the set type
is refused, and so are the chunks of litdata.

A `.pt` file holds a tensor, a list of tensors, or a dict with `input_ids`. No code in it is run.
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
from jaxlm.data.readers.columns import (
    ATTENTION_MASK,
    LABEL_NAMES,
    Columns,
    IdRow,
    find_named_column,
    normalize_name,
    warn_of_unused_columns,
)
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

_BLOCK_TOKENS = 2**18
_IGNORE_INDEX = -100
_NPY_MAGIC = b"\x93NUMPY"
_TORCH_MAGIC = b"PK\x03\x04"

_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the magic number with which the header begins
_LIT_LLAMA_HEADER = struct.Struct("<7sQBQ")  # LITPKDS, a version, a dtype code and a count. TinyLlama uses it too
_MEGATRON_HEADER = struct.Struct("<9sQB")  # MMIDIDX, a version and a dtype code
_DTYPES_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MIN_VALUES_TO_JUDGE_LAYOUT = 8
_MIN_IDS_TO_JUDGE_PADDING = 64
_ROWS_TO_JUDGE_PADDING = 100


def read_ids(file: DataFile, tokenizer: Tokenizer, pad_id: int | None, bin_dtype: str) -> Iterator[np.ndarray]:
    """Yields the ids of a `.npy`, `.bin` or `.pt` file as flat arrays, which are ready to be concatenated."""
    padding_check = UnknownPaddingCheck(file, pad_id)
    if pad_id is None:
        pad_id = tokenizer.pad_id
    with file.open() as stream:
        for block in _read_blocks(stream, file, bin_dtype, tokenizer.dtype):
            if block.dtype.kind not in "iu" or block.ndim not in (1, 2):
                raise UserError(
                    f"{file.location} holds {block.dtype} in {block.ndim} axes. Ids must be integers in 1 or 2 axes."
                )
            if block.ndim == 1:
                ids = _replace_padding_runs(block, pad_id, tokenizer.end_id)
                ids = _drop_repeated_end_tokens(ids, tokenizer.end_id, drop_leading=False)
            else:
                ids = _join_rows(block, pad_id, tokenizer.end_id)
            require_in_vocabulary(ids, tokenizer, file.location)
            padding_check.add(ids)
            if ids.size:
                yield ids
    padding_check.finish()


def read_row(row: IdRow, tokenizer: Tokenizer, pad_id: int | None, file: DataFile, place: str) -> np.ndarray | None:
    """Returns a table's row of ids as one document of running text, or None if the row is empty."""
    if pad_id is None:
        pad_id = tokenizer.pad_id
    try:
        ids, is_attended = _parse_row(row)
    except UserError as error:
        raise UserError(f"{place}: {error}.") from None
    try:
        _require_all_supervised(row, ids, is_text=is_attended & (ids != pad_id) & (ids != tokenizer.end_id))
    except UserError as error:
        file.refuse(f"{place}: {error}.")
    if not is_attended.any():
        return None
    if row.attention_mask is not None:  # the mask alone says what is padding
        pad_id = None
    ids = _join_rows(ids[is_attended][None], pad_id, tokenizer.end_id)
    require_in_vocabulary(ids, tokenizer, place)
    return ids


def read_example(row: IdRow, tokenizer: Tokenizer, pad_id: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns a table's row of ids without its padding, and a mask of the ids that count in the loss."""
    ids, is_kept = _parse_row(row)
    is_supervised = np.ones(len(ids), bool)
    for name, value in row.labels.items():
        is_supervised &= _parse_labels(name, value, ids)
    if row.attention_mask is None:
        if pad_id is None:
            pad_id = tokenizer.pad_id
        start = 0
        stop = 0
        text = np.flatnonzero((ids != pad_id) & (ids != tokenizer.end_id))
        if text.size:
            start = text[0]
            stop = text[-1] + 1
        if stop < len(ids) and ids[stop] == tokenizer.end_id:  # the first end token is real, and the rest is padding
            stop += 1
        is_kept[:start] = False
        is_kept[stop:] = False
    require_in_vocabulary(ids[is_kept], tokenizer, "it")
    return ids[is_kept].astype(np.int32), is_supervised[is_kept]


def is_flat_integers(array: np.ndarray) -> bool:
    return array.ndim == 1 and (array.size == 0 or array.dtype.kind in "iu")


def require_tokenizer(tokenizer: Tokenizer | None, place: str) -> Tokenizer:
    if tokenizer is None:
        raise UserError(f"{place} holds ids. Name the tokenizer that made them with --data.tokenizer.")
    return tokenizer


def require_in_vocabulary(ids: np.ndarray, tokenizer: Tokenizer, place: str) -> None:
    invalid = ids[(ids < 0) | (ids >= tokenizer.vocab_size)]
    if invalid.size:
        raise UserError(
            f"{place} holds the id {invalid[0]}, but the tokenizer has {tokenizer.vocab_size} tokens. "
            "Check --data.tokenizer, and --data.pad-id for a matrix or --data.bin-dtype for a .bin file."
        )


# Padding


class UnknownPaddingCheck:
    """Refuses a file whose first rows have long runs of one id, unless `data.pad_id` is set.

    Such runs are almost certainly padding with an id that the tokenizer does not know as its own.
    """

    def __init__(self, file: DataFile, pad_id: int | None) -> None:
        self._file = file
        self._is_done = pad_id is not None
        self._sample: list[np.ndarray] = []

    def add(self, ids: np.ndarray) -> None:
        if self._is_done:
            return
        self._sample.append(ids)
        if sum(map(len, self._sample)) >= _BLOCK_TOKENS or len(self._sample) == _ROWS_TO_JUDGE_PADDING:
            self.finish()

    def finish(self) -> None:
        """Judges the ids that have been added so far."""
        ids = np.concatenate([np.empty(0, np.int64), *self._sample])
        self._is_done = True
        self._sample = []
        equals_previous_two = (ids[2:] == ids[1:-1]) & (ids[2:] == ids[:-2])
        values, counts = np.unique(ids[2:][equals_previous_two], return_counts=True)
        if len(ids) >= _MIN_IDS_TO_JUDGE_PADDING and counts.max(initial=0) > len(ids) // 4:
            repeated = values[counts.argmax()]
            self._file.refuse(
                f"{self._file.location} has long runs of the id {repeated}, which is not the tokenizer's padding. "
                f"If it is padding, add --data.pad-id {repeated}. If it is text, add --data.pad-id=-1."
            )


def _join_rows(matrix: np.ndarray, pad_id: int | None, end_id: int) -> np.ndarray:
    """Concatenates the rows without the padding on either side, each followed by exactly one end token."""
    pieces = [np.empty(0, np.int64)]
    for row in matrix.astype(np.int64):
        real = np.flatnonzero(row != pad_id)
        if real.size:
            pieces.append(row[real[0] : real[-1] + 1])
            if row[real[-1]] != end_id:
                pieces.append(np.array([end_id]))
    return _drop_repeated_end_tokens(np.concatenate(pieces), end_id, drop_leading=True)


def _replace_padding_runs(ids: np.ndarray, pad_id: int | None, end_id: int) -> np.ndarray:
    """Turns two or more padding tokens in a row into end tokens. A single one may be an ordinary token, and stays."""
    if pad_id is None or pad_id == end_id:
        return ids
    is_padding = ids == pad_id
    is_in_run = is_padding & (np.roll(is_padding, 1) | np.roll(is_padding, -1))
    if not is_in_run.any():
        return ids
    return np.where(is_in_run, np.int64(end_id), ids)


def _drop_repeated_end_tokens(ids: np.ndarray, end_id: int, drop_leading: bool) -> np.ndarray:
    """Keeps the first of each run of end tokens. With `drop_leading`, a run at the very start is dropped entirely."""
    is_end = ids == end_id
    follows_end = np.insert(is_end, 0, drop_leading)[:-1]
    return ids[~(is_end & follows_end)]


# Masks and labels. An error here is a clause about one record, and the caller adds the file and the line.


def _parse_row(row: IdRow) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row's ids, and its attention mask as booleans."""
    ids = _parse_array(row.ids)
    if ids is None or not is_flat_integers(ids):
        raise UserError(f"expected a flat list of ids, not {row.ids!r:.60}")
    if row.attention_mask is None:
        return ids, np.ones(len(ids), bool)
    return ids, _parse_mask(ATTENTION_MASK, row.attention_mask, ids)


def _parse_mask(name: str, value: object, ids: np.ndarray) -> np.ndarray:
    mask = _parse_array(value)
    if mask is not None and mask.shape == ids.shape and mask.dtype.kind in "biuf" and (mask >= 0).all():
        return mask > 0
    raise UserError(f"its {name} must have a 0 or a 1 for each of its {ids.size} ids, not {value!r:.60}")


def _parse_labels(name: str, value: object, ids: np.ndarray) -> np.ndarray:
    """Returns which ids count in the loss, according to a column of `LABEL_NAMES`."""
    if name != "labels":
        return _parse_mask(name, value, ids)
    labels = _parse_array(value)
    if labels is not None and labels.shape == ids.shape:
        has_label = labels != _IGNORE_INDEX
        if np.array_equal(labels[has_label], ids[has_label]):
            return has_label
        has_label = has_label[:-1]
        if np.array_equal(labels[:-1][has_label], ids[1:][has_label]):  # the labels are already shifted by one
            return np.insert(has_label, 0, False)
    raise UserError(
        f"its labels must repeat its {ids.size} ids, with -100 for those to leave out, but they are {value!r:.60}"
    )


def _parse_array(value: object) -> np.ndarray | None:
    """Converts a cell to an array, or returns None if it is none. A string may be written as `[1, 2]` or as `1 2`."""
    if value is None:
        return np.asarray([])
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str):
            value = [int(number) for number in re.findall(r"[^\s,\[\]]+", value)]
        return np.asarray(value)
    return None


def _require_all_supervised(row: IdRow, ids: np.ndarray, is_text: np.ndarray) -> None:
    """Refuses labels that mask some of the text, since running text has no loss mask."""
    for name, value in row.labels.items():
        is_class_label = np.isscalar(value) and len(str(value).replace(",", " ").split()) < 2
        if is_class_label:
            continue
        is_masked = is_text & ~_parse_labels(name, value, ids)
        if is_masked[1:].any():  # the first id is never a target
            raise UserError(f"its {name} leave some ids out of the loss. Train on such rows with --data.task tokenized")


# File formats


def _read_blocks(stream: Any, file: DataFile, bin_dtype: str, default_dtype: str) -> Iterator[np.ndarray]:
    """Yields the file's arrays as they are stored, in blocks of whole rows."""
    # `np.save` and `torch.save` are also used to write files that are named `.bin`.
    start = stream.peek(len(_NPY_MAGIC)) if file.format == "bin" else b""
    if file.format == "npy" or start.startswith(_NPY_MAGIC):
        return _read_npy(stream, file)
    if file.format == "pt" or start.startswith(_TORCH_MAGIC):
        return _read_pt(stream, file)
    return _read_bin(stream, file, bin_dtype, default_dtype)


def _read_npy(stream: BinaryIO, file: DataFile) -> Iterator[np.ndarray]:
    try:
        major_version, _ = np.lib.format.read_magic(stream)
        if major_version == 1:
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
        if dtype.hasobject or not shape:
            raise ValueError("it holds Python objects or a single value")
        row_size = int(np.prod(shape[1:]))
        rows_per_block = max(_BLOCK_TOKENS // max(row_size, 1), 1)
        if is_fortran_order:  # it is stored column by column, so no row is complete before the end
            rows_per_block = shape[0]
        for first_row in range(0, shape[0], rows_per_block):
            row_count = min(rows_per_block, shape[0] - first_row)
            values = np.frombuffer(stream.read(row_count * row_size * dtype.itemsize), dtype)
            yield values.reshape((row_count, *shape[1:]), order="F" if is_fortran_order else "C")
    except ValueError as error:
        raise UserError(f"{file.location} is cut short, or is not a NumPy array of ids ({error}).") from error


def _read_bin(stream: BinaryIO, file: DataFile, bin_dtype: str, default_dtype: str) -> Iterator[np.ndarray]:
    """A dtype that the file states wins over `bin_dtype`, whose value `auto` stands for `default_dtype`."""
    data = stream.read(_LLM_C_HEADER_BYTES)
    header = _parse_bin_header(data, file)
    if header:
        dtype, header_size = header
        data = data[header_size:]
    else:
        dtype = bin_dtype
        if bin_dtype == "auto":
            dtype = default_dtype
            _refuse_unknown_header(data, file, dtype)
        data += stream.read(_BLOCK_TOKENS * 8)
        _refuse_wider_ids(data, file, dtype)

    id_size = np.dtype(dtype).itemsize
    data += stream.read(_BLOCK_TOKENS * id_size)
    while data:
        if len(data) % id_size:
            raise UserError(
                f"{file.location} does not hold a whole number of {np.dtype(dtype)}. Check --data.bin-dtype."
            )
        yield np.frombuffer(data, dtype)
        data = stream.read(_BLOCK_TOKENS * id_size)


def _parse_bin_header(start: bytes, file: DataFile) -> tuple[str, int] | None:
    """Returns the dtype of the ids and the size of the header, if the file or its Megatron index states them."""
    dtype = _LLM_C_DTYPES.get(int.from_bytes(start[:4], "little"))
    if dtype:
        stated_count = int.from_bytes(start[8:12], "little")
        count = ((file.size or 0) - _LLM_C_HEADER_BYTES) // np.dtype(dtype).itemsize
        if file.location.endswith(".bin") and 0 < count < stated_count:  # a compressed file's size tells nothing
            file.refuse(f"{file.location} is cut short: its header counts {stated_count:,} ids, but it has {count:,}.")
        return dtype, _LLM_C_HEADER_BYTES

    if start.startswith(b"LITPKDS") and len(start) >= _LIT_LLAMA_HEADER.size:
        _, _, code, _ = _LIT_LLAMA_HEADER.unpack_from(start)
        return _look_up_dtype(code, file.location), _LIT_LLAMA_HEADER.size

    index = Path(file.location).with_suffix(".idx")
    if not file.remote and index.is_file():
        with DataFile(str(index), "").open() as stream:
            header = stream.read(_MEGATRON_HEADER.size)
        if header.startswith(b"MMIDIDX") and len(header) == _MEGATRON_HEADER.size:
            _, _, code = _MEGATRON_HEADER.unpack(header)
            return _look_up_dtype(code, str(index)), 0
    return None


def _look_up_dtype(code: int, location: str) -> str:
    if code not in _DTYPES_BY_CODE:
        raise UserError(f"The header of {location} has the dtype code {code}, but ids must be of an integer type.")
    return _DTYPES_BY_CODE[code]


def _refuse_wider_ids(start: bytes, file: DataFile, dtype: str) -> None:
    """Refuses, for example, int64 ids that would be read as uint16. They show by their upper halves, which are zero."""
    for wider in ("int64", "uint32"):
        size = np.dtype(wider).itemsize
        if size <= np.dtype(dtype).itemsize:
            continue
        values = np.frombuffer(start[: len(start) // size * size], np.uint8).reshape(-1, size)
        if np.count_nonzero(values.any(axis=1)) < _MIN_VALUES_TO_JUDGE_LAYOUT:
            continue
        if not values[:, size // 2 :].any():
            file.refuse(
                f"{file.location} has zeros between its ids, so they are wider than {np.dtype(dtype)}. "
                f"Set --data.bin-dtype {wider}."
            )
        if not values[:, : size // 2].any():
            file.refuse(f"{file.location} seems to hold big-endian ids. Save them as a .npy file.")


def _refuse_unknown_header(start: bytes, file: DataFile, dtype: str) -> None:
    """Refuses a file whose first bytes look like a header, which would otherwise be trained on as ids."""
    words = np.frombuffer(start[: len(start) // 4 * 4], "<u4").tolist()
    if len(words) < _MIN_VALUES_TO_JUDGE_LAYOUT:
        return
    first, second = words[:2]

    # A chunk of litdata begins with a count of items, and then their rising offsets from the end of that header.
    offsets = words[1 : first + 2]
    if len(offsets) > 1 and offsets[0] == 4 * (first + 2) and all(a < b for a, b in itertools.pairwise(offsets)):
        file.refuse(f"{file.location} is a chunk of litdata, with a header of offsets. Save its ids as a .npy file.")

    # Forks of llm.c have another magic number, then a small version number, and mostly zeros.
    is_like_llm_c = len(start) == _LLM_C_HEADER_BYTES and first != 0 and 0 < second < 100 and not any(words[8:])
    count_size = 4 if second else 8
    starts_with_count = count_size + first * np.dtype(dtype).itemsize == file.size
    if is_like_llm_c or starts_with_count:
        file.refuse(
            f"{file.location} begins with a header of an unknown kind, whose first number is {first}. Save its ids "
            "as a .npy file. If that is no header after all, state the type of the ids with --data.bin-dtype."
        )


def _read_pt(stream: BinaryIO, file: DataFile) -> Iterator[np.ndarray]:
    content = _load_pt(stream, file)
    mask = None
    if isinstance(content, dict):
        names = [str(name) for name in content]
        column = "input_ids" if "input_ids" in content else "tokens"
        warn_of_unused_columns(Columns(names, (), [column]), column, None)
        mask = content.get(find_named_column(names, ATTENTION_MASK))
        _refuse_masked_labels(content, column, mask, file)
        content = content.get(column)

    is_list = isinstance(content, list | tuple) and all(isinstance(row, np.ndarray) for row in content)
    is_tensor = isinstance(content, np.ndarray) and content.ndim > 0
    if not is_list and not is_tensor:
        raise UserError(f"{file.location} must hold a tensor of ids, a list of them, or a dict with input_ids.")
    if mask is not None and (is_list or content.ndim > 1):
        return (row[None] for row in _apply_row_masks(content, mask, file.location))
    if is_list:
        return (row[None] for row in content)
    if mask is not None:
        content = _apply_mask(content, mask, file.location)
    block_count = max(min(content.size // _BLOCK_TOKENS, len(content)), 1)
    return iter(np.array_split(content, block_count))


def _load_pt(stream: BinaryIO, file: DataFile) -> Any:
    """Returns what `torch.load` would, with NumPy arrays in place of tensors."""
    is_on_disk = isinstance(getattr(stream, "raw", None), io.FileIO)
    try:
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if is_on_disk else stream.read()
        content = bridge.read_torch(data)
    except (bridge.BridgeError, ValueError) as error:
        raise UserError(f"{file.location}: {error}") from error
    if isinstance(content, bridge.StandIn) and isinstance(content.state, dict):  # such as a tokenizer's BatchEncoding
        content = content.state.get("data", content)
    if isinstance(content, bridge.StandIn):
        raise UserError(f"{file.location} holds a {content.name}. Save plain tensors, alone or in a list or a dict.")
    return content


def _refuse_masked_labels(content: dict, column: str, attention_masks: Any, file: DataFile) -> None:
    """Refuses the dict of a `.pt` file if its labels leave out more than the padding."""
    for name, rows in content.items():
        if normalize_name(str(name)) not in LABEL_NAMES or not np.iterable(rows):
            continue
        masked_value = _IGNORE_INDEX if normalize_name(name) == "labels" else 0
        for index, labels in enumerate(map(np.atleast_1d, rows)):
            is_masked = labels == masked_value
            if attention_masks is not None and np.shape(attention_masks[index]) == labels.shape:
                is_masked &= np.asarray(attention_masks[index]) > 0
            # The first id is never a target, and a masked run at the end of a row is only padding.
            if is_masked[1:].any() and not is_masked[is_masked.argmax() :].all():
                file.refuse(
                    f"{file.location}: its {name} leave some of its {column} out of the loss. Save the rows as Parquet "
                    "or JSON Lines, and train on them with --data.task tokenized."
                )


def _apply_row_masks(rows: Sequence[np.ndarray], masks: object, location: str) -> list[np.ndarray]:
    if not np.iterable(masks) or len(list(masks)) != len(rows):
        raise UserError(f"{location}: its {ATTENTION_MASK} must have a row for each of its {len(rows)} rows of ids.")
    return [_apply_mask(row, mask, location) for row, mask in zip(rows, masks, strict=True)]


def _apply_mask(ids: np.ndarray, mask: object, location: str) -> np.ndarray:
    try:
        return ids[_parse_mask(ATTENTION_MASK, mask, ids)]
    except UserError as error:
        raise UserError(f"{location}: {error}.") from None
