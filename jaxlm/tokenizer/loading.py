"""Opens a tokenizer from a file, a folder or the Hub, or trains a new byte-level BPE.

- A `tokenizer.json` is used as it is, plus any tokens that `tokenizer_config.json` or `added_tokens.json` add. As in
  transformers 5, `add_bos_token` has no effect on it.
- A SentencePiece `.model` adds a start token if the `tokenizer_config.json` beside it sets `add_bos_token`, or names
  Llama's or Gemma's tokenizer class. If the folder adds tokens to it, transformers converts it.
- Files that contradict each other about an id, the end token or `add_prefix_space` are refused.
- Added tokens that have no row in the model's embedding are dropped, unless the chat template or a role such as
  `eos_token` needs them.
"""

import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from jaxlm.console import abridge
from jaxlm.errors import UserError
from jaxlm.files import read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.tokenizer.base import END_OF_TEXT, TOKEN_ROLES, Tokenizer
from jaxlm.tokenizer.sentencepiece import MODEL_FILE, SOURCE_KEY, SentencePieceTokenizer

log = logging.getLogger(__name__)

HUB_FILES = ("*token*.json", "config.json", "vocab.*", "merges.txt", "*.model", "*chat_template*")
"""The files of a Hub repository that a tokenizer may need."""
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""The regular expression with which Qwen's tokenizers split a text into words."""

_CLASSES_WITH_START_TOKEN = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(ref: str) -> Tokenizer:
    """Opens the tokenizer of a Hub id, a Hugging Face folder or a run folder, or a single tokenizer file."""
    path = folder_of(ref, HUB_FILES)
    if path.is_file():
        return _from_json(path) if path.suffix.lower() == ".json" else _from_sentencepiece(path)
    tokenizer = tokenizer_in(path) or tokenizer_in(path / "tokenizer", of_a_run=True)
    if tokenizer is None:
        raise UserError(f"{ref} holds no tokenizer. Name a tokenizer.json, a SentencePiece .model, or a Hub id.")
    return tokenizer


def tokenizer_in(folder: Path, of_a_run: bool = False) -> Tokenizer | None:
    """Opens the tokenizer in a folder, or returns None if it has none.

    With `of_a_run`, the tokenizer.json is used exactly as the run saved it, and no other file can add tokens to it.
    """
    if (folder / MODEL_FILE).is_file() and read_settings(folder).get(SOURCE_KEY) == MODEL_FILE:
        return _from_sentencepiece(folder / MODEL_FILE)
    json_file = folder / "tokenizer.json"
    if json_file.is_file():
        if of_a_run:
            return Tokenizer(_read_backend(json_file), read_settings(folder))
        return _from_json(json_file)
    model_files = list(folder.glob("*.model"))
    if len(model_files) == 1:
        return _from_sentencepiece(model_files[0])
    if (folder / "vocab.json").is_file() or (folder / "vocab.txt").is_file():
        return _from_transformers(folder)
    return None


def require_within_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> None:
    """Refuses a tokenizer with more tokens than the embedding has rows. JAX would not raise an error for such ids."""
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but the model's embedding has only {vocab_size} rows. "
            f"Use the model's own tokenizer or, for a new model, --model.vocab-size {tokenizer.vocab_size}."
        )


