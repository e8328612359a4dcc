"""Fills the token cache before a run: all of it in one process, or one share of it in each of several."""

import collections
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxlm.console import console, make_bar, printable
from jaxlm.data import chunks
from jaxlm.data.cache import TokenCache
from jaxlm.data.chunk_files import Chunk
from jaxlm.data.parts import Part

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def prefill(
    name: str, parts: Sequence[Part], cache: TokenCache, enough: int | None, shard: int, shards: int
) -> dict[str, int]:
    """Tokenizes this shard's share of the parts, or of about their first `enough` tokens, and counts what it holds."""
    counts = collections.Counter(documents=0, tokens=0)
    with make_bar() as bar:
        task, spoke = bar.add_task("", total=1), time.monotonic()
        for chunk, read in _share(parts, cache, shard, shards):
            ends = np.count_nonzero(cache.read(chunk, 0, chunk.tokens) == cache.tokenizer.end_id)
            counts.update(documents=int(ends), tokens=chunk.tokens)
            done = read if enough is None else counts["tokens"] * shards / enough
            status = f"{name[:40]}: {counts['tokens']:,} tokens"
            bar.update(task, completed=done, description=printable(status))
            if not console.is_terminal and time.monotonic() - spoke > _SECONDS_BETWEEN_LINES:
                log.info("%s, about %.0f%%", status, 100 * min(done, 1))
                spoke = time.monotonic()
            if enough is not None and done >= 1:
                break
    return dict(counts)


def _share(parts: Sequence[Part], cache: TokenCache, shard: int, shards: int) -> Iterator[tuple[Chunk, float]]:
    """This shard's chunks, each with an estimate of how much of the share is done."""
    # With few parts, each shard reads all the text, which is quick, and tokenizes its own chunks.
    by_part = len(parts) >= 4 * shards
    own = parts[shard::shards] if by_part else parts
    places = {cache.folder_of(part): place for place, part in enumerate(own)}
    sizes = [sum(reading.file.size or 0 for reading in part) or float("inf") for part in own]

    def mine(folder: Path, number: int) -> bool:
        return by_part or (places[folder] + number) % shards == shard

    for chunk in cache.chunks_of(own, mine):
        if mine(chunk.folder, chunk.number):
            place = places[chunk.folder]
            yield chunk, (place + min((chunk.number + 1) * chunks.CHUNK_CHARACTERS / sizes[place], 1)) / len(own)
