"""The task `tokenized`: a record's `input_ids` are supervised where its `labels` are not -100, or its mask is not 0."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers import token_files
from jaxlm.data.readers.columns import ID_NAMES, find_first_column, make_id_row
from jaxlm.data.readers.documents import Reading
from jaxlm.data.tasks.examples import EMPTY, Notes, truncate
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked


class TokenizedConverter:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._seq_len = config.seq_len
        self._tokenizer = tokenizer
        self._column = config.column
        self.cache_key: object = ["tokenized", config.seq_len]

    def records(self, reading: Reading) -> Iterator[tuple[int, Any]]:
        return reading.records(self._column or ID_NAMES)

    def convert(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        ids, is_supervised = self.read(record, reading)
        if not is_supervised[1:].any():  # the first id is never a target
            notes[EMPTY] = logging.WARNING
            return []
        return truncate([Masked(ids, is_supervised)], self._seq_len, notes)

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        ids, _ = self.read(record, reading)
        return ids.tolist()

    def read(self, record: Mapping[str, Any], reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids, and a mask of those that are supervised."""
        wanted = [reading.column] if reading.column else ID_NAMES
        column = find_first_column(list(record), wanted)
        if column is None:
            raise UserError(f"it has {', '.join(record):.200}, but no {wanted[0]}. Name the ids with --data.column")
        return token_files.read_example(make_id_row(record, column), self._tokenizer, reading.pad_id)