def read_settings(folder: Path) -> dict[str, Any]:
    """Returns a folder's tokenizer_config.json, merged with the other files of settings as transformers merges them."""
    special_tokens = read_json_if_any(folder / "special_tokens_map.json")
    settings = dict(special_tokens)
    settings |= read_json_if_any(folder / "chat_template.json")
    settings |= read_json_if_any(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # in this older layout, special_tokens_map.json takes precedence
        settings |= special_tokens
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = _read_template_files(folder)
    return settings


def _read_template_files(folder: Path) -> str | list[dict[str, str]]:
    """Returns a folder's Jinja files as the setting `chat_template`: a text for one file, and a list for several."""
    additional = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files = additional | {"default": folder / "chat_template.jinja"}
    try:
        templates = {name: file.read_text("utf-8-sig") for name, file in files.items()}
    except UnicodeDecodeError as error:
        raise UserError(f"A chat template in {folder} is not UTF-8 ({error}). Save it as UTF-8.") from error
    if not additional:
        return templates["default"]
    return [{"name": name, "template": template} for name, template in templates.items()]


# tokenizer.json


def _from_json(file: Path) -> Tokenizer:
    backend = _read_backend(file)
    settings = read_settings(file.parent)
    # A file with another name may have nothing to do with the added tokens and the options of its folder.
    has_standard_name = file.name == "tokenizer.json"
    if has_standard_name:
        _add_tokens(backend, _list_added_tokens(file.parent, settings), file)
    _make_named_tokens_special(backend, settings, file)
    tokenizer = Tokenizer(backend, settings)

    adds_no_space = getattr(backend.pre_tokenizer, "add_prefix_space", True) is False
    if has_standard_name and settings.get("add_prefix_space") and adds_no_space:
        raise UserError(
            f"{file} puts no space before a text, but the tokenizer_config.json beside it sets add_prefix_space. "
            "Change one of the two files to match how the model was trained."
        )
    if settings.get("add_bos_token") and tokenizer.bos_id is not None and not tokenizer.opening:
        log.warning(
            "%s adds no start token, although tokenizer_config.json sets add_bos_token. As in transformers 5, none is "
            "added. If the model was trained with one, give tokenizer.json a post_processor that adds it.",
            file,
        )
    return tokenizer


def _read_backend(file: Path) -> tokenizers.Tokenizer:
    try:
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))
        return tokenizers.Tokenizer.from_buffer(text.encode())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is not a usable tokenizer.json: {error}. Restore it, or name another.") from error


def _list_added_tokens(folder: Path, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Returns the tokens that added_tokens.json and the newer setting `added_tokens_decoder` list, in order of id."""
    tokens: dict[int, dict[str, Any]] = {}
    try:
        for spelling, index in read_json_if_any(folder / "added_tokens.json").items():
            tokens[int(index)] = {"content": spelling}
        for index, token in (settings.get("added_tokens_decoder") or {}).items():
            if not isinstance(token["content"], str):
                raise TypeError(f"the content of token {index} is not a text")
            tokens[int(index)] = token
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"The list of added tokens in {folder} is damaged ({error!r}). Restore it.") from error
    return dict(sorted(tokens.items()))


def _add_tokens(backend: tokenizers.Tokenizer, listed: dict[int, dict[str, Any]], file: Path) -> None:
    """Adds the listed tokens that the backend lacks, or that are listed as stripping more white space than it does."""
    present = backend.get_added_tokens_decoder()
    for index, token in listed.items():
        flags = {flag: bool(token[flag]) for flag in _ADDED_TOKEN_FLAGS if flag in token}
        if index not in present or _strips_more(flags, present[index]):
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        if backend.token_to_id(token["content"]) != index:
            raise UserError(
                f"The files beside {file} list the added token {token['content']!r} as id {index}, but it gets another "
                "id in that vocabulary. The files come from different tokenizers; restore the original ones."
            )


def _strips_more(flags: dict[str, bool], token: tokenizers.AddedToken) -> bool:
    return any(flags.get(side) and not getattr(token, side) for side in ("lstrip", "rstrip"))


def _make_named_tokens_special(backend: tokenizers.Tokenizer, settings: dict[str, Any], file: Path) -> None:
    """Makes each token that the settings name a special token, as transformers does whatever tokenizer.json says."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    named = _check_named_tokens(settings, backend.token_to_id, file)
    backend.add_special_tokens([spelling for spelling in named if spelling not in added])


def _check_named_tokens(settings: dict[str, Any], find_token: Callable[[str], int | None], file: Path) -> list[str]:
    """Returns the named tokens that are in the vocabulary. A missing end token is an error; others are only logged."""
    spellings = _list_named_tokens(settings)
    missing = [spelling for spelling in spellings if find_token(spelling) is None]
    end_token = _spelling_of(settings.get("eos_token"))
    if end_token in missing:
        raise UserError(
            f"The config beside {file} has the eos_token {end_token!r}, which is not in the vocabulary. Name the token "
            "that ends a text as eos_token in tokenizer_config.json."
        )
    if missing:
        log.info(
            "The config beside %s names tokens outside the vocabulary, which are ignored: %s.", file, abridge(missing)
        )
    return [spelling for spelling in spellings if spelling not in missing]


def _list_named_tokens(settings: dict[str, Any]) -> list[str]:
    """Returns the spellings of all the special tokens that a tokenizer_config.json names, once each."""
    tokens = [settings.get(role) for role in TOKEN_ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key)
        if isinstance(listed, dict):
            tokens += listed.values()
        elif isinstance(listed, list):
            tokens += listed
    spellings = [_spelling_of(token) for token in tokens]
    return list(dict.fromkeys(spelling for spelling in spellings if spelling))


def _spelling_of(token: object) -> str | None:
    """Reads a token of the settings, which is a text or a serialised AddedToken."""
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


# SentencePiece and older formats


def _from_sentencepiece(file: Path) -> Tokenizer:
    folder = file.parent
    settings = read_settings(folder)
    tokenizer_class = str(settings.get("tokenizer_class")).removesuffix("Fast")
    defaults = {"add_bos_token": tokenizer_class in _CLASSES_WITH_START_TOKEN}
    try:
        model = file.read_bytes()
        if not model:
            raise OSError("it is empty")
        tokenizer = SentencePieceTokenizer(model, defaults | settings)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{file} is not a usable SentencePiece model ({error}). Restore it, or name another."
        ) from error

    listed = _list_added_tokens(folder, settings)
    added = {index: token["content"] for index, token in listed.items() if index >= tokenizer.vocab_size}
    if added:
        return _from_sentencepiece_with_added_tokens(folder, added)
    if settings.get("add_prefix_space") is False:
        return _from_transformers(folder, "a tokenizer with no space before a text")
    _check_named_tokens(settings, tokenizer.find_token, file)
    return tokenizer


