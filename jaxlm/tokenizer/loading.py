"""Finds and opens a tokenizer."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from jaxlm.errors import UserError
from jaxlm.files import read_json
from jaxlm.hub import folder_of
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.sentencepiece import MODEL_FILE, SOURCE_KEY, SentencePieceTokenizer

HUB_FILES = ("*token*.json", "config.json", "vocab.*", "merges.txt", "*.model", "chat_template.jinja")


def load_tokenizer(ref: str) -> Tokenizer:
    """Opens a Hub id, a Hugging Face or run folder, or a tokenizer file."""
    path = folder_of(ref, HUB_FILES)
    if path.is_file():
        return _from_json(path) if path.suffix.lower() == ".json" else _from_sentencepiece(path)
    tokenizer = tokenizer_in(path) or tokenizer_in(path / "tokenizer")
    if tokenizer is None:
        raise UserError(f"{ref} holds no tokenizer. Name a tokenizer.json, a SentencePiece .model, or a Hub id.")
    return tokenizer


def tokenizer_in(folder: Path) -> Tokenizer | None:
    if (folder / MODEL_FILE).is_file() and _settings(folder).get(SOURCE_KEY) == MODEL_FILE:
        return _from_sentencepiece(folder / MODEL_FILE)
    if (folder / "tokenizer.json").is_file():
        return _from_json(folder / "tokenizer.json")
    models = list(folder.glob("*.model"))
    if len(models) == 1:
        return _from_sentencepiece(models[0])
    if (folder / "vocab.json").is_file() or (folder / "vocab.txt").is_file():
        return _through_transformers(folder)
    return None


def require_fit(tokenizer: Tokenizer, vocab_size: int) -> None:
    """JAX does not fail on an id beyond the embedding, so this has to."""
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but the model's embedding has only {vocab_size} rows. "
            f"Use the model's own tokenizer or, for a new model, --model.vocab-size {tokenizer.vocab_size}."
        )


def _from_json(file: Path) -> Tokenizer:
    try:
        content = file.read_bytes()
        backend = tokenizers.Tokenizer.from_buffer(content.decode(json.detect_encoding(content)).encode())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is not a usable tokenizer.json: {error}. Restore it, or name another.") from error
    return Tokenizer(backend, _settings(file.parent))


def _from_sentencepiece(file: Path) -> Tokenizer:
    try:
        if not (model := file.read_bytes()):
            raise OSError("it is empty")
        return SentencePieceTokenizer(model, _settings(file.parent))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{file} is not a usable SentencePiece model ({error}). Restore it, or name another."
        ) from error


def _through_transformers(folder: Path) -> Tokenizer:
    """Older folders hold only a vocabulary, and transformers knows how each kind is put together."""
    import transformers

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return Tokenizer(loaded.backend_tokenizer, loaded.special_tokens_map | _settings(folder))
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"Cannot build a tokenizer from {folder}: {error}\nAdd a tokenizer.json to it.") from error


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        if file.is_file():
            settings |= read_json(file)
    template = folder / "chat_template.jinja"
    if template.is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8-sig")
    return settings
