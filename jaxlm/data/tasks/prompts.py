"""The tasks `prompt` and `raw_prompt` read each record as a prompt, which the model answers during training.

A record may be any that `generate --input` reads. Under `prompt`, a text goes through the chat template if the
tokenizer has one. Under `raw_prompt`, the model continues it. A prompt that is longer than `data.seq_len` is skipped
and reported, since a part of it would be another question.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.prompts import Prompt, PromptReader, read_records
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.text import EndTokens
from jaxlm.data.tasks.chats import ChatConverter
from jaxlm.data.tasks.examples import UNUSABLE, Examples, Notes
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked

_TOO_LONG = "have a prompt that is longer than data.seq_len, and are skipped. Raise --data.seq-len"
_ALREADY_TEMPLATED = (
    "begin with a special token, as if a chat template had been applied already, and are skipped. "
    "To give the model such prompts as they are, add --data.task raw_prompt"
)


class PromptConverter:
    """An example is a prompt's ids. Its one target is a placeholder for the answer."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.reader = PromptReader(config, tokenizer, config.seq_len)
        self._config = config
        self._end_tokens = EndTokens(tokenizer)
        self._placeholder = tokenizer.end_id
        settings = [config.seq_len, config.fields]
        self.cache_key: object = [
            config.task,
            ChatConverter(config, tokenizer).cache_key if tokenizer.chat_template else settings,
        ]

    def records(self, reading: Reading) -> Iterator[tuple[int, Any]]:
        for line, record in read_records(reading, self._config):
            yield line, {"prompt": record} if isinstance(record, str) else record

    def convert(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        prompt = self.reader.convert(record, reading)
        ids = prompt.ids
        if prompt.end_ids and self._end_tokens.is_templated(prompt.question):
            notes[_ALREADY_TEMPLATED] = UNUSABLE
            return []
        if len(ids) > self._config.seq_len:
            notes[_TOO_LONG] = UNUSABLE
            return []
        sequence = np.array([*ids, self._placeholder], np.int32)
        return [Masked(sequence, np.arange(len(sequence)) == len(ids))]

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        """Records with the same prompt are held out together, whatever their other columns say."""
        content = self.reader.convert(record, reading).content
        return [content] if isinstance(content, str) else [message["content"] for message in content]


class PromptRecords(Sequence[Prompt]):
    """Holds the record of each example in memory. The token cache has only ids, and a reward gets all columns."""

    def __init__(self, examples: Examples, config: DataConfig, tokenizer: Tokenizer) -> None:
        converter = PromptConverter(config, tokenizer)
        self._reader = converter.reader
        self._records = list(examples.read_records(converter))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Prompt:  # type: ignore[override]
        reading, line, record = self._records[index]
        return self._reader.convert_at(record, reading, line)

    @functools.cached_property
    def columns(self) -> list[str]:
        """The keys that any of the records has."""
        return list(dict.fromkeys(key for _, _, record in self._records for key in record))