def _from_sentencepiece_with_added_tokens(folder: Path, added: dict[int, str]) -> Tokenizer:
    """Leaves the work to transformers, which added these tokens and has its own rules for the spaces around them."""
    example = next(iter(added.values()))
    tokenizer = _from_transformers(folder, f"a tokenizer with added tokens such as {example}")
    for index, spelling in added.items():
        if tokenizer.spell(index) != spelling:
            raise UserError(
                f"{folder} lists the added token {spelling} as id {index}, but transformers gives it another id. "
                "Restore the folder's original files, or add a tokenizer.json to it."
            )
    return tokenizer


def _from_transformers(folder: Path, description: str = "a tokenizer") -> Tokenizer:
    """Lets transformers assemble a tokenizer that has no tokenizer.json, such as a vocab.json with a merges.txt."""
    import transformers

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return Tokenizer(loaded.backend_tokenizer, loaded.special_tokens_map | read_settings(folder))
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"Cannot build {description} from {folder}: {error}\nAdd a tokenizer.json to it.") from error


# Training a tokenizer


def train_bpe(texts: Iterable[str], vocab_size: int, as_qwen: bool = False) -> Tokenizer:
    """Trains a byte-level BPE of at most `vocab_size` tokens, which can encode any text and decode it unchanged.

    With `as_qwen`, it normalises text to NFC and splits it into words as Qwen's tokenizers do.
    """
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise UserError(
            f"model.vocab_size {vocab_size} is too small to train a tokenizer, which needs a token for each of the "
            "256 bytes and one to end a text. Use 257 or more."
        )
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if as_qwen:
        into_words = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
        into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    """Tells whether transformers' `Qwen2Tokenizer` would give the same ids as this tokenizer.

    That class keeps only the vocabulary and the merges of a tokenizer.json, and imposes NFC and Qwen's word splitting.
    """
    definition = tokenizer.definition
    pre_tokenizer = definition["pre_tokenizer"] or {}
    patterns = [step.get("pattern") for step in pre_tokenizer.get("pretokenizers", [])]
    normalizer = definition["normalizer"] or {}
    normalizer_steps = normalizer.get("normalizers", [normalizer])
    return patterns == [{"Regex": QWEN_SPLIT}, None] and normalizer_steps == [{"type": "NFC"}]
