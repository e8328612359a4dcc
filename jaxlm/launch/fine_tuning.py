"""Chooses the settings of a fine-tune from its model and its data, for a command that has no config.

Flags override each choice. The choices are stored like any other settings, so a resume does not make them again.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.config import Config, ObjectiveConfig, updated
from jaxlm.config.run import LENGTHS
from jaxlm.config.values import flag
from jaxlm.console import format_table
from jaxlm.data.profile import Profile, profile_records
from jaxlm.data.prompts import Prompt, PromptReader, find_references, recognize_records
from jaxlm.data.readers.files import DataFile
from jaxlm.data.readers.text import blocks
from jaxlm.data.sources import Sources, open_sources
from jaxlm.data.tasks.example_rows import choose_converter
from jaxlm.errors import UserError
from jaxlm.inference.answer_scores import choose_answer_length
from jaxlm.inference.scorers import is_json
from jaxlm.launch.request import Request
from jaxlm.objectives import OBJECTIVES
from jaxlm.parallel.devices import select_devices
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

# The rates are for SmolLM2-135M, whose width this is. docs/performance.md has the sweeps, and says which are missing.
_BASE_WIDTH = 576
_FULL_RATE = 2e-5
_LORA_RATE = 3e-4
_SOFT_PROMPT_RATE = 1e-2
# Learning a vocabulary is more like pre-training. A chat template's few markers are not a vocabulary.
_MIN_TOKENS_OF_A_VOCABULARY = 64
_VOCABULARY_FULL_RATE = 6e-4
_VOCABULARY_LORA_RATE = 2e-3

_WANTED_STEPS = 150
_MIN_BATCH_EXAMPLES = 4
_MAX_BATCH_EXAMPLES = 64
_MAX_BATCH_PROMPTS = 32  # each is answered several times
_MIN_SAMPLE_TOKENS = 256
_MAX_BATCH_TOKENS = 2**17  # of running text
_EXAMPLES_IN_A_ROW = 4  # with fewer, packing leaves much of a row empty
_MAX_ROW_FOR_PACKING = 1024
_ROW_MULTIPLE = 128  # attention kernels work in blocks of this size
_UNCUT = 2**17  # a row length at which records are measured whole
_BYTES_PER_TOKEN = 4
_VALIDATIONS = 4
_MAX_WORDS_TO_MATCH = 4
_MAX_CHARACTERS_TO_MATCH = 40  # for scripts without spaces


class _Size(NamedTuple):
    """The choices that follow from the amount of data."""

    settings: dict[str, Any]
    steps: float | None
    """An estimate of the run's length, if that is in epochs."""
    description: str


