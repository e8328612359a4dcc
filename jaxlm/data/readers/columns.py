"""Finds the column that holds the text, or the ids."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.data.readers.files import DataFile
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

CHAT_NAMES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
SURE_ID_NAMES = ("input_ids", "token_ids")
ID_NAMES = (*SURE_ID_NAMES, "tokens", "ids")
MASK = "attention_mask"
LABELS = ("labels", "loss_mask", "completion_mask", "assistant_masks", "assistant_tokens_mask")
"""The columns that say which ids are to be learnt."""

_ROWS_TO_FIND_COLUMN = 100
_WORDS_IN_A_TITLE = 3
_USUAL_NAMES = ("content", "document", "body", "article", "story", "sentence", "raw_content", "markdown", "code")
_BOOKKEEPING = re.compile(
    r"(.*[_ -])?(id|uid|uuid|idx|index|hash|url|path|date|time|timestamp)|source|split|subset|dataset|lang|language"
    r"|licen[sc]e|category|topic|model|meta|metadata|filename|file_name|parallel_tool_calls"
)


class IdRow(NamedTuple):
    ids: Any
    mask: Any
    labels: Mapping[str, Any]
    """Its values under the names of `LABELS`."""


class Columns(NamedTuple):
    names: Sequence[str]
    textual: Sequence[str]
    """Those that hold strings."""
    of_ids: Sequence[str] = ()
    """Those that hold lists of integers."""


def plain(name: str) -> str:
    """A column's name without the differences that people don't mean."""
    return name.strip().casefold()


def is_bookkeeping(name: str) -> bool:
    """Whether a key of this name says where a record is from, and nothing that a model should learn."""
    return _BOOKKEEPING.fullmatch(plain(name)) is not None


def is_named_for_ids(name: str, file: DataFile) -> bool:
    """Then its strings are lists of numbers."""
    return plain(name) in SURE_ID_NAMES and not file.as_first_release


def named_column(names: Sequence[str], wanted: str | None) -> str | None:
    """The column that was asked for or, if none was, the one whose name shows that it is the text."""
    if wanted in names:
        return wanted
    for candidates in [(plain(wanted),)] if wanted else [("text",), _USUAL_NAMES]:
        matches = [name for name in names if plain(name) in candidates]
        if len({plain(name) for name in matches}) == 1:
            return matches[0]
    return None


def make_id_row(record: Mapping[str, Any], column: str) -> IdRow:
    labels = {plain(name): value for name, value in record.items() if plain(name) in LABELS and value is not None}
    return IdRow(_look_up(record, column), _look_up(record, MASK), labels)


def list_other_texts(names: Sequence[str], chosen: str, wanted: str | None, file: DataFile) -> list[str]:
    """The columns that hold a record's text where the chosen one is empty, as in two exports that were joined."""
    if wanted or file.rules < 3:
        return []
    return [name for name in names if plain(name) in ("text", *_USUAL_NAMES) and plain(name) != plain(chosen)]


def text_values(found: Iterator[tuple[int, object]], column: str | None, file: DataFile) -> Iterator[tuple[int, Any]]:
    """Each record's number, and what it has in the text column. A bare string is its own text."""
    head = list(itertools.islice(found, _ROWS_TO_FIND_COLUMN))
    objects = [record for _, record in head if isinstance(record, dict) and record]
    names = list(dict.fromkeys(key for record in objects for key in record))
    textual = [name for name in names if any(isinstance(record.get(name), str) for record in objects)]
    of_ids = [name for name in names if any(_holds_ids(record.get(name)) for record in objects)]
    chosen = choose_column(Columns(names, textual, of_ids), column, file) if objects else column or "text"
    is_ids = chosen in of_ids or is_named_for_ids(chosen, file)
    for number, record in itertools.chain(head, found):
        if not isinstance(record, dict):
            yield number, record
        elif is_ids:
            yield number, make_id_row(record, chosen)
        elif (value := _look_up(record, chosen)) is not None or file.rules < 3:
            yield number, value
        else:
            yield number, _find_text_elsewhere(record, chosen, column, file, number)


