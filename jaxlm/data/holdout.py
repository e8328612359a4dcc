"""What a run holds out of its training data when it is given no validation data.

The holdout is chosen by content: the passages or the records with the lowest hashes. It is chosen once, for all
stages together, and kept in the run folder. Every stage then leaves it out wherever it occurs, copies included.
"""

import collections
import hashlib
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm.config import ValidationConfig
from jaxlm.data.cache import TokenCache
from jaxlm.data.identity import identify_reading
from jaxlm.data.parts import SAMPLED_PARTS, Part, choose_samples, count_sample_chunks, find_unseekable, parts
from jaxlm.data.sources import Pins, Source, read_pin

ONE_IN = 20
"""At most this share of a file is held out."""
MOST_TOKENS = 2**19

_PIN = "holdout.json"
_SHORTEST_PASSAGE, _USUAL_PASSAGE, _LONGEST_PASSAGE = 8, 256, 1024
_SHORT_DOCUMENT = 32
_ANCHOR_TOKENS = 8
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_TABLE_BITS = 20


class Passage(NamedTuple):
    file: str
    ids: Sequence[int]
    is_short_document: bool
    """Then only a whole document is a copy of it. As the end of a longer one, its words are no copy."""


class Holdout:
    """One for all stages of a run. Every stage draws its share before any stage asks what to leave out."""

    def __init__(self, pins: Pins | None = None, begun: Collection[str] = ()) -> None:
        """`begun` has the fingerprints of the sources that the run has read from."""
        self._pins = {} if pins is None else pins
        stored = read_pin(dict(self._pins), _PIN, {})
        self.passages = [Passage(*passage) for passage in stored.get("passages", [])]
        self.records: list[int] = stored.get("records", [])
        self._earlier_files = set(stored.get("files", []))
        self._files = set(self._earlier_files)
        self._limits: list[list[int | None]] = stored.get("limits", [])
        self._counts = {source: counts for source, counts in stored.get("counts", {}).items() if source in begun}

    def may_draw_from(self, file: str) -> bool:
        """Not from a file that the run has had before this command, since it may have trained on it."""
        return file not in self._earlier_files

    def note_files(self, files: Collection[str]) -> None:
        self._files.update(files)

    def note_limit(self, validation: ValidationConfig) -> None:
        if not self.was_sized_for(validation):
            self._limits.append([validation.tokens, validation.batches])

    def was_sized_for(self, validation: ValidationConfig) -> bool:
        """Then it is scored whole. A limit that the user changes later applies as it does to any validation set."""
        return [validation.tokens, validation.batches] in self._limits

    def left_out_of(self, source: str) -> tuple[list[Passage], list[int]]:
        """Fixed once the source has been read from: a later addition would move its rows under the run's position."""
        passages, records = self._counts.setdefault(source, [len(self.passages), len(self.records)])
        stored = {"passages": self.passages, "records": self.records, "files": sorted(self._files)}
        stored |= {"limits": self._limits, "counts": self._counts}
        self._pins[_PIN] = json.dumps(stored, separators=(",", ":")).encode()
        return self.passages[:passages], self.records[:records]


def draw_from_text(holdout: Holdout, source: Source, cache: TokenCache, most_tokens: int) -> bool:
    """Each entry of `data.train` gives an equal share, and its files give theirs by size. Says whether any did."""
    drawn_from = {passage.file for passage in holdout.passages}
    done = {reading.listed_as for reading in source.readings if identify_reading(reading) in drawn_from}
    candidates = [
        part
        for part in parts(source)
        if part[0].listed_as not in done and all(holdout.may_draw_from(identify_reading(x)) for x in part)
    ]
    samples = list(_read_samples(source, choose_samples(candidates), cache))
    tokens_of_entry: collections.Counter[str] = collections.Counter()
    for part, chunks in samples:
        tokens_of_entry[part[0].listed_as] += sum(map(len, chunks))

    known, before = {tuple(passage.ids) for passage in holdout.passages}, len(holdout.passages)
    for part, chunks in samples:
        share = sum(map(len, chunks)) / max(tokens_of_entry[part[0].listed_as], 1) / (len(tokens_of_entry) + len(done))
        for passage in _draw_passages(
            identify_reading(part[0]), chunks, cache.tokenizer.end_id, int(share * most_tokens)
        ):
            if tuple(passage.ids) not in known:
                known.add(tuple(passage.ids))
                holdout.passages.append(passage)
    return len(holdout.passages) > before


