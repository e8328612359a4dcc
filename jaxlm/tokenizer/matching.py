"""Finds the tokens of one tokenizer in another, so that a model's rows can follow them.

Tokens are matched by the bytes that they stand for, since each kind of tokenizer has its own spelling: the word
" the" is `Ġthe` in a byte-level BPE, `▁the` in SentencePiece, and `the` in WordPiece.
"""

import json
import re
from typing import NamedTuple

from jaxlm.tokenizer.base import Tokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
# A byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_OTHERS)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TokenMatch(NamedTuple):
    same: dict[int, int]
    """For each token that both have, by its new id, its old id."""
    pieces: dict[int, list[int]]
    """For each other token, by its new id, the old ids of its text. Empty if the old tokenizer cannot write that."""

    @property
    def moves_rows(self) -> bool:
        return any(new != old for new, old in self.same.items())


def match_tokens(old: Tokenizer, new: Tokenizer) -> TokenMatch:
    if old.extends(new):
        return TokenMatch({token: token for token in new.vocabulary.values()}, {})
    before, after = _Vocabulary(old), _Vocabulary(new)
    renamed = _match_roles(old, new)
    match = TokenMatch({}, {})
    for spelling, token in after.ids.items():
        content = after.contents[token]
        namesake = before.ids.get(spelling)
        is_added = new.is_added(token) or (namesake is not None and old.is_added(namesake))
        if namesake is not None and (is_added or before.contents[namesake] == content):
            match.same[token] = namesake
        elif content in before.by_content:
            match.same[token] = before.by_content[content]
        elif token in renamed:
            match.same[token] = renamed[token]
        else:
            match.pieces[token] = before.split(content)
    return match


def _match_roles(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """Special tokens that have only changed their spelling, as from `</s>` to `<|endoftext|>`."""
    old_ids, new_ids = old.vocabulary, new.vocabulary
    renamed: dict[int, int] = {}
    for role in sorted(old.named_tokens.keys() & new.named_tokens.keys(), key=lambda role: role != "eos_token"):
        if old.named_tokens[role] not in new_ids:
            renamed.setdefault(new_ids[new.named_tokens[role]], old_ids[old.named_tokens[role]])
    return renamed


class _Vocabulary:
    """A tokenizer's tokens as bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        definition = tokenizer.definition
        steps = json.dumps(
            [definition[part] for part in ("normalizer", "pre_tokenizer", "decoder")], ensure_ascii=False
        )
        self._is_byte_level = '"ByteLevel"' in steps
        self._is_sentencepiece = "▁" in steps
        self._continuation = definition["model"].get("continuing_subword_prefix")
        self._has_whole_words = definition["model"]["type"] in ("WordLevel", "WordPiece")
        self.ids = dict(sorted(tokenizer.vocabulary.items(), key=lambda entry: entry[1]))
        self.contents = {token: self._read(spelling, token) for spelling, token in self.ids.items()}
        # SentencePiece has both `A` and `<0x41>`. It lists the bytes first, and only ever writes the later one.
        self.by_content = {content: token for token, content in self.contents.items()}

    def split(self, content: bytes) -> list[int]:
        """The ids that these bytes get in the middle of a text."""
        text = content.decode(errors="ignore")
        if text.encode() != content:  # a part of a character, which only tokens of single bytes can write
            singles = (self.by_content.get(bytes([byte])) for byte in content)
            return [token for token in singles if token is not None]
        if self._is_sentencepiece:  # `encode_plain` would put a space before it
            ids = self._tokenizer.split_word(text.replace(" ", "▁"))
        else:
            (ids,) = self._tokenizer.encode_plain([text])
        unknown = self.ids.get(self._tokenizer.named_tokens.get("unk_token", ""))
        return [token for token in ids if token != unknown and not self._tokenizer.is_special(token)]

    def _read(self, spelling: str, token: int) -> bytes:
        if self._is_sentencepiece:
            byte = _BYTE_TOKEN.fullmatch(spelling)
            return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()
        if self._tokenizer.is_added(token):
            return spelling.encode()
        if self._is_byte_level and all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        if self._continuation and spelling.startswith(self._continuation):
            return spelling.removeprefix(self._continuation).encode()
        return f" {spelling}".encode() if self._has_whole_words else spelling.encode()
