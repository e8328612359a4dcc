"""The task `preference` reads each record as two examples: the same prompt with its chosen and its rejected answer.

- `prompt`, `chosen` and `rejected` are each a text or a list of messages. The prompt may also be called `question`,
  `instruction` or `conversations`.
- Without a prompt, the messages with which both conversations begin are the prompt. For two plain texts it is the
  whole words with which both begin, and no chat template is applied.

An answer consists of the tokens that the task `chat` would supervise. If the tokenizer has no chat template, the texts
are joined as they are and get an end token. A pair with an empty answer or with two equal answers is skipped and
reported.
"""

import logging
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import is_metadata
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.text import EndTokens
from jaxlm.data.tasks.chats import (
    FIELD_ALIASES,
    FIELDS,
    PAIR_FIELDS,
    ChatConverter,
    as_messages,
    drop_nulls,
    names_of_messages,
    note_unused_fields,
    read_names,
    read_record,
)
from jaxlm.data.tasks.examples import EMPTY, UNUSABLE, Notes, truncate
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked
from jaxlm.tokenizer.messages import Dialogue, Message, list_roles, parse_json

PAIR_ALIASES = FIELD_ALIASES | {"question": "prompt", "chosen_response": "chosen", "rejected_response": "rejected"}
_SEVERAL_TURNS = "have an answer of several turns, which the template rewrites, and are skipped. Add --data.turns last"
_EQUAL_ANSWERS = "have two answers that are the same within data.seq_len, and are skipped"
_NO_PROMPT = "it has two answers and no prompt. Name its key with --data.fields KEY=prompt"

_Side = tuple[Dialogue, list[int]]
"""The chosen or the rejected conversation, and the indices of the messages that make up its answer."""


