"""Bytes to text, whatever the byte order mark and the line endings, and plain text to documents.

Text is UTF-8, or UTF-16 or UTF-32 with a byte order mark. A code page is never guessed: `data.encoding` names it. Every
line ending becomes a line feed, and a text file loses the blank lines at its two ends.

Special tokens that a text spells out, as `text + tokenizer.eos_token` or a chat template leaves them.

- An end token's spelling ends a document: the tokenizer's own, and the usual ones of other tokenizers.
- A document that begins with a special token has been through a chat template, and all its special tokens count.
- A spelling that is only mentioned stays text: one in quotes, or a stray one between two spaces.
"""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

RECORD_LIMIT = 2**26
"""Most characters in one line, row or JSON value: about twenty times War and Peace."""

_BLOCK_BYTES = 2**20
_MARKS = {  # UTF-32's marks begin with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def blocks(file: DataFile, encoding: str | None) -> Iterator[str]:
    """The file's text in blocks of no set length, with every line ending as `\\n`."""
    with file.open() as stream:
        data = stream.read(_BLOCK_BYTES)
        encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), encoding or "utf-8")
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        line = 1
        while True:
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
                raise _not_text(file, line, f"byte 0x{error.object[error.start]:02x} is not {encoding}") from None
            except UnicodeError as error:
                raise _not_text(file, line, str(error)) from None
            nul = text.find("\0")
            if nul >= 0:
                raise _not_text(file, line + text.count("\n", 0, nul), "a NUL byte shows binary data or UTF-16")
            yield text
            if not data:
                return
            line += text.count("\n")
            data = stream.read(_BLOCK_BYTES)


def lines(file: DataFile, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each line with its number, and without its ending."""
    number, parts = 1, [""]
    for block in blocks(file, encoding):
        first, *others = block.split("\n")
        parts.append(first)
        require_within_limit(sum(map(len, parts)), f"{file.location}, line {number}")
        if others:
            for line in ("".join(parts), *others[:-1]):
                yield number, line.removeprefix("\ufeff")  # files joined with cat have marks within
                number += 1
            parts = others[-1:]
    if last := "".join(parts).removesuffix("\x1a"):  # the end-of-file mark of DOS tools
        yield number, last.removeprefix("\ufeff")


def documents(file: DataFile, split: str, encoding: str | None, separator: str | None) -> Iterator[Iterable[str]]:
    """The documents of a plain text file, each as its text in blocks, so that none is ever held whole."""
    if separator:
        for _, numbered in itertools.groupby(_split(blocks(file, encoding), separator), key=lambda part: part[0]):
            yield _trimmed((text for _, text in numbered), file.location)
    elif split == "file":
        yield _trimmed(blocks(file, encoding), file.location)
    elif split == "line":
        yield from ([line] for _, line in lines(file, encoding) if line.strip())
    else:
        for filled, group in itertools.groupby(lines(file, encoding), key=lambda line: bool(line[1].strip())):
            if filled:
                yield (f"\n{line}" if index else line for index, (_, line) in enumerate(group))


def require_within_limit(length: int, place: str) -> None:
    if length > RECORD_LIMIT:
        raise UserError(f"{place}: this record is beyond the limit of {RECORD_LIMIT:,} characters. Split it up.")


def _split(text: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Each stretch of text, after the number of its document."""
    number, held = 0, ""
    for block in text:
        *ended, held = (held + block).split(separator)
        yield from enumerate(ended, number)
        number += len(ended)
        sure = max(len(held) - len(separator) + 1, 0)  # the rest may be the start of a separator
        yield number, held[:sure]
        held = held[sure:]
    yield number, held


def _trimmed(text: Iterable[str], place: str) -> Iterator[str]:
    """Drops blank lines before the text and white space after it, which editors add and remove unasked."""
    held: list[str] = []
    started = False
    for block in text:
        body = block.rstrip(" \t\n\x1a")
        if not body:
            held.append(block)
            require_within_limit(sum(map(len, held)), f"{place}, a stretch of white space")
            continue
        body, held = "".join([*held, body]), [block[len(body) :]]
        if not started:
            indent = len(body) - len(body.lstrip())
            body, started = body[body.rfind("\n", 0, indent) + 1 :], True
        yield body


def _not_text(file: DataFile, line: int, cause: str) -> UserError:
    return UserError(
        f"{file.location}, line {line}: {cause}. Save the file as UTF-8, or name its encoding with --data.encoding "
        "(such as cp1252 or utf-16-le)."
    )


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
