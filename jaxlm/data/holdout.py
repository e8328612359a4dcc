"""Chooses what a run holds out of its training data for validation, when it is given no validation data.

The holdout is chosen by content: it is the passages of text, or the records, with the lowest hashes. It is chosen once
for all stages, and stored in the run folder. Every stage then leaves it out wherever it occurs, including any copies.
"""

import collections
import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm.config import ValidationConfig
from jaxlm.data import chunks, parts
from jaxlm.data.cache import TokenCache
from jaxlm.data.identity import identify_reading
from jaxlm.data.parts import Part
from jaxlm.data.sources import Pins, Source, read_pin

ONE_IN = 20
"""At most one token or record in this many is held out of a file."""
MAX_HOLDOUT_TOKENS = 2**19
"""The size of the holdout if validation has no limit of its own."""

_PIN_NAME = "holdout.json"
_SAMPLED_LOCAL_PARTS = 8
_SAMPLED_REMOTE_PARTS = 4
_MIN_PASSAGE_TOKENS = 8
_USUAL_PASSAGE_TOKENS = 256
_MAX_PASSAGE_TOKENS = 1024
_SHORT_DOCUMENT_TOKENS = 32
_HASHED_PREFIX_TOKENS = 8
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = 20


class Passage(NamedTuple):
    """A held-out document, or a held-out part of a long one."""

    file: str
    """The result of `identify_reading` for the file that it was drawn from."""
    ids: Sequence[int]
    is_short_document: bool
    """If so, only a whole document counts as a copy of it, and the same words at the end of a longer one do not."""


class Holdout:
    """The holdout of all stages of a run. Every stage must draw its share before any stage calls `left_out_of`."""

    def __init__(self, pins: Pins | None = None, started_sources: Collection[str] = ()) -> None:
        """`started_sources` has the fingerprints of the sources that the run has already read from."""
        self._pins = {} if pins is None else pins
        stored = read_pin(dict(self._pins), _PIN_NAME, {})
        self.passages = [Passage(*passage) for passage in stored.get("passages", [])]
        self.record_hashes: list[int] = stored.get("records", [])
        self._earlier_files = set(stored.get("files", []))
        self._files = set(self._earlier_files)
        self._limits: list[list[int | None]] = stored.get("limits", [])
        # For each source, how many passages and records the holdout had when the source was first read.
        stored_counts = stored.get("counts", {})
        self._counts = {source: counts for source, counts in stored_counts.items() if source in started_sources}

    def may_draw_from(self, file: str) -> bool:
        """Returns False for a file that an earlier command gave the run, since it may have been trained on."""
        return file not in self._earlier_files

    def record_files(self, files: Collection[str]) -> None:
        self._files.update(files)

    def record_limit(self, validation: ValidationConfig) -> None:
        if not self.was_sized_for(validation):
            self._limits.append([validation.tokens, validation.batches])

    def was_sized_for(self, validation: ValidationConfig) -> bool:
        """If so, the holdout is scored whole. A limit that the user changes later cuts it like any validation set."""
        return [validation.tokens, validation.batches] in self._limits

    def left_out_of(self, source: Source) -> tuple[list[Passage], list[int]]:
        """Returns the passages and the record hashes that a source must not train on, and pins the holdout.

        The answer is fixed once the run has read from the source, since leaving out more would move its rows.
        """
        current_counts = [len(self.passages), len(self.record_hashes)]
        passage_count, record_count = self._counts.setdefault(source.order.fingerprint, current_counts)
        stored = {
            "passages": self.passages,
            "records": self.record_hashes,
            "files": sorted(self._files),
            "limits": self._limits,
            "counts": self._counts,
        }
        self._pins[_PIN_NAME] = json.dumps(stored, separators=(",", ":")).encode()
        return self.passages[:passage_count], self.record_hashes[:record_count]


# Running text


def draw_passages(holdout: Holdout, source: Source, cache: TokenCache, max_tokens: int) -> bool:
    """Adds passages of a source to the holdout, and returns whether it added any.

    Each entry of `data.train` gives an equal share of `max_tokens`, which its files divide by their size.
    """
    drawn_files = {passage.file for passage in holdout.passages}
    finished_entries = {reading.listed_as for reading in source.readings if identify_reading(reading) in drawn_files}
    candidates = []
    for part in parts.parts(source):
        if part[0].listed_as in finished_entries:
            continue
        if all(holdout.may_draw_from(identify_reading(reading)) for reading in part):
            candidates.append(part)

    samples = list(_read_samples(source, choose_parts_to_sample(candidates), cache))
    tokens_by_entry: collections.Counter[str] = collections.Counter()
    for part, sample in samples:
        tokens_by_entry[part[0].listed_as] += sum(map(len, sample))
    entry_count = len(tokens_by_entry) + len(finished_entries)

    known = {tuple(passage.ids) for passage in holdout.passages}
    count_before = len(holdout.passages)
    for part, sample in samples:
        share = sum(map(len, sample)) / max(tokens_by_entry[part[0].listed_as], 1) / entry_count
        file = identify_reading(part[0])
        for passage in _choose_passages(file, sample, cache.tokenizer.end_id, int(share * max_tokens)):
            if tuple(passage.ids) not in known:
                known.add(tuple(passage.ids))
                holdout.passages.append(passage)
    return len(holdout.passages) > count_before


