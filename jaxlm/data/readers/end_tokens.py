"""Special tokens that a text spells out, as `text + tokenizer.eos_token` or a chat template leaves them.

- An end token's spelling ends a document: the tokenizer's own, and the usual ones of other tokenizers.
- A document that begins with a special token has been through a chat template, and all its special tokens count.
- A spelling that is only mentioned stays text: one in quotes, or a stray one between two spaces.
"""

import re

from jaxlm.tokenizer.base import Tokenizer

END_OF_TEXT_SPELLINGS = (
    "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "</s>", "<eos>", "<EOS>", "<eod>",
    "[EOS]",
)  # fmt: skip
_QUOTES = tuple("\"'`\u201c\u201d\u2018\u2019")
_MOST_MENTIONS = 2  # between spaces, in one piece of text. More are separators


class EndTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._own = tokenizer, tokenizer.spell(tokenizer.end_id)
        self._any = re.compile("|".join(map(re.escape, (self._own, *END_OF_TEXT_SPELLINGS))))
        self._between = tokenizer.mark_special(self._own + "".join(map(tokenizer.spell, tokenizer.opening)))

    def is_templated(self, start: str) -> bool:
        """Whether a document that starts so has been through a chat template."""
        head = start[:100].lstrip()
        return self._tokenizer.mark_special(head)[:1] != head[:1] and not self._any.match(head)

    def strip(self, text: str) -> str:
        """Without the end token at its end, which whoever reads it will add."""
        body = text.rstrip()
        while spelling := next((x for x in (self._own, *END_OF_TEXT_SPELLINGS) if body.endswith(x)), None):
            text = body = body.removesuffix(spelling).rstrip()
        return text

    def mark(self, text: str, first: bool, last: bool, templated: bool) -> str:
        """A piece of a document, with marks that `Tokenizer.encode_plain` turns into the special tokens."""
        text = self.strip(text) if last else text
        if templated:
            opening = "".join(map(self._tokenizer.spell, self._tokenizer.opening))
            return self._tokenizer.mark_special(text.removeprefix(opening) if first else text)
        separators = self._find_separators(text)
        if not separators:
            return text
        edges = [0, *(edge for found in separators for edge in found.span()), len(text)]
        documents = [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        head, *middle, tail = documents
        head, tail = head.rstrip(), tail.lstrip("\n")
        middle = [document.lstrip("\n").rstrip() for document in middle if document.strip()]
        return self._between.join([head, *middle, tail] if head or not first else [*middle, tail])

    def _find_separators(self, text: str) -> list[re.Match[str]]:
        sure: list[re.Match[str]] = []
        spaced: list[re.Match[str]] = []
        for found in self._any.finditer(text):
            before, after = text[max(found.start() - 1, 0) : found.start()], text[found.end() : found.end() + 1]
            is_html = found[0] == "</s>" and text.rfind("<s>", max(found.start() - 200, 0), found.start()) > 0
            if (before in _QUOTES and after in _QUOTES) or (is_html and after not in ("", "\n", "<")):
                continue
            is_in_a_sentence = before in (" ", "(") and after in (" ", ".", ",", ")")
            (spaced if is_in_a_sentence else sure).append(found)
        return sorted(sure + spaced, key=re.Match.start) if len(spaced) > _MOST_MENTIONS else sure
