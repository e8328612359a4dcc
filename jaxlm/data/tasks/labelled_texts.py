"""A text and its label as an example."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import named_column, plain, text_column
from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Reading
from jaxlm.data.tasks.examples import CUT, EMPTY, Notes
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked

_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")


class LabelledTexts:
    """A causal model gives the label's word right after the text, and BERT at a mask that follows it."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, causal: bool) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.csv_column: Wanted = config.column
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
        self.key: object = [config.seq_len, config.label_column, self.tokens, self._before, self._after]

    def _find_columns(self, record: Mapping[str, Any], reading: Reading) -> tuple[str, str]:
        """That of the text, and that of the label."""
        names = list(record)
        wanted = [self._config.label_column] if self._config.label_column else _LABEL_NAMES
        label = next(filter(None, (_column(names, name) for name in wanted)), None)
        others = [name for name in names if name != label]
        textual = [name for name in others if isinstance(record[name], str) and _spell(record[name]) not in self.tokens]
        textual = textual[:1] if names == ["1", "2"] and label is None else textual
        text = _column(others, reading.column) or text_column(others, textual, reading.column, "it")
        if label is None and (self._config.label_column or len(names) != 2):
            raise UserError(f"it has {', '.join(names)}. Name the one with the labels with --data.label-column")
        return text, label or next(name for name in names if name != text)

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        return record[self._find_columns(record, reading)[0]].strip()

    def __call__(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        text, label = self._find_columns(record, reading)
        value = record[label]
        if unused := [name for name in record if name not in (text, label)]:
            notes[f"have columns that are not used ({', '.join(unused):.200})"] = logging.INFO
        if not isinstance(record[text], str | None):
            raise UserError(f"expected text, not {record[text]!r:.60}")
        if not (record[text] or "").strip():
            notes[EMPTY] = logging.WARNING
            return []
        if (target := self.tokens.get(_spell(value))) is None:
            raise UserError(f"the label {value!r:.60} is not among --data.labels ({', '.join(self.tokens)})")
        (ids,) = self._tokenizer.encode_plain([record[text]])
        room = self._config.seq_len - len(self._before + self._after)
        if len(ids) > room:
            notes[CUT] = logging.WARNING
        sequence = np.array([*self._before, *ids[:room], *self._after, target], np.int32)
        return [Masked(sequence, np.arange(len(sequence)) == len(sequence) - 1)]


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
