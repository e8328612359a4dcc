"""Decodes a file's bytes, and splits plain text into documents.

Text is UTF-8, or UTF-16 with a byte order mark. Any other encoding, such as cp1252 or utf-32, is never guessed and must
be named in `data.encoding`. Every line ending becomes a line feed, and blank lines at both ends of a text file are
dropped.

A text may spell out special tokens, as `text + tokenizer.eos_token` or a chat template leaves them:

- A spelled-out end token, such as `<|endoftext|>`, ends the document. This holds for the tokenizer's own end token and
  for the usual ones of other tokenizers.
- If a document begins with a special token, it has been through a chat template, and all its special tokens count.
- An end token that is only mentioned stays text: one in quotes, or a stray one in the middle of a sentence.
"""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator

import webencodings

from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

RECORD_LIMIT = 2**26
"""The maximum number of characters in one line, row or JSON value: about twenty times War and Peace."""

END_OF_TEXT_SPELLINGS = (
    "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "</s>", "<eos>", "<EOS>", "<eod>",
    "[EOS]",
)  # fmt: skip

_BLOCK_BYTES = 2**20
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_QUOTES = tuple("\"'`\u201c\u201d\u2018\u2019")
_MAX_MENTIONS = 2  # if a piece of text has more end tokens than this within its sentences, they separate documents


def documents(file: DataFile, split: str, encoding: str | None, separator: str | None) -> Iterator[Iterable[str]]:
    """Yields the documents of a plain text file. Each comes as blocks of text, so none has to fit in memory."""
    if separator:
        numbered_blocks = _split_at_separator(blocks(file, encoding), separator)
        for _, group in itertools.groupby(numbered_blocks, key=lambda entry: entry[0]):
            yield _trim((block for _, block in group), file.location)
    elif split == "file":
        yield _trim(blocks(file, encoding), file.location)
    elif split == "line":
        for _, line in lines(file, encoding):
            if line.strip():
                yield [line]
    else:
        all_lines = (line for _, line in lines(file, encoding))
        for is_blank, paragraph in itertools.groupby(all_lines, key=lambda line: not line.strip()):
            if not is_blank:
                yield (f"\n{line}" if index else line for index, line in enumerate(paragraph))


def blocks(file: DataFile, encoding: str | None) -> Iterator[str]:
    """Yields the file's text in blocks of any length, with every line ending turned into a line feed."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    with file.open() as stream:
        try:
            for decoded in _decode(iter(lambda: stream.read(_BLOCK_BYTES), b""), encoding or "utf-8"):
                block = newlines.decode(decoded)
                if "\0" in block:
                    line += block.count("\n", 0, block.index("\0"))
                    raise _decoding_error(file, line, "a NUL byte suggests binary data, UTF-16 or UTF-32")
                yield block
                line += block.count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            cause = f"byte 0x{error.object[error.start]:02x} is not valid {encoding or error.encoding}"
            raise _decoding_error(file, line, cause) from None
        except UnicodeError as error:
            raise _decoding_error(file, line, str(error)) from None
    yield newlines.decode("", final=True)


def lines(file: DataFile, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yields each line's number, from 1, and its text without the line ending."""
    number = 1
    unfinished = [""]  # the fragments of a line that spans several blocks
    for block in blocks(file, encoding):
        first, *others = block.split("\n")
        unfinished.append(first)
        require_within_limit(sum(map(len, unfinished)), f"{file.location}, line {number}")
        if others:
            for line in ("".join(unfinished), *others[:-1]):
                yield number, line.removeprefix(_BYTE_ORDER_MARK)  # files joined with `cat` have marks in the middle
                number += 1
            unfinished = others[-1:]
    last_line = "".join(unfinished).removesuffix(_DOS_END_OF_FILE)
    if last_line:
        yield number, last_line.removeprefix(_BYTE_ORDER_MARK)


def require_within_limit(length: int, place: str) -> None:
    if length > RECORD_LIMIT:
        raise UserError(f"{place}: this record is beyond the limit of {RECORD_LIMIT:,} characters. Split it up.")


