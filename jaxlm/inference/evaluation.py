"""`jaxlm.evaluate` scores models by their loss, by their answers, and on the tasks of lm-evaluation-harness."""

import contextlib
import dataclasses
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxlm.config import DataConfig, updated
from jaxlm.config.sections import Sampling
from jaxlm.console import make_bar, printable, track
from jaxlm.convert.loading import instantiate
from jaxlm.convert.references import IN_MEMORY, open_model
from jaxlm.convert.stored import StoredModel
from jaxlm.data.batch import Batch
from jaxlm.data.corpus import Corpus, open_corpus
from jaxlm.data.packing import Layout, Packer
from jaxlm.data.prompts import Prompt, PromptReader, find_references, recognize_records
from jaxlm.data.readers.items import Items, holds_sources
from jaxlm.data.readers.text import RECORD_LIMIT
from jaxlm.data.sources import Source, Sources, open_sources
from jaxlm.errors import UserError, require_extra
from jaxlm.files import json_line, local, write_bytes
from jaxlm.inference.answer_file import check_output, format_answer
from jaxlm.inference.answer_scores import choose_answer_length, score_answers, spread_evenly, summarize_scores
from jaxlm.inference.answering import answer_prompts, warn_of_cut_answers
from jaxlm.inference.held_out import for_tokenizer, read_holdout
from jaxlm.inference.scorers import Scorer, ScorerRef, list_columns, load_scorers
from jaxlm.inference.scoring import Scoring, score, scoring_batch_size
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import cast_for_inference
from jaxlm.models.weights import weights_of
from jaxlm.parallel.mesh import make_mesh
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.messages import parse_json

log = logging.getLogger(__name__)

_PACKED_TOGETHER = 32  # pairs or labelled texts, for each row of a micro-batch

DATA_SETTINGS = (
    "task", "labels", "column", "label_column", "encoding", "split", "pad_id", "bin_dtype", "cache_dir", "seq_len",
    "separator", "fields", "roles", "turns",
)  # fmt: skip
"""The fields of `DataConfig` that `jaxlm evaluate` offers as flags."""

Scores = dict[str, dict[str, float]]
"""The metrics of each data set or task, by its name."""
Results = dict[str, Scores]
"""One model's scores on `data`, and on `tasks`."""
ModelRef = LanguageModel | str | Path


def evaluate(
    model: ModelRef | Sequence[ModelRef],
    *,
    tokenizer: Tokenizer | str | None = None,
    data: Any = (),
    score: ScorerRef | Sequence[ScorerRef] = (),
    answers: str | Path | None = None,
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    shots: int | None = None,
    chat: bool = False,
    precision: str = "auto",
    **settings: object,
) -> dict[str, Any]:
    """Scores a model, and returns what `jaxlm evaluate --json` prints.

    The result looks like `{"data": {"test": {"loss": 2.9, ...}}, "tasks": {"piqa": {"acc": 0.68, ...}}}`. For a list of
    models, it is a dict with such a result for each model's name.

    Args:
        model: A model from `jaxlm.load`, a callback's `run.model`, any path or name that `jaxlm.load` takes, or a list
            of those.
        tokenizer: It is required for a model in memory. For any other, it replaces the model's own tokenizer.
        data: The sources to score, or data in memory: a list of records or texts, a `datasets.Dataset`, or a dict of
            those by name. With neither data nor tasks, it is the validation data or the holdout of the first run.
        score: Scorers of generated answers: built-in names, `FILE.py:FUNCTION`, or functions.
        answers: A JSON Lines file in which to keep the answers and their scores.
        tasks: Tasks of lm-evaluation-harness, by name or as YAML files.
        limit: The largest number of rows to score from each source, of records to answer, and of a task's examples.
        shots: The number of few-shot examples in a task's prompts. By default, each task decides.
        chat: Whether to put the tasks' prompts through the chat template.
        precision: The precision to load the model in, as for `jaxlm.load`. A model in memory keeps its own.
        **settings: Fields of `DataConfig`, such as `seq_len` or `task`. Those of the first run are the defaults. Also
            the sampling settings of `generate`, for the answers, which are greedy by default.
    """
    is_list = isinstance(model, list | tuple)
    refs: Any = model if is_list else [model]
    candidates = []
    for index, ref in enumerate(refs):
        stored = open_model(ref, tokenizer=tokenizer)
        if not isinstance(ref, LanguageModel):
            candidates.append(Candidate.from_stored(stored, str(ref), precision))
        elif precision == "auto":
            name = f"model {index + 1}" if is_list else IN_MEMORY
            candidates.append(Candidate.from_memory(stored, name, ref))
        else:
            raise UserError(f"precision={precision!r} cannot change a model in memory. Give it to jaxlm.load.")

    sampling_names = {field.name for field in dataclasses.fields(Sampling)}
    request = EvaluationRequest(
        data=data,
        data_settings={name: value for name, value in settings.items() if name not in sampling_names},
        scorers=load_scorers(score),
        sampling={name: value for name, value in settings.items() if name in sampling_names},
        answers_file=local(answers) if answers else None,
        tasks=[tasks] if isinstance(tasks, str) else tasks,
        limit=limit,
        shots=shots,
        chat=chat,
    )
    results = evaluate_models(candidates, request)
    return results if is_list else results[candidates[0].name]


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate. Its weights are loaded only when its turn comes."""

    name: str
    stored: StoredModel
    load: Callable[[], LanguageModel]

    @classmethod
    def from_stored(cls, stored: StoredModel, name: str, precision: str) -> "Candidate":
        return cls(name, stored, lambda: instantiate(stored, name, precision, keep_values=False))

    @classmethod
    def from_memory(cls, stored: StoredModel, name: str, model: LanguageModel) -> "Candidate":
        return cls(name, stored, lambda: model)


@dataclass(frozen=True)
class EvaluationRequest:
    """What to measure. `evaluate` describes the fields."""

    data: Any
    data_settings: Mapping[str, object]
    scorers: Sequence[Scorer]
    sampling: Mapping[str, object]
    answers_file: Path | None
    tasks: Sequence[str]
    limit: int | None
    shots: int | None
    chat: bool


@dataclass(frozen=True)
class _Data:
    """The data for all models."""

    config: DataConfig
    """Its `validation` has the sources."""
    items: Mapping[str, Any]
    """Data in memory, by name."""
    holdout_tokenizer: Tokenizer | None
    """If `items` is a run's holdout, the run's tokenizer."""
    is_default: bool
    """Whether the data is the run's own, and was not given by the user."""
    answer_tokens: int | None
    """If the run has sampled its own answers, how long those could be."""


