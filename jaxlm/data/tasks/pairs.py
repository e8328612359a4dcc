"""A preference record as two examples: its chosen answer and its rejected one, each after the same prompt.

- `prompt`, `chosen` and `rejected` are each a text or a list of messages. The prompt may also be a `question`, an
  `instruction` or `conversations`.
- With no prompt, it is what the two conversations start with. For two texts that is up to a word's end, and they go
  through no template.

An answer is the tokens that chat tuning would supervise. If the tokenizer has no template, texts are joined as they are
and get an end token. A pair with an empty answer, or with two alike, is skipped and named.
"""

import dataclasses
import logging
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import is_bookkeeping
from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import RULES
from jaxlm.data.readers.text import EndTokens
from jaxlm.data.tasks.chats import (
    FIELDS,
    OTHER_FIELDS,
    SIDES,
    Conversations,
    as_turn,
    cut,
    drop_nulls,
    read_names,
    read_record,
)
from jaxlm.data.tasks.examples import EMPTY, LOSSY, Notes
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked
from jaxlm.tokenizer.messages import Names, list_roles, parse_json

_OTHER_FIELDS = OTHER_FIELDS | {"question": "prompt", "chosen_response": "chosen", "rejected_response": "rejected"}
_SEVERAL_TURNS = "have an answer of several turns, which the template rewrites, and are skipped. Add --data.turns last"
_ALIKE = "have two answers that are the same, or are up to data.seq_len, and are skipped"