def _find_text_elsewhere(record: Mapping[str, Any], chosen: str, wanted: str | None, file: DataFile, at: int) -> Any:
    """For a record with nothing in the text column. None if it has no text."""
    texts = [name for name, value in record.items() if isinstance(value, str | list) and value]
    if others := list_other_texts(texts, chosen, wanted, file):
        return record[others[0]]
    has_column = any(plain(name) == plain(chosen) for name in record)
    unread = [name for name in texts if not is_bookkeeping(name) and len(str(record[name]).split()) > _WORDS_IN_A_TITLE]
    if unread and not has_column and not wanted:
        raise UserError(
            f"{file.location}, record {at}: it has {unread[0]!r:.40}, where the others have {chosen!r:.40}. "
            f"Give all one key, or skip such records with --data.column {chosen:.40}."
        )
    return None


def choose_column(columns: Columns, wanted: str | None, file: DataFile) -> str:
    """That of the text, or else that of the ids."""
    names, textual, of_ids = columns
    if file.as_first_release:
        return text_column(names, textual, wanted, file.location)
    ids = _find_ids(columns)
    chosen = named_column(names, wanted) or (None if wanted else ids) or _guess_text(columns, wanted, file)
    warn_of_unused(columns._replace(of_ids=[*of_ids, *filter(None, [ids])]), chosen, wanted)
    return chosen


def warn_of_unused(columns: Columns, chosen: str, wanted: str | None) -> None:
    """Of those that could have been meant and, beside ids, of any other numbers."""
    known = (plain(chosen), MASK, *LABELS, "")
    others = [name for name in columns.names if plain(name) not in known and not is_bookkeeping(name)]
    rivals = columns.textual if chosen in columns.of_ids else columns.of_ids
    if rivals := [name for name in others if name in rivals and not wanted]:
        say_once(
            logging.WARNING, f"The column {chosen:.40} is read, and {rivals[0]:.40} is not used. See --data.column."
        )
    for name in others if chosen in columns.of_ids else ():
        if name not in columns.textual:
            say_once(logging.WARNING, f"The column {name:.40} is not used: every id is learnt.")


def _find_ids(columns: Columns) -> str | None:
    """`tokens` and `ids` are also the names of other things, so they give way to any text."""
    sure = [name for usual in SURE_ID_NAMES for name in columns.names if plain(name) == usual]
    has_text = not all(map(is_bookkeeping, columns.textual))
    return next(iter(sure or [name for name in columns.of_ids if plain(name) in ID_NAMES and not has_text]), None)


def _guess_text(columns: Columns, wanted: str | None, file: DataFile) -> str:
    names, textual, _ = columns
    chats = [name for name in names if plain(name) in CHAT_NAMES and name not in textual]
    if not wanted and {"chosen", "rejected"} <= set(names):
        raise UserError(
            f"{file.location} holds preference pairs. Train on them with --data.task preference --objective.kind dpo, "
            "or on one column as plain text with --data.column."
        )
    if not wanted and (chats or {"instruction", "output"} <= set(names) or {"prompt", "completion"} <= set(names)):
        raise UserError(
            f"{file.location} holds chats, in {', '.join(names):.200}. Train on them with --data.task chat, or on "
            "one column as plain text with --data.column."
        )
    is_only_an_id = len(names) > len(textual) and any(map(is_bookkeeping, textual))
    chosen = text_column(names, [] if is_only_an_id else textual, wanted, file.location)
    if len(names) > 1 and file.format not in ("csv", "tsv"):
        say_once(logging.INFO, f"The text is taken from the column {chosen!r:.40}, the only one with strings.")
    return chosen


def text_column(names: Sequence[str], textual: Sequence[str], wanted: str | None, place: str) -> str:
    """Chooses among `names`, of which `textual` hold strings: by its name, or as the only such column."""
    if found := named_column(names, wanted):
        return found
    if wanted is None and len(textual) == 1:
        return textual[0]
    problem = f"has no column {wanted!r}" if wanted else "has no obvious text column"
    listed = ", ".join(repr(name[:40]) for name in names[:30])
    raise UserError(f"{place} {problem}. Its columns: {listed}. Choose one with --data.column.")


def _holds_ids(value: Any) -> bool:
    listed = value.tolist() if hasattr(value, "tolist") else value
    return isinstance(listed, list | tuple) and len(listed) > 0 and type(listed[0]) is int


def _look_up(record: Mapping[str, Any], column: str) -> Any:
    if column in record:
        return record[column]
    return next((value for key, value in record.items() if plain(key) == plain(column)), None)


@functools.cache
def say_once(level: int, text: str) -> None:
    """A data set may have a thousand files of one form."""
    log.log(level, "%s", text)
