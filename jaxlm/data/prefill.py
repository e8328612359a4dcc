"""Fills the token cache before a run: all of it in one process, or one share of it in each of several."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import numpy as np
import rich.progress

from jaxlm.console import console
from jaxlm.data import chunks
from jaxlm.data.cache import Chunk, TokenCache, parts
from jaxlm.data.sources import Source

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def prefill(source: Source, cache: TokenCache, enough: int | None, shard: int, shards: int) -> dict[str, int]:
    """Tokenizes this shard's share of the source, or of about its first `enough` tokens, and counts what that holds."""
    counts = collections.Counter(documents=0, tokens=0)
    with _progress(source.name) as show:
        for chunk, read in _share(source, cache, shard, shards):
            ends = np.count_nonzero(np.load(chunk.path, mmap_mode="r") == cache.tokenizer.end_id)
            counts.update(documents=int(ends), tokens=chunk.tokens)
            show(read if enough is None else counts["tokens"] * shards / enough, counts["tokens"])
            if enough is not None and counts["tokens"] * shards >= enough:
                break
    return dict(counts)


def _share(source: Source, cache: TokenCache, shard: int, shards: int) -> Iterator[tuple[Chunk, float]]:
    """This shard's chunks, each with an estimate of how much of the share is done."""
    every = parts(source)
    # With few parts, each shard reads all the text, which is quick, and tokenizes its own chunks.
    by_part = len(every) >= 4 * shards
    own = every[shard::shards] if by_part else every
    for number, part in enumerate(own):
        size = sum(reading.file.size or 0 for reading in part) or float("inf")

        def mine(index: int, number: int = number) -> bool:
            return by_part or (number + index) % shards == shard

        for chunk in cache.chunks(part, mine):
            index = int(chunk.path.stem)
            if mine(index):
                yield chunk, (number + min((index + 1) * chunks.CHUNK_CHARACTERS / size, 1)) / len(own)


@contextlib.contextmanager
def _progress(name: str) -> Iterator[Callable[[float, int], None]]:
    """A bar on a terminal, and a line now and then elsewhere."""
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
    )
    task, spoke = bar.add_task(name, total=1), time.monotonic()

    def show(done: float, tokens: int) -> None:
        nonlocal spoke
        bar.update(task, completed=done, description=f"{name[:40]}: {tokens:,} tokens")
        if not console.is_terminal and time.monotonic() - spoke > _SECONDS_BETWEEN_LINES:
            log.info("%s: %s tokens, about %.0f%%", name, f"{tokens:,}", 100 * min(done, 1))
            spoke = time.monotonic()

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show
