"""Tokenizes beforehand what a run will read."""

import logging
import math
from collections.abc import Mapping

from jaxlm.config import Config
from jaxlm.data.cache import TokenCache
from jaxlm.data.order import Mixture
from jaxlm.data.prefill import prefill
from jaxlm.data.sources import Sources, open_sources
from jaxlm.data.tasks.corpus import HOLDOUT_ONE_IN, allowance
from jaxlm.data.tasks.example_corpus import ExampleCorpus
from jaxlm.errors import UserError
from jaxlm.launch.plan import open_stage_corpus
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.launch.tokenizer import settle_tokenizer

log = logging.getLogger(__name__)

Counts = dict[str, dict[str, int]]


def prepare(config: Config | None, overrides: Mapping[str, object], shard: int, shards: int) -> Counts:
    """Returns the documents and tokens of the training data, held-out slice included, and of each validation set.

    Local files are tokenized whole, and a stream as far as the run will read it.
    """
    if not 0 <= shard < shards:
        raise UserError(f"--shard {shard} is not one of --shards {shards}, which count from 0.")
    of_a_run = config is None and "run_dir" in overrides
    config = None if of_a_run else config or Config()
    resolved = resolve(make_request(config, overrides, fresh=not of_a_run, allow_changes=True))
    stages = resolved.config.in_each_stage()
    sources = [open_sources(stage.data, resolved.pins) for stage in stages]
    tokenizer = settle_tokenizer(resolved, sources[0])[1]
    result: Counts = {}
    for index, stage in enumerate(stages):
        sharing = [other for other in range(len(stages)) if stages[other].data == stage.data]
        if stage.train.epochs and stage.data.task == "text":
            sources[index].require_finite("--train.epochs")
        if index != sharing[0]:
            continue
        corpus = open_stage_corpus(stage, sources[index], tokenizer, packed=stage.adapter.kind != "prompt")
        if isinstance(corpus, ExampleCorpus):
            counts = _count(corpus)
        else:
            rows = sum(resolved.config.lengths[other] * stages[other].train.batch_size for other in sharing)
            counts = _fill(stage, sources[index], corpus.cache, rows, shard, shards)
        result |= {(f"stage{index + 1}/{name}" if index else name): count for name, count in counts.items()}
    return result


def _count(corpus: ExampleCorpus) -> Counts:
    """Examples have no cache, so this only checks them."""
    with corpus:
        parts = {"train": [row for rows in corpus.train for row in rows]}
        parts |= {f"validation/{name}": rows for name, rows in corpus.validation.items()}
    lengths = {name: [len(example.tokens) for row in rows for example in row] for name, rows in parts.items()}
    return {name: {"documents": len(each), "tokens": sum(each)} for name, each in lengths.items()}


def _fill(config: Config, sources: Sources, cache: TokenCache, used: int, shard: int, shards: int) -> Counts:
    data, batch_size = config.data, config.train.batch_size
    log.info("The token cache is %s.", cache.folder)
    totals = {"documents": 0, "tokens": 0}
    rows = Mixture([source.weight or 1 for source in sources.train]).counts(used)
    for source, needed in zip(sources.train, rows, strict=True):
        window, held_out = allowance(data, sources, source)
        read = max(held_out + math.ceil(needed / window) * window * data.seq_len, held_out * HOLDOUT_ONE_IN)
        enough = read if source.is_stream and data.shuffle_window else None
        counts = prefill(source, cache, enough, shard, shards)
        totals = {key: total + counts[key] for key, total in totals.items()}
    if shards == 1 and not totals["tokens"]:
        raise UserError(f"The training data ({' '.join(data.train)}) holds no text. Give it some.")
    result = {"train": totals}
    for source in sources.validation:
        scored = config.validation.batches * batch_size * data.seq_len
        enough = scored if source.is_stream and scored else None
        result[f"validation/{source.name}"] = prefill(source, cache, enough, shard, shards)
    return result
