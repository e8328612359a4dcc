"""Tokenizes beforehand what a run will read."""

import collections
import datetime
import logging
from collections.abc import Mapping
from typing import NamedTuple

from jaxlm.config import Config
from jaxlm.data.cache import prefill
from jaxlm.data.corpus import Corpus, ExampleCorpus, count_rows_elsewhere, show_examples, tokens_to_read
from jaxlm.data.parts import choose_samples, parts, parts_in_order
from jaxlm.data.room import Stretch, require_room
from jaxlm.errors import UserError
from jaxlm.launch.plan.data import open_stage_corpus, open_stage_sources
from jaxlm.launch.plan.tokenizer import settle_tokenizer
from jaxlm.launch.request import make_request
from jaxlm.launch.settings.resolve import resolve

log = logging.getLogger(__name__)

Counts = dict[str, dict[str, int]]
_MOST_SHOWN = 10_000


class Prepared(NamedTuple):
    counts: Counts
    """The documents and tokens of the training data, held-out slice included, and of each validation set."""
    examples: list[str]


def prepare(config: Config | None, overrides: Mapping[str, object], shard: int, shards: int, show: int = 0) -> Prepared:
    """Local files are tokenized whole, and a stream as far as the run will read it. `show` counts examples."""
    if not 0 <= show <= _MOST_SHOWN:
        raise UserError(f"--show {show} is not a number of examples from 0 to {_MOST_SHOWN:,}.")
    if not 0 <= shard < shards:
        raise UserError(f"--shard {shard} is not one of --shards {shards}, which count from 0.")
    of_a_run = config is None and "run_dir" in overrides
    config = None if of_a_run else config or Config()
    resolved = resolve(make_request(config, overrides, fresh=not of_a_run, allow_changes=True))
    stages = resolved.config.in_each_stage()
    opened = open_stage_sources(resolved, range(len(stages)))
    tokenizer = settle_tokenizer(resolved, opened[0].sources, datetime.date.today())[1]
    positions: collections.Counter[str] = collections.Counter()  # at the end of the run
    for index, stage in enumerate(stages):
        positions[opened[index].fingerprint] += resolved.config.lengths[index] * stage.train.batch_size
    mixtures = opened[len(stages) - 1].mixtures
    result = Prepared({}, [])
    reached: collections.Counter[object] = collections.Counter()  # the tokens of some files that earlier stages read
    for index, (sources, data, _) in opened.items():
        stage = stages[index]
        if any(earlier.data == stage.data for earlier in stages[:index]):
            continue
        corpus = open_stage_corpus(stage, sources, tokenizer, packed=stage.adapter.kind != "prompt")
        counts = {}
        if isinstance(corpus, Corpus):
            corpus = corpus.after(count_rows_elsewhere(mixtures, data, positions))
            counts = _fill(stage, corpus, positions[data], reached, shard, shards)
        if show or isinstance(corpus, ExampleCorpus):
            corpus.draw_holdout(stage.validation, stage.train.batch_size)
            with corpus:
                if isinstance(corpus, ExampleCorpus):
                    counts = _count(corpus, supervised=bool(show))
                result.examples.extend(show_examples(corpus, show))
        result.counts.update({(f"stage{index + 1}/{name}" if index else name): x for name, x in counts.items()})
    return result


def _count(corpus: ExampleCorpus, supervised: bool) -> Counts:
    sets = {"train": corpus.train} | {f"validation/{name}": [rows] for name, rows in corpus.validation.items()}
    counts = {}
    for name, sources in sets.items():
        examples = [rows.examples for rows in sources]
        counts[name] = {"documents": sum(map(len, examples)), "tokens": sum(int(x.lengths.sum()) for x in examples)}
        if supervised:
            counts[name]["supervised"] = sum(int(x.supervised.sum()) for x in examples)
    return counts


def _fill(
    config: Config, corpus: Corpus, end: int, reached: collections.Counter[object], shard: int, shards: int
) -> Counts:
    data, sources, cache = config.data, corpus.sources, corpus.cache
    log.info("The token cache is %s.", cache.folder)
    require_room([Stretch(corpus, 0, end)])
    totals = collections.Counter(documents=0, tokens=0)
    for source, rows in zip(sources.train, corpus.counts(end), strict=True):
        reached[source.readings] += tokens_to_read(data, source, rows)
        enough = reached[source.readings] if source.is_stream and data.shuffle_window else None
        for part in choose_samples(parts(source)) if enough and not sources.validation else ():
            prefill(source.name, [part], cache, 1, shard, shards)  # the holdout is drawn from these first chunks
        totals.update(prefill(source.name, parts_in_order(source), cache, enough, shard, shards))
    if shards == 1 and not totals["tokens"]:
        raise UserError(f"The training data ({' '.join(data.train)}) holds no text. Give it some.")
    result = {"train": dict(totals)}
    scored = config.validation.most_rows(config.train.batch_size, data.seq_len) * data.seq_len
    for source in sources.validation:
        enough = scored if source.is_stream and scored else None
        result[f"validation/{source.name}"] = prefill(source.name, parts(source), cache, enough, shard, shards)
    return result