@dataclass(frozen=True)
class _DataSet:
    """A data set, as one model is going to read it."""

    source: Source
    config: DataConfig
    has_loss: bool
    prompts: list[Prompt] = field(default_factory=list)
    answer_tokens: int | None = None


def evaluate_models(candidates: Sequence[Candidate], request: EvaluationRequest) -> dict[str, Results]:
    """Returns each model's results by its name. The data is checked for all models before any weights are read."""
    _check_request(candidates, request)
    defaults = next((one.stored for one in candidates if one.stored.data), candidates[0].stored)
    data = _choose_data(defaults, request)
    data_sets = {one.name: _open_data_sets(one, data, request) for one in candidates}

    results = {}
    answer_lines: list[bytes] = []
    for candidate in candidates:
        if len(candidates) > 1:
            log.info("Evaluating %s.", candidate.name)
        results[candidate.name] = _evaluate_model(candidate, data_sets[candidate.name], request, answer_lines)
        if request.answers_file:
            write_bytes(request.answers_file, b"".join(answer_lines))
    return results


def _check_request(candidates: Sequence[Candidate], request: EvaluationRequest) -> None:
    names = [candidate.name for candidate in candidates]
    if not names or len(set(names)) < len(names):
        raise UserError(f"Give one or more models, and each only once. These were given: {', '.join(names) or 'none'}.")
    if request.limit is not None and request.limit < 1:
        raise UserError(f"--limit {request.limit} leaves nothing to score. Give 1 or more.")
    if request.chat and not request.tasks:
        raise UserError("--chat applies the chat template to --tasks. To score a file of chats, give --task chat.")
    if (request.sampling or request.answers_file) and not request.scorers:
        raise UserError("--answers and the sampling flags are for generated answers. Add --score, such as exact_match.")
    if request.answers_file and request.answers_file.exists() and not _holds_scored_answers(request.answers_file):
        raise UserError(f"{request.answers_file} exists, and is not from an earlier evaluation. Choose another name.")
    updated(Sampling(), request.sampling)  # refuses a bad value
    if request.tasks:
        require_extra("eval", "--tasks")


