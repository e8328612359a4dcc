"""`jaxlm evaluate`"""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from jaxlm.cli.flags import RunningModelFlags, parse
from jaxlm.console import busy, printable


@dataclass(frozen=True, kw_only=True)
class Flags(RunningModelFlags):
    """Scores a model on data, and on tasks of lm-evaluation-harness. A run's own data settings are the defaults."""

    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SOURCE ...")] = ()
    """What to give the loss, the perplexity and the bits per byte of."""
    tasks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """The harness's tasks, by name or as YAML files."""
    task: Literal["text", "chat", "classification", "preference"] | None = None
    """What the data is. For labels the accuracy is given too, and for pairs how often the chosen is likelier."""
    labels: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="LABEL=WORD ...")] = None
    """As --data.labels in training."""
    fields: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="KEY=FIELD ...")] = None
    """As --data.fields in training."""
    roles: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="NAME=ROLE ...")] = None
    """As --data.roles in training."""
    turns: Literal["all", "last"] | None = None
    """Which of the assistant's turns are scored."""
    column: str | None = None
    """The column that holds the text."""
    label_column: str | None = None
    """The column that holds the label."""
    encoding: str | None = None
    """Of text files. None: UTF-8, or UTF-16 or UTF-32 by their byte order mark."""
    split: Literal["file", "paragraph", "line"] | None = None
    """What counts as one document in a plain text file."""
    separator: str | None = None
    """A text that stands between the documents of a plain text file."""
    pad_id: int | None = None
    """The padding in a matrix of ids."""
    bin_dtype: Literal["auto", "uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in a .bin file."""
    cache_dir: str | None = None
    """Where tokens are cached."""
    seq_len: int | None = None
    """Tokens in a row. None: the run's, or else 1,024 if the context allows."""
    limit: int | None = None
    """The most rows of each source, and examples of each task."""
    shots: int | None = None
    """Examples in each of a task's prompts. None: as the task says."""
    chat: Annotated[bool, tyro.conf.arg(aliases=["--apply-chat-template"])] = False
    """Put the tasks' prompts through the chat template."""
    json: bool = False
    """Print one JSON object, with `data` and `tasks`."""


def run(arguments: list[str]) -> None:
    # A reader's message names its remedy as `train` spells it, so --data.column serves as well as --column.
    flags = parse(Flags, "evaluate", [re.sub(r"^--data\.", "--", argument) for argument in arguments])
    flags.start_jax()

    from jaxlm.convert.loading import instantiate
    from jaxlm.inference.evaluation import DATA_SETTINGS, check_evaluation, run_evaluation
    from jaxlm.inference.scoring import format_metrics

    stored = flags.open()
    tokenizer = stored.require_tokenizer(flags.model)
    settings = {name: getattr(flags, name) for name in DATA_SETTINGS if getattr(flags, name) is not None}
    data = check_evaluation(stored, flags.data, flags.tasks, flags.limit, settings, flags.chat)
    with busy("Loading the weights"):
        model = instantiate(stored, flags.model, flags.precision, keep_values=False)
    results = run_evaluation(model, tokenizer, data, flags.tasks, flags.limit, flags.shots, flags.chat)
    lines = (f"{name}: {format_metrics(metrics)}" for part in results.values() for name, metrics in part.items())
    print(json.dumps(results) if flags.json else printable("\n".join(lines)))
