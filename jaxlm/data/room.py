"""Checks before the first step that the token cache's disk can hold what a run will add to it."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxlm.data.corpus import Corpus, tokens_to_read
from jaxlm.data.parts import find_unseekable, parts
from jaxlm.data.sources import Source
from jaxlm.errors import UserError

_BYTES_PER_TOKEN = 4
_SHARD_BYTES = 2**31  # stands for a size that the Hub's listing does not give


class Stretch(NamedTuple):
    """The positions of a corpus that a run will read."""

    corpus: Corpus
    start: int
    end: int


def require_room(stretches: Sequence[Stretch]) -> None:
    missing: dict[Path, dict[object, int]] = {}
    for stretch in stretches:
        of_cache = missing.setdefault(stretch.corpus.cache.folder, {})
        for source, size in count_missing_bytes(stretch):
            of_cache[source.readings] = max(of_cache.get(source.readings, 0), size)
    for folder, sizes in missing.items():
        needed = sum(sizes.values())
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if needed > free:
            raise UserError(
                f"This run will add about {needed / 1e9:.3g} GB to the token cache {folder}, whose disk has "
                f"{free / 1e9:.3g} GB free. Make room, or set --data.cache-dir. Or train a part with --train.stop-at, "
                "delete the cache, and resume: earlier tokens are not needed again."
            )


def count_missing_bytes(stretch: Stretch) -> Iterator[tuple[Source, int]]:
    corpus, start, end = stretch
    for source, first, last in zip(corpus.sources.train, corpus.counts(start), corpus.counts(end), strict=True):
        yield source, _count_for_source(corpus, source, first, last)


def _count_for_source(corpus: Corpus, source: Source, first: int, last: int) -> int:
    """For its rows from `first` to `last`. A compressed file is taken at its stored size, so this errs low."""
    cache, config = corpus.cache, corpus.config
    text = sum(_SHARD_BYTES if x.file.remote and x.file.size is None else x.file.size or 0 for x in source.readings)
    in_all = min(tokens_to_read(config, source, last), text // _BYTES_PER_TOKEN) * cache.dtype.itemsize
    to_come = tokens_to_read(config, source, last - first) * cache.dtype.itemsize
    whole = sum(reading.file.size or 0 for reading in find_unseekable(source)) // _BYTES_PER_TOKEN
    in_all, to_come = (max(size, whole * cache.dtype.itemsize) for size in (in_all, to_come))
    cached = sum(file.stat().st_size for part in parts(source) for file in cache.folder_of(part).glob("*.npy"))
    return max(min(in_all - cached, to_come), 0)
