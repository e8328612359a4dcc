"""`generate --input` and the scorers read each record as a prompt and, if the record has one, a reference answer.

| Record | Prompt | Reference |
|---|---|---|
| A chat | All messages before the last answer | The last answer, if the chat ends with one |
| `prompt`, or Alpaca's `instruction` and `input` | Those | `completion`, if there is one |
| A preference pair | Its prompt | `chosen` |
| A labelled text, under the task `classification` | The text | The label's word |
| Tokenized, with labels | The ids before the last supervised span | That span |
| A line of a text file, a bare string, a `question`, or the only column of text | That text | None |

Blank lines are skipped, and so are spaces at the end of a line. Messages always go through the chat template. A text
does too, as the user's message, if the tokenizer has a template and the task is `chat`, `preference` or `prompt`.
Otherwise the model continues it.
"""

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers import text
from jaxlm.data.readers.columns import (
    CHAT_NAMES,
    choose_text_column,
    find_first_column,
    find_named_column,
    is_id_column_name,
    is_metadata,
    log_once,
    make_id_row,
)
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.items import ItemReading
from jaxlm.data.sources import Source
from jaxlm.data.tasks.chats import (
    FIELD_ALIASES,
    FIELDS,
    PAIR_FIELDS,
    as_messages,
    drop_nulls,
    names_of_messages,
    read_names,
    read_record,
)
from jaxlm.data.tasks.labelled_texts import LabelledTextConverter
from jaxlm.data.tasks.pairs import PAIR_ALIASES, find_common_words
from jaxlm.data.tasks.tokenized import TokenizedConverter
from jaxlm.errors import UserError, require_valid_unicode
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat, require_nothing_dropped
from jaxlm.tokenizer.messages import Dialogue, Message, list_roles, parse_json

_PROMPT_NAMES = ("prompt", "instruction", "input", "question", "text", *CHAT_NAMES)
_RECORD_FORMATS = ("json", "jsonl", "csv", "tsv", "parquet", "arrow")
_TARGET_NAMES = ("completion", "output", "response", "answer", "label")
_ALIASES = FIELD_ALIASES | {"question": "prompt"}

log = logging.getLogger(__name__)

Task = Literal["preference", "chat", "tokenized", "text"]


class RecordKind(NamedTuple):
    tasks: list[Task]
    """The tasks for which a record has the right columns, with the most specific first."""
    fields: tuple[str, ...]
    """`data.fields`, with what is needed to read a `question` and an `answer` as a chat."""
    target_column: str | None
    """A column that is named like an answer or a label."""


@dataclass(frozen=True)
class Prompt:
    """One record, ready to be answered."""

    columns: dict[str, Any]
    """The record as the file has it. A line of text has the one column `prompt`."""
    content: str | list[Message]
    """The prompt as a scorer gets it: messages if the record has messages, and otherwise a text."""
    ids: list[int]
    reference: str | None = None
    end_ids: tuple[int, ...] = ()
    """The tokens that end the assistant's turn, if the prompt went through the chat template."""
    label_words: Mapping[int, str] | None = None
    """For classification, the word of each label by its first token. The answer is that one token."""
    place: str = "a record"
    """Where the record is, such as "prompts.jsonl, line 3"."""

    @property
    def question(self) -> str:
        """The text, or the last message."""
        return self.content if isinstance(self.content, str) else self.content[-1]["content"]


