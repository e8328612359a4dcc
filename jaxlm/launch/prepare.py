"""`jaxlm prepare` fills the token cache with what a run will read, so that training need not wait for it."""

import collections
import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from jaxlm.config import Config
from jaxlm.config.run import DEFAULT_CONFIG
from jaxlm.data.prefill import Counts, Prefiller
from jaxlm.data.preview import show_examples
from jaxlm.errors import UserError
from jaxlm.launch.data import count_rows_elsewhere, open_stage_corpus, open_stage_sources
from jaxlm.launch.plan import check_tokenizer
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.launch.tokenizer import open_tokenizer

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
    request = make_request(config, overrides, fresh=not is_existing_run, allow_changes=True)
    if config is None and not is_existing_run and not request.is_fine_tune:  # a fine-tune chooses its own settings
        request = make_request(DEFAULT_CONFIG, overrides, fresh=True, allow_changes=True)
    resolved = resolve(request, use_devices=False)
    stages = resolved.config.in_each_stage()
    opened = open_stage_sources(resolved, range(len(stages)))
    tokenizer = open_tokenizer(resolved, opened[0].sources)
    check_tokenizer(resolved, tokenizer)

    final_positions: collections.Counter[str] = collections.Counter()
    for index, stage in enumerate(stages):
        final_positions[opened[index].fingerprint] += resolved.config.lengths[index] * stage.train.batch_size
    mixtures = opened[len(stages) - 1].mixtures
    prefiller = Prefiller(shard, shards, count_supervised=bool(show))
    result = Prepared({}, [])
    for index, (sources, fingerprint, _) in opened.items():
        stage = stages[index]
        if any(earlier.data == stage.data for earlier in stages[:index]):
            continue
        corpus = open_stage_corpus(stage, sources, tokenizer, packed=stage.adapter.kind != "prompt")
        corpus = corpus.after(count_rows_elsewhere(mixtures, fingerprint, final_positions))
        with contextlib.closing(corpus):
            counts = prefiller.fill(corpus, stage, final_positions[fingerprint])
            if show:
                corpus.draw_holdout(stage.validation, stage.train.batch_size)
                corpus.open()
                result.examples.extend(show_examples(corpus, show))
        prefix = f"stage{index + 1}/" if index else ""
        result.counts.update({prefix + name: count for name, count in counts.items()})
    return result
