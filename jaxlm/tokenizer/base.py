"""`Tokenizer`, which wraps a `tokenizer.json`.

That file alone decides the ids. transformers' model-specific tokenizer classes rebuild parts of it and can then give
other ids, so they are not used here.

A special token's spelling, such as `<|im_end|>`, means the token in a prompt or a chat template, but is ordinary text
in a document or a message. To tell the two apart, there is a second copy of the tokenizer in which every special token
is renamed to a marker that no real text contains. A chat is encoded in three steps:

1. `escape_special` breaks up the spellings in the user's text, before the template is applied.
2. `mark_special` turns the remaining spellings, which the template wrote, into markers, and undoes the escapes.
3. `encode_marked` tokenizes the result with the second copy.
"""

import copy
import datetime
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxlm.errors import UserError
from jaxlm.files import json_bytes

END_OF_TEXT = "<|endoftext|>"
TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
"""The keys with which a tokenizer_config.json names its special tokens."""

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
_BERT_TOKENS = {
    "unk_token": "[UNK]",
    "pad_token": "[PAD]",
    "sep_token": "[SEP]",
    "cls_token": "[CLS]",
    "mask_token": "[MASK]",
}
_KEPT_SETTINGS = ("chat_template", "model_max_length", "padding_side")
_ESCAPE = "\ufffe"  # a Unicode noncharacter, which real text does not contain
_MATCH_NOTHING = "(?!)"