class PromptReader:
    """Turns records into prompts for one model. `context` is the most tokens that the model can read."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, context: int, system: str | None = None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._context = context
        self._system = system
        self._names = read_names(config)
        self._message_names = names_of_messages(self._names)
        self._chat = Chat(tokenizer) if tokenizer.chat_template else None
        self.uses_template = self._chat is not None and config.has_turns
        """Whether a prompt that is a text goes through the chat template."""

    def read(self, source: Source, skip_long: bool = False) -> Iterator[Prompt]:
        """Yields the prompts of all the source's files in order, and holds only one in memory.

        A prompt that fills the context is refused or, with `skip_long`, left out. A holdout may have such records,
        since training takes their first turns.
        """
        skipped = 0
        for reading in source.readings:
            for number, record in read_records(reading, self._config):
                prompt = self.convert_at(record, reading, number)
                if len(prompt.ids) < self._context:
                    yield prompt
                elif skip_long:
                    skipped += 1
                else:
                    raise UserError(
                        f"{prompt.place}: its prompt has {len(prompt.ids):,} tokens, which leaves no room for an "
                        f"answer in the model's context of {self._context:,}. Shorten it."
                    )
        if skipped:
            log.warning("%d record(s) of %s fill the model's context, and are not answered.", skipped, source.name)

    def convert_at(self, record: object, reading: Reading, number: int) -> Prompt:
        """Like `convert`, but the prompt and any error name the record's line or row."""
        place = f"{reading.file.location}, {reading.unit} {number}"
        try:
            return dataclasses.replace(self.convert(record, reading), place=place)
        except UserError as error:
            raise UserError(f"{place}: {str(error).rstrip('.')}.") from None

    def convert(self, record: object, reading: Reading) -> Prompt:
        if isinstance(record, str):
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise UserError(f"expected a text or a record with named fields, not {record!r:.60}")
        require_valid_unicode(json.dumps(record, ensure_ascii=False, default=str), "its text")

        if self._config.task == "classification":
            prompt = self._read_labelled_text(record, reading)
        elif self._config.task == "tokenized" or _has_only_ids(record):
            prompt = self._read_ids(record, reading)
        else:
            prompt = self._read_chat(drop_nulls(record, {}) if reading.is_arrow else record, reading)
        return dataclasses.replace(prompt, columns=record)

    def _read_chat(self, record: dict[str, Any], reading: Reading) -> Prompt:
        fields = self._standardize(record, reading)
        has_messages = "messages" in fields or bool(list_roles(parse_json(fields.get("prompt")), self._names))
        if self._system and not fields.get("system"):
            fields["system"] = self._system
        dialogue, _ = read_record(fields, self._message_names, {})

        question = dialogue
        reference = None
        if dialogue.messages and dialogue.messages[-1]["role"] == "assistant":
            question = Dialogue(dialogue.messages[:-1], dialogue.variables)
            reference = self._read_reference(dialogue)
        if not question.messages or not any(message["content"].strip() for message in question.messages):
            raise UserError("its prompt has no content")

        content = question.messages if has_messages else question.messages[-1]["content"]
        is_bare_text = not has_messages and len(question.messages) == 1 and not question.variables
        if is_bare_text and not self.uses_template:
            return Prompt(record, content, self._tokenizer.encode(question.messages[0]["content"]), reference)
        chat = self._chat or Chat(self._tokenizer)  # without a template, this raises an error that says how to give one
        require_nothing_dropped(chat, question)
        return Prompt(record, content, chat.prompt(question), reference, tuple(chat.turn_ends))

    def _standardize(self, record: dict[str, Any], reading: Reading) -> dict[str, Any]:
        """Returns the record as `messages`, or as a `prompt` with a `completion`, which may be empty."""
        is_pair = _is_pair(record, self._config)
        fields = self._names.rename(record, (*FIELDS, *PAIR_FIELDS), PAIR_ALIASES if is_pair else _ALIASES)
        if is_pair:
            fields = self._take_chosen(fields)
        elif reading.column or not fields.keys() & {"messages", "prompt", "input"}:
            fields.pop("messages", None)
            column = self._choose_prompt_column(record, reading)
            fields.pop(column, None)
            fields["prompt"] = record[column]
        unseen = [name for name in fields if name not in (*FIELDS, *PAIR_FIELDS) and not is_metadata(name)]
        if unseen:
            log_once(logging.INFO, f"These columns are not part of the prompt: {', '.join(unseen):.200}")
        return {"completion": ""} | fields

    def _choose_prompt_column(self, record: Mapping[str, Any], reading: Reading) -> str:
        names = list(record)
        named = None if reading.column else find_first_column(names, _PROMPT_NAMES)
        is_guess = not named and not find_named_column(names, reading.column)
        if is_guess and reading.file.format in ("csv", "tsv") and not any(map(is_metadata, names)):
            raise UserError(  # a first line that is no header would be lost
                f"the first line, {', '.join(names):.80}, names no column of prompts. If it is a header, choose a "
                "column with --data.column. If not, add the header prompt"
            )
        texts = [name for name in names if isinstance(record[name], str) and self._may_be_prompt(name)]
        column = named or choose_text_column(names, texts, reading.column, "it")
        if record[column] is None:
            raise UserError("its prompt has no content")
        return column

    def _may_be_prompt(self, column: str) -> bool:
        is_answer = "completion" in self._names.rename({column: ""}, FIELDS, FIELD_ALIASES | {"answer": "completion"})
        return not is_answer and not is_metadata(column)

    def _take_chosen(self, fields: dict[str, Any]) -> dict[str, Any]:
        chosen = fields["chosen"]
        if as_messages(chosen, "assistant", self._names)[0]["role"] != "assistant":  # it is a whole conversation
            return fields | {"messages": chosen}
        if "messages" in fields:
            fields.setdefault("prompt", parse_json(fields.pop("messages")))
        if fields.get("prompt") or fields.get("input"):
            return fields | {"completion": chosen}
        prompt = find_common_words([str(chosen), str(fields["rejected"])])
        return fields | {"prompt": prompt, "completion": str(chosen).removeprefix(prompt)}

    def _read_reference(self, dialogue: Dialogue) -> str | None:
        """The last answer's text. A call of a tool is taken as the chat template writes it."""
        answer = dialogue.messages[-1]
        if not (answer.get("tool_calls") and self._chat):
            return answer["content"] if answer["content"].strip() else None
        ids, is_supervised = self._chat.encode(dialogue, [len(dialogue.messages) - 1]).sequences[-1]
        return self._tokenizer.decode([token for token in ids[is_supervised] if token not in self._chat.turn_ends])

    def _read_labelled_text(self, record: dict[str, Any], reading: Reading) -> Prompt:
        converter = LabelledTextConverter(self._config, self._tokenizer, causal=True)
        if len(record) == 1:
            text_column, label_column = next(iter(record)), None
        else:
            text_column, label_column = converter.find_columns(record, reading)
        content = record[text_column]
        if not isinstance(content, str) or not content.strip():
            raise UserError(f"expected text, not {content!r:.60}")
        (ids,) = self._tokenizer.encode_plain([content])
        reference = converter.word_of(record[label_column]) if label_column else None
        words = {token: converter.word_of(label) or label for label, token in converter.token_of_label.items()}
        return Prompt(record, content, [*self._tokenizer.opening, *ids], reference, label_words=words)

    def _read_ids(self, record: dict[str, Any], reading: Reading) -> Prompt:
        tokenizer = self._tokenizer
        ids, is_supervised = TokenizedConverter(self._config, tokenizer).read(record, reading)
        if not len(ids):
            raise UserError("its prompt has no content")
        span_starts = np.flatnonzero(is_supervised[1:] & ~is_supervised[:-1]) + 1
        if not span_starts.size:
            return Prompt(record, tokenizer.decode(ids.tolist()), ids.tolist())
        start = span_starts[-1]
        prompt_ids = ids[:start].tolist()
        end_ids = (tokenizer.end_id, *(self._chat.turn_ends if self._chat else ()))
        answer_ids = [token for token in ids[start:][is_supervised[start:]].tolist() if token not in end_ids]
        reference = tokenizer.decode_after(prompt_ids, answer_ids)
        return Prompt(record, tokenizer.decode(prompt_ids), prompt_ids, reference, end_ids)


