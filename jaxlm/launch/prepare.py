"""`jaxlm prepare` fills the token cache with what a run will read, so that training need not wait for it."""

import collections
import logging
from collections.abc import Mapping
from typing import NamedTuple

from jaxlm.config import Config
from jaxlm.config.run import DEFAULT_CONFIG
from jaxlm.data.cache import prefill
from jaxlm.data.corpus import Corpus, ExampleCorpus, count_rows_elsewhere, show_examples, tokens_to_read
from jaxlm.data.parts import choose_samples, parts, parts_in_order
from jaxlm.data.room import Stretch, require_room
from jaxlm.errors import UserError
from jaxlm.launch.data import open_stage_corpus, open_stage_sources
from jaxlm.launch.plan import check_tokenizer
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.launch.tokenizer import open_tokenizer

log = logging.getLogger(__name__)

Counts = dict[str, dict[str, int]]
_MAX_SHOWN = 10_000


class Prepared(NamedTuple):
    counts: Counts
    """The documents and tokens of each validation set, and of the training data including its holdout."""
    examples: list[str]


def prepare(config: Config | None, overrides: Mapping[str, object], shard: int, shards: int, show: int = 0) -> Prepared:
    """Tokenizes all of each local file, and as much of a stream as the run will read.

    This process takes share number `shard` of `shards`. The result has the first `show` examples of each stage.
    """
    if not 0 <= show <= _MAX_SHOWN:
        raise UserError(f"--show {show} is not a number of examples from 0 to {_MAX_SHOWN:,}.")
    if not 0 <= shard < shards:
        raise UserError(f"--shard {shard} is not one of --shards {shards}, which count from 0.")
    is_existing_run = config is None and "run_dir" in overrides
    if not is_existing_run:
        config = config or DEFAULT_CONFIG
    request = make_request(config, overrides, fresh=not is_existing_run, allow_changes=True)
    resolved = resolve(request, use_devices=False)
    stages = resolved.config.in_each_stage()
    opened = open_stage_sources(resolved, range(len(stages)))
    tokenizer = open_tokenizer(resolved, opened[0].sources)
    check_tokenizer(resolved, tokenizer)

    final_positions: collections.Counter[str] = collections.Counter()
    for index, stage in enumerate(stages):
        final_positions[opened[index].fingerprint] += resolved.config.lengths[index] * stage.train.batch_size
    mixtures = opened[len(stages) - 1].mixtures
    tokens_read: collections.Counter[object] = collections.Counter()  # by source, over the stages so far
    result = Prepared({}, [])
    for index, (sources, fingerprint, _) in opened.items():
        stage = stages[index]
        if any(earlier.data == stage.data for earlier in stages[:index]):
            continue
        corpus = open_stage_corpus(stage, sources, tokenizer, packed=stage.adapter.kind != "prompt")
        counts = {}
        if isinstance(corpus, Corpus):
            corpus = corpus.after(count_rows_elsewhere(mixtures, fingerprint, final_positions))
            counts = _tokenize_text(stage, corpus, final_positions[fingerprint], tokens_read, shard, shards)
        if show or isinstance(corpus, ExampleCorpus):
            corpus.draw_holdout(stage.validation, stage.train.batch_size)
            with corpus:  # opening a corpus of examples tokenizes all of them
                if isinstance(corpus, ExampleCorpus):
                    counts = _count_examples(corpus, with_supervised=bool(show))
                result.examples.extend(show_examples(corpus, show))
        prefix = f"stage{index + 1}/" if index else ""
        result.counts.update({prefix + name: count for name, count in counts.items()})
    return result


def _count_examples(corpus: ExampleCorpus, with_supervised: bool) -> Counts:
    sets = {"train": corpus.train} | {f"validation/{name}": [rows] for name, rows in corpus.validation.items()}
    counts = {}
    for name, sources in sets.items():
        per_source = [rows.examples for rows in sources]
        counts[name] = {
            "documents": sum(len(examples) for examples in per_source),
            "tokens": sum(int(examples.lengths.sum()) for examples in per_source),
        }
        if with_supervised:
            counts[name]["supervised"] = sum(int(examples.supervised.sum()) for examples in per_source)
    return counts


def _tokenize_text(
    config: Config, corpus: Corpus, end: int, tokens_read: collections.Counter[object], shard: int, shards: int
) -> Counts:
    """Tokenizes running text up to the position `end`, and adds what the stage reads to `tokens_read`."""
    data = config.data
    sources = corpus.sources
    cache = corpus.cache
    log.info("The token cache is %s.", cache.folder)
    require_room([Stretch(corpus, 0, end)])

    totals = collections.Counter(documents=0, tokens=0)
    for source, rows in zip(sources.train, corpus.counts(end), strict=True):
        tokens_read[source.readings] += tokens_to_read(data, source, rows)
        limit = tokens_read[source.readings] if source.is_stream and data.shuffle_window else None
        if limit and not sources.validation:  # the holdout is drawn from the first chunk of each of these parts
            for part in choose_samples(parts(source)):
                prefill(source.name, [part], cache, 1, shard, shards)
        totals.update(prefill(source.name, parts_in_order(source), cache, limit, shard, shards))
    if shards == 1 and not totals["tokens"]:
        raise UserError(f"The training data ({' '.join(data.train)}) holds no text. Give it some.")

    counts = {"train": dict(totals)}
    scored_tokens = config.validation.most_rows(config.train.batch_size, data.seq_len) * data.seq_len
    for source in sources.validation:
        limit = scored_tokens if source.is_stream and scored_tokens else None
        counts[f"validation/{source.name}"] = prefill(source.name, parts(source), cache, limit, shard, shards)
    return counts
