"""Chooses the column of a table, or the key of a record, that holds the text or the token ids."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

CHAT_NAMES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_UNAMBIGUOUS_ID_NAMES = ("input_ids", "token_ids")
ID_NAMES = (*_UNAMBIGUOUS_ID_NAMES, "tokens", "ids")
ATTENTION_MASK = "attention_mask"
LABEL_NAMES = ("labels", "loss_mask", "completion_mask", "assistant_masks", "assistant_tokens_mask")
"""The columns that say which ids count in the loss."""

_OTHER_TEXT_NAMES = ("content", "document", "body", "article", "story", "sentence", "raw_content", "markdown", "code")
_METADATA_NAME = re.compile(
    r"(.*[_ -])?(id|uid|uuid|idx|index|hash|url|path|date|time|timestamp)|source|split|subset|dataset|lang|language"
    r"|licen[sc]e|category|topic|model|meta|metadata|filename|file_name|parallel_tool_calls"
)
_RECORDS_TO_INSPECT = 100
_MAX_WORDS_IN_A_TITLE = 3


class IdRow(NamedTuple):
    """The columns of one tokenized record, as they are in the file."""

    ids: Any
    attention_mask: Any
    labels: Mapping[str, Any]
    """The record's values in those columns of `LABEL_NAMES` that it has."""


class Columns(NamedTuple):
    """The names of a table's columns."""

    names: Sequence[str]
    string_columns: Sequence[str]
    id_columns: Sequence[str] = ()
    """The columns that hold lists of integers."""


def text_values(records: Iterator[tuple[int, object]], wanted: str | None, file: DataFile) -> Iterator[tuple[int, Any]]:
    """Yields the number of each record and its text, or an `IdRow` if it holds ids. `wanted` is `data.column`.

    The column is chosen from the first hundred records. A record that is no dict, such as a bare string, is passed on.
    """
    head = list(itertools.islice(records, _RECORDS_TO_INSPECT))
    samples = [record for _, record in head if isinstance(record, dict) and record]
    names = list(dict.fromkeys(itertools.chain.from_iterable(samples)))
    string_columns = [name for name in names if any(isinstance(record.get(name), str) for record in samples)]
    id_columns = [name for name in names if any(_is_list_of_ids(record.get(name)) for record in samples)]
    column = wanted or "text"
    if samples:
        column = choose_column(Columns(names, string_columns, id_columns), wanted, file)
    holds_ids = column in id_columns or is_id_column_name(column)

    for number, record in itertools.chain(head, records):
        if not isinstance(record, dict):
            yield number, record
        elif holds_ids:
            yield number, make_id_row(record, column)
        else:
            value = _look_up(record, column)
            if value is None and not wanted:
                value = _find_text_in_other_column(record, column, file, number)
            yield number, value


def choose_column(columns: Columns, wanted: str | None, file: DataFile) -> str:
    """Returns the column to read: the one that `data.column` names, or else the text column, or else that of ids."""
    id_column = _find_id_column(columns)
    column = find_named_column(columns.names, wanted)
    if not column and not wanted:
        column = id_column
    if not column:
        column = _guess_text_column(columns, wanted, file)
    if id_column:
        columns = columns._replace(id_columns=[*columns.id_columns, id_column])
    warn_of_unused_columns(columns, column, wanted)
    return column


def choose_text_column(names: Sequence[str], string_columns: Sequence[str], wanted: str | None, subject: str) -> str:
    """Returns the column that has the right name, or else the only one with strings. An error starts with `subject`."""
    column = find_named_column(names, wanted)
    if column:
        return column
    if wanted is None and len(string_columns) == 1:
        return string_columns[0]
    if not names:
        raise UserError(f"{subject} is empty. Remove it, or give it a text.")
    problem = f"has no column {wanted!r}" if wanted else "has no obvious text column"
    listed = ", ".join(repr(name[:40]) for name in names[:30])
    raise UserError(f"{subject} {problem}. Its columns: {listed}. Choose one with --data.column.")


def find_named_column(names: Sequence[str], wanted: str | None) -> str | None:
    """Returns the column called `wanted`. Without that, returns `text`, or else the only other usual name for text."""
    if wanted in names:
        return wanted
    preferences = [(normalize_name(wanted),)] if wanted else [("text",), _OTHER_TEXT_NAMES]
    for accepted in preferences:
        matches = [name for name in names if normalize_name(name) in accepted]
        if len({normalize_name(name) for name in matches}) == 1:
            return matches[0]
    return None


def find_first_column(names: Sequence[str], candidates: Iterable[str]) -> str | None:
    """Returns the column that matches the earliest of the candidate names, or None if none matches."""
    for candidate in candidates:
        column = find_named_column(names, candidate)
        if column:
            return column
    return None


def list_fallback_columns(names: Sequence[str], column: str, wanted: str | None) -> list[str]:
    """Returns the columns to try where `column` is empty. Two joined exports may have both `text` and `content`."""
    if wanted:
        return []
    accepted = {"text", *_OTHER_TEXT_NAMES} - {normalize_name(column)}
    return [name for name in names if normalize_name(name) in accepted]


