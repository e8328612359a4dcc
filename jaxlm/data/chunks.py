"""Cuts documents into chunks and tokenizes them.

Where a chunk ends depends on the text alone. So any process can tokenize any chunk, and all agree on the result.

A long document is tokenized in pieces of 16,384 to 32,768 characters, cut at a space between two words, which gives the
same ids. Where such a stretch has no space, the text is kept but a token may be split at the cut.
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

CHUNK_CHARACTERS = 2**22
PIECE_CHARACTERS = 2**14

# No usual pre-tokenizer joins what stands before such a space with what follows it. Lines are the next best.
_CUTS = (re.compile(r"(?<=[^\W_]) (?=[^\W_])"), re.compile(r"(?<=\S)[ \n](?=\S)"), re.compile(r"(?<=\S)\s"))
_LEAD = "a"


class Piece(NamedTuple):
    """A stretch of a document, short enough that a long one spreads over all cores and never fills the memory."""

    text: str
    first: bool
    last: bool


def pieces(documents: Iterable[Document]) -> Iterator[Piece | np.ndarray]:
    for document in documents:
        if isinstance(document, np.ndarray):
            yield document
            continue
        text, first = "", True
        for block in document:
            text, start = text + block, 0
            while len(text) - start > 2 * PIECE_CHARACTERS:
                low, high = start + PIECE_CHARACTERS, start + 2 * PIECE_CHARACTERS
                matches = filter(None, (cuts.search(text, low, high) for cuts in _CUTS))
                cut = next((match.start() for match in matches), high)
                yield Piece(text[start:cut], first, last=False)
                start, first = cut, False
            text = text[start:]
        if text:
            yield Piece(text, first, last=True)


class Cursor(NamedTuple):
    """A place in a list of files: after this many pieces of a document."""

    file: int = 0
    document: int = 0
    pieces: int = 0


def chunks(
    readings: Sequence[Reading], tokenizer: Tokenizer, start: Cursor, stop: Cursor | None = None
) -> Iterator[tuple[list[Piece | np.ndarray], Cursor]]:
    """The chunks after one that ends at `start`, each with its own end. Those after `stop` are not wanted."""
    chunk: list[Piece | np.ndarray] = []
    size, end = 0, start
    for file in range(start.file, len(readings)):
        first = start.document if file == start.file else 0
        last = stop.document if stop and file == stop.file else None
        for number, count, piece in _number_pieces(readings[file], tokenizer, first, last):
            if (file, number, count) <= start:
                continue
            chunk.append(piece)
            # A piece has a cost of its own, which bounds a chunk of very short ones.
            size += 32 + (len(piece.text) if isinstance(piece, Piece) else 4 * len(piece))
            end = Cursor(file, number, count)
            if size >= CHUNK_CHARACTERS:
                yield chunk, end
                chunk, size = [], 0
    if chunk:
        yield chunk, end


def _number_pieces(
    reading: Reading, tokenizer: Tokenizer, first: int, last: int | None
) -> Iterator[tuple[int, int, Piece | np.ndarray]]:
    """Each with the number of its document, and its own within that. Spelled-out special tokens are marked."""
    end_tokens, templated = None, False
    try:
        for number, document in reading.numbered_documents(tokenizer, first, last):
            for count, piece in enumerate(pieces([document]), start=1):
                if isinstance(piece, Piece) and reading.file.rules >= 3:
                    end_tokens = end_tokens or _find_end_tokens(tokenizer)
                    templated = end_tokens.is_templated(piece.text) if piece.first else templated
                    piece = piece._replace(text=end_tokens.mark(*piece, templated))
                    if piece == ("", True, True):
                        continue
                yield number, count, piece
    except UserError as error:
        section = reading.file.section
        if not (section and section.boundaries and section.start):
            raise
        raise UserError(
            f"{error} Lines are counted from the first that begins after byte {section.start:,}."
        ) from error


_find_end_tokens = functools.lru_cache(maxsize=1)(EndTokens)


def tokenize(chunk: list[Piece | np.ndarray], tokenizer: Tokenizer, dtype: np.dtype | None = None) -> np.ndarray:
    runs: list[Any] = []
    for is_text, group in itertools.groupby(chunk, key=lambda piece: isinstance(piece, Piece)):
        members: list[Any] = list(group)
        runs += [_encode(members, tokenizer)] if is_text else members
    return np.concatenate(runs, dtype=dtype or tokenizer.dtype, casting="unsafe")


def _encode(chunk: list[Piece], tokenizer: Tokenizer) -> np.ndarray:
    """Each document opens as the tokenizer opens a prompt, and closes with the end token."""
    # Many tokenizers treat the start of a text specially. So a piece that continues one is encoded after a word,
    # whose ids are then dropped.
    led = [not piece.first and piece.text[:1].isspace() for piece in chunk]
    texts = [_LEAD + piece.text if lead else piece.text for piece, lead in zip(chunk, led, strict=True)]
    encoded = tokenizer.encode_lazily([_LEAD, *texts])
    lead_ids = next(encoded)
    joined = array.array("I")  # takes a list three times as fast as NumPy does
    for piece, lead, ids in zip(chunk, led, encoded, strict=True):
        if lead and ids[: len(lead_ids)] == lead_ids:
            del ids[: len(lead_ids)]
        elif lead:  # this tokenizer merges across spaces
            ids[:] = tokenizer.encode_plain([piece.text])[0]
        if piece.first:
            ids[:0] = tokenizer.opening
        if piece.last:
            ids.append(tokenizer.end_id)
        joined.fromlist(ids)
    return np.asarray(joined)