class Pairs:
    """Each side is read as a chat. Texts are taken as they are if there is no chat template, or no prompt apart."""

    csv_column: Wanted

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, rules: int = RULES) -> None:
        self._end_tokens = EndTokens(tokenizer) if rules >= 3 else None
        self._config, self._tokenizer, self._names = config, tokenizer, read_names(config)
        self._chats = Conversations(config, tokenizer, rules=rules) if tokenizer.chat_template else None
        self.csv_column = (*SIDES, "prompt", *self._names.fields)
        self.key: object = ["Pairs", self._chats.key if self._chats else [config.seq_len, config.fields]]

    def __call__(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        record = drop_nulls(record, notes) if reading.pads_records else record
        fields = self._names.rename(record, (*FIELDS, *SIDES), _OTHER_FIELDS)
        if not fields.keys() >= set(SIDES):
            raise UserError(
                f"it has {', '.join(fields):.200}, and a pair needs both chosen and rejected. "
                "Say which is which with --data.fields, as in question=prompt good=chosen bad=rejected"
            )
        sides = [_parse_messages(fields.pop(name), self._names) for name in SIDES]
        fields = _set_aside(fields, "completion")
        prompt = _parse_messages(fields.get("prompt", ""), self._names)
        has_prompt = any(fields.get(name) for name in ("prompt", "input", "messages"))
        if (self._chats and has_prompt) or not all(isinstance(x, str) for x in [*sides, prompt]):
            encoded = self._encode_chats(fields, sides, has_prompt, notes)
        else:
            encoded = self._encode_texts(fields, sides, notes)
        if any(len(side) > 1 for side in encoded):
            notes[_SEVERAL_TURNS] = LOSSY
        if any(len(side) != 1 for side in encoded):
            return []
        (chosen,), (rejected,) = encoded
        if np.array_equal(chosen.ids[chosen.mask], rejected.ids[rejected.mask]):
            notes[_ALIKE] = logging.WARNING
            return []
        if not np.array_equal(chosen.ids[: chosen.mask.argmax()], rejected.ids[: rejected.mask.argmax()]):
            notes["have two answers that follow different prompts"] = logging.WARNING
        return [chosen, rejected]

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        """Its texts, whichever keys and lists hold them."""
        fields = self._names.rename(record, (*FIELDS, *SIDES), _OTHER_FIELDS)
        parts = [fields.get(name) for name in ("system", "messages", "prompt", "input", *SIDES)]
        texts = []
        for part in (_parse_messages(part, self._names) for part in parts if part):
            is_listed = list_roles(part if isinstance(part, list) else [part], self._names)
            texts += [x["content"] for x in as_turn(part, "user", self._names)] if is_listed else [part]
        return texts

    def _encode_chats(
        self, fields: dict[str, Any], sides: list[Any], has_prompt: bool, notes: Notes
    ) -> list[list[Masked]]:
        chats = self._chats or Conversations(self._config, self._tokenizer)  # that says what is missing
        turns = [as_turn(side, "assistant", self._names) for side in sides]
        names = self._names_of_messages()
        greet = turns[0][:1] == turns[1][:1] and any(message["role"] == "user" for message in turns[0])
        are_whole = [greet or (bool(side) and side[0]["role"] != "assistant") for side in turns]
        if are_whole[0] != are_whole[1] and all(turns):
            raise UserError("one of chosen and rejected is a whole conversation, and the other only an answer")
        if not any(are_whole):
            if not has_prompt:
                raise UserError("it has two answers and no prompt. Name its key with --data.fields KEY=prompt")
            if "messages" in fields and "prompt" not in fields:
                fields["prompt"] = parse_json(fields.pop("messages"))
            fields = _set_aside(fields, "messages")
            read = [read_record(fields | {"completion": side}, names, notes) for side in sides]
            starts = [len(dialogue.messages) - len(side) for (dialogue, _), side in zip(read, turns, strict=True)]
        else:
            if parse_json(fields.get("messages")) in sides:  # it only repeats one
                del fields["messages"]
            fields = _set_aside(fields, "messages")
            read = [read_record(fields | {"messages": side}, names, notes) for side in sides]
            starts = [_count_shared(*(dialogue.messages for dialogue, _ in read))] * 2
            if read[0][0] == read[1][0]:
                notes[_ALIKE] = logging.WARNING
                return [[], []]
            if any(x["role"] != "assistant" for dialogue, _ in read for x in dialogue.messages[starts[0] :][:1]):
                raise UserError("its two conversations differ before the answer, so they have no prompt in common")
        return [
            chats.encode(dialogue, [index for index in offered if index >= start], notes)
            for (dialogue, offered), start in zip(read, starts, strict=True)
        ]

    def _names_of_messages(self) -> Names:
        """A record's own keys have been renamed already."""
        fields = {theirs: ours for theirs, ours in self._names.fields.items() if ours not in FIELDS}
        return dataclasses.replace(self._names, fields=fields)

    def _encode_texts(self, fields: dict[str, Any], sides: list[str], notes: Notes) -> list[list[Masked]]:
        prompt = fields.pop("prompt", "")
        if self._end_tokens:
            sides = [self._end_tokens.strip(side) for side in sides]
        texts = [key for key, x in fields.items() if x and isinstance(x, str | list) and not is_bookkeeping(key)]
        if not prompt:
            shared = commonprefix(sides)  # noqa: RUF071 - by characters is what is wanted
            prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
            if texts or not prompt.strip():
                raise UserError("it has two answers and no prompt. Name its key with --data.fields KEY=prompt")
            sides = [side.removeprefix(prompt) for side in sides]
        if not all(side.strip() for side in sides):
            notes[EMPTY] = logging.WARNING
            return [[], []]
        notes["are plain text, which goes through no chat template"] = logging.INFO
        for key in (key for key, value in fields.items() if value not in ("", [], {})):
            level = logging.INFO if is_bookkeeping(key) else logging.WARNING
            notes[f"have the key {key!r:.40}, which is not used"] = level
        tokenizer, encoded = self._tokenizer, []
        asked, *whole = tokenizer.encode_plain([prompt, *(prompt + side for side in sides)])
        start = len(tokenizer.opening) + _count_shared(asked, *whole)  # a token may span the prompt's end
        for ids in ([*tokenizer.opening, *ids, tokenizer.end_id] for ids in whole):
            masked = Masked(np.array(ids, np.int32), np.arange(len(ids)) >= start)
            encoded.append(cut([masked], self._config.seq_len, notes))
        return encoded


def _parse_messages(value: Any, names: Names) -> Any:
    """A table holds messages as their JSON. Any other text stays one."""
    parsed = parse_json(value)
    return parsed if list_roles(parsed if isinstance(parsed, list) else [parsed], names) else value


def _count_shared(*lists: list[Any]) -> int:
    """How many entries all of them start with."""
    alike = [all(entry == first for entry in others) for first, *others in zip(*lists, strict=False)]
    return [*alike, False].index(False)


def _set_aside(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """So that it is named as unused."""
    return {f"{key} (second)" if key == name else key: value for key, value in fields.items()}