def choose_parts_to_sample(candidates: list[Part]) -> list[Part]:
    """Returns as many parts as can be sampled before the first step, from each entry of `data.train` in turn."""
    by_entry = collections.defaultdict(list)
    for part in sorted(candidates, key=parts.identify_part):
        by_entry[part[0].listed_as].append(part)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_entry.values()))

    chosen = []
    budget = parts.PART_BYTES
    for part in filter(None, in_turn):
        if part[0].file.remote:
            cost = parts.PART_BYTES // _SAMPLED_REMOTE_PARTS
        else:
            cost = min(parts.count_bytes(part), parts.PART_BYTES // _SAMPLED_LOCAL_PARTS)
        if cost <= budget:
            chosen.append(part)
            budget -= cost
    return chosen


def _read_samples(source: Source, chosen: list[Part], cache: TokenCache) -> Iterator[tuple[Part, list[np.ndarray]]]:
    """Yields each part with the ids of some of its chunks."""
    unseekable = parts.find_unseekable(source)
    for part in chosen:
        if part[0] in unseekable:  # training has to tokenize all of it anyway
            all_chunks = list(cache.chunks(part))
            sampled = all_chunks[:: max(len(all_chunks) // _SAMPLED_LOCAL_PARTS, 1)]
        else:
            sampled = list(itertools.islice(cache.chunks(part), _count_chunks_to_sample(source, part)))
        yield part, [cache.read(chunk, 0, chunk.tokens) for chunk in sampled]


def _count_chunks_to_sample(source: Source, part: Part) -> int:
    """A source of about one shuffle window is tokenized before the first step anyway, so all of it is sampled."""
    source_bytes = sum(reading.file.size or 1 for reading in source.readings)
    if source.is_stream or source_bytes > parts.PART_BYTES:
        return 1
    part_bytes = sum(reading.file.size or 1 for reading in part)
    # The limit is generous, since a file that is compressed or in memory holds more text than its size says.
    return math.ceil(2 * parts.PART_BYTES / chunks.CHUNK_CHARACTERS * part_bytes / source_bytes)


def _choose_passages(file: str, sample: Sequence[np.ndarray], end_id: int, max_tokens: int) -> list[Passage]:
    """Returns the passages with the lowest hashes in a sample of one file, or none if the file repeats itself."""
    sample_tokens = sum(map(len, sample))
    quota = min(max_tokens, sample_tokens // ONE_IN)
    if quota < _MIN_PASSAGE_TOKENS:
        return []
    max_length = min(quota, max(quota // 4, _USUAL_PASSAGE_TOKENS), _MAX_PASSAGE_TOKENS)
    candidates: dict[bytes, tuple[np.ndarray, bool]] = {}
    copies: collections.Counter[bytes] = collections.Counter()
    for chunk in sample:
        for ids, is_document in _cut_into_passages(chunk, end_id, max_length):
            digest = hashlib.blake2b(ids.tobytes(), digest_size=8).digest()
            candidates.setdefault(digest, (ids, is_document))
            copies[digest] += 1

    chosen = []
    tokens_left = quota
    for digest in sorted(candidates):
        ids, is_document = candidates[digest]
        cost = len(ids) * copies[digest]  # training loses every copy
        if cost > quota:  # boilerplate
            continue
        if cost > tokens_left:
            break
        is_short_document = is_document and len(ids) < _SHORT_DOCUMENT_TOKENS
        chosen.append(Passage(file, ids.tolist(), is_short_document))
        tokens_left -= cost

    finder = PassageFinder(chosen, end_id)
    removed_tokens = sum(int(finder.find(chunk).sum()) for chunk in sample)
    return [] if removed_tokens > sample_tokens / 4 else chosen


def _cut_into_passages(ids: np.ndarray, end_id: int, max_length: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields passages of at most `max_length` tokens, and whether each is a whole document."""
    for document in np.split(ids, np.flatnonzero(ids == end_id) + 1):
        if len(document) > max_length:
            for passage in np.array_split(document, math.ceil(len(document) / max_length)):
                yield passage, False
        elif len(document) > 1:
            yield document, True


class PassageFinder:
    """Finds every copy of some passages. A hash of their first tokens finds the places that are worth comparing."""

    def __init__(self, passages: Sequence[Passage], end_id: int) -> None:
        self._end_id = end_id
        contents = [(passage.ids, passage.is_short_document) for passage in passages]
        self.fingerprint = hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:12]
        # By the length of the prefix and by its hash: the ids to match, and how many of them are only context.
        self._patterns: dict[int, dict[int, list[tuple[np.ndarray, int]]]] = {}
        for ids, is_short_document in contents:
            context = [end_id] if is_short_document else []
            pattern = np.array([*context, *ids], np.uint64)
            width, hashes = list(_hash_windows(pattern[:_HASHED_PREFIX_TOKENS]))[-1]
            by_hash = self._patterns.setdefault(width, {})
            by_hash.setdefault(int(hashes[0]), []).append((pattern, len(context)))

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Returns, for each token, whether it belongs to a copy of one of the passages."""
        text = np.concatenate([[self._end_id], ids], dtype=np.uint64, casting="unsafe")
        found = np.zeros(len(text), bool)
        shift = 64 - _FILTER_BITS
        for width, hashes in _hash_windows(text):
            by_hash = self._patterns.get(width)
            if by_hash is None:
                continue
            # A table of the hashes' top bits rules out nearly all positions in one NumPy operation.
            may_match = np.zeros(2**_FILTER_BITS, bool)
            may_match[[value >> shift for value in by_hash]] = True
            for start in np.flatnonzero(may_match[hashes >> np.uint64(shift)]).tolist():
                for pattern, context_length in by_hash.get(int(hashes[start]), ()):
                    stop = start + len(pattern)
                    if np.array_equal(text[start:stop], pattern):
                        found[start + context_length : stop] = True
        return found[1:]


def _hash_windows(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each width from 1 to `_HASHED_PREFIX_TOKENS`, with the hash of that many tokens from every position."""
    hashes = np.zeros(len(ids) + 1, np.uint64)
    for width in range(1, min(_HASHED_PREFIX_TOKENS, len(ids)) + 1):
        hashes = (hashes[:-1] + ids[width - 1 :] + np.uint64(1)) * _HASH_FACTOR
        yield width, hashes


# Records, such as chats


def draw_records(
    holdout: Holdout, hashes: np.ndarray, files: Sequence[str], lengths: np.ndarray, max_tokens: int
) -> bool:
    """Adds records of a source to the holdout, and returns whether it added any.

    `hashes`, `files` and `lengths` have an entry for each record. Files that are too small to give one are pooled.
    """
    by_file = collections.defaultdict(list)
    for index, file in enumerate(files):
        by_file[file].append(index)
    groups = []
    pooled = []
    for members in by_file.values():
        if len(members) >= ONE_IN:
            groups.append(members)
        else:
            pooled += members

    is_held_out = np.isin(hashes, holdout.record_hashes)
    candidates = []
    for members in [*groups, pooled]:
        if is_held_out[members].any():
            continue
        allowed = [index for index in members if holdout.may_draw_from(files[index])]
        candidates += _rank_records(hashes[allowed], lengths[allowed], len(members))

    drawn: dict[int, int] = {}  # the length of each record, by its hash
    for _, record_hash, length in sorted(candidates):
        if drawn and sum(drawn.values()) + length > max_tokens:
            break
        drawn[record_hash] = length
    holdout.record_hashes.extend(drawn)
    return bool(drawn)


def _rank_records(hashes: np.ndarray, lengths: np.ndarray, file_size: int) -> list[tuple[float, int, int]]:
    """Returns the rank, the hash and the length of each record that a file of `file_size` records can spare.

    A record's rank is the share of the file that is held out once it is, so that all files give in proportion.
    """
    distinct, first_copies, copy_counts = np.unique(hashes, return_index=True, return_counts=True)
    is_rare = copy_counts <= file_size // ONE_IN
    shares = copy_counts[is_rare].cumsum() / file_size
    ranked: list[tuple[float, int, int]] = []
    for share, record_hash, index in zip(shares, distinct[is_rare], first_copies[is_rare], strict=True):
        if share > 1 / ONE_IN:
            break
        rank = share if ranked else 0  # every file gives one record before any gives a second
        ranked.append((rank, int(record_hash), int(lengths[index])))
    return ranked
