"""The command `jaxlm vocab`, which extends or trims a model's vocabulary."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Annotated

import tyro

from jaxlm.cli.flags import ModelFlags, parse
from jaxlm.console import busy, command, format_table
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

_MAX_ADDED = 2**20


@dataclass(frozen=True, kw_only=True)
class VocabFlags(ModelFlags):
    """Extends or trims a model's vocabulary to fit a text, and writes the model as a Hugging Face folder."""

    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SOURCE ...")]
    """Text or chats like those that the model will see: files, folders, globs, URLs or hf:NAME."""
    out: Annotated[str, tyro.conf.arg(metavar="DIR")]
    """A new or empty folder for the result."""
    add: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """Learn this many new tokens from the text. The model needs training afterwards."""
    keep: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """Keep only this many tokens, namely those that the text uses most. Any text can still be written."""
    column: str | None = None
    """The column that holds the text. By default, jaxlm finds it."""
    encoding: str | None = None
    """The encoding of the text files, if it is not UTF-8."""


def run_vocab(arguments: list[str]) -> None:
    flags = parse(VocabFlags, "vocab", arguments)
    if (flags.add is None) == (flags.keep is None):
        raise UserError("Give either --add N, to learn new tokens, or --keep N, to remove the rare ones.")
    if flags.add is not None and not 1 <= flags.add <= _MAX_ADDED:
        raise UserError(f"--add {flags.add} is out of range. Give a number from 1 to {_MAX_ADDED:,}.")

    from jaxlm.convert import exporting, vocabulary
    from jaxlm.tokenizer.resizing import require_bpe

    if exporting.file_suffix(flags.out):
        raise UserError(f"--out {flags.out} is named like a file. Name a folder, and convert that with `jaxlm export`.")
    model = flags.open()
    tokenizer = model.require_tokenizer(flags.model)
    require_bpe(tokenizer)
    if model.prompt is not None or model.config.model_type not in exporting.IN_TRANSFORMERS:
        raise UserError(f"The result is a whole model for transformers, which {flags.model} cannot be written as.")
    exporting.check_export(model, flags.out, "hf", None)

    with busy("Reading the text"):
        texts = _read_texts(flags)
    with busy("Choosing the tokens"):
        if flags.keep is None:
            changed = vocabulary.add_tokens(model, tokenizer, texts, flags.add or 0)
        else:
            changed = vocabulary.keep_tokens(model, tokenizer, texts, flags.keep)
        before, after = (vocabulary.measure(one, texts) for one in (model, changed))
    with busy("Writing"):
        path = exporting.write(changed, flags.out, "hf", None, weights_only=True)

    rows = [
        ("Vocabulary", f"{before.tokens:,}", f"{after.tokens:,}"),
        ("Tokens per byte", f"{before.tokens_per_byte:.3f}", f"{after.tokens_per_byte:.3f}"),
        ("Parameters", f"{before.parameters:,}", f"{after.parameters:,}"),
    ]
    print(format_table(("", "Before", "After"), rows, right_align=True))
    print(path)
    if changed.new_tokens:
        train = ["train", "--init-from", path, "--data.train", *flags.data]
        for name in ("column", "encoding"):
            if getattr(flags, name):
                train += [f"--data.{name}", getattr(flags, name)]
        log.info("The model has not learnt its new tokens yet. Train it with: %s", command(*train))


def _read_texts(flags: VocabFlags) -> list[str]:
    """Reads each source up to an equal share of the limit. Of a chat or a pair, every message counts."""
    from jaxlm.config import DataConfig, updated
    from jaxlm.data.prompts import recognize_records
    from jaxlm.data.sources import SAMPLE_CHARACTERS, open_sources, sample_source

    texts: list[str] = []
    for entry in flags.data:
        config = updated(DataConfig(), {"train": [entry], "column": flags.column, "encoding": flags.encoding})
        (source,) = open_sources(config, {}).train
        if not flags.column and {"chat", "preference"} & set(recognize_records(source, config).tasks):
            config = dataclasses.replace(config, task="chat")
        limit = SAMPLE_CHARACTERS // len(flags.data)
        sample = list(sample_source(source, config, limit))
        if sum(map(len, sample)) >= limit:
            log.info("Only the first %s characters of %s are used.", f"{limit:,}", source.name)
        texts += sample
    if not any(texts):
        raise UserError("--data holds no text. Give it text like that which the model will see.")
    return texts