def read_records(reading: Reading, config: DataConfig) -> Iterator[tuple[int, Any]]:
    """Yields each record of a file after its line or row. In a plain text file, each line is a record."""
    if _has_records(reading):
        own_names = [reading.column] if reading.column else []
        return reading.records((*own_names, *read_names(config).fields, *_PROMPT_NAMES, *PAIR_FIELDS))
    return ((number, line.rstrip()) for number, line in text.lines(reading.file, reading.encoding) if line.strip())


def recognize_records(source: Source, config: DataConfig) -> RecordKind:
    """Says what the source's first record could be read as."""
    reading = source.readings[0]
    _, record = next(read_records(reading, config), (0, None)) if _has_records(reading) else (0, None)
    if not isinstance(record, dict):
        return RecordKind([], config.fields, None)

    names = read_names(config)
    fields = names.rename(record, FIELDS, FIELD_ALIASES)
    new_fields = []
    if not fields.keys() & {"prompt", "messages"} and find_named_column(list(fields), "question"):
        new_fields.append("question=prompt")
    if not fields.keys() & {"completion", "messages"} and find_named_column(list(fields), "answer"):
        new_fields.append("answer=completion")
    has_prompt = bool(fields.keys() & {"prompt", "input"}) or "question=prompt" in new_fields
    has_completion = "completion" in fields or "answer=completion" in new_fields

    tasks: list[Task] = []
    if _is_pair(record, config):
        tasks.append("preference")
        new_fields = []
    if isinstance(parse_json(fields.get("messages")), list) or (has_prompt and has_completion):
        tasks.append("chat")
    else:
        new_fields = []
    if _masks_some_ids(record):
        tasks.append("tokenized")
    if find_named_column(list(record), None):
        tasks.append("text")
    return RecordKind(tasks, (*config.fields, *new_fields), find_first_column(list(record), _TARGET_NAMES))


def find_references(source: Source, config: DataConfig) -> tuple[str, ...] | None:
    """Returns `data.fields` with what is needed to read a column named `answer` as the reference.

    Returns None if that column holds something else than a text or a number, which only a reward can understand.
    """
    fields = recognize_records(source, config).fields
    if fields == config.fields:
        return fields
    _, record = next(read_records(source.readings[0], config))
    answer = record.get(find_named_column(list(record), "answer"), "")
    return fields if type(answer) in (str, int, float) else None


def _masks_some_ids(record: Mapping[str, Any]) -> bool:
    if not any(map(is_id_column_name, record)):
        return False
    labels = make_id_row(record, next(filter(is_id_column_name, record))).labels
    return any(np.isin(-100 if name == "labels" else 0, parse_json(values)) for name, values in labels.items())


def _has_records(reading: Reading) -> bool:
    return isinstance(reading, ItemReading) or reading.file.format in _RECORD_FORMATS


def _is_pair(record: Mapping[str, Any], config: DataConfig) -> bool:
    return read_names(config).rename(record, PAIR_FIELDS, PAIR_ALIASES).keys() >= set(PAIR_FIELDS)


def _has_only_ids(record: Mapping[str, Any]) -> bool:
    return any(map(is_id_column_name, record)) and not find_first_column(list(record), _PROMPT_NAMES)