class Tokenizer:
    """Turns text into ids and back.

    Attributes:
        vocab_size: One more than the largest id.
        bos_id, eos_id, pad_id: The ids of those tokens, or None where the tokenizer has none.
        opening: The ids that `encode` puts before every text, which is usually a start token or nothing.
        fingerprint: A hash that two tokenizers share only if they turn documents into the same ids.
        today: The date that the chat template sees. None means the current date.
        dropped: The spellings of the tokens that `cut_to` has removed.
    """

    today: datetime.date | None = None
    dropped: frozenset[str] = frozenset()

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, object]) -> None:
        """`settings` is the content of a tokenizer_config.json. Its keys that could change the ids are ignored."""
        backend.no_padding()
        backend.no_truncation()
        definition = backend.to_str()
        self._backend = backend
        self._marked_backend = tokenizers.Tokenizer.from_str(_rename_special_tokens(definition))

        self._added = backend.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in self._added.items() if token.special}
        self._special_pattern = re.compile(match_any(self._special_ids) or _MATCH_NOTHING)

        vocabulary = backend.get_vocab()
        named = _find_named_tokens(settings, vocabulary)
        kept = {key: settings[key] for key in _KEPT_SETTINGS if settings.get(key) is not None}
        self._settings: dict[str, Any] = named | kept

        named_ids = {role: vocabulary[spelling] for role, spelling in named.items()}
        self.bos_id = named_ids.get("bos_token")
        self.eos_id = named_ids.get("eos_token")
        self.pad_id = named_ids.get("pad_token")
        self.vocab_size = max(vocabulary.values(), default=0) + 1
        self.opening = _find_opening(backend)
        self.fingerprint = hashlib.sha256(f"{self.eos_id} {definition}".encode()).hexdigest()

    # Encoding and decoding

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a prompt, as transformers would. A spelling such as `</s>` becomes the special token."""
        return self._backend.encode(text).ids

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each document, using all cores. No token is added, and `</s>` stays ordinary text."""
        return list(self.encode_lazily(texts))

    def encode_lazily(self, texts: list[str]) -> Iterator[list[int]]:
        """Yields the lists of `encode_plain` one at a time, because a million Python integers take 40 MB."""
        encodings = self._marked_backend.encode_batch_fast(texts, add_special_tokens=False)
        return (encoding.ids for encoding in encodings)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of the ids, including special tokens. An id outside the vocabulary is skipped."""
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def decode_after(self, before: list[int], ids: list[int]) -> str:
        """Decodes `ids` as the continuation of `before`. On their own, some tokenizers would drop a leading space."""
        context = before[-8:]
        start = self.decode(context)
        whole = self.decode(context + ids)
        if whole.startswith(start):
            return whole.removeprefix(start)
        return self.decode(ids)

    # The three steps of encoding a chat, which the module's docstring explains

    def escape_special(self, text: str) -> str:
        """Breaks up the spellings of special tokens in a user's text, so that `mark_special` leaves them as text."""

        def escape(match: re.Match[str]) -> str:
            spelling = match[0]
            return spelling[0] + _ESCAPE + spelling[1:]

        return self._special_pattern.sub(escape, text)

    def mark_special(self, text: str) -> str:
        """Replaces the spellings of special tokens with their markers, and restores the ones that were escaped."""
        marked = self._special_pattern.sub(lambda match: _marker(self._special_ids[match[0]]), text)
        return marked.replace(_ESCAPE, "")

    def encode_marked(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the ids of a text from `mark_special`, and the offset in it at which each token ends."""
        encoding = self._marked_backend.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    # The vocabulary

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id by its spelling, including the added tokens."""
        return self._backend.get_vocab()

    @property
    def definition(self) -> dict[str, Any]:
        """The content of the tokenizer.json."""
        return json.loads(self._backend.to_str())

    @property
    def dtype(self) -> str:
        """The smallest integer type that holds every id."""
        return "uint16" if self.vocab_size <= 2**16 else "uint32"

    @property
    def named_tokens(self) -> dict[str, str]:
        """The spellings of the special tokens by role, as in `{"eos_token": "</s>"}`."""
        return {role: self._settings[role] for role in TOKEN_ROLES if role in self._settings}

    @property
    def end_id(self) -> int:
        """The same as `eos_id`, but it raises an error if the tokenizer has no end token."""
        if self.eos_id is None:
            raise UserError(
                "The tokenizer has no end-of-text token to put between documents. "
                'Name one as "eos_token" in a tokenizer_config.json beside it.'
            )
        return self.eos_id

    def special_id(self, role: str) -> int:
        """Returns the id of the token with a role such as "mask", and raises an error if there is none."""
        spelling = self._settings.get(f"{role}_token")
        token = self._backend.token_to_id(spelling) if spelling else None
        if token is None:
            raise UserError(f"The tokenizer has no {role} token. Name it as {role}_token in its tokenizer_config.json.")
        return token

    def is_added(self, token: int) -> bool:
        """Tells whether a token is one of the `added_tokens`, which are matched whole before the text is split."""
        return token in self._added

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def spell(self, token: int) -> str:
        """Returns a token as the vocabulary spells it, such as `Ġthe`, or "" for an unknown id."""
        return self._backend.id_to_token(token) or ""

    def find_token(self, spelling: str) -> int | None:
        """Returns the id of a spelling in the vocabulary, or else of the single token that the text encodes to."""
        token = self._backend.token_to_id(spelling)
        if token is not None:
            return token
        (ids,) = self.encode_plain([spelling])
        return ids[0] if len(ids) == 1 else None

    def split_word(self, spelling: str) -> list[int]:
        """Splits a word in the vocabulary's spelling, such as `▁foxes`, into ids, without normalising it."""
        return [token.id for token in self._marked_backend.model.tokenize(spelling)]

    def extends(self, other: "Tokenizer") -> bool:
        """Tells whether this tokenizer has every token of the other, under the same id."""
        return self.vocabulary.items() >= other.vocabulary.items()

    def cut_to(self, rows: int) -> "Tokenizer":
        """Returns a copy without the tokens that an embedding of `rows` has no row for.

        Gemma 3's small models have no row for `<image_soft_token>`, and many adapters bring their own padding token.
        If any of the extra tokens is needed, or is not an added token, the tokenizer is returned unchanged.
        """
        extra_ids = range(rows, self.vocab_size)
        if not extra_ids or not all(self._can_drop(token) for token in extra_ids):
            return self
        dropped = frozenset(self.spell(token) for token in extra_ids)

        definition = self.definition
        definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < rows]
        model = definition["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {spelling: token for spelling, token in model["vocab"].items() if token < rows}
        else:  # a unigram model lists its tokens in the order of their ids
            model["vocab"] = model["vocab"][:rows]
        _drop_merges(model, dropped)

        smaller = self.with_backend(tokenizers.Tokenizer.from_str(json.dumps(definition)))
        smaller.dropped = dropped
        return smaller

    def with_backend(self, backend: tokenizers.Tokenizer) -> "Tokenizer":
        """Returns a tokenizer with another vocabulary, and with this one's named tokens and chat templates."""
        return Tokenizer(backend, self._settings)

    def _can_drop(self, token: int) -> bool:
        if not self.is_added(token) or token in self.opening:
            return False
        spelling = self.spell(token)
        needed = [named for role, named in self.named_tokens.items() if role != "pad_token"]
        return spelling not in needed and spelling not in "".join(self.chat_templates.values())

    # Chat templates

    @property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name. `tool_use` is for conversations with tools, and `default` for all others."""
        return name_templates(self._settings.get("chat_template"))

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def with_chat_template(self, template: str) -> "Tokenizer":
        changed = copy.copy(self)
        changed._settings = self._settings | {"chat_template": template}
        return changed

    def with_date(self, today: datetime.date) -> "Tokenizer":
        """Returns a copy whose chat template always sees this date."""
        changed = copy.copy(self)
        changed.today = today
        return changed

    def save(self, folder: Path) -> None:
        """Writes the files that both jaxlm and transformers' `AutoTokenizer` read."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # the only class that follows tokenizer.json exactly
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._settings,
        }
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._backend.to_str(pretty=True).encode())
        (folder / "tokenizer_config.json").write_bytes(json_bytes(settings))
        template = settings.get("chat_template")
        if isinstance(template, str):
            (folder / "chat_template.jinja").write_bytes(template.encode())


