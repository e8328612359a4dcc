"""Loads or trains a run's tokenizer, gives it its chat template, and finds the token ids that the model needs."""

import datetime
import logging
from pathlib import Path

from jaxlm.data.readers.files import DataFile
from jaxlm.data.readers.text import blocks
from jaxlm.data.sources import Sources, read_pin, sample_text
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.launch.adapters import choose_trained_tokens, uses_template
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.parallel import hosts
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.loading import load_tokenizer, require_within_vocabulary, train_bpe

log = logging.getLogger(__name__)


def trains_tokenizer(resolved: ResolvedRun) -> bool:
    return resolved.origin.tokenizer is None and resolved.config.data.tokenizer == "bpe"


def open_tokenizer(resolved: ResolvedRun, sources: Sources | None) -> Tokenizer:
    """`sources` is the data of the current stage. It is needed only to train a new tokenizer."""
    config = resolved.config
    model = config.model
    if trains_tokenizer(resolved):
        assert sources is not None
        log.info("Training a tokenizer of %d tokens.", model.vocab_size)
        texts = sample_text(sources, config.in_stage(resolved.progress.stage).data)
        # transformers loads any tokenizer of a Qwen2 model with Qwen's own normalizer and pre-tokenizer.
        tokenizer = train_bpe(texts, model.vocab_size, as_qwen=model.model_type == "qwen2")
    else:
        tokenizer = resolved.origin.tokenizer or load_tokenizer(config.data.tokenizer)
    require_within_vocabulary(tokenizer, model.vocab_size)
    if config.data.chat_template:
        tokenizer = _with_template(resolved, tokenizer, Path(config.data.chat_template))
    if any("strftime_now" in template for template in tokenizer.chat_templates.values()):
        tokenizer = tokenizer.with_date(_start_date(resolved))
    return tokenizer


def token_settings(resolved: ResolvedRun, tokenizer: Tokenizer) -> dict[str, object]:
    """The settings that follow from the tokenizer: the model's special ids, and the tokens that LoRA trains."""
    config = resolved.config
    end_ids = [*config.model.eos_token_id, tokenizer.end_id]
    if uses_template(config, tokenizer):
        end_ids += Chat(tokenizer).turn_ends
    settings: dict[str, object] = {
        "model.bos_token_id": tokenizer.bos_id,
        "model.eos_token_id": tuple(dict.fromkeys(end_ids)),
        "model.pad_token_id": tokenizer.pad_id,
    }
    if config.adapter.kind == "lora":
        origin = resolved.origin
        is_new_run = origin.folder is None
        settings["adapter.tokens"] = choose_trained_tokens(config, origin.models[0], tokenizer, is_new_run)
    return settings


def _with_template(resolved: ResolvedRun, tokenizer: Tokenizer, file: Path) -> Tokenizer:
    """Applies `data.chat_template`. A run that has trained has the template in its tokenizer, and needs no file."""
    stored = resolved.origin.stored_config
    has_trained_template = stored and not resolved.progress.before_first_step and tokenizer.chat_template
    if stored and has_trained_template:
        is_same_name = Path(stored.data.chat_template or "").name == file.name
        is_given_again = resolved.request.config_with_flags.data.chat_template and file.exists()
        if is_same_name and not is_given_again:
            return tokenizer
    template = "".join(blocks(DataFile(str(file), ""), None))
    if has_trained_template and resolved.is_resume and template != tokenizer.chat_template:
        raise UserError(
            f"{file} is not the chat template that {resolved.folder.path} was trained with. Use --branch-from."
        )
    return tokenizer.with_chat_template(template)


def _start_date(resolved: ResolvedRun) -> datetime.date:
    """A template that writes today's date gets the day on which the run began, or its rows would change overnight."""
    day = datetime.date.fromordinal(hosts.broadcast(datetime.date.today().toordinal())).isoformat()
    folder = resolved.origin.folder
    if folder and not resolved.progress.before_first_step:
        launches = read_lines(folder.path / "launches.jsonl")
        if launches:
            day = launches[0]["time"][:10]
    return datetime.date.fromisoformat(read_pin(resolved.pins, "date.json", day))
