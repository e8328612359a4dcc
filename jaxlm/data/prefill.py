"""Fills the token cache before a run, and checks that its disk can hold what a run will add to it."""

import collections
import logging
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxlm.config import Config
from jaxlm.console import console, make_bar, printable
from jaxlm.data import chunks
from jaxlm.data.cache import Chunk, TokenCache
from jaxlm.data.corpus import Corpus
from jaxlm.data.holdout import choose_parts_to_sample
from jaxlm.data.parts import Part, count_bytes, find_unseekable, parts, parts_in_training_order
from jaxlm.data.sources import Source
from jaxlm.data.tasks.example_rows import ExampleTask
from jaxlm.data.tasks.examples import Examples
from jaxlm.data.tasks.running_text import count_tokens_needed
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

Counts = dict[str, dict[str, int]]
"""The documents and tokens of the training data, under `train`, and of each `validation/NAME`."""

_SECONDS_BETWEEN_LOG_LINES = 10
_MIN_PARTS_PER_SHARD = 4
_TEXT_BYTES_PER_TOKEN = 4
_ASSUMED_SHARD_BYTES = 2**31  # the Hub's listing has no sizes


class RowRange(NamedTuple):
    """The positions of a corpus that a run will read."""

    corpus: Corpus
    start: int
    end: int


class Prefiller:
    """Tokenizes the data of a run's stages. Several processes can divide the work: this is `shard` of `shards`."""

    def __init__(self, shard: int, shards: int, count_supervised: bool) -> None:
        self._shard = shard
        self._shards = shards
        self._count_supervised = count_supervised
        self._tokens_needed: collections.Counter[object] = collections.Counter()  # by source, in the stages so far

    def fill(self, corpus: Corpus, stage: Config, end: int) -> Counts:
        """Tokenizes all of each local file, and as much of a stream as the positions before `end` need."""
        if not isinstance(corpus.task, ExampleTask):
            return self._fill_with_text(corpus, stage, end)
        corpus.draw_holdout(stage.validation, stage.train.batch_size)  # this tokenizes all examples
        corpus.open()
        counts = {"train": self._count_examples(corpus.task.training_examples)}
        for name, rows in corpus.validation.items():
            counts[f"validation/{name}"] = self._count_examples([rows.examples])
        return counts

    def _fill_with_text(self, corpus: Corpus, stage: Config, end: int) -> Counts:
        data = stage.data
        sources = corpus.sources
        log.info("The token cache is %s.", corpus.cache.folder)
        require_disk_space([RowRange(corpus, 0, end)])

        def tokenize(source: Source, ordered_parts: Sequence[Part], max_tokens: int | None) -> dict[str, int]:
            return prefill(source.name, ordered_parts, corpus.cache, max_tokens, self._shard, self._shards)

        totals = collections.Counter(documents=0, tokens=0)
        for source, rows in zip(sources.train, corpus.count_rows_by_source(end), strict=True):
            self._tokens_needed[source.readings] += count_tokens_needed(data, source, rows)
            max_tokens = None
            if source.is_stream and data.shuffle_window:
                max_tokens = self._tokens_needed[source.readings]
                if not sources.validation:  # the holdout is drawn from the first chunk of each of these parts
                    for part in choose_parts_to_sample(parts(source)):
                        tokenize(source, [part], max_tokens=1)
            totals.update(tokenize(source, parts_in_training_order(source), max_tokens))
        if self._shards == 1 and not totals["tokens"]:
            raise UserError(f"The training data ({' '.join(data.train)}) holds no text. Give it some.")

        counts = {"train": dict(totals)}
        scored_tokens = stage.validation.max_rows(stage.train.batch_size, data.seq_len) * data.seq_len
        for source in sources.validation:
            max_tokens = scored_tokens if source.is_stream and scored_tokens else None
            counts[f"validation/{source.name}"] = tokenize(source, parts(source), max_tokens)
        return counts

    def _count_examples(self, of_sources: list[Examples]) -> dict[str, int]:
        counts = {
            "documents": sum(len(examples) for examples in of_sources),
            "tokens": sum(int(examples.lengths.sum()) for examples in of_sources),
        }
        if self._count_supervised:
            counts["supervised"] = sum(int(examples.supervised_counts.sum()) for examples in of_sources)
        return counts