def _read_samples(source: Source, chosen: list[Part], cache: TokenCache) -> Iterator[tuple[Part, list[np.ndarray]]]:
    unseekable = find_unseekable(source)
    for part in chosen:
        if part[0] in unseekable:  # training has to tokenize it whole anyway
            chunks = list(cache.chunks(part))
            chunks = chunks[:: len(chunks) // SAMPLED_PARTS or 1]
        else:
            chunks = list(itertools.islice(cache.chunks(part), count_sample_chunks(source, part)))
        yield part, [cache.read(chunk, 0, chunk.tokens) for chunk in chunks]


def draw_records(holdout: Holdout, hashes: np.ndarray, files: Sequence[str], costs: np.ndarray, budget: int) -> bool:
    """The first three have an entry for each record of a source. Files that are too small alone count as one."""
    by_file = collections.defaultdict(list)
    for index, file in enumerate(files):
        by_file[file].append(index)
    groups = [members for members in by_file.values() if len(members) >= ONE_IN]
    groups.append([index for members in by_file.values() if len(members) < ONE_IN for index in members])

    is_held_out = np.isin(hashes, holdout.records)
    ranked = []  # each with the share of its group that is held out once it is
    for members in groups:
        if not is_held_out[members].any():
            open_members = [index for index in members if holdout.may_draw_from(files[index])]
            values, firsts, copies = np.unique(hashes[open_members], return_index=True, return_counts=True)
            is_rare = copies <= len(members) // ONE_IN
            shares = copies[is_rare].cumsum() / len(members)
            for share, value, first in zip(shares, values[is_rare], firsts[is_rare], strict=True):
                if share > 1 / ONE_IN:
                    break
                is_first = share == shares[0]  # every file gives one before any gives a second
                ranked.append((0 if is_first else share, int(value), int(costs[open_members[first]])))
    drawn: dict[int, int] = {}
    for _, value, cost in sorted(ranked):
        if drawn and sum(drawn.values()) + cost > budget:
            break
        drawn[value] = cost
    holdout.records += drawn
    return bool(drawn)


def _draw_passages(file: str, chunks: Sequence[np.ndarray], end_id: int, most_tokens: int) -> list[Passage]:
    """From these tokens of one file: whole documents, or stretches of long ones."""
    total = sum(map(len, chunks))
    quota = min(most_tokens, total // ONE_IN)
    if quota < _SHORTEST_PASSAGE:
        return []
    length = min(quota, max(quota // 4, _USUAL_PASSAGE), _LONGEST_PASSAGE)
    candidates: dict[bytes, tuple[np.ndarray, bool]] = {}
    copies: collections.Counter[bytes] = collections.Counter()
    for ids, is_document in (passage for chunk in chunks for passage in _cut(chunk, end_id, length)):
        digest = hashlib.blake2b(ids.tobytes(), digest_size=8).digest()
        candidates.setdefault(digest, (ids, is_document))
        copies[digest] += 1

    drawn, left = [], quota
    for digest in sorted(candidates):
        ids, is_document = candidates[digest]
        cost = len(ids) * copies[digest]
        if cost > quota:  # boilerplate
            continue
        if cost > left:
            break
        drawn.append(Passage(file, ids.tolist(), is_document and len(ids) < _SHORT_DOCUMENT))
        left -= cost
    search = CopySearch(drawn, end_id)
    repeats_itself = sum(int(search.find(chunk).sum()) for chunk in chunks) > total / 4
    return [] if repeats_itself else drawn


def _cut(ids: np.ndarray, end_id: int, length: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Passages of at most `length` tokens, and whether each is a whole document."""
    for document in np.split(ids, np.flatnonzero(ids == end_id) + 1):
        if len(document) > length:
            yield from ((passage, False) for passage in np.array_split(document, -(-len(document) // length)))
        elif len(document) > 1:
            yield document, True


class CopySearch:
    """Finds some passages wherever they occur. A hash of their first tokens finds the places worth comparing."""

    def __init__(self, passages: Sequence[Passage], end_id: int) -> None:
        self._end_id = end_id
        self.fingerprint = hashlib.sha256(json.dumps([x[1:] for x in passages]).encode()).hexdigest()[:12]
        self._patterns: dict[int, dict[int, list[tuple[np.ndarray, int]]]] = {}
        """By the number of tokens hashed and by their hash: what to match, and how much of its start to keep."""
        for _, ids, is_short_document in passages:
            pattern = np.array([end_id, *ids] if is_short_document else ids, np.uint64)
            width, hashes = list(_hash_windows(pattern[:_ANCHOR_TOKENS]))[-1]
            by_hash = self._patterns.setdefault(width, {})
            by_hash.setdefault(int(hashes[0]), []).append((pattern, int(is_short_document)))

    def find(self, ids: np.ndarray) -> np.ndarray:
        """For each token, whether it belongs to one of the passages."""
        text = np.concatenate([[self._end_id], ids], dtype=np.uint64, casting="unsafe")
        found = np.zeros(len(text), bool)
        for width, hashes in _hash_windows(text):
            if width not in self._patterns:
                continue
            by_hash, shift = self._patterns[width], 64 - _TABLE_BITS
            table = np.zeros(2**_TABLE_BITS, bool)
            table[[value >> shift for value in by_hash]] = True
            for start in np.flatnonzero(table[hashes >> np.uint64(shift)]).tolist():
                for pattern, kept in by_hash.get(int(hashes[start]), ()):
                    if np.array_equal(text[start : start + len(pattern)], pattern):
                        found[start + kept : start + len(pattern)] = True
        return found[1:]


def _hash_windows(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each width up to the anchor's, a hash of that many tokens from every position."""
    hashes = np.zeros(len(ids) + 1, np.uint64)
    for width in range(1, min(_ANCHOR_TOKENS, len(ids)) + 1):
        hashes = (hashes[:-1] + ids[width - 1 :] + np.uint64(1)) * _HASH_FACTOR
        yield width, hashes
