"""Finds and opens a tokenizer.

A `tokenizer.json` is followed, with any tokens that `tokenizer_config.json` or `added_tokens.json` add. A SentencePiece
`.model` adds a start token if a `tokenizer_config.json` beside it sets `add_bos_token`, or names Llama's or Gemma's
class. With added tokens, transformers converts it. Files that contradict each other on an id, on the end token or on
`add_prefix_space` are refused. As in transformers 5, `add_bos_token` does not change a `tokenizer.json`.

Added tokens beyond the model's embedding are left out, unless the chat template or a role such as `eos_token`
needs them.

A tokenizer trained on the spot.
"""

import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tokenizers

from jaxlm.console import abridge
from jaxlm.errors import UserError
from jaxlm.files import read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.tokenizer.base import END_OF_TEXT, ROLES, Tokenizer
from jaxlm.tokenizer.sentencepiece import MODEL_FILE, SOURCE_KEY, SentencePieceTokenizer

log = logging.getLogger(__name__)

HUB_FILES = ("*token*.json", "config.json", "vocab.*", "merges.txt", "*.model", "*chat_template*")
_START_TOKEN_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(ref: str) -> Tokenizer:
    """Opens a Hub id, a Hugging Face or run folder, or a tokenizer file."""
    path = folder_of(ref, HUB_FILES)
    if path.is_file():
        return _from_json(path) if path.suffix.lower() == ".json" else _from_sentencepiece(path)
    tokenizer = tokenizer_in(path) or tokenizer_in(path / "tokenizer", of_a_run=True)
    if tokenizer is None:
        raise UserError(f"{ref} holds no tokenizer. Name a tokenizer.json, a SentencePiece .model, or a Hub id.")
    return tokenizer


def tokenizer_in(folder: Path, of_a_run: bool = False) -> Tokenizer | None:
    """A run's is taken to the letter. Any other gains the tokens that the files beside it add."""
    if (folder / MODEL_FILE).is_file() and read_settings(folder).get(SOURCE_KEY) == MODEL_FILE:
        return _from_sentencepiece(folder / MODEL_FILE)
    if (folder / "tokenizer.json").is_file():
        return _from_json(folder / "tokenizer.json", of_a_run)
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


def _from_json(file: Path, of_a_run: bool = False) -> Tokenizer:
    try:
        content = file.read_bytes()
        backend = tokenizers.Tokenizer.from_buffer(content.decode(json.detect_encoding(content)).encode())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is not a usable tokenizer.json: {error}. Restore it, or name another.") from error
    settings = read_settings(file.parent)
    if of_a_run:
        return Tokenizer(backend, settings)
    is_folders_own = file.name == "tokenizer.json"
    _add_tokens(backend, _list_added_tokens(file.parent, settings) if is_folders_own else {}, file)
    _mark_named_tokens(backend, settings, file)
    tokenizer = Tokenizer(backend, settings)
    adds_no_space = getattr(backend.pre_tokenizer, "add_prefix_space", True) is False
    if is_folders_own and settings.get("add_prefix_space") and adds_no_space:
        raise UserError(
            f"{file} puts no space before a text, but the tokenizer_config.json beside it sets add_prefix_space. "
            "Make both say what the model was trained with."
        )
    if settings.get("add_bos_token") and tokenizer.bos_id is not None and not tokenizer.opening:
        log.warning(
            "%s adds no start token, though tokenizer_config.json sets add_bos_token. As in transformers 5, none is "
            "added. If the model was trained with one, give tokenizer.json a post_processor that adds it.",
            file,
        )
    return tokenizer


def _list_added_tokens(folder: Path, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """By id, from the two places in which transformers lists them."""
    try:
        older = {
            int(index): {"content": text} for text, index in read_json_if_any(folder / "added_tokens.json").items()
        }
        newer = {int(index): dict(token) for index, token in (settings.get("added_tokens_decoder") or {}).items()}
        return {index: token | {"content": token["content"] + ""} for index, token in sorted((older | newer).items())}
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"The list of added tokens in {folder} is damaged ({error!r}). Restore it.") from error