def prefill(
    name: str, ordered_parts: Sequence[Part], cache: TokenCache, max_tokens: int | None, shard: int, shards: int
) -> dict[str, int]:
    """Tokenizes this shard's share of the parts, or of about their first `max_tokens`, and counts what it holds."""
    documents = 0
    tokens = 0
    last_logged = time.monotonic()
    with make_bar() as bar:
        bar_task = bar.add_task("", total=1)
        for chunk, fraction_done in _tokenize_shard(ordered_parts, cache, shard, shards):
            documents += int(np.count_nonzero(cache.read(chunk, 0, chunk.tokens) == cache.tokenizer.end_id))
            tokens += chunk.tokens
            if max_tokens is not None:
                fraction_done = tokens * shards / max_tokens
            status = f"{name[:40]}: {tokens:,} tokens"
            bar.update(bar_task, completed=fraction_done, description=printable(status))
            if not console.is_terminal and time.monotonic() - last_logged > _SECONDS_BETWEEN_LOG_LINES:
                log.info("%s, about %.0f%%", status, 100 * min(fraction_done, 1))
                last_logged = time.monotonic()
            if max_tokens is not None and fraction_done >= 1:
                break
    return {"documents": documents, "tokens": tokens}


def _tokenize_shard(
    all_parts: Sequence[Part], cache: TokenCache, shard: int, shards: int
) -> Iterator[tuple[Chunk, float]]:
    """Yields this shard's chunks, each with an estimate of the fraction of its work that is done."""
    # With few parts, every shard reads all the text, which is quick, and tokenizes every nth chunk.
    takes_whole_parts = len(all_parts) >= _MIN_PARTS_PER_SHARD * shards
    own_parts = all_parts[shard::shards] if takes_whole_parts else all_parts
    index_of_folder = {cache.folder_of(part): index for index, part in enumerate(own_parts)}
    sizes = [count_bytes(part) or math.inf for part in own_parts]

    def is_own(folder: Path, number: int) -> bool:
        return takes_whole_parts or (index_of_folder[folder] + number) % shards == shard

    for chunk in cache.chunks_of(own_parts, is_own):
        if is_own(chunk.folder, chunk.number):
            index = index_of_folder[chunk.folder]
            fraction_of_part = min((chunk.number + 1) * chunks.CHUNK_CHARACTERS / sizes[index], 1)
            yield chunk, (index + fraction_of_part) / len(own_parts)


def require_disk_space(ranges: Sequence[RowRange]) -> None:
    """Refuses a run whose tokens would not fit on the disk of the token cache."""
    missing_by_cache: dict[Path, dict[object, int]] = collections.defaultdict(dict)
    for row_range in ranges:
        missing = missing_by_cache[row_range.corpus.cache.folder]
        for source, size in estimate_missing_bytes(row_range):
            missing[source.readings] = max(missing.get(source.readings, 0), size)  # stages may share a source
    for folder, missing in missing_by_cache.items():
        needed = sum(missing.values())
        existing_folder = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(existing_folder).free
        if needed > free:
            raise UserError(
                f"This run will add about {needed / 1e9:.3g} GB to the token cache {folder}, whose disk has "
                f"{free / 1e9:.3g} GB free. Free some space, or set --data.cache-dir. Or train a part with "
                "--train.stop-at, delete the cache, and resume: earlier tokens are not needed again."
            )


def estimate_missing_bytes(row_range: RowRange) -> Iterator[tuple[Source, int]]:
    """Yields each source of an open corpus, and how much its rows in this range will add to the token cache."""
    corpus, start, end = row_range
    if isinstance(corpus.task, ExampleTask):  # opening it has tokenized everything
        return
    first_rows = corpus.count_rows_by_source(start)
    last_rows = corpus.count_rows_by_source(end)
    for source, first_row, last_row in zip(corpus.sources.train, first_rows, last_rows, strict=True):
        yield source, _estimate_for_source(corpus, source, first_row, last_row)


def _estimate_for_source(corpus: Corpus, source: Source, first_row: int, last_row: int) -> int:
    """A compressed file counts with its compressed size, so the estimate tends to be low."""
    text_bytes = count_bytes(source.readings)
    for reading in source.readings:
        if reading.file.remote and reading.file.size is None:
            text_bytes += _ASSUMED_SHARD_BYTES
    tokens_from_start = min(count_tokens_needed(corpus.config, source, last_row), text_bytes // _TEXT_BYTES_PER_TOKEN)
    tokens_in_range = count_tokens_needed(corpus.config, source, last_row - first_row)
    min_tokens = count_bytes(find_unseekable(source)) // _TEXT_BYTES_PER_TOKEN  # those files are tokenized whole

    cached_bytes = 0
    for part in parts(source):
        cached_bytes += sum(file.stat().st_size for file in corpus.cache.folder_of(part).glob("*.npy"))
    id_size = corpus.cache.dtype.itemsize
    bytes_from_start = max(tokens_from_start, min_tokens) * id_size
    bytes_in_range = max(tokens_in_range, min_tokens) * id_size
    return max(min(bytes_from_start - cached_bytes, bytes_in_range), 0)