def _decode(byte_blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Decodes by the byte order mark if there is one, and otherwise with Python's codec of this name."""
    codec = codecs.lookup(encoding)
    if codec.name == "utf-32":  # webencodings does not know UTF-32, and would take its mark for that of UTF-16
        return codecs.iterdecode(byte_blocks, encoding)
    text, _ = webencodings.iter_decode(byte_blocks, webencodings.Encoding(encoding, codec), errors="strict")
    return text


def _decoding_error(file: DataFile, line: int, cause: str) -> UserError:
    return UserError(
        f"{file.location}, line {line}: {cause}. Save the file as UTF-8, or name its encoding with --data.encoding "
        "(such as cp1252, utf-16-le or utf-32)."
    )


def _split_at_separator(text: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Yields the text without its separators, as pairs of a document's number and a block of that document."""
    number = 0
    pending = ""
    for block in text:
        *finished, pending = (pending + block).split(separator)
        yield from enumerate(finished, number)
        number += len(finished)
        safe_length = max(len(pending) - len(separator) + 1, 0)  # the rest may be the start of a separator
        yield number, pending[:safe_length]
        pending = pending[safe_length:]
    yield number, pending


def _trim(text: Iterable[str], location: str) -> Iterator[str]:
    """Drops blank lines before the text and white space after it, since editors add and remove those unasked."""
    white_space: list[str] = []  # held back until more text follows it
    is_first = True
    for block in text:
        body = block.rstrip(" \t\n" + _DOS_END_OF_FILE)
        if not body:
            white_space.append(block)
            require_within_limit(sum(map(len, white_space)), f"{location}, in a run of white space")
            continue
        trailing = block[len(body) :]
        body = "".join(white_space) + body
        white_space = [trailing]
        if is_first:  # the first line keeps its indentation
            first_character = len(body) - len(body.lstrip())
            body = body[body.rfind("\n", 0, first_character) + 1 :]
            is_first = False
        yield body


class EndTokens:
    """Finds the end tokens that a text spells out, such as `<|endoftext|>`, and turns them into real ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        end_token = tokenizer.spell(tokenizer.end_id)
        self._spellings = (end_token, *END_OF_TEXT_SPELLINGS)
        self._pattern = re.compile("|".join(map(re.escape, self._spellings)))
        self._start_tokens = "".join(map(tokenizer.spell, tokenizer.opening))
        self._document_break = tokenizer.mark_special(end_token + self._start_tokens)

    def is_templated(self, document: str) -> bool:
        """Returns whether a document has been through a chat template, judging by its first token."""
        start = document[:100].lstrip()
        starts_with_special_token = self._tokenizer.mark_special(start)[:1] != start[:1]
        return starts_with_special_token and not self._pattern.match(start)

    def strip(self, text: str) -> str:
        """Removes end tokens from the end of a text, with the white space around them. The caller adds the real one."""
        while text.rstrip().endswith(self._spellings):
            text = text.rstrip()
            spelling = next(spelling for spelling in self._spellings if text.endswith(spelling))
            text = text.removesuffix(spelling).rstrip()
        return text

    def mark(self, text: str, is_first: bool, is_last: bool, is_templated: bool) -> str:
        """Marks the special tokens in one piece of a document, so that `Tokenizer.encode_plain` gives their ids."""
        if is_last:
            text = self.strip(text)
        if is_templated:
            if is_first:  # every document gets the start tokens when it is tokenized
                text = text.removeprefix(self._start_tokens)
            return self._tokenizer.mark_special(text)

        segments = []
        start = 0
        for separator in self._find_separators(text):
            segments.append(text[start : separator.start()])
            start = separator.end()
        if not segments:
            return text
        # The first and the last segment may belong to documents that continue in the neighbouring pieces.
        kept = []
        if segments[0].strip() or not is_first:
            kept.append(segments[0].rstrip())
        kept += [segment.lstrip("\n").rstrip() for segment in segments[1:] if segment.strip()]
        kept.append(text[start:].lstrip("\n"))
        return self._document_break.join(kept)

    def _find_separators(self, text: str) -> list[re.Match[str]]:
        """Returns the spelled-out end tokens that separate documents, and leaves out those that are only mentioned."""
        separators = []
        mentions = []
        for match in self._pattern.finditer(text):
            before = text[max(match.start() - 1, 0) : match.start()]
            after = text[match.end() : match.end() + 1]
            if before in _QUOTES and after in _QUOTES:
                continue
            closes_html_tag = match[0] == "</s>" and text.rfind("<s>", max(match.start() - 200, 0), match.start()) > 0
            if closes_html_tag and after not in ("", "\n", "<"):
                continue
            if before in (" ", "(") and after in (" ", ".", ",", ")"):
                mentions.append(match)
            else:
                separators.append(match)
        if len(mentions) > _MAX_MENTIONS:
            return sorted(separators + mentions, key=re.Match.start)
        return separators