def _add_tokens(backend: tokenizers.Tokenizer, listed: dict[int, dict[str, Any]], file: Path) -> None:
    present = backend.get_added_tokens_decoder()
    for index, token in listed.items():
        flags = {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
        if index not in present or any(flags.get(x, False) > getattr(present[index], x) for x in ("lstrip", "rstrip")):
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        if backend.token_to_id(token["content"]) != index:
            raise UserError(
                f"The files beside {file} list the added token {token['content']!r} as id {index}, which it cannot "
                "have in that vocabulary. They are of different tokenizers; restore them."
            )


def _mark_named_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], file: Path) -> None:
    """transformers takes a token that the config names for a special one, whatever tokenizer.json says."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    known = _keep_known(settings, backend.token_to_id, file)
    backend.add_special_tokens([spelling for spelling in known if spelling not in added])


def _list_named_tokens(settings: dict[str, Any]) -> list[str]:
    named = [settings.get(role) for role in ROLES]
    for listed in (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens")):
        named += listed.values() if isinstance(listed, dict) else listed if isinstance(listed, list) else ()
    spellings = (token.get("content") if isinstance(token, dict) else token for token in named)
    return list(dict.fromkeys(spelling for spelling in spellings if spelling and isinstance(spelling, str)))


def _keep_known(settings: dict[str, Any], find: Callable[[str], int | None], file: Path) -> list[str]:
    """Of the tokens that the config names. Any but the end token can be done without."""
    spellings = _list_named_tokens(settings)
    unknown = [spelling for spelling in spellings if find(spelling) is None]
    for end in _list_named_tokens({"eos_token": settings.get("eos_token")}):
        if end in unknown:
            raise UserError(
                f"The config beside {file} has the eos_token {end!r}, which that vocabulary lacks. Name the token "
                "that ends a text as eos_token in tokenizer_config.json."
            )
    if unknown:
        log.info(
            "The config beside %s names the token %s, which it lacks, so that is not used.", file, abridge(unknown)
        )
    return [spelling for spelling in spellings if spelling not in unknown]


def _from_sentencepiece(file: Path) -> Tokenizer:
    settings = read_settings(file.parent)
    adds_start = str(settings.get("tokenizer_class")).removesuffix("Fast") in _START_TOKEN_CLASSES
    try:
        if not (model := file.read_bytes()):
            raise OSError("it is empty")
        tokenizer: Tokenizer = SentencePieceTokenizer(model, {"add_bos_token": adds_start} | settings)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{file} is not a usable SentencePiece model ({error}). Restore it, or name another."
        ) from error
    listed = _list_added_tokens(file.parent, settings)
    added = {index: token["content"] for index, token in listed.items() if index >= tokenizer.vocab_size}
    if settings.get("add_prefix_space") is False and not added:
        return _through_transformers(file.parent, "with no space before a text ")
    if not added:
        _keep_known(settings, tokenizer.find_token, file)
        return tokenizer
    # Only transformers can have added them, and it has its own rules for the spaces around them.
    tokenizer = _through_transformers(file.parent, f"with its added tokens, such as {next(iter(added.values()))}, ")
    if wrong := [text for index, text in added.items() if tokenizer.spell(index) != text]:
        raise UserError(f"transformers gives the added token {wrong[0]} another id than {file.parent} lists for it.")
    return tokenizer


def _through_transformers(folder: Path, detail: str = "") -> Tokenizer:
    """Older folders hold only a vocabulary, and transformers knows how each kind is put together."""
    import transformers

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return Tokenizer(loaded.backend_tokenizer, loaded.special_tokens_map | read_settings(folder))
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(
            f"Cannot build a tokenizer {detail}from {folder}: {error}\nAdd a tokenizer.json to it."
        ) from error


def read_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        settings |= read_json_if_any(folder / name)
    if "added_tokens_decoder" not in settings:  # then transformers lets the older file win
        settings |= read_json_if_any(folder / "special_tokens_map.json")
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    default = folder / "chat_template.jinja"
    if default.is_file():
        try:
            texts = {name: file.read_text("utf-8-sig") for name, file in (files | {"default": default}).items()}
        except UnicodeDecodeError as error:
            raise UserError(f"A chat template in {folder} is not UTF-8 ({error}). Save it as that.") from error
        named = [{"name": name, "template": text} for name, text in texts.items()]
        settings["chat_template"] = named if files else texts["default"]
    return settings


QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def train_bpe(texts: Iterable[str], vocab_size: int, as_qwen: bool = False) -> Tokenizer:
    """A byte-level BPE of at most `vocab_size` tokens. It gives any text back unchanged or, as Qwen's, in NFC."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise UserError(
            f"model.vocab_size {vocab_size} is too small to train a tokenizer, which needs a token for each of the "
            "256 bytes and one to end a text. Use 257 or more."
        )
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if as_qwen:
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
        as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
        backend.normalizer = tokenizers.normalizers.NFC()
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    """Whether transformers' `Qwen2Tokenizer`, which keeps only the vocabulary and the merges, gives the same ids."""
    definition = tokenizer.definition
    steps = (definition["pre_tokenizer"] or {}).get("pretokenizers", [])
    has_split = [step.get("pattern") for step in steps] == [{"Regex": QWEN_SPLIT}, None]
    normalizer = definition["normalizer"] or {}
    return has_split and normalizer.get("normalizers", [normalizer]) == [{"type": "NFC"}]
