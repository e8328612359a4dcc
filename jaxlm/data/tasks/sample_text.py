"""The start of each training source, to train a tokenizer on."""

from collections.abc import Iterator

from jaxlm.config import DataConfig
from jaxlm.data.cache import documents
from jaxlm.data.chunks import Piece, pieces
from jaxlm.data.sources import Source, Sources

_CHARACTERS = 2**25


def sample_text(sources: Sources, config: DataConfig) -> list[str]:
    texts = []
    for source in sources.train:
        left = _CHARACTERS // len(sources.train)
        for text in _read_texts(source, config):
            texts.append(text)
            left -= len(text)
            if left <= 0:
                break
    return texts


def _read_texts(source: Source, config: DataConfig) -> Iterator[str]:
    if config.has_turns:
        return (text for one in source.readings for _, record in one.records(()) for text in _find_texts(record))
    return (piece.text for piece in pieces(documents(list(source.readings), None)) if isinstance(piece, Piece))


def _find_texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.encode(errors="ignore").decode()
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _find_texts(inner)
