"""Matches the tokens of a new tokenizer with those of an old one, so that a model's embedding rows can be carried over.

The word " the" is `Ġthe` in a byte-level BPE, `▁the` in SentencePiece, and `the` in WordPiece. Tokens are therefore
matched by the bytes that they stand for, not by their spelling.
"""

import json
import re
from typing import Any, NamedTuple

from jaxlm.tokenizer.base import Tokenizer

# A byte-level BPE spells a printable byte as itself, and the other bytes as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES}
_BYTE_OF_CHARACTER |= {chr(0x100 + index): byte for index, byte in enumerate(_OTHER_BYTES)}
_CHARACTER_OF_BYTE = {byte: character for character, byte in _BYTE_OF_CHARACTER.items()}

SENTENCEPIECE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class TokenMatch(NamedTuple):
    """Where each token of a new tokenizer is found in the old one. Both dicts are keyed by the new id."""

    same: dict[int, int]
    """The old id of each token that both tokenizers have."""
    pieces: dict[int, list[int]]
    """The old ids that encode the text of each new token. A list is empty if the old tokenizer cannot encode it."""

    @property
    def moves_rows(self) -> bool:
        """Whether any shared token has changed its id."""
        return any(new != old for new, old in self.same.items())


def is_byte_level(definition: dict[str, Any]) -> bool:
    """Tells from a tokenizer.json whether its tokens are made of bytes, each of which is spelled as one character."""
    return '"ByteLevel"' in _describe_steps(definition)


def is_sentencepiece(definition: dict[str, Any]) -> bool:
    """Tells from a tokenizer.json whether it writes a space as `▁`."""
    return "▁" in _describe_steps(definition)


def _describe_steps(definition: dict[str, Any]) -> str:
    steps = [definition["normalizer"], definition["pre_tokenizer"], definition["decoder"]]
    return json.dumps(steps, ensure_ascii=False)


def match_tokens(old: Tokenizer, new: Tokenizer) -> TokenMatch:
    """Finds each token of `new` in `old`: by its spelling, by its bytes, by its role, or else as several pieces."""
    if old.extends(new):
        return TokenMatch(same={token: token for token in new.vocabulary.values()}, pieces={})
    old_vocabulary = _ByteVocabulary(old)
    new_vocabulary = _ByteVocabulary(new)
    renamed = _match_roles(old, new)

    def is_same_token(old_id: int, new_id: int) -> bool:
        """Compares two tokens of the same spelling. WordPiece's `the`, for example, is not a BPE's `the`."""
        if old.is_added(old_id) or new.is_added(new_id):
            return True
        return old_vocabulary.bytes_of[old_id] == new_vocabulary.bytes_of[new_id]

    match = TokenMatch(same={}, pieces={})
    for spelling, new_id in new_vocabulary.ids.items():
        content = new_vocabulary.bytes_of[new_id]
        old_id = old_vocabulary.ids.get(spelling)
        if old_id is not None and is_same_token(old_id, new_id):
            match.same[new_id] = old_id
        elif content in old_vocabulary.id_of_bytes:
            match.same[new_id] = old_vocabulary.id_of_bytes[content]
        elif new_id in renamed:
            match.same[new_id] = renamed[new_id]
        else:
            match.pieces[new_id] = old_vocabulary.encode(content)
    return match


def _match_roles(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """Returns the old ids of the special tokens that were only respelled, such as `</s>` to `<|endoftext|>`."""
    old_ids = old.vocabulary
    new_ids = new.vocabulary
    shared_roles = [role for role in old.named_tokens if role in new.named_tokens]
    shared_roles.sort(key=lambda role: role != "eos_token")  # a new token with several roles takes the end token's row
    renamed: dict[int, int] = {}
    for role in shared_roles:
        old_spelling = old.named_tokens[role]
        new_spelling = new.named_tokens[role]
        if old_spelling not in new_ids:
            renamed.setdefault(new_ids[new_spelling], old_ids[old_spelling])
    return renamed


class _ByteVocabulary:
    """A tokenizer's vocabulary, with the bytes that each token stands for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        definition = tokenizer.definition
        self._is_byte_level = is_byte_level(definition)
        self._is_sentencepiece = is_sentencepiece(definition)
        self._subword_prefix = definition["model"].get("continuing_subword_prefix")  # WordPiece's ##
        self._has_whole_words = definition["model"]["type"] in ("WordLevel", "WordPiece")

        self.ids = dict(sorted(tokenizer.vocabulary.items(), key=lambda entry: entry[1]))
        self.bytes_of = {token: self._to_bytes(spelling, token) for spelling, token in self.ids.items()}
        # SentencePiece has both `<0x41>` and `A`, and only ever produces `A`. That has the higher id, so it wins here.
        self.id_of_bytes = {content: token for token, content in self.bytes_of.items()}

    def encode(self, content: bytes) -> list[int]:
        """Returns the ids that these bytes would get in the middle of a text, without unknown or special tokens."""
        try:
            text = content.decode()
        except UnicodeDecodeError:  # it has a part of a character
            if self._is_byte_level:
                return self._tokenizer.split_word("".join(_CHARACTER_OF_BYTE[byte] for byte in content))
            singles = [bytes([byte]) for byte in content]
            return [self.id_of_bytes[single] for single in singles if single in self.id_of_bytes]
        if self._is_sentencepiece:  # `encode_plain` would put a space before the text
            ids = self._tokenizer.split_word(text.replace(" ", "▁"))
        else:
            (ids,) = self._tokenizer.encode_plain([text])
        unknown = self.ids.get(self._tokenizer.named_tokens.get("unk_token", ""))
        return [token for token in ids if token != unknown and not self._tokenizer.is_special(token)]

    def _to_bytes(self, spelling: str, token: int) -> bytes:
        if self._is_sentencepiece:
            byte = SENTENCEPIECE_BYTE.fullmatch(spelling)
            return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()
        if self._tokenizer.is_added(token):
            return spelling.encode()
        if self._is_byte_level and all(character in _BYTE_OF_CHARACTER for character in spelling):
            return bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
        if self._subword_prefix and spelling.startswith(self._subword_prefix):
            return spelling.removeprefix(self._subword_prefix).encode()
        if self._has_whole_words:
            return f" {spelling}".encode()
        return spelling.encode()