def choose_task(request: Request, config: Config, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Returns the task and the objective that the records are for, where the config has only the defaults."""
    data = config.data
    flags = request.overrides
    if config.objective.kind == "grpo":
        return {"data.task": choose_prompt_task(data.task, flags), **_choose_fields(request, config)}
    if config.objective.reward and "objective.reward" in flags:
        raise UserError(f"--objective.reward is for --objective.kind grpo, not {config.objective.kind}. Set that too.")
    settings: dict[str, Any] = {}
    if "data.task" not in flags and data.task == "text" and not config.stages:
        if data.labels:
            settings["data.task"] = "classification"
        elif not data.column:
            settings = _recognize_task(request, config, tokenizer)

    task = settings.get("data.task", data.task)
    if not _is_objective_given(request, config) and task not in OBJECTIVES[config.objective.kind].tasks:
        settings["objective.kind"] = next(kind for kind, other in OBJECTIVES.items() if task in other.tasks)
    return settings


def choose_prompt_task(task: object, flags: Mapping[str, object]) -> object:
    """GRPO reads any record as a prompt. As for `generate`, the task `text` means that the model continues a text."""
    if flags.get("data.task") == "text":
        return "raw_prompt"
    return "prompt" if task in ("text", "chat", "preference", "tokenized") else task


def _choose_fields(request: Request, config: Config) -> dict[str, Any]:
    config_describes_data = request.config is not None and request.config.data.task != "text"
    if "data.fields" in request.overrides or config_describes_data or config.stages:
        return {}
    source = open_sources(config.data, {}, request.code.items).train[0]
    fields = find_references(source, config.data)
    return {} if fields in (None, config.data.fields) else {"data.fields": fields}


def _is_objective_given(request: Request, config: Config) -> bool:
    is_default = config.objective.kind == ObjectiveConfig.kind and "objective.kind" not in request.overrides
    return request.code.objective is not None or not is_default


def _recognize_task(request: Request, config: Config, tokenizer: Tokenizer | None) -> dict[str, Any]:
    source = open_sources(config.data, {}, request.code.items).train[0]
    tasks, fields, target_column = recognize_records(source, config.data)
    if tasks == ["text"] and target_column and request.config is None:
        raise UserError(
            f"The records have a text, and also the column {target_column!r}. Say what to train on: the answers, as in "
            f"--data.fields text=prompt {target_column}=completion; the labels, as in --data.labels 0=bad 1=good; or "
            "the text alone, with --data.task text."
        )
    if _is_objective_given(request, config) and not request.code.objective:
        tasks = [task for task in tasks if task in OBJECTIVES[config.objective.kind].tasks] or tasks

    # Some files have each chat as a text too. That is used if a config reads it, or if there is no chat template.
    has_template = config.data.chat_template or (tokenizer and tokenizer.chat_template)
    if not tasks or tasks[0] == "text" or ("text" in tasks and (request.config or not has_template)):
        return {}
    if fields == config.data.fields:
        return {"data.task": tasks[0]}
    if "data.fields" in request.overrides:  # a flag would override the completed list
        missing = " ".join(fields)
        raise UserError(f"--data.fields has to name both the prompt and the answer, as in --data.fields {missing}.")
    return {"data.task": tasks[0], "data.fields": fields}


def choose_settings(
    request: Request, config: Config, tokenizer: Tokenizer, use_devices: bool, new_tokens: int
) -> dict[str, Any]:
    """Returns and logs the settings that no flag gives.

    `config` has the model's settings and the flags, and `new_tokens` counts the tokens that it has not learnt yet.
    """
    settings = choose_task(request, config, tokenizer)
    config = updated(config, settings)
    devices = len(select_devices(config.parallel)) if use_devices else 1
    sources = open_sources(config.data, {}, request.code.items)
    if config.data.task == "text":
        size = _size_for_text(request.overrides, config, sources, devices)
    else:
        size = _size_for_examples(request.overrides, config, sources, tokenizer, devices)

    settings |= size.settings
    if config.data.task == "text" and config.model.has_state and config.adapter.kind != "prompt":
        settings["data.mask_documents"] = True
    if not request.code.optimizer:  # another optimizer needs another rate
        settings["optimizer.lr"] = choose_rate(config, new_tokens)
    settings["schedule.warmup"] = 0.05
    settings["validation.at_start"] = True
    steps = config.train.steps if "train.steps" in request.overrides else size.steps
    if steps:
        settings["validation.every"] = _choose_interval(steps)
    if config.data.samples_answers:
        settings["log.every"] = 1  # steps are few and slow, and one step's reward says little
    if config.data.has_turns or config.data.samples_answers:
        settings["sample.temperature"] = 0

    settings = {name: value for name, value in settings.items() if name not in request.overrides}
    rows = [[f"  {flag(name)}", _format(value)] for name, value in settings.items() if value != ()]
    log.info("%s\n%s", size.description, format_table(["Chosen for this job", "(a flag overrides it)"], rows))
    return settings


def choose_rate(config: Config, new_tokens: int = 0) -> float:
    """An update to all weights has to shrink in proportion to the width. LoRA's best rate did not fall with it."""
    widening = max(config.model.hidden_size / _BASE_WIDTH, 1)
    rates = {"none": _FULL_RATE / widening, "lora": _LORA_RATE, "prompt": _SOFT_PROMPT_RATE}
    if new_tokens >= _MIN_TOKENS_OF_A_VOCABULARY and config.objective.kind in ("cross_entropy", "distill"):
        rates |= {"none": _VOCABULARY_FULL_RATE / widening, "lora": _VOCABULARY_LORA_RATE}
    rate = rates[config.adapter.kind] * OBJECTIVES[config.objective.kind].rate_factor
    return float(f"{rate:.2g}")


def _size_for_examples(
    flags: Mapping[str, object], config: Config, sources: Sources, tokenizer: Tokenizer, devices: int
) -> _Size:
    if config.data.chat_template:
        tokenizer = tokenizer.with_chat_template("".join(blocks(DataFile(config.data.chat_template, ""), None)))
    context = config.context
    data = config.data
    converter = choose_converter(dataclasses.replace(data, seq_len=_UNCUT), tokenizer, config.model.causal)
    profile = profile_records(sources.train, converter)
    if profile is None:
        return _Size({}, None, "No record could be measured.")

    validation = profile_records(sources.validation, converter)
    longest = max(profile.max_tokens, validation.max_tokens if validation else 0)
    packs = data.packs_examples and config.adapter.kind != "prompt"
    seq_len = data.seq_len
    if "data.seq_len" not in flags:
        for_packing = min(_EXAMPLES_IN_A_ROW * profile.mean_tokens, _MAX_ROW_FOR_PACKING) if packs else 0
        blocks_in_a_row = max(math.ceil(longest / _ROW_MULTIPLE), round(for_packing / _ROW_MULTIPLE))
        seq_len = min(blocks_in_a_row * _ROW_MULTIPLE, max(context, 1))

    answers_to_each = config.objective.group_size if data.samples_answers else 1
    epochs = config.train.epochs or _choose_epochs(profile.records * answers_to_each)
    records_in_a_row = max(seq_len / profile.mean_tokens, 1) if packs else 1
    most_examples = _MAX_BATCH_PROMPTS if data.samples_answers else _MAX_BATCH_EXAMPLES
    batch_examples = min(max(epochs * profile.records / _WANTED_STEPS, _MIN_BATCH_EXAMPLES), most_examples)
    batch_size = _choose_batch_size(flags, config, batch_examples / records_in_a_row, devices)
    settings: dict[str, Any] = {"data.seq_len": seq_len, "train.batch_size": batch_size}
    steps = None
    if _is_in_epochs(flags):
        settings["train.epochs"] = epochs
        steps = epochs * profile.records / records_in_a_row / batch_size
    if data.task == "chat":
        settings["validation.score"] = _choose_scorers(_read_some_prompts(profile, config, tokenizer))
    if data.samples_answers:  # room for some reasoning, and for twice the longest reference
        for_references = choose_answer_length(_read_some_prompts(profile, config, tokenizer), tokenizer)
        settings["objective.sample_tokens"] = max(for_references, _MIN_SAMPLE_TOKENS)

    description = f"The data has {profile.records:,} examples, and the longest has {profile.max_tokens:,} tokens."
    return _Size(settings, steps, description)


def _size_for_text(flags: Mapping[str, object], config: Config, sources: Sources, devices: int) -> _Size:
    """The tokens are estimated from the size of the files. A stream has none, so it keeps a length in steps."""
    if any(source.is_stream for source in sources.train):
        return _Size({}, None, "The data is a stream of text.")
    tokens = sum(reading.file.size or 0 for source in sources.train for reading in source.readings) / _BYTES_PER_TOKEN
    settings: dict[str, Any] = {}
    steps = None
    if _is_in_epochs(flags):
        epochs = config.train.epochs or 1
        settings["train.epochs"] = epochs
        if tokens:  # data in memory has no size
            rows = min(epochs * tokens / _WANTED_STEPS, _MAX_BATCH_TOKENS) / config.data.seq_len
            settings["train.batch_size"] = _choose_batch_size(flags, config, rows, devices)
            steps = epochs * tokens / config.data.seq_len / settings["train.batch_size"]
    return _Size(settings, steps, "The data is plain text.")


def _is_in_epochs(flags: Mapping[str, object]) -> bool:
    return all(flags.get(name) is None for name in LENGTHS if name != "train.epochs")


def _choose_epochs(examples: int) -> int:
    if examples < 10_000:
        return 3
    return 2 if examples < 50_000 else 1


def _choose_batch_size(flags: Mapping[str, object], config: Config, rows: float, devices: int) -> int:
    """Each device gets a power of two rows, so that there is a choice of micro-batches."""
    if "train.batch_size" in flags:
        return config.train.batch_size
    rows_per_device = 2 ** max(math.floor(math.log2(rows / devices) + 0.25), 0)
    return devices * math.lcm(rows_per_device, config.train.micro_batch_size or 1)


def _choose_interval(steps: float) -> int:
    """A run is validated about four times, and a long one at least every 500 steps."""
    return min(math.ceil(steps / _VALIDATIONS / 10) * 10, 500)


def _choose_scorers(prompts: Sequence[Prompt]) -> tuple[str, ...]:
    """Answers are scored if they are the kind that is either right or wrong: JSON objects, or a few words."""
    references = [prompt.reference or "" for prompt in prompts]
    if not any(references):
        return ()
    if all(text.lstrip().startswith(("{", "[")) and is_json(text) for text in references):
        return ("json_match",)
    if all(len(text.split()) <= _MAX_WORDS_TO_MATCH and len(text) <= _MAX_CHARACTERS_TO_MATCH for text in references):
        return ("exact_match",)
    return ()


def _read_some_prompts(profile: Profile, config: Config, tokenizer: Tokenizer) -> list[Prompt]:
    reader = PromptReader(config.data, tokenizer, config.context)
    prompts = []
    for reading, record in profile.sample:
        with contextlib.suppress(UserError):  # training names the record
            prompts.append(reader.convert(record, reading))
    return prompts


def _format(value: object) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return " ".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)