def name_templates(setting: Any) -> dict[str, str]:
    """Returns templates by name from a tokenizer_config.json's `chat_template`, which is a list, a dict or a text."""
    if isinstance(setting, list):
        return {entry["name"]: entry["template"] for entry in setting}
    if isinstance(setting, dict):
        return setting
    return {"default": setting} if setting else {}


def match_any(spellings: Iterable[str]) -> str:
    """Returns a regular expression that matches any of the spellings, and prefers the longest."""
    return "|".join(re.escape(spelling) for spelling in sorted(spellings, key=len, reverse=True))


def _find_named_tokens(settings: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[str, str]:
    """Returns the spelling of the token for each role, guessing the usual ones where the settings name none."""
    named = {}
    for role in TOKEN_ROLES:
        token = settings.get(role) or _BERT_TOKENS.get(role)
        if isinstance(token, dict):  # a serialised AddedToken
            token = token["content"]
        if role == "eos_token" and token not in vocabulary:
            token = next((usual for usual in _USUAL_END_TOKENS if usual in vocabulary), None)
        if token is not None and token in vocabulary:
            named[role] = token
    return named


def _find_opening(backend: tokenizers.Tokenizer) -> list[int]:
    """Returns the special tokens that the tokenizer puts before a text, by encoding a sample."""
    sample = backend.encode("a")
    opening = []
    for token, is_special in zip(sample.ids, sample.special_tokens_mask, strict=True):
        if not is_special:
            break
        opening.append(token)
    return opening


def _marker(token: int) -> str:
    return f"\0\uffff{token}\uffff"


def _rename_special_tokens(definition: str) -> str:
    """Returns a tokenizer.json in which each special token is spelled as its marker.

    The library's `encode_special_tokens` switch is not enough, because a unigram model would still find the original
    spellings in its vocabulary.
    """
    parsed = json.loads(definition)
    markers = {}
    for token in parsed["added_tokens"]:
        if token["special"]:
            markers[token["content"]] = _marker(token["id"])
            token["content"] = _marker(token["id"])
            token["normalized"] = False

    model = parsed["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {markers.get(spelling, spelling): index for spelling, index in model["vocab"].items()}
    else:
        model["vocab"] = [[markers.get(spelling, spelling), score] for spelling, score in model["vocab"]]
    if model.get("unk_token") in markers:
        model["unk_token"] = markers[model["unk_token"]]
    _drop_merges(model, markers)
    return json.dumps(parsed)


def _drop_merges(model: dict[str, Any], spellings: Collection[str]) -> None:
    """Removes the merges of a BPE model that use or produce any of these tokens."""
    if "merges" in model:
        gone = set(spellings)
        model["merges"] = [pair for pair in model["merges"] if gone.isdisjoint((*pair, "".join(pair)))]
