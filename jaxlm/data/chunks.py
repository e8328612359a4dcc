"""Cuts documents into chunks of about 4M characters, and tokenizes them.

Where a chunk ends depends only on the text, so any process can tokenize any chunk and all get the same result.

A long document is tokenized in pieces of 16,384 to 32,768 characters. Each cut is made at a space between two words,
which leaves the ids unchanged. If such a long passage has no space, no text is lost, but a token may be split in two.
"""

import array
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.readers.documents import Document, Reading
from jaxlm.data.readers.text import EndTokens
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

# These four decide where chunks end, so a change would move the data under every stored run.
CHUNK_CHARACTERS = 2**22
PIECE_CHARACTERS = 2**14
_CHARACTERS_PER_ID = 4
_OVERHEAD_PER_PIECE = 32  # in characters. It limits the number of very short documents in a chunk

# The places to cut, best first. No common pre-tokenizer merges across a single space between two words.
_CUT_PATTERNS = (re.compile(r"(?<=[^\W_]) (?=[^\W_])"), re.compile(r"(?<=\S)[ \n](?=\S)"), re.compile(r"(?<=\S)\s"))
_DUMMY_WORD = "a"

_get_end_tokens = functools.lru_cache(maxsize=1)(EndTokens)


class Piece(NamedTuple):
    """A document, or a part of a long one. Pieces let one long document use all cores and little memory."""

    text: str
    is_first: bool
    is_last: bool


class Cursor(NamedTuple):
    """A place in a list of files: after this many pieces of this document of this file."""

    file: int = 0
    document: int = 0
    pieces: int = 0


def pieces(documents: Iterable[Document]) -> Iterator[Piece | np.ndarray]:
    """Cuts texts into pieces. An array of ids is passed on whole."""
    for document in documents:
        if isinstance(document, np.ndarray):
            yield document
            continue
        text = ""
        is_first = True
        for block in document:
            text += block
            start = 0
            while len(text) - start > 2 * PIECE_CHARACTERS:
                cut = _find_cut(text, start + PIECE_CHARACTERS, start + 2 * PIECE_CHARACTERS)
                yield Piece(text[start:cut], is_first, is_last=False)
                start = cut
                is_first = False
            text = text[start:]
        if text:
            yield Piece(text, is_first, is_last=True)


def chunks(
    readings: Sequence[Reading], tokenizer: Tokenizer, start: Cursor, stop: Cursor | None = None
) -> Iterator[tuple[list[Piece | np.ndarray], Cursor]]:
    """Yields the chunks that follow `start`, each with the cursor at its end.

    `stop` says how far the caller will read, so that the rest of a Parquet file need not be downloaded.
    """
    chunk: list[Piece | np.ndarray] = []
    size = 0
    end = start
    for file in range(start.file, len(readings)):
        first = start.document if file == start.file else 0
        last = stop.document if stop and file == stop.file else None
        for document, count, piece in _read_pieces(readings[file], tokenizer, first, last):
            if (file, document, count) <= start:
                continue
            chunk.append(piece)
            size += _OVERHEAD_PER_PIECE
            size += len(piece.text) if isinstance(piece, Piece) else _CHARACTERS_PER_ID * len(piece)
            end = Cursor(file, document, count)
            if size >= CHUNK_CHARACTERS:
                yield chunk, end
                chunk = []
                size = 0
    if chunk:
        yield chunk, end


def tokenize(chunk: list[Piece | np.ndarray], tokenizer: Tokenizer, dtype: np.dtype | None = None) -> np.ndarray:
    arrays: list[Any] = []
    for is_text, group in itertools.groupby(chunk, key=lambda piece: isinstance(piece, Piece)):
        members: list[Any] = list(group)
        if is_text:
            arrays.append(_encode(members, tokenizer))
        else:
            arrays.extend(members)
    return np.concatenate(arrays, dtype=dtype or tokenizer.dtype, casting="unsafe")


def _find_cut(text: str, earliest: int, latest: int) -> int:
    for pattern in _CUT_PATTERNS:
        match = pattern.search(text, earliest, latest)
        if match:
            return match.start()
    return latest


def _read_pieces(
    reading: Reading, tokenizer: Tokenizer, first: int, last: int | None
) -> Iterator[tuple[int, int, Piece | np.ndarray]]:
    """Yields a document's number, a piece's number within it, and the piece with its spelled-out end tokens marked."""
    is_templated = False
    try:
        for number, document in reading.numbered_documents(tokenizer, first, last):
            for count, piece in enumerate(pieces([document]), start=1):
                if isinstance(piece, Piece):
                    end_tokens = _get_end_tokens(tokenizer)
                    if piece.is_first:
                        is_templated = end_tokens.is_templated(piece.text)
                    piece = piece._replace(text=end_tokens.mark(*piece, is_templated))
                    if piece.is_first and piece.is_last and not piece.text:  # it was only an end token
                        continue
                yield number, count, piece
    except UserError as error:
        section = reading.file.section
        if section and section.boundaries and section.start:
            raise UserError(
                f"{error} Lines are counted from the first that begins after byte {section.start:,}."
            ) from error
        raise


def _encode(chunk: list[Piece], tokenizer: Tokenizer) -> np.ndarray:
    """Each document gets the start tokens that the tokenizer gives a prompt, and the end token."""
    # Many tokenizers treat the start of a text specially. So a piece that continues a document is encoded after a
    # dummy word, whose ids are then dropped.
    needs_dummy = [not piece.is_first and piece.text[:1].isspace() for piece in chunk]
    texts = [
        _DUMMY_WORD + piece.text if needed else piece.text for piece, needed in zip(chunk, needs_dummy, strict=True)
    ]
    encoded = tokenizer.encode_lazily([_DUMMY_WORD, *texts])
    dummy_ids = next(encoded)
    joined = array.array("I")  # takes in a list three times as fast as NumPy does
    for piece, has_dummy, ids in zip(chunk, needs_dummy, encoded, strict=True):
        if has_dummy:
            if ids[: len(dummy_ids)] == dummy_ids:
                del ids[: len(dummy_ids)]
            else:  # this tokenizer merges across spaces
                ids[:] = tokenizer.encode_plain([piece.text])[0]
        if piece.is_first:
            ids[:0] = tokenizer.opening
        if piece.is_last:
            ids.append(tokenizer.end_id)
        joined.fromlist(ids)
    return np.asarray(joined)
