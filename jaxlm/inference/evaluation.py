"""Scores a model on any source, and on the harness's tasks."""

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
from jaxlm.inference.scoring import Scoring, rows_at_a_time, score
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

Scores = dict[str, dict[str, float]]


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
    """Returns what `jaxlm evaluate --json` prints: under `data` and `tasks`, the metrics of each by its name.

    Args:
        model: From `jaxlm.load` or a callback's `run.model`, or anything that `jaxlm.load` takes.
        tokenizer: Needed for a model in memory. Otherwise, one to use in place of the model's own.
        data: Sources. With none and no tasks, a run's own validation files.
        tasks: Of lm-evaluation-harness, by name or as YAML files.
        limit: The most rows of each source, and examples of each task.
        shots: Examples in each of a task's prompts. None: as the task says.
        chat: Put the tasks' prompts through the chat template.
        precision: As for `jaxlm.load`. A model in memory keeps its own.
        **data_settings: Fields of `DataConfig`, such as `seq_len` or `task`. A run's own are the defaults.
    """
    tasks = [tasks] if isinstance(tasks, str) else tasks
    stored = open_model(model, tokenizer=tokenizer)
    config = check_evaluation(stored, data, tasks, limit, data_settings, chat)
    tokenizer = stored.require_tokenizer(IN_MEMORY if isinstance(model, LanguageModel) else model)
    if not isinstance(model, LanguageModel):
        model = instantiate(stored, model, precision, keep_values=False)
    elif precision != "auto":
        raise UserError(f"precision={precision!r} cannot change a model in memory. Give it to jaxlm.load.")
    return run_evaluation(cast_for_inference(model), tokenizer, config, tasks, limit, shots, chat)


def check_evaluation(
    stored: StoredModel,
    sources: object,
    tasks: Sequence[str],
    limit: int | None,
    settings: Mapping[str, object],
    chat: bool,
) -> DataConfig:
    """Refuses what it can before the weights are read. Returns the data's settings, with the sources to score."""
    if limit is not None and limit < 1:
        raise UserError(f"--limit {limit} leaves nothing to score. Give 1 or more.")
    if chat and not tasks:
        raise UserError("--chat applies the chat template to --tasks. To score a file of chats, give --task chat.")
    if tasks:
        require_extra("eval", "--tasks")
    own = stored.data or DataConfig()
    data = updated(own, {**settings, "train": (), "validation": sources or (() if tasks else own.validation)})
    if not (data.validation or tasks):
        raise UserError("There is nothing to evaluate on. Give --data a source, or --tasks a task.")
    context = stored.config.max_position_embeddings - (0 if stored.prompt is None else len(stored.prompt))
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
    results = {"data": evaluate_data(model, tokenizer, data, limit) if data.validation else {}, "tasks": {}}
    if tasks:
        from jaxlm.inference.harness import evaluate_tasks  # late, as the harness is optional

        with contextlib.redirect_stdout(sys.stderr):  # the harness prints
            results["tasks"] = evaluate_tasks(model, tokenizer, tasks, limit, shots, chat)
    return results


def evaluate_data(model: LanguageModel, tokenizer: Tokenizer, data: DataConfig, most_rows: int | None) -> Scores:
    """The metrics of each of `data.validation`'s sets, by name."""
    packed = model.separates_documents
    data = dataclasses.replace(data, train=(), mask_documents=data.mask_documents and packed)
    sources = dataclasses.replace(open_sources(data, {}), train=[])
    mesh = make_mesh(list(jnp.asarray(next(iter(weights_of(model).values()))).devices()))
    with open_corpus(data, sources, tokenizer, 0, causal=model.config.causal, packed=packed) as corpus:

        def batches(name: str, rows: list[Any], counts: list[int]) -> Iterator[Batch]:
            size = min(rows_at_a_time(model, data.sides * data.seq_len), len(rows))
            for first in track(range(0, len(rows), size), name):
                batch = corpus.pack(rows[first : first + size], size)
                counts.append(int(batch.weights.sum()))
                yield batch

        results = {}
        for name, (rows, text_bytes) in corpus.validation_sets(most_rows).items():
            log.info("Scoring %d row(s) of %s.", len(rows), name)
            counts: list[int] = []
            scoring = Scoring(paired=data.task == "preference")
            results[name] = score(model, batches(name, rows, counts), mesh, text_bytes, scoring)
            model.require_no_overflow(results[name]["loss"])
            results[name]["targets"] = sum(counts)
    return results
