"""The task `classification`: the model reads a text, and predicts the first token of its label's word."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import choose_text_column, find_first_column, find_named_column, normalize_name
from jaxlm.data.readers.documents import Reading
from jaxlm.data.tasks.examples import CUT, EMPTY, Notes
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked

_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")


class LabelledTextConverter:
    """A causal model predicts the label right after the text. BERT reads `[CLS] text [SEP] [MASK]`, and fills it in."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, causal: bool) -> None:
        self._config = config
        self._tokenizer = tokenizer
        if causal:
            self._prefix = list(tokenizer.opening)
            self._suffix = []
        else:
            self._prefix = [tokenizer.special_id("cls")]
            self._suffix = [tokenizer.special_id("sep"), tokenizer.special_id("mask")]
        self.token_of_label = _map_labels_to_tokens(config.labels, tokenizer)
        self.cache_key: object = [config.seq_len, config.label_column, self.token_of_label, self._prefix, self._suffix]

    def records(self, reading: Reading) -> Iterator[tuple[int, Any]]:
        return reading.records(self._config.column)

    def convert(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        text_column, label_column = self.find_columns(record, reading)
        unused = [name for name in record if name not in (text_column, label_column)]
        if unused:
            notes[f"have columns that are not used ({', '.join(unused):.200})"] = logging.INFO

        text = record[text_column]
        if not isinstance(text, str | None):
            raise UserError(f"expected text, not {text!r:.60}")
        if text is None or not text.strip():
            notes[EMPTY] = logging.WARNING
            return []
        label = record[label_column]
        target = self.token_of_label.get(_normalize_label(label))
        if target is None:
            raise UserError(f"the label {label!r:.60} is not among --data.labels ({', '.join(self.token_of_label)})")

        (ids,) = self._tokenizer.encode_plain([text])
        max_length = self._config.seq_len - len(self._prefix) - len(self._suffix)
        if len(ids) > max_length:
            notes[CUT] = logging.WARNING
        sequence = np.array([*self._prefix, *ids[:max_length], *self._suffix, target], np.int32)
        is_last = np.arange(len(sequence)) == len(sequence) - 1
        return [Masked(sequence, is_last)]

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        text_column, _ = self.find_columns(record, reading)
        return record[text_column].strip()

    def word_of(self, label: object) -> str | None:
        """Returns the word that `data.labels` gives a label, or None if the label is not listed."""
        words = [entry.rpartition("=")[2].strip() for entry in self._config.labels]
        return dict(zip(self.token_of_label, words, strict=True)).get(_normalize_label(label))

    def find_columns(self, record: Mapping[str, Any], reading: Reading) -> tuple[str, str]:
        """Returns the column of the text, and that of the label."""
        names = list(record)
        if self._config.label_column:
            label_column = _find_by_name_or_number(names, self._config.label_column)
        else:
            label_column = find_first_column(names, _LABEL_NAMES)

        others = [name for name in names if name != label_column]
        text_column = _find_by_name_or_number(others, reading.column)
        if not text_column:
            candidates = [name for name in others if self._may_be_text(record[name])]
            if names == ["1", "2"] and label_column is None:  # a table without a header has its text first
                candidates = candidates[:1]
            text_column = choose_text_column(others, candidates, reading.column, "it")

        if label_column is None:
            if self._config.label_column or len(names) != 2:
                raise UserError(f"it has {', '.join(names)}. Name the one with the labels with --data.label-column")
            label_column = next(name for name in names if name != text_column)
        return text_column, label_column

    def _may_be_text(self, value: object) -> bool:
        return isinstance(value, str) and _normalize_label(value) not in self.token_of_label


def _map_labels_to_tokens(entries: tuple[str, ...], tokenizer: Tokenizer) -> dict[str, int]:
    """Parses `data.labels`, in which an entry is `0=bad`, or just `bad` if the label is a word itself."""
    token_of_label: dict[str, int] = {}
    word_of_token: dict[int, str] = {}
    for entry in entries:
        label, _, word = entry.rpartition("=")
        label = label or word
        token = _find_first_token(tokenizer, word)
        if token in word_of_token:
            raise UserError(
                f"The label words {word_of_token[token]!r} and {word!r} start with the same token, "
                f"{tokenizer.decode([token])!r}, and only that token is predicted. Choose another word."
            )
        if _normalize_label(label) in token_of_label:
            raise UserError(f"--data.labels gives the label {label} twice. Keep one.")
        word_of_token[token] = word
        token_of_label[_normalize_label(label)] = token
    return token_of_label


def _find_by_name_or_number(names: list[str], wanted: str | None) -> str | None:
    """Columns are numbered from 1."""
    if not wanted:
        return None
    if not wanted.isdecimal() or wanted in names:
        return find_named_column(names, wanted)
    if 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    return None


def _normalize_label(label: object) -> str:
    """Spreadsheets and pandas write the label 1 as `1.0`, `1,00` or `1E+00`. All of those become `1`."""
    text = normalize_name(str(label))
    try:
        return repr(float(text.replace(",", "."))).removesuffix(".0")
    except ValueError:
        return text


def _find_first_token(tokenizer: Tokenizer, word: str) -> int:
    """The word is encoded after another word, since tokenizers differ in where they put the space."""
    without_word, with_word = tokenizer.encode_plain(["a", f"a {word.strip()}"])
    if not word.strip() or len(with_word) <= len(without_word):
        raise UserError(f"The label word {word!r} has no tokens. Write each of --data.labels as LABEL=WORD.")
    return with_word[len(without_word)]
