"""The commands that run a model: `jaxlm generate` and `jaxlm evaluate`."""

import dataclasses
import functools
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from jaxlm.cli.flags import ModelFlags, parse
from jaxlm.config import DataConfig, updated
from jaxlm.config.sections import Sampling, stated_sampling
from jaxlm.config.values import flag
from jaxlm.console import busy, format_table, printable
from jaxlm.errors import UserError
from jaxlm.files import expand_home, local
from jaxlm.parallel.environment import allocate_on_demand

if TYPE_CHECKING:
    from jaxlm.convert.stored import StoredModel
    from jaxlm.inference.evaluation import Candidate, Results
    from jaxlm.inference.generation import Conversation
    from jaxlm.models.base import LanguageModel

log = logging.getLogger(__name__)

_MAX_NEW_TOKENS_FOR_A_FILE = 512
_RECORD_SETTINGS = ("task", "labels", "fields", "roles", "column", "label_column", "encoding")
# A flag that takes several texts and may be repeated: `--prompt a b --prompt c` gives [["a", "b"], ["c"]].
_RepeatedTexts = Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="TEXT ...")]


@dataclass(frozen=True, kw_only=True)
class InferenceFlags(ModelFlags):
    """The flags that name a model and say where to run it."""

    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The kind of device. auto takes the best that JAX finds. cpu keeps the GPU free for a run that is training."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The compute precision. auto is fp32 on a CPU, bf16 on an accelerator, and fp16 on a GPU without bf16."""

    def start_jax(self) -> None:
        """Selects the device. This must come before any other use of JAX."""
        allocate_on_demand()

        from jaxlm.parallel.devices import enable_compilation_cache, make_default

        enable_compilation_cache()
        make_default(self.device)

    def load_weights(self, stored: "StoredModel") -> "LanguageModel":
        from jaxlm.convert.loading import instantiate

        with busy("Loading the weights"):
            return instantiate(stored, self.model, self.precision, keep_values=False)


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    """The flags that say how answers are drawn. Each command has its own defaults for those that are None."""

    max_new_tokens: int | None = None
    """The most tokens in an answer. The default is 100, or 512 with --input, or twice the longest reference answer with
    --score."""
    temperature: float | None = None
    """The sampling temperature; 0 always takes the likeliest token. With --score, the default is 0. Otherwise it is the
    model's own setting, and failing that 0.8, or 0 with --input."""
    top_k: int | None = None
    """Sample from only the k likeliest tokens. 0 allows all. The default is the model's own setting, or else 0."""
    top_p: float | None = None
    """Sample from only the likeliest tokens that together have this probability. The default is the model's own
    setting, or else 1."""
    min_p: float | None = None
    """Leave out tokens that have less than this fraction of the likeliest token's probability. The default is the
    model's own setting, or else 0."""
    repetition_penalty: float | None = None
    """Above 1, tokens that are already in the text become less likely. The default is the model's own setting, or else
    1."""
    seed: int | None = None
    """The same seed and prompt give the same text. The default is 0."""
    stop: _RepeatedTexts = dataclasses.field(default_factory=list)
    """End the text before the first of these strings. Give several, or repeat the flag."""

    def sampling_overrides(self) -> dict[str, Any]:
        """Returns the sampling settings that were given."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingFlags)}
        values["stop"] = list(itertools.chain(*self.stop)) or None
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class RecordFlags:
    """The flags that say how to read a file's records."""

    task: Literal["text", "chat", "classification", "preference"] | None = None
    """The kind of data. jaxlm recognises chats and preference pairs by itself. With text, the model continues each
    prompt, without the chat template."""
    labels: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="LABEL=WORD ...")] = None
    """The word that stands for each label, like --data.labels in training."""
    fields: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="KEY=FIELD ...")] = None
    """What the keys of your records mean, as in question=prompt."""
    roles: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="NAME=ROLE ...")] = None
    """What the roles in your chats mean, as in customer=user."""
    column: str | None = None
    """The column that holds the text."""
    label_column: str | None = None
    """The column that holds the label."""
    encoding: str | None = None
    """The encoding of the text files. The default is UTF-8, or UTF-16 if a file begins with its byte order mark."""

    def data_settings(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns those of the named fields of `DataConfig` that were given."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(frozen=True, kw_only=True)
class GenerateFlags(RecordFlags, SamplingFlags, InferenceFlags):
    """Continues prompts, holds a conversation, or answers each record of a file."""

    prompt: _RepeatedTexts
    """The text to continue. Give several, or repeat the flag."""
    input: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A file of chats or prompts to answer one by one. In a .txt file, each line is a prompt."""
    output: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """The JSON Lines file for the answers to --input. If it is unfinished, it is continued. By default, the answers are
    printed."""
    fresh: bool = False
    """Replace the --output file, instead of continuing it."""
    chat: bool = False
    """Hold a conversation. Each prompt, or each line that you type, is one of your turns. Lines that are piped in are
    answered separately."""
    one_conversation: bool = False
    """With --chat, take piped lines as the turns of one conversation."""
    system: str | None = None
    """The system message for --chat, and for the records of --input that have none."""
    json: bool = False
    """Print one JSON object for each prompt, with prompt, text, token_ids and finish_reason."""


def run_generate(arguments: list[str]) -> None:
    flags = parse(GenerateFlags, "generate", _without_data_prefix(arguments))
    prompts = list(itertools.chain(*flags.prompt))
    overrides = flags.sampling_overrides()
    updated(Sampling(), overrides)  # refuses a bad value before the model is opened
    _check_generate_flags(flags, prompts)
    flags.start_jax()

    from jaxlm.inference.generation import Conversation, complete, encode_prompts

    stored = flags.open()
    if flags.input:
        _answer_input(flags, flags.input, stored, _choose_sampling_for_file(stored.generation_config, overrides))
        return
    sampling = updated(Sampling(), stated_sampling(stored.generation_config) | overrides)
    tokenizer = stored.require_tokenizer(flags.model)
    encode_prompts(stored.config, tokenizer, prompts)  # refuses a prompt that is too long before the weights are read
    model = flags.load_weights(stored)

    if flags.chat:
        conversation = Conversation(model, tokenizer, flags.system)
        remembers = bool(prompts) or sys.stdin.isatty() or flags.one_conversation
        _chat(conversation, prompts or _typed_lines(), sampling, flags.json, remembers)
    elif flags.json:
        for completion in complete(model, tokenizer, prompts, sampling):
            print(json.dumps(dataclasses.asdict(completion)))
    elif len(prompts) == 1:
        _show(prompts[0])
        complete(model, tokenizer, prompts, sampling, on_text=lambda _, text: _show(text))
        _show("\n")
    else:
        with busy("Generating"):
            completions = complete(model, tokenizer, prompts, sampling)
        _show("\n\n".join(completion.prompt + completion.text for completion in completions) + "\n")


def _without_data_prefix(arguments: list[str]) -> list[str]:
    """Errors about data suggest the flags of `train`, so --data.column is accepted here as well as --column."""
    return [re.sub(r"^--data\.", "--", argument) for argument in arguments]


def _check_generate_flags(flags: GenerateFlags, prompts: list[str]) -> None:
    if flags.one_conversation and (flags.input or not flags.chat):
        raise UserError("--one-conversation joins the lines that are piped into --chat. Leave it out.")
    if flags.input:
        if prompts:
            raise UserError("--prompt and --input both give prompts. Give one of them.")
        return
    for name in ("output", "fresh", *_RECORD_SETTINGS):
        if getattr(flags, name):
            raise UserError(f"{flag(name)} is for a file of prompts. Name one with --input.")
    if flags.system and not flags.chat:
        raise UserError("--system sets a message of a conversation. Add --chat.")
    if not prompts and not flags.chat:
        raise UserError(
            'There is no prompt. Give --prompt "some text", --prompt "" for the start of a document, or --input FILE.'
        )


def _choose_sampling_for_file(generation_config: dict[str, Any], overrides: dict[str, Any]) -> Sampling:
    """As in transformers, the answers are greedy unless the model or a flag asks for sampling."""
    defaults = {"max_new_tokens": generation_config.get("max_new_tokens") or _MAX_NEW_TOKENS_FOR_A_FILE}
    if not overrides.keys() & {"top_k", "top_p", "min_p", "seed"}:
        defaults["temperature"] = 0
    sampling = updated(Sampling(), defaults | stated_sampling(generation_config) | overrides)
    manner = f"sampled at temperature {sampling.temperature:g}" if sampling.temperature else "greedy"
    log.info("The answers are %s, and have up to %d tokens.", manner, sampling.max_new_tokens)
    return sampling


def _answer_input(flags: GenerateFlags, entry: str, stored: "StoredModel", sampling: Sampling) -> None:
    from jaxlm.data.prompts import PromptReader
    from jaxlm.data.sources import open_sources
    from jaxlm.inference.answer_file import answer_file

    tokenizer = stored.require_tokenizer(flags.model)
    trained_on = stored.data or DataConfig()
    # A run's names for keys and roles carry over. What describes only its own files, such as their encoding, does not.
    config = DataConfig(task=stored.prompt_task, fields=trained_on.fields, roles=trained_on.roles)
    if trained_on.task == "classification":
        config = dataclasses.replace(config, task="classification", labels=trained_on.labels)
    if flags.chat:
        config = dataclasses.replace(config, task="chat")
    config = updated(config, flags.data_settings(_RECORD_SETTINGS) | {"train": [entry]})

    (source,) = open_sources(config, {}).train
    reader = PromptReader(config, tokenizer, stored.context, flags.system)
    if flags.chat and not reader.uses_template:
        raise UserError(f"--chat needs a chat template, and {flags.model} has none here. Leave --chat out.")
    if reader.uses_template:
        log.info("The prompts go through the chat template. With --task text, they are continued as plain text.")
    output = local(flags.output) if flags.output else None
    answer_file(lambda: flags.load_weights(stored), tokenizer, reader, source, sampling, output, flags.fresh)


def _chat(
    conversation: "Conversation", prompts: Iterable[str], sampling: Sampling, as_json: bool, remembers: bool
) -> None:
    for prompt in prompts:
        if not remembers:
            conversation.forget()
        if as_json:
            reply = conversation.reply(prompt, sampling, None)
            print(json.dumps(dataclasses.asdict(reply)), flush=True)
        else:
            conversation.reply(prompt, sampling, lambda _, text: _show(text))
            _show("\n")


def _typed_lines() -> Iterator[str]:
    """Yields the lines of stdin that are not blank, until it ends."""
    if sys.stdin.isatty():
        print("Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        try:
            line = _read_line().strip()
        except EOFError:
            return
        if line:
            yield line


def _read_line() -> str:
    if sys.stdin.isatty() and sys.stdout.isatty():
        import readline  # noqa: F401 - importing it gives `input` line editing and a history

        return input("> ")
    if sys.stdin.isatty():  # stdout is redirected, and must hold only the answers
        print("> ", end="", file=sys.stderr, flush=True)
    return input()


def _show(text: str) -> None:
    """Prints generated text at once. On a terminal, its control characters are escaped."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(RecordFlags, SamplingFlags, InferenceFlags):
    """Scores models on data, or on tasks of lm-evaluation-harness. The first run's data settings are the defaults."""

    other_models: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="MODEL ...")] = ()
    """Further models, to compare in one table. --step applies to those that are runs."""
    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SOURCE ...")] = ()
    """The data on which to measure the loss and the scores. By default, the first run's validation data or holdout."""
    score: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SCORER ...")] = ()
    """Score generated answers, by exact_match, contains, number, valid_json, json_match or FILE.py:FUNCTION."""
    answers: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A JSON Lines file in which to keep those answers and their scores."""
    tasks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """Tasks of lm-evaluation-harness, by name or as YAML files."""
    turns: Literal["all", "last"] | None = None
    """Which of the assistant's turns count in the loss."""
    split: Literal["file", "paragraph", "line"] | None = None
    """What counts as one document in a plain text file."""
    separator: str | None = None
    """A text that separates the documents in a plain text file."""
    pad_id: int | None = None
    """The id that pads the rows of data that is already tokenized."""
    bin_dtype: Literal["auto", "uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in a .bin file."""
    cache_dir: str | None = None
    """The folder in which tokenized data is cached."""
    seq_len: int | None = None
    """The number of tokens in each scored sequence. The default is the run's own, or else up to 1,024."""
    limit: int | None = None
    """Score at most this many rows and answers of each source, and this many examples of each task."""
    shots: int | None = None
    """The number of few-shot examples in each prompt of a task. By default, the task decides."""
    chat: Annotated[bool, tyro.conf.arg(aliases=["--apply-chat-template"])] = False
    """Apply the chat template to the prompts of the tasks."""
    json: bool = False
    """Print one JSON object, with `data` and `tasks`. For several models, it has such an object for each."""


def run_evaluate(arguments: list[str]) -> None:
    flags = parse(EvaluateFlags, "evaluate", _without_data_prefix(arguments))
    flags.start_jax()

    from jaxlm.inference.evaluation import DATA_SETTINGS, EvaluationRequest, evaluate_models
    from jaxlm.inference.scorers import load_scorers
    from jaxlm.inference.scoring import format_metrics

    request = EvaluationRequest(
        data=flags.data,
        data_settings=flags.data_settings(DATA_SETTINGS),
        scorers=load_scorers(flags.score),
        sampling=flags.sampling_overrides(),
        answers_file=local(flags.answers) if flags.answers else None,
        tasks=flags.tasks,
        limit=flags.limit,
        shots=flags.shots,
        chat=flags.chat,
    )
    results = evaluate_models(_open_candidates(flags), request)

    if flags.json:
        print(json.dumps(results if flags.other_models else results[flags.model]))
    elif flags.other_models:
        print(_format_comparison(results))
    else:
        for group in results[flags.model].values():  # the data, and then the tasks
            for name, metrics in group.items():
                print(printable(f"{name}: {format_metrics(metrics)}"))


def _open_candidates(flags: EvaluateFlags) -> "list[Candidate]":
    from jaxlm.inference.evaluation import Candidate
    from jaxlm.runs.folder import RunFolder
    from jaxlm.runs.locating import is_remote

    refs = [flags.model, *flags.other_models]
    runs = [ref for ref in refs if is_remote(ref) or RunFolder(expand_home(ref)).is_run()]
    candidates = []
    for ref in refs:
        step = flags.step if ref in runs or not runs else None  # with no run at all, opening the model refuses --step
        model_flags = dataclasses.replace(flags, model=ref, step=step)
        stored = model_flags.open()
        candidates.append(Candidate(ref, stored, functools.partial(model_flags.load_weights, stored)))
    return candidates


def _format_comparison(results: "dict[str, Results]") -> str:
    """Returns a table with a column for each model, and a row for each metric of each data set and task."""
    from jaxlm.inference.scoring import format_values

    cells: dict[str, dict[str, str]] = {}
    for model, groups in results.items():
        for name, metrics in itertools.chain(groups["data"].items(), groups["tasks"].items()):
            for metric, text in format_values(metrics).items():
                cells.setdefault(printable(f"{name}: {metric}"), {})[model] = text
    rows = [[label, *(by_model.get(model, "-") for model in results)] for label, by_model in cells.items()]
    return format_table(["", *map(printable, results)], rows)