def _holds_scored_answers(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        first_line = parse_json(stream.readline(RECORD_LIMIT).decode(errors="replace"))
    return isinstance(first_line, dict) and first_line.keys() >= {"answer", "scores", "model", "set"}


def _choose_data(defaults: StoredModel, request: EvaluationRequest) -> _Data:
    """Without data in the request, `defaults` supplies it, if that model is a run."""
    stored_config = defaults.data or DataConfig()
    answer_tokens = None
    if stored_config.samples_answers and defaults.run_folder:
        answer_tokens = defaults.run_folder.config(defaults.step).objective.sample_tokens
        stored_config = dataclasses.replace(stored_config, seq_len=stored_config.seq_len + answer_tokens)
    sources: Any = ()
    items = {}
    holdout_tokenizer = None
    if isinstance(request.data, Mapping):
        items = dict(request.data)
    elif request.data is None or holds_sources(request.data):
        sources = request.data
    else:
        items = {"data": request.data}

    is_default = not sources and not items
    if is_default and (request.scorers or not request.tasks):
        if stored_config.validation:
            sources = stored_config.validation
        elif defaults.run_folder:
            items = read_holdout(defaults)
            holdout_tokenizer = defaults.tokenizer
        else:
            raise UserError("There is nothing to evaluate on. Give --data a source, or --tasks a task.")
    config = updated(stored_config, {**request.data_settings, "train": (), "validation": sources})
    return _Data(config, items, holdout_tokenizer, is_default, answer_tokens)


def _open_data_sets(candidate: Candidate, data: _Data, request: EvaluationRequest) -> list[_DataSet]:
    config = data.config
    stored = candidate.stored
    tokenizer = stored.require_tokenizer(candidate.name)
    if "seq_len" in request.data_settings and config.seq_len > stored.context:
        raise UserError(
            f"--seq-len {config.seq_len} is beyond the model's context of {stored.context}. Lower it or, if the model "
            "was made for more, raise max_position_embeddings with --set."
        )

    in_memory = []
    for name, items in data.items.items():
        if data.holdout_tokenizer:
            items = for_tokenizer(items, data.holdout_tokenizer, tokenizer)
        in_memory.append(Items(items, str(name)))
    entries = (*config.validation, *(one.entry for one in in_memory))
    config = dataclasses.replace(config, validation=entries, seq_len=min(config.seq_len, stored.context))
    sources = open_sources(config, {}, in_memory).validation
    if request.answers_file:
        check_output(request.answers_file, sources)
    data_sets = [_open_data_set(candidate, source, config, request, data.is_default) for source in sources]
    return [dataclasses.replace(data_set, answer_tokens=data.answer_tokens) for data_set in data_sets]


def _open_data_set(
    candidate: Candidate, source: Source, config: DataConfig, request: EvaluationRequest, is_default_data: bool
) -> _DataSet:
    stored = candidate.stored
    tokenizer = stored.require_tokenizer(candidate.name)
    if config.samples_answers and not request.scorers:
        if is_default_data and not recognize_records(source, config).tasks:
            raise UserError(f"{source.name} has only prompts, and so no loss. Give --score the run's rewards.")
        config = dataclasses.replace(config, task="text")
    is_recognized = config.task == "text" or config.has_turns
    if (
        config.samples_answers and find_references(source, config) is None
    ):  # such as a list that only a reward understands
        is_recognized = False
    if "task" not in request.data_settings and not config.column and is_recognized:
        tasks, fields, _ = recognize_records(source, config)
        if request.scorers:  # the loss should be that of the answers, and not of a text column beside them
            tasks = [task for task in tasks if task != "text"]
        if tasks and config.task not in tasks:
            config = dataclasses.replace(config, task=tasks[0])
        if config.task == "chat":
            config = dataclasses.replace(config, fields=fields)
    if not request.scorers:
        return _DataSet(source, config, has_loss=True)

    prompt_config = config
    if "task" not in request.data_settings and config.task == "text":
        prompt_config = dataclasses.replace(config, task=stored.prompt_task)
    prompts = list(PromptReader(prompt_config, tokenizer, stored.context).read(source, skip_long=is_default_data))
    if not prompts:
        raise UserError(f"{source.name} holds no record to answer. Give --data a file that has some.")
    for scorer in request.scorers:
        scorer.check(prompts, list_columns(prompts))
    has_references = any(prompt.reference for prompt in prompts)
    has_targets = config.task != "text" and not config.samples_answers
    can_encode_answers = has_targets and (config.task != "chat" or bool(tokenizer.chat_template))
    return _DataSet(source, config, has_references and can_encode_answers, spread_evenly(prompts, request.limit))


def _evaluate_model(
    candidate: Candidate, data_sets: Sequence[_DataSet], request: EvaluationRequest, answer_lines: list[bytes]
) -> Results:
    """Also adds a line for each answer to `answer_lines`."""
    model = cast_for_inference(candidate.load())
    tokenizer = candidate.stored.require_tokenizer(candidate.name)
    results: Results = {"data": {}, "tasks": {}}
    for data_set in data_sets:
        name = data_set.source.name
        metrics = _measure_loss(model, tokenizer, data_set, request.limit) if data_set.has_loss else {}
        if data_set.prompts:
            length = data_set.answer_tokens or choose_answer_length(data_set.prompts, tokenizer)
            sampling = updated(Sampling(length, temperature=0), request.sampling)
            with make_bar() as bar:
                answers = answer_prompts(model, tokenizer, data_set.prompts, sampling)
                with_scores = score_answers(answers, list_columns(data_set.prompts), request.scorers)
                scored = list(bar.track(with_scores, len(data_set.prompts), description=printable(name)))
            cut = sum(one.answer.completion.finish_reason == "length" for one in scored)
            warn_of_cut_answers(cut, len(scored), sampling)
            metrics |= summarize_scores(scored) | {"answers": len(scored)}
            for answer, scores in scored:
                answer_lines.append(json_line(format_answer(answer, scores=scores, model=candidate.name, set=name)))
        results["data"][name] = metrics

    if request.tasks:
        from jaxlm.inference.harness import evaluate_tasks  # here, because the harness is an optional dependency

        with contextlib.redirect_stdout(sys.stderr):  # the harness prints, and stdout is only for results
            results["tasks"] = evaluate_tasks(
                model, tokenizer, request.tasks, request.limit, request.shots, request.chat
            )
    return results


def read_batches(stored: StoredModel, name: str, sources: Sequence[str], tokens: int, seq_len: int) -> list[Batch]:
    """Returns about `tokens` tokens of data in batches of one row, which are read as `evaluate` reads them."""
    seq_len = min(seq_len, stored.context)
    if stored.data:  # a run's names for keys and roles carry over, but not its task
        stored = dataclasses.replace(stored, data=DataConfig(fields=stored.data.fields, roles=stored.data.roles))
    request = EvaluationRequest(sources, {"seq_len": seq_len}, (), {}, None, (), None, None, chat=False)
    data_sets = _open_data_sets(Candidate.from_stored(stored, name, "fp32"), _choose_data(stored, request), request)
    batches = []
    for data_set in data_sets:
        with _open_corpus(data_set, stored.require_tokenizer(name), causal=True, packed=True) as corpus:
            rows, _ = corpus.validation_sets(math.ceil(tokens / seq_len / len(data_sets)))[data_set.source.name]
            batches += [corpus.pack([row], 1) for row in rows]
    return batches


def _open_corpus(data_set: _DataSet, tokenizer: Tokenizer, causal: bool, packed: bool) -> Corpus:
    config = dataclasses.replace(data_set.config, mask_documents=data_set.config.mask_documents and packed)
    sources = Sources(train=[], validation=[data_set.source])
    return open_corpus(config, sources, tokenizer, 0, causal=causal, packed=packed)


def _measure_loss(
    model: LanguageModel, tokenizer: Tokenizer, data_set: _DataSet, max_rows: int | None
) -> dict[str, float]:
    config = data_set.config
    name = data_set.source.name
    any_weight = next(iter(weights_of(model).values()))
    mesh = make_mesh(list(jnp.asarray(any_weight).devices()))

    with _open_corpus(data_set, tokenizer, model.config.causal, model.separates_documents) as corpus:
        rows, text_bytes = corpus.validation_sets(max_rows)[name]
        batch_size = min(scoring_batch_size(model, config.sides * config.seq_len), len(rows))
        packer = None
        if config.packs_batches and model.takes_branches:
            widest = config.sides * corpus.width
            layout = Layout(min(scoring_batch_size(model, widest), len(rows)), widest)
            packer = Packer(config.sides, mesh.size, widest, (layout,), model.sharing_limit)
            batch_size = min(_PACKED_TOGETHER * layout.rows, len(rows))
        targets = 0

        def make_batches() -> Iterator[Batch]:
            nonlocal targets
            for first in track(range(0, len(rows), batch_size), name):
                batch = corpus.pack(rows[first : first + batch_size], batch_size)
                targets += int(batch.weights.sum())
                yield from packer.micro_batches(packer.pack(batch)) if packer else [batch]

        log.info("Measuring the loss on %s.", name)
        metrics = score(model, make_batches(), mesh, text_bytes, Scoring(paired=config.task == "preference"))
    model.require_no_overflow(metrics["loss"])
    return metrics | {"targets": targets}
