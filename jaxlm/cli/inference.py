"""The commands that run a model: `jaxlm generate` and `jaxlm evaluate`."""

import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from jaxlm.cli.flags import ModelFlags, parse
from jaxlm.config import updated
from jaxlm.config.sections import Sampling, stated_sampling
from jaxlm.console import busy, printable
from jaxlm.errors import UserError
from jaxlm.parallel.environment import allocate_on_demand

if TYPE_CHECKING:
    from jaxlm.convert.stored import StoredModel
    from jaxlm.inference.generation import Conversation
    from jaxlm.models.base import LanguageModel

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
class GenerateFlags(Sampling, InferenceFlags):
    """Continues prompts. A single prompt is printed as it is generated, and several prompts run as one batch."""

    prompt: _RepeatedTexts
    """The text to continue. Give several, or repeat the flag."""
    stop: _RepeatedTexts = dataclasses.field(default_factory=list)  # type: ignore[assignment]
    """End the text before the first of these strings. Give several, or repeat the flag."""
    temperature: float | None = None  # type: ignore[assignment]
    """The sampling temperature, where 0 is greedy. None uses the model's generation_config.json, or else 0.8."""
    top_k: int | None = None  # type: ignore[assignment]
    """Sample from the k likeliest tokens, or from all if it is 0. None uses the model's setting, or else 0."""
    top_p: float | None = None  # type: ignore[assignment]
    """Sample from the likeliest tokens that add up to this probability. None uses the model's setting, or else 1."""
    min_p: float | None = None  # type: ignore[assignment]
    """Skip tokens below this fraction of the top token's probability. None uses the model's setting, or else 0."""
    repetition_penalty: float | None = None  # type: ignore[assignment]
    """Above 1, tokens that are already in the text become less likely. None uses the model's setting, or else 1."""
    chat: bool = False
    """Hold a conversation. Each prompt is one of your turns. Without a prompt, each line that you type is one."""
    system: str | None = None
    """The system message for --chat."""
    json: bool = False
    """Print one JSON object for each prompt, with prompt, text, token_ids and finish_reason."""

    def sampling_overrides(self) -> dict[str, Any]:
        """Returns the sampling settings that replace the model's own defaults."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        values["stop"] = list(itertools.chain(*self.stop))
        return {name: value for name, value in values.items() if value is not None}


def run_generate(arguments: list[str]) -> None:
    flags = parse(GenerateFlags, "generate", arguments)
    prompts = list(itertools.chain(*flags.prompt))
    overrides = flags.sampling_overrides()
    updated(Sampling(), overrides)  # refuses a bad value before the model is opened
    if flags.system and not flags.chat:
        raise UserError("--system sets a message of a conversation. Add --chat.")
    if not prompts and not flags.chat:
        raise UserError('There is no prompt. Give --prompt "some text", or --prompt "" for the start of a document.')

    flags.start_jax()

    from jaxlm.inference.generation import Conversation, complete, encode_prompts

    stored = flags.open()
    sampling = updated(Sampling(), stated_sampling(stored.generation_config) | overrides)
    tokenizer = stored.require_tokenizer(flags.model)
    encode_prompts(stored.config, tokenizer, prompts)  # refuses a prompt that is too long before the weights are read
    model = flags.load_weights(stored)

    if flags.chat:
        _chat(Conversation(model, tokenizer, flags.system), prompts or _typed_lines(), sampling, flags.json)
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


def _chat(conversation: "Conversation", prompts: Iterable[str], sampling: Sampling, as_json: bool) -> None:
    for prompt in prompts:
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
class EvaluateFlags(InferenceFlags):
    """Scores a model on data or on tasks of lm-evaluation-harness. A run's own data settings are the defaults."""

    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SOURCE ...")] = ()
    """The data on which to measure the loss, the perplexity and the bits per byte."""
    tasks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """Tasks of lm-evaluation-harness, by name or as YAML files."""
    task: Literal["text", "chat", "classification", "preference"] | None = None
    """The kind of data. classification adds the accuracy, and preference how often the chosen answer is likelier."""
    labels: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="LABEL=WORD ...")] = None
    """The word that stands for each label, like --data.labels in training."""
    fields: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="KEY=FIELD ...")] = None
    """The standard field for each of the data's own keys, like --data.fields in training."""
    roles: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="NAME=ROLE ...")] = None
    """The standard role for each of the data's own roles, like --data.roles in training."""
    turns: Literal["all", "last"] | None = None
    """Which of the assistant's turns are scored."""
    column: str | None = None
    """The column that holds the text."""
    label_column: str | None = None
    """The column that holds the label."""
    encoding: str | None = None
    """The encoding of text files. None means UTF-8, unless a file's byte order mark names another."""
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
    """Number of tokens in a row. None uses the run's setting, or else 1,024 if the model's context allows it."""
    limit: int | None = None
    """Score at most this many rows of each source, and this many examples of each task."""
    shots: int | None = None
    """Number of few-shot examples in each prompt of a task. None uses the task's default."""
    chat: Annotated[bool, tyro.conf.arg(aliases=["--apply-chat-template"])] = False
    """Apply the chat template to the prompts of the tasks."""
    json: bool = False
    """Print one JSON object, with `data` and `tasks`."""


def run_evaluate(arguments: list[str]) -> None:
    # Errors about data suggest the flags of `train`, so --data.column is accepted here as well as --column.
    arguments = [re.sub(r"^--data\.", "--", argument) for argument in arguments]
    flags = parse(EvaluateFlags, "evaluate", arguments)
    flags.start_jax()

    from jaxlm.inference.evaluation import DATA_SETTINGS, check_evaluation, run_evaluation
    from jaxlm.inference.scoring import format_metrics

    stored = flags.open()
    tokenizer = stored.require_tokenizer(flags.model)
    settings = {name: getattr(flags, name) for name in DATA_SETTINGS if getattr(flags, name) is not None}
    data = check_evaluation(stored, flags.data, flags.tasks, flags.limit, settings, flags.chat)
    model = flags.load_weights(stored)
    results = run_evaluation(model, tokenizer, data, flags.tasks, flags.limit, flags.shots, flags.chat)

    if flags.json:
        print(json.dumps(results))
        return
    for group in results.values():  # the data, and then the tasks
        for name, metrics in group.items():
            print(printable(f"{name}: {format_metrics(metrics)}"))
