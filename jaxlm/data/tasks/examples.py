"""Conversations and labelled texts, from records to tokens with a mark on those that are supervised."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import named_column, plain, text_column
from jaxlm.data.readers.documents import Reading
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat

log = logging.getLogger(__name__)

ROLES = ("system", "user", "assistant", "tool")
_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")
_MOST_REPORTED = 10


class Example(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    cut: bool = False


class Conversations:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._chat, self._seq_len = Chat(tokenizer), config.seq_len
        self.csv_column = "prompt"

    def __call__(self, record: Mapping[str, Any], reading: Reading) -> Example | None:
        fields = {plain(name): value for name, value in record.items()}
        if fields.get("messages") is not None:
            messages, prompted = _messages(fields["messages"], None), 0
        elif "prompt" in fields and "completion" in fields:
            prompt = _messages(fields["prompt"], "user")
            messages, prompted = prompt + _messages(fields["completion"], "assistant"), len(prompt)
        else:
            raise UserError(f"it has {', '.join(record)}, and neither messages nor a prompt and a completion")
        if not any(
            x["role"] == "assistant" and (x["content"].strip() or x.get("tool_calls")) for x in messages[prompted:]
        ):
            return None
        ids, assistant_mask = self._chat.encode(messages, self._seq_len + 1)
        if any(message["role"] == "assistant" for message in messages[:prompted]):
            assistant_mask[: len(self._chat.prompt(messages[:prompted]))] = False
        loss_mask = assistant_mask[1 : self._seq_len + 1]  # the targets are the ids, shifted by one
        if not loss_mask.any():
            return None
        end = np.flatnonzero(loss_mask)[-1] + 1
        return Example(
            ids[:end], ids[1 : end + 1], assistant_mask[1 : end + 1], cut=bool(assistant_mask[end + 1 :].any())
        )


class LabelledTexts:
    """A causal model gives the label's word right after the text, and BERT at a mask that follows it."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, causal: bool) -> None:
        self._config, self._tokenizer, self.csv_column = config, tokenizer, config.column
        self._before, self._after = tokenizer.opening, []
        if not causal:
            first, *self._after = (tokenizer.special_id(role) for role in ("cls", "sep", "mask"))
            self._before = [first]
        self.tokens: dict[str, int] = {}
        """The first token of each label's word."""
        words: dict[int, str] = {}
        for entry in config.labels:
            label, _, word = entry.rpartition("=")
            token = _first_token(tokenizer, word)
            if token in words:
                raise UserError(
                    f"The label words {words[token]!r} and {word!r} start with the same token, "
                    f"{tokenizer.decode([token])!r}, which is all that is predicted. Choose another word."
                )
            if _spell(label or word) in self.tokens:
                raise UserError(f"--data.labels gives the label {label or word} twice. Keep one.")
            words[token], self.tokens[_spell(label or word)] = word, token

    def __call__(self, record: Mapping[str, Any], reading: Reading) -> Example | None:
        names = list(record)
        wanted = [self._config.label_column] if self._config.label_column else _LABEL_NAMES
        label = next(filter(None, (_column(names, name) for name in wanted)), None)
        others = [name for name in names if name != label]
        textual = [name for name in others if isinstance(record[name], str) and _spell(record[name]) not in self.tokens]
        textual = textual[:1] if names == ["1", "2"] and label is None else textual
        text = _column(others, reading.column) or text_column(others, textual, reading.column, "it")
        if label is None and (self._config.label_column or len(names) != 2):
            raise UserError(f"it has {', '.join(names)}. Name the one with the labels with --data.label-column")
        value = record[label or next(name for name in names if name != text)]
        if not isinstance(record[text], str | None):
            raise UserError(f"expected text, not {record[text]!r:.60}")
        if not (record[text] or "").strip():
            return None
        if (target := self.tokens.get(_spell(value))) is None:
            raise UserError(f"the label {value!r:.60} is not among --data.labels ({', '.join(self.tokens)})")
        (ids,), room = (
            self._tokenizer.encode_plain([record[text]]),
            self._config.seq_len - len(self._before + self._after),
        )
        tokens = np.array([*self._before, *ids[:room], *self._after], np.int32)
        return Example(tokens, np.full_like(tokens, target), np.arange(len(tokens)) == len(tokens) - 1, len(ids) > room)


def read_examples(reading: Reading, convert: Conversations | LabelledTexts) -> list[Example]:
    file, examples, empty, cut = reading.file, [], [], []
    unit = reading.unit
    for number, record in reading.records(convert.csv_column):
        try:
            if not isinstance(record, dict):
                raise UserError(f"expected a record with named fields, not {record!r:.60}")
            if re.search("[\ud800-\udfff]", json.dumps(record, ensure_ascii=False, default=str)):
                raise UserError("it holds half of a surrogate pair. Remove that")
            example = convert(record, reading)
        except UserError as error:
            raise UserError(f"{file.location}, {unit} {number}: {str(error).rstrip('.')}.") from error
        examples += [example] if example else []
        empty += [] if example else [number]
        cut += [number] if example and example.cut else []
    for numbers, what in ((empty, "have nothing to supervise, and are skipped"), (cut, "are cut to data.seq_len")):
        if numbers:
            listing = ", ".join(map(str, numbers[:_MOST_REPORTED])) + (", ..." if numbers[_MOST_REPORTED:] else "")
            log.warning("%s: %d record(s) %s, at %s %s.", file.location, len(numbers), what, unit, listing)
    return examples


def _messages(value: object, role: str | None) -> list[dict[str, Any]]:
    if role and isinstance(value, str | None):
        value = [{"role": role, "content": value}]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise UserError(f"expected a list of messages, each with a role and a content, not {value!r:.60}")
    messages = []
    for message in value:
        speaker = plain(str(message.get("role")))
        if speaker not in ROLES:
            raise UserError(f"the role {message.get('role')!r:.40} is not one of {', '.join(ROLES)}")
        content = message.get("content") or ""
        if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise UserError(f"expected text as a message's content, not {content!r:.60}")
        given = {key: x for key, x in message.items() if x is not None}
        messages.append(given | {"role": speaker, "content": content})
    return messages


def _column(names: list[str], wanted: str | None) -> str | None:
    """By its name, or by its number from 1."""
    if wanted and wanted.isdecimal() and wanted not in names:
        return names[int(wanted) - 1] if 0 < int(wanted) <= len(names) else None
    return named_column(names, wanted) if wanted else None


def _spell(label: object) -> str:
    """Spreadsheets and pandas turn 1 into 1.0, 1,00 or 1E+00."""
    text = plain(str(label))
    try:
        return repr(float(text.replace(",", "."))).removesuffix(".0")
    except ValueError:
        return text


def _first_token(tokenizer: Tokenizer, word: str) -> int:
    """As the word stands after another, since tokenizers differ in where they put the space."""
    alone, followed = tokenizer.encode_plain(["a", f"a {word.strip()}"])
    if not word.strip() or len(followed) <= len(alone):
        raise UserError(f"The label word {word!r} has no tokens. Write each of --data.labels as LABEL=WORD.")
    return followed[len(alone)]
