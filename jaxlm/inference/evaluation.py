"""`jaxlm.evaluate`, which scores a model on data sources and on the tasks of lm-evaluation-harness."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxlm.config import DataConfig, updated
from jaxlm.console import track
from jaxlm.convert.loading import instantiate
from jaxlm.convert.references import IN_MEMORY, open_model
from jaxlm.convert.stored import StoredModel
from jaxlm.data.batch import Batch
from jaxlm.data.corpus import open_corpus
from jaxlm.data.sources import open_sources
from jaxlm.errors import UserError, require_extra
from jaxlm.inference.scoring import Scoring, score, scoring_batch_size
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import cast_for_inference
from jaxlm.models.weights import weights_of
from jaxlm.parallel.mesh import make_mesh
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

DATA_SETTINGS = (
    "task", "labels", "column", "label_column", "encoding", "split", "pad_id", "bin_dtype", "cache_dir", "seq_len",
    "separator", "fields", "roles", "turns",
)  # fmt: skip
"""The fields of `DataConfig` that `jaxlm evaluate` offers as flags."""

Scores = dict[str, dict[str, float]]
"""The metrics of each data set or task, by its name."""


def evaluate(
    model: LanguageModel | str | Path,
    *,
    tokenizer: Tokenizer | str | None = None,
    data: str | Path | Sequence[str | Path] = (),
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    shots: int | None = None,
    chat: bool = False,
    precision: str = "auto",
    **data_settings: object,
) -> dict[str, Scores]:
    """Scores a model, and returns what `jaxlm evaluate --json` prints.

    The result looks like `{"data": {"test": {"loss": 2.9, ...}}, "tasks": {"piqa": {"acc": 0.68, ...}}}`.

    Args:
        model: A model from `jaxlm.load`, a callback's `run.model`, or any path or name that `jaxlm.load` takes.
        tokenizer: It is required for a model in memory. For any other, it replaces the model's own tokenizer.
        data: The data sources to score. If there are none and no tasks, a run is scored on its own validation files.
        tasks: Tasks of lm-evaluation-harness, by name or as YAML files.
        limit: The largest number of rows to score from each source, and of examples from each task.
        shots: The number of few-shot examples in a task's prompts. By default, each task decides.
        chat: Whether to put the tasks' prompts through the chat template.
        precision: The precision to load the model in, as for `jaxlm.load`. A model in memory keeps its own.
        **data_settings: Fields of `DataConfig`, such as `seq_len` or `task`. For a run, its own are the defaults.
    """
    if isinstance(tasks, str):
        tasks = [tasks]
    stored = open_model(model, tokenizer=tokenizer)
    config = check_evaluation(stored, data, tasks, limit, data_settings, chat)
    if isinstance(model, LanguageModel):
        tokenizer = stored.require_tokenizer(IN_MEMORY)
        if precision != "auto":
            raise UserError(f"precision={precision!r} cannot change a model in memory. Give it to jaxlm.load.")
    else:
        tokenizer = stored.require_tokenizer(model)
        model = instantiate(stored, model, precision, keep_values=False)
    return run_evaluation(cast_for_inference(model), tokenizer, config, tasks, limit, shots, chat)


def check_evaluation(
    stored: StoredModel,
    sources: object,
    tasks: Sequence[str],
    limit: int | None,
    settings: Mapping[str, object],
    chat: bool,
) -> DataConfig:
    """Checks the arguments before any weights are read. Returns a data config whose `validation` is what to score."""
    if limit is not None and limit < 1:
        raise UserError(f"--limit {limit} leaves nothing to score. Give 1 or more.")
    if chat and not tasks:
        raise UserError("--chat applies the chat template to --tasks. To score a file of chats, give --task chat.")
    if tasks:
        require_extra("eval", "--tasks")

    defaults = stored.data or DataConfig()
    if not sources:
        sources = () if tasks else defaults.validation
    data = updated(defaults, {**settings, "train": (), "validation": sources})
    if not data.validation and not tasks:
        raise UserError("There is nothing to evaluate on. Give --data a source, or --tasks a task.")

    context = stored.config.max_position_embeddings
    if stored.prompt is not None:
        context -= len(stored.prompt)
    if "seq_len" in settings and data.seq_len > context:
        raise UserError(
            f"--seq-len {data.seq_len} is beyond the model's context of {context}. Lower it or, if the model was made "
            "for more, raise max_position_embeddings with --set."
        )
    return dataclasses.replace(data, seq_len=min(data.seq_len, context))


def run_evaluation(
    model: LanguageModel,
    tokenizer: Tokenizer,
    data: DataConfig,
    tasks: Sequence[str],
    limit: int | None,
    shots: int | None,
    chat: bool,
) -> dict[str, Scores]:
    """Scores a loaded model on `data`, as `check_evaluation` returned it, and on the tasks."""
    results: dict[str, Scores] = {"data": {}, "tasks": {}}
    if data.validation:
        results["data"] = evaluate_data(model, tokenizer, data, limit)
    if tasks:
        from jaxlm.inference.harness import evaluate_tasks  # here, because the harness is an optional dependency

        with contextlib.redirect_stdout(sys.stderr):  # the harness prints, and stdout is only for results
            results["tasks"] = evaluate_tasks(model, tokenizer, tasks, limit, shots, chat)
    return results


def evaluate_data(model: LanguageModel, tokenizer: Tokenizer, data: DataConfig, max_rows: int | None) -> Scores:
    """Returns the metrics of each data set in `data.validation`."""
    packed = model.separates_documents
    data = dataclasses.replace(data, train=(), mask_documents=data.mask_documents and packed)
    sources = dataclasses.replace(open_sources(data, {}), train=[])
    any_weight = next(iter(weights_of(model).values()))
    mesh = make_mesh(list(jnp.asarray(any_weight).devices()))
    scoring = Scoring(paired=data.task == "preference")
    max_batch_size = scoring_batch_size(model, data.sides * data.seq_len)

    with open_corpus(data, sources, tokenizer, 0, causal=model.config.causal, packed=packed) as corpus:

        def score_set(name: str, rows: list[Any], text_bytes: int) -> dict[str, float]:
            batch_size = min(max_batch_size, len(rows))
            targets = 0

            def make_batches() -> Iterator[Batch]:
                nonlocal targets
                for first in track(range(0, len(rows), batch_size), name):
                    batch = corpus.pack(rows[first : first + batch_size], batch_size)
                    targets += int(batch.weights.sum())
                    yield batch

            log.info("Scoring %d row(s) of %s.", len(rows), name)
            metrics = score(model, make_batches(), mesh, text_bytes, scoring)
            model.require_no_overflow(metrics["loss"])
            return metrics | {"targets": targets}

        sets = corpus.validation_sets(max_rows)
        return {name: score_set(name, rows, text_bytes) for name, (rows, text_bytes) in sets.items()}
