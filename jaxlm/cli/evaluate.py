"""`jaxlm evaluate`"""

import contextlib
import json
import re
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from jaxlm.cli.flags import RunningModelFlags, parse
from jaxlm.config import DataConfig, updated
from jaxlm.console import busy, printable
from jaxlm.errors import UserError, require_extra

_DATA_SETTINGS = (
    "task", "labels", "column", "label_column", "encoding", "split", "pad_id", "bin_dtype", "cache_dir", "seq_len",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Flags(RunningModelFlags):
    """Scores a model on data, and on tasks of lm-evaluation-harness. A run's own data settings are the defaults."""

    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SOURCE ...")] = ()
    """What to give the loss, the perplexity and the bits per byte of."""
    tasks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """The harness's tasks, by name or as YAML files."""
    task: Literal["text", "chat", "classification"] | None = None
    """What the data is. For classification, the loss and the accuracy are given."""
    labels: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="LABEL=WORD ...")] = None
    """As --data.labels in training."""
    column: str | None = None
    """The column that holds the text."""
    label_column: str | None = None
    """The column that holds the label."""
    encoding: str | None = None
    """Of text files. None: UTF-8, or UTF-16 or UTF-32 by their byte order mark."""
    split: Literal["file", "paragraph", "line"] | None = None
    """What counts as one document in a plain text file."""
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
    json: bool = False
    """Print one JSON object, with `data` and `tasks`."""


def run(arguments: list[str]) -> None:
    # A reader's message names its remedy as `train` spells it, so --data.column serves as well as --column.
    flags = parse(Flags, "evaluate", [re.sub(r"^--data\.", "--", argument) for argument in arguments])
    if flags.limit is not None and flags.limit < 1:
        raise UserError(f"--limit {flags.limit} leaves nothing to score. Give 1 or more.")

    flags.start_jax()

    from jaxlm.convert.loading import instantiate
    from jaxlm.inference.evaluation import evaluate_data
    from jaxlm.inference.scoring import format_metrics

    if flags.tasks:
        require_extra("eval", "--tasks")
    stored = flags.open()
    tokenizer, own = stored.require_tokenizer(flags.model), stored.data or DataConfig()
    given = {name: getattr(flags, name) for name in _DATA_SETTINGS}
    data = updated(own, {name: value for name, value in given.items() if value is not None})
    data = updated(data, {"validation": flags.data or (() if flags.tasks else own.validation)})
    if not (data.validation or flags.tasks):
        raise UserError("There is nothing to evaluate on. Give --data a source, or --tasks a task.")
    with busy("Loading the weights"):
        model = instantiate(stored, flags.precision)
    if (flags.seq_len or 0) > model.context:
        raise UserError(f"--seq-len {flags.seq_len} is beyond the model's context of {model.context}. Lower it.")
    data = updated(
        data, {"seq_len": min(data.seq_len, model.context), "mask_documents": data.mask_documents and not model.prompt}
    )

    results = {"data": evaluate_data(model, tokenizer, data, flags.limit) if data.validation else {}, "tasks": {}}
    if flags.tasks:
        from jaxlm.inference.harness import evaluate_tasks

        with contextlib.redirect_stdout(sys.stderr):  # the harness prints
            results["tasks"] = evaluate_tasks(model, tokenizer, flags.tasks, flags.limit, flags.shots)
    lines = (f"{name}: {format_metrics(metrics)}" for part in results.values() for name, metrics in part.items())
    print(json.dumps(results) if flags.json else printable("\n".join(lines)))
