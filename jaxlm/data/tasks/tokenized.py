"""A record of `input_ids` as an example, which is learnt where its `labels` are not -100 or its mask is not 0."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers import token_files
from jaxlm.data.readers.columns import ID_NAMES, make_id_row, named_column
from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Reading
from jaxlm.data.tasks.chats import cut
from jaxlm.data.tasks.examples import EMPTY, Notes
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked


class TokenizedExamples:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.csv_column: Wanted = config.column or ID_NAMES
        self.key: object = ["Tokenized", config.seq_len]

    def __call__(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        ids, learnt = self._read(record, reading)
        if not learnt[1:].any():
            notes[EMPTY] = logging.WARNING
            return []
        return cut([Masked(ids, learnt)], self._config.seq_len, notes)

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        return self._read(record, reading)[0].tolist()

    def _read(self, record: Mapping[str, Any], reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        wanted = [reading.column] if reading.column else ID_NAMES
        column = next(filter(None, (named_column(list(record), name) for name in wanted)), None)
        if column is None:
            raise UserError(f"it has {', '.join(record):.200}, and no {wanted[0]}. Name the ids with --data.column")
        return token_files.read_example(make_id_row(record, column), self._tokenizer, reading.pad_id)
