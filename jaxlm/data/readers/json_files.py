"""The text values in JSON and JSON Lines files."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxlm.data.readers import text
from jaxlm.data.readers.columns import CHAT_NAMES, ID_NAMES, named_column, plain, text_values
from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

log = logging.getLogger(__name__)


def values(file: DataFile, column: str | None, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Each record's line, and what it has in the text column."""
    return text_values(_read_records(file, encoding, lambda value: _unwrap(value, column)), column, file)


def records(file: DataFile, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Each record with its line, whole."""
    return _read_records(file, encoding, lambda value: [value] if _is_example(value) else _unwrap_examples(value, file))


def _unwrap_examples(wrapper: object, file: DataFile) -> list[Any]:
    """A system text or tools beside the records hold for each."""
    if not isinstance(wrapper, dict):
        return [wrapper]
    shared = {key: value for key, value in wrapper.items() if plain(key) in ("system", "system_prompt", "tools")}
    rest = {key: value for key, value in wrapper.items() if key not in shared}
    if (found := _unwrap(rest, None)) == [rest]:
        return [wrapper]
    if unused := [key for key, value in wrapper.items() if key not in shared and not isinstance(value, list)]:
        log.info("%s has %s beside its records, which is not used.", file.location, f"{', '.join(unused):.200}")
    return [shared | record if isinstance(record, dict) else record for record in found]


def _read_records(
    file: DataFile, encoding: str | None, unwrap: Callable[[object], list[object]]
) -> Iterator[tuple[int, Any]]:
    by_lines = file.format == "jsonl" and _Scanner(file, encoding).peek() != "["
    return _json_lines(file, encoding) if by_lines else _json(file, unwrap, encoding)


def _is_example(value: object) -> bool:
    """Whether a file's one object is a record, and not a wrapper around them."""
    fields = {plain(key): inner for key, inner in value.items()} if isinstance(value, dict) else {}
    turns = [fields[name][0] for name in CHAT_NAMES if isinstance(fields.get(name), list) and fields[name]]
    has_turns = any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)
    return has_turns or bool(fields.keys() & {"messages", "prompt", "instruction"})


def _json_lines(file: DataFile, encoding: str | None) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False)  # a raw tab in a string means a tab
    for number, line in text.lines(file, encoding):
        if line and not line.isspace():
            try:
                yield number, decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(file, number, error) from None


def _json(file: DataFile, unwrap: Callable[[object], list[object]], encoding: str | None) -> Iterator[tuple[int, Any]]:
    """An array of records, which is streamed; an object around one; or one record after another."""
    source = _Scanner(file, encoding)
    first = True
    while source.peek():
        if source.peek() != "[":
            line, record = source.value()
            whole_file, first = first and not source.peek(), False
            yield from ((line, inner) for inner in (unwrap(record) if whole_file else [record]))
            continue
        source.take("[")
        while source.peek() != "]":
            yield source.value()
            if source.peek() != "]":
                source.take(",")
        source.take("]")


def _unwrap(value: object, column: str | None) -> list[Any]:
    """The records in a file's one object: its list of texts, its one list of records, or else the object itself."""
    if not isinstance(value, dict):
        return [value]
    if name := named_column(list(value), column):
        return [{name: inner} for inner in value[name]] if isinstance(value[name], list) else [value]
    if any(isinstance(x, list) and x and isinstance(x[0], int) for x in map(value.get, ID_NAMES)):
        return [value]
    lists = [inner for inner in value.values() if isinstance(inner, list) and inner]
    return lists[0] if len(lists) == 1 and (len(value) == 1 or isinstance(lists[0][0], dict)) else [value]


class _Scanner:
    """Reads JSON values one at a time, holding little more than the current one."""

    _BLANK = re.compile(r"[ \t\n\x1a\ufeff]*")

    def __init__(self, file: DataFile, encoding: str | None) -> None:
        self._file, self._blocks = file, text.blocks(file, encoding)
        self._decoder = json.JSONDecoder(strict=False)
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._advance(self._BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise _not_json(self._file, self._line, ValueError(f"expected {character!r}"))
        self._at += 1

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Only a fault at the very end of the text, or a string still open, can be cured by more text.
                if (error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16) and self._read_more():
                    continue
                raise _not_json(self._file, self._line + self._text.count("\n", self._at, error.pos), error) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(self._file, self._line, error) from None
            line = self._line
            self._advance(end)
            return line, value

    def _advance(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        """At least doubles what is held, so that parsing a long value again and again stays linear."""
        held = [self._text[self._at :]]
        text.require_within_limit(len(held[0]), f"{self._file.location}, line {self._line}")
        for block in self._blocks:
            held.append(block)
            if sum(map(len, held)) > 2 * len(held[0]):
                break
        if grew := any(held[1:]):
            self._text, self._at = "".join(held), 0
        return grew


def _not_json(file: DataFile, line: int, error: Exception) -> UserError:
    return UserError(
        f"{file.location}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). Repair that line."
    )
