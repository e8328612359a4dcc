"""Settles a run's tokenizer: loads or trains it, and gives it its chat template."""

import datetime
import logging
from pathlib import Path

from jaxlm.config import Config, updated
from jaxlm.data.cache import sample_text
from jaxlm.data.readers.files import DataFile
from jaxlm.data.readers.text import blocks
from jaxlm.data.sources import Sources, read_pin
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.launch.adapters import choose_tokens, uses_template
from jaxlm.launch.settings.resolve import ResolvedRun
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.loading import load_tokenizer, require_fit, train_bpe

log = logging.getLogger(__name__)


def settle_tokenizer(resolved: ResolvedRun, sources: Sources, today: datetime.date) -> tuple[Config, Tokenizer]:
    """The tokenizer, and the config with its special ids and the tokens that an adapter trains."""
    config, tokenizer, model = resolved.config, resolved.origin.tokenizer, resolved.config.model
    if tokenizer is None and config.data.tokenizer == "bpe":
        log.info("Training a tokenizer of %d tokens.", model.vocab_size)
        texts = sample_text(sources, config.in_stage(resolved.progress.stage).data)
        tokenizer = train_bpe(texts, model.vocab_size, as_qwen=model.model_type == "qwen2")  # as transformers insists
    tokenizer = tokenizer or load_tokenizer(config.data.tokenizer)
    require_fit(tokenizer, model.vocab_size)
    if config.data.chat_template:
        tokenizer = _with_template(resolved, tokenizer, Path(config.data.chat_template))
    if "strftime_now" in "".join(tokenizer.chat_templates.values()):
        tokenizer = tokenizer.with_date(_first_day(resolved, today))
    chats = uses_template(config, tokenizer)
    ends = (*model.eos_token_id, tokenizer.end_id, *(Chat(tokenizer).turn_ends if chats else []))
    ids = {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tuple(dict.fromkeys(ends)),
        "pad_token_id": tokenizer.pad_id,
    }
    if config.adapter.kind == "lora":
        tokens = choose_tokens(config, resolved.origin.models[0], tokenizer, is_new=resolved.origin.folder is None)
        config = updated(config, {"adapter.tokens": tokens})
    return updated(config, {"model": ids}), tokenizer


def _with_template(resolved: ResolvedRun, tokenizer: Tokenizer, file: Path) -> Tokenizer:
    """A run that has trained keeps its template, and so do its branches. The file is read only if it is named anew."""
    origin = resolved.origin
    kept = origin.stored and not origin.progress.untouched and tokenizer.chat_template
    as_before = origin.stored and Path(origin.stored.config.data.chat_template or "").name == file.name
    if kept and as_before and not (resolved.request.asked.data.chat_template and file.exists()):
        return tokenizer
    template = "".join(blocks(DataFile(str(file), ""), None))
    if kept and resolved.is_resume and template != tokenizer.chat_template:
        raise UserError(
            f"{file} is not the chat template that {resolved.run.path} was trained with. Use --branch-from."
        )
    return tokenizer.with_chat_template(template)


def _first_day(resolved: ResolvedRun, today: datetime.date) -> datetime.date:
    """A template that writes the date sees that of the run's start, or the rows would change overnight."""
    past = None if resolved.progress.untouched else resolved.origin.folder
    launches = read_lines(past.path / "launches.jsonl") if past else []
    day = launches[0]["time"][:10] if launches else today.isoformat()
    return datetime.date.fromisoformat(read_pin(resolved.pins, "date.json", day))
