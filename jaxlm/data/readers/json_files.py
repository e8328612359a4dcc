"""Reads JSON and JSON Lines files, one record at a time.

A `.json` file may hold an array of records, a wrapper such as `{"data": [...]}`, or one record after another.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxlm.data.readers import text
from jaxlm.data.readers.columns import CHAT_NAMES, ID_NAMES, find_named_column, normalize_name, text_values
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

_SHARED_KEYS = ("system", "system_prompt", "tools")
_BLANK = re.compile(r"[ \t\n\x1a\ufeff]*")

_Unwrap = Callable[[object], list[object]]
"""Returns the records of a file that consists of this single value."""


def values(file: DataFile, column: str | None, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yields each record's line, and its text or `IdRow`."""
    return text_values(_read_records(file, encoding, lambda value: _unwrap_records(value, column)), column, file)


def records(file: DataFile, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yields each record's line, and the whole record."""
    return _read_records(file, encoding, lambda value: _unwrap_examples(value, file))


def _read_records(file: DataFile, encoding: str | None, unwrap: _Unwrap) -> Iterator[tuple[int, Any]]:
    if file.format == "jsonl" and _Scanner(file, encoding).peek() != "[":  # some `.jsonl` files hold an array
        return _read_json_lines(file, encoding)
    return _read_json(file, encoding, unwrap)


def _read_json_lines(file: DataFile, encoding: str | None) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False)  # accepts a raw tab in a string
    for number, line in text.lines(file, encoding):
        if line and not line.isspace():
            try:
                yield number, decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid_json(file, number, error) from None


def _read_json(file: DataFile, encoding: str | None, unwrap: _Unwrap) -> Iterator[tuple[int, Any]]:
    scanner = _Scanner(file, encoding)
    is_first = True
    while scanner.peek():
        if scanner.peek() == "[":
            yield from scanner.read_array()
            continue
        line, value = scanner.read_value()
        is_whole_file = is_first and not scanner.peek()
        is_first = False
        if is_whole_file:
            yield from ((line, record) for record in unwrap(value))
        else:
            yield line, value


def _unwrap_records(value: object, column: str | None) -> list[Any]:
    """Returns the records in `{"text": [...]}` or in `{"data": [...]}`. Any other value is a record itself."""
    if not isinstance(value, dict):
        return [value]
    name = find_named_column(list(value), column)
    if name:
        if isinstance(value[name], list):
            return [{name: item} for item in value[name]]
        return [value]
    lists = {key: inner for key, inner in value.items() if isinstance(inner, list) and inner}
    holds_ids = any(key in ID_NAMES and isinstance(items[0], int) for key, items in lists.items())
    if len(lists) == 1 and not holds_ids:
        (items,) = lists.values()
        if len(value) == 1 or isinstance(items[0], dict):
            return items
    return [value]


def _unwrap_examples(value: object, file: DataFile) -> list[Any]:
    """Unwraps the records of a task such as chat. A system prompt or tools beside the records are added to each."""
    if not isinstance(value, dict) or _is_example(value):
        return [value]
    shared = {key: inner for key, inner in value.items() if normalize_name(key) in _SHARED_KEYS}
    rest = {key: inner for key, inner in value.items() if key not in shared}
    unwrapped = _unwrap_records(rest, None)
    if unwrapped == [rest]:
        return [value]
    unused = [key for key, inner in rest.items() if not isinstance(inner, list)]
    if unused:
        log.info("%s has %.200s beside its records, which is not used.", file.location, ", ".join(unused))
    return [shared | record if isinstance(record, dict) else record for record in unwrapped]


def _is_example(value: dict[str, Any]) -> bool:
    """Returns whether an object is one chat or instruction. Its list of messages must not be taken for records."""
    fields = {normalize_name(key): inner for key, inner in value.items()}
    if fields.keys() & {"messages", "prompt", "instruction"}:
        return True
    first_turns = [fields[name][0] for name in CHAT_NAMES if isinstance(fields.get(name), list) and fields[name]]
    return any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in first_turns)


class _Scanner:
    """Parses a file's JSON values one at a time, and holds little more than the current one in memory."""

    def __init__(self, file: DataFile, encoding: str | None) -> None:
        self._file = file
        self._blocks = text.blocks(file, encoding)
        self._decoder = json.JSONDecoder(strict=False)
        self._buffer = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while True:
            blank = _BLANK.match(self._buffer, self._position)
            assert blank is not None  # the pattern also matches the empty string
            self._advance_to(blank.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def read_array(self) -> Iterator[tuple[int, Any]]:
        """Yields the line and the value of each element of the array that comes next."""
        self._expect("[")
        while self.peek() != "]":
            yield self.read_value()
            if self.peek() != "]":
                self._expect(",")
        self._expect("]")

    def read_value(self) -> tuple[int, Any]:
        """Returns the line on which the next value begins, and the value."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # More text can only cure a string that is still open, or an error at the very end of the buffer.
                may_be_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if may_be_incomplete and self._read_more():
                    continue
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                raise _invalid_json(self._file, line, error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid_json(self._file, self._line, error) from None
            line = self._line
            self._advance_to(end)
            return line, value

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise _invalid_json(self._file, self._line, ValueError(f"expected {character!r}"))
        self._position += 1

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Extends the buffer, or returns False at the end of the file.

        The unparsed text at least doubles, so that parsing a long value again after each read stays linear in time.
        """
        unparsed = self._buffer[self._position :]
        text.require_within_limit(len(unparsed), f"{self._file.location}, line {self._line}")
        added = []
        for block in self._blocks:
            added.append(block)
            if sum(map(len, added)) > len(unparsed):
                break
        if not any(added):
            return False
        self._buffer = "".join([unparsed, *added])
        self._position = 0
        return True


def _invalid_json(file: DataFile, line: int, error: Exception) -> UserError:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else error
    return UserError(f"{file.location}, line {line}: not valid JSON ({cause}). Repair that line.")