def make_id_row(record: Mapping[str, Any], column: str) -> IdRow:
    labels = {}
    for name, value in record.items():
        if normalize_name(name) in LABEL_NAMES and value is not None:
            labels[normalize_name(name)] = value
    return IdRow(_look_up(record, column), _look_up(record, ATTENTION_MASK), labels)


def warn_of_unused_columns(columns: Columns, column: str, wanted: str | None) -> None:
    """Warns if a table has both text and ids, or if it has numbers beside its ids that might be an unknown mask."""
    used = (normalize_name(column), ATTENTION_MASK, *LABEL_NAMES, "")
    unused = [name for name in columns.names if normalize_name(name) not in used and not is_metadata(name)]
    reads_ids = column in columns.id_columns
    other_kind = columns.string_columns if reads_ids else columns.id_columns
    alternatives = [name for name in unused if name in other_kind]
    if alternatives and not wanted:
        message = f"The column {column:.40} is read, and {alternatives[0]:.40} is not used. See --data.column."
        log_once(logging.WARNING, message)
    if reads_ids:
        for name in unused:
            if name not in columns.string_columns:
                log_once(logging.WARNING, f"The column {name:.40} is not used: every id counts in the loss.")


def normalize_name(name: str) -> str:
    """Returns a column's name in lower case and without surrounding spaces, for comparing."""
    return name.strip().casefold()


def is_metadata(name: str) -> bool:
    """Returns whether a key such as `id` or `source` only describes a record, and holds nothing to train on."""
    return _METADATA_NAME.fullmatch(normalize_name(name)) is not None


def is_id_column_name(name: str) -> bool:
    """Returns whether the name alone shows that a column holds ids, even if they are strings like `[1, 2]`."""
    return normalize_name(name) in _UNAMBIGUOUS_ID_NAMES


@functools.cache
def log_once(level: int, text: str) -> None:
    """Logs a message only the first time, since a data set may have a thousand files with the same columns."""
    log.log(level, "%s", text)


def _find_text_in_other_column(record: Mapping[str, Any], column: str, file: DataFile, number: int) -> Any:
    """Returns the text of a record that has nothing in `column`, or None. Refuses to skip what looks like text."""
    filled = [name for name, value in record.items() if isinstance(value, str | list) and value]
    fallbacks = list_fallback_columns(filled, column, wanted=None)
    if fallbacks:
        return record[fallbacks[0]]
    if any(normalize_name(name) == normalize_name(column) for name in record):  # an explicit null
        return None
    for name in filled:
        if not is_metadata(name) and len(str(record[name]).split()) > _MAX_WORDS_IN_A_TITLE:
            file.refuse(
                f"{file.location}, record {number}: it has the key {name!r:.40}, where the others have {column!r:.40}. "
                f"Use one key in all records, or skip such records with --data.column {column:.40}."
            )
    return None


def _find_id_column(columns: Columns) -> str | None:
    for id_name in _UNAMBIGUOUS_ID_NAMES:
        for name in columns.names:
            if normalize_name(name) == id_name:
                return name
    # `tokens` and `ids` can also mean other things, so they only count in a table without text.
    if not all(is_metadata(name) for name in columns.string_columns):
        return None
    return next((name for name in columns.id_columns if normalize_name(name) in ID_NAMES), None)


def _guess_text_column(columns: Columns, wanted: str | None, file: DataFile) -> str:
    """Returns the only column of strings, unless the table is data for another task."""
    if not wanted:
        _refuse_other_tasks(columns, file)
    candidates = columns.string_columns
    has_other_types = len(columns.names) > len(candidates)
    if has_other_types and any(is_metadata(name) for name in candidates):  # such as an id beside a list of sentences
        candidates = []
    column = choose_text_column(columns.names, candidates, wanted, file.location)
    if len(columns.names) > 1 and file.format not in ("csv", "tsv"):
        log_once(logging.INFO, f"The text is taken from the column {column!r:.40}, the only one with strings.")
    return column


def _refuse_other_tasks(columns: Columns, file: DataFile) -> None:
    names = set(columns.names)
    if {"chosen", "rejected"} <= names:
        file.refuse(
            f"{file.location} holds preference pairs. Train on them with --data.task preference --objective.kind dpo, "
            "or on one column as plain text with --data.column."
        )
    has_messages = any(normalize_name(name) in CHAT_NAMES for name in names - set(columns.string_columns))
    if has_messages or {"instruction", "output"} <= names or {"prompt", "completion"} <= names:
        file.refuse(
            f"{file.location} holds chats, in {', '.join(columns.names):.200}. Train on them with --data.task chat, or "
            "on one column as plain text with --data.column."
        )


def _is_list_of_ids(value: Any) -> bool:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    return isinstance(value, list | tuple) and len(value) > 0 and type(value[0]) is int


def _look_up(record: Mapping[str, Any], column: str) -> Any:
    """Returns the record's value in this column, ignoring case and spaces in its keys, or None."""
    if column in record:
        return record[column]
    return next((value for key, value in record.items() if normalize_name(key) == normalize_name(column)), None)
