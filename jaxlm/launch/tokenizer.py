"""Settles a run's tokenizer: loads or trains it, and gives it its chat template."""

import logging
from pathlib import Path

from jaxlm.config import Config, updated
from jaxlm.data.readers.files import DataFile
from jaxlm.data.readers.text import blocks
from jaxlm.data.sources import Sources
from jaxlm.data.tasks.corpus import sample_text
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.bpe import train_bpe
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.loading import load_tokenizer, require_fit

log = logging.getLogger(__name__)


def settle_tokenizer(resolved: ResolvedRun, sources: Sources) -> tuple[Config, Tokenizer]:
    """The tokenizer, and the config with its special ids."""
    config, tokenizer, model = resolved.config, resolved.origin.tokenizer, resolved.config.model
    if tokenizer is None and config.data.tokenizer == "bpe":
        log.info("Training a tokenizer of %d tokens.", model.vocab_size)
        tokenizer = train_bpe(sample_text(sources), model.vocab_size)
    tokenizer = tokenizer or load_tokenizer(config.data.tokenizer)
    require_fit(tokenizer, model.vocab_size)
    if config.data.chat_template:
        tokenizer = _with_template(resolved, tokenizer, expand_home(config.data.chat_template))
    chats = any(stage.data.task == "chat" for stage in config.in_each_stage())
    ends = (*model.eos_token_id, tokenizer.end_id, *([Chat(tokenizer).turn_end] if chats else []))
    ids = {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tuple(dict.fromkeys(ends)),
        "pad_token_id": tokenizer.pad_id,
    }
    return updated(config, {"model": ids}), tokenizer


def _with_template(resolved: ResolvedRun, tokenizer: Tokenizer, file: Path) -> Tokenizer:
    """A run that has trained keeps its template, and no longer needs the file."""
    settled = resolved.is_resume and not resolved.progress.untouched and tokenizer.chat_template
    if settled and not file.exists():
        return tokenizer
    template = "".join(blocks(DataFile(str(file), ""), None))
    if settled and template != tokenizer.chat_template:
        raise UserError(
            f"{file} is not the chat template that {resolved.run.path} was trained with. Use --branch-from."
        )
    return tokenizer.with_chat_template(template)