class PairConverter:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._end_tokens = EndTokens(tokenizer)
        self._names = read_names(config)
        self._message_names = names_of_messages(self._names)
        self._chats = ChatConverter(config, tokenizer) if tokenizer.chat_template else None

        settings = self._chats.cache_key if self._chats else [config.seq_len, config.fields]
        self.cache_key: object = ["preference", settings]

    def records(self, reading: Reading) -> Iterator[tuple[int, Any]]:
        return reading.records((*PAIR_FIELDS, "prompt", *self._names.fields))

    def convert(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        if reading.is_arrow:
            record = drop_nulls(record, notes)
        fields = self._names.rename(record, (*FIELDS, *PAIR_FIELDS), PAIR_ALIASES)
        if not fields.keys() >= set(PAIR_FIELDS):
            raise UserError(
                f"it has {', '.join(fields):.200}, but a pair needs both chosen and rejected. "
                "Say which is which with --data.fields, as in question=prompt good=chosen bad=rejected"
            )
        answers = [self._parse_messages(fields.pop(name)) for name in PAIR_FIELDS]
        fields = _mark_as_unused(fields, "completion")

        prompt = self._parse_messages(fields.get("prompt", ""))
        has_messages = not all(isinstance(value, str) for value in [prompt, *answers])
        if has_messages or (self._chats and _has_prompt(fields)):
            encoded = self._encode_chats(fields, answers, reading, notes)
        else:
            encoded = self._encode_texts(fields, answers, notes)
        if any(len(sequences) > 1 for sequences in encoded):
            notes[_SEVERAL_TURNS] = UNUSABLE
        if [len(sequences) for sequences in encoded] != [1, 1]:
            return []

        (chosen,), (rejected,) = encoded
        if np.array_equal(chosen.ids[chosen.mask], rejected.ids[rejected.mask]):
            notes[_EQUAL_ANSWERS] = logging.WARNING
            return []
        if not np.array_equal(chosen.ids[: chosen.mask.argmax()], rejected.ids[: rejected.mask.argmax()]):
            notes["have two answers that follow different prompts"] = logging.WARNING
        return [chosen, rejected]

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        """Returns the record's texts, whichever keys and lists hold them."""
        fields = self._names.rename(record, (*FIELDS, *PAIR_FIELDS), PAIR_ALIASES)
        texts = []
        for name in ("system", "messages", "prompt", "input", *PAIR_FIELDS):
            if not fields.get(name):
                continue
            value = self._parse_messages(fields[name])
            if self._holds_messages(value):
                texts += [message["content"] for message in as_messages(value, "user", self._names)]
            else:
                texts.append(value)
        return texts

    def _encode_chats(
        self, fields: dict[str, Any], answers: list[Any], reading: Reading, notes: Notes
    ) -> list[list[Masked]]:
        # Without a template this raises an error, which says how to give one.
        chats = self._chats or ChatConverter(self._config, self._tokenizer)
        chosen, rejected = (as_messages(answer, "assistant", self._names) for answer in answers)
        if _are_whole_conversations(chosen, rejected):
            sides = self._read_whole_conversations(fields, answers, notes)
        else:
            sides = self._read_answers_to_prompt(fields, answers, [len(chosen), len(rejected)], notes)
        return [chats.encode(dialogue, indices, reading, notes) for dialogue, indices in sides]

    def _read_answers_to_prompt(
        self, fields: dict[str, Any], answers: list[Any], message_counts: list[int], notes: Notes
    ) -> list[_Side]:
        if not _has_prompt(fields):
            raise UserError(_NO_PROMPT)
        if "messages" in fields and "prompt" not in fields:
            fields["prompt"] = parse_json(fields.pop("messages"))
        fields = _mark_as_unused(fields, "messages")
        sides = []
        for answer, message_count in zip(answers, message_counts, strict=True):
            dialogue, indices = read_record(fields | {"completion": answer}, self._message_names, notes)
            answer_start = len(dialogue.messages) - message_count
            sides.append((dialogue, [index for index in indices if index >= answer_start]))
        return sides

    def _read_whole_conversations(self, fields: dict[str, Any], conversations: list[Any], notes: Notes) -> list[_Side]:
        """The answers begin where the two conversations first differ."""
        if parse_json(fields.get("messages")) in conversations:  # it only repeats one of them
            del fields["messages"]
        fields = _mark_as_unused(fields, "messages")
        whole = [read_record(fields | {"messages": one}, self._message_names, notes) for one in conversations]
        chosen, rejected = (dialogue for dialogue, _ in whole)
        if chosen == rejected:
            notes[_EQUAL_ANSWERS] = logging.WARNING
            return []

        answer_start = _count_common_prefix(chosen.messages, rejected.messages)
        sides = []
        for dialogue, indices in whole:
            answer = dialogue.messages[answer_start:]
            if answer and answer[0]["role"] != "assistant":
                raise UserError("its two conversations differ before the answer, so they have no prompt in common")
            sides.append((dialogue, [index for index in indices if index >= answer_start]))
        return sides

    def _encode_texts(self, fields: dict[str, Any], answers: list[str], notes: Notes) -> list[list[Masked]]:
        answers = [self._end_tokens.strip(answer) for answer in answers]
        prompt = fields.pop("prompt", "")
        if not prompt:
            prompt = find_common_words(answers)
            if not prompt.strip() or any(_may_be_prompt(key, value) for key, value in fields.items()):
                raise UserError(_NO_PROMPT)
            answers = [answer.removeprefix(prompt) for answer in answers]
        if not all(answer.strip() for answer in answers):
            notes[EMPTY] = logging.WARNING
            return []
        notes["are plain text, to which no chat template is applied"] = logging.INFO
        note_unused_fields(fields, notes)

        tokenizer = self._tokenizer
        prompt_ids, *whole_ids = tokenizer.encode_plain([prompt, *(prompt + answer for answer in answers)])
        # A token that spans the end of the prompt counts as part of the answer.
        answer_start = len(tokenizer.opening) + _count_common_prefix(prompt_ids, *whole_ids)
        encoded = []
        for text_ids in whole_ids:
            ids = np.array([*tokenizer.opening, *text_ids, tokenizer.end_id], np.int32)
            sequence = Masked(ids, np.arange(len(ids)) >= answer_start)
            encoded.append(truncate([sequence], self._config.seq_len, notes))
        return encoded

    def _parse_messages(self, value: Any) -> Any:
        """Parses messages that a table holds as a string of JSON. Any other value is returned unchanged."""
        parsed = parse_json(value)
        return parsed if self._holds_messages(parsed) else value

    def _holds_messages(self, value: Any) -> bool:
        return bool(list_roles(value if isinstance(value, list) else [value], self._names))


def _has_prompt(fields: Mapping[str, Any]) -> bool:
    return any(fields.get(name) for name in ("prompt", "input", "messages"))


def _may_be_prompt(key: str, value: object) -> bool:
    return isinstance(value, str | list) and bool(value) and not is_metadata(key)


def _are_whole_conversations(chosen: list[Message], rejected: list[Message]) -> bool:
    """Returns whether the two sides include their prompt. Such a side may begin with a greeting by the assistant."""
    if chosen[:1] == rejected[:1] and any(message["role"] == "user" for message in chosen):
        return True
    is_whole = [side[0]["role"] != "assistant" for side in (chosen, rejected) if side]
    if any(is_whole) and not all(is_whole):
        raise UserError("one of chosen and rejected is a whole conversation, and the other only an answer")
    return any(is_whole)


def find_common_words(texts: list[str]) -> str:
    """Returns the start that the texts share, up to the end of its last whole word."""
    shared = commonprefix(texts)  # noqa: RUF071 - a comparison by characters is meant
    return shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]


def _count_common_prefix(*lists: list[Any]) -> int:
    count = 0
    for first, *others in zip(*lists, strict=False):
        if any(other != first for other in others):
            break
        count += 1
    return count


def _mark_as_unused(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Renames a field, so that `read_record` does not read it and reports it as unused."""
    return {f"{key} (second)" if key == name else key: value for key, value in fields.items()}
