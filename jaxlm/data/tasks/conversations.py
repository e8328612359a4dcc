"""A chat as examples, with a note of every part of it that the template leaves out."""

import datetime
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import CHAT_NAMES, is_bookkeeping
from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Reading
from jaxlm.data.tasks.chat_records import read_names, read_record
from jaxlm.data.tasks.examples import CUT, EMPTY, Notes
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat, Encoded, Masked
from jaxlm.tokenizer.messages import Dialogue, Message, parse_json
from jaxlm.tokenizer.template import Template

_SAID = ("role", "content", "tool_calls", "reasoning_content")
_WORD = re.compile(r"[^\W_]+")
_LEFT_OUT = "that the chat template leaves out"


class Conversations:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, template: Template | None = None) -> None:
        self._chat, self._config, self._names = Chat(tokenizer, template), config, read_names(config)
        self.csv_column: Wanted = ("prompt", "instruction", "input", *CHAT_NAMES, *self._names.fields)
        source = self._chat.template.source
        today = str(tokenizer.today or datetime.date.today()) if "strftime_now" in source else None
        settings = (config.seq_len, config.fields, config.roles, config.turns)
        self.key: object = [type(self).__name__, tokenizer.chat_templates, tokenizer.named_tokens, today, *settings]

    def __call__(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        if reading.pads_records:
            record = _drop_nulls(record, notes)
        dialogue, offered = read_record(record, self._names, notes)
        offered = offered[-1:] if self._config.turns == "last" else offered
        learnt = [index for index in offered if index and _has_answer(dialogue.messages[index])]
        if not learnt:
            notes[EMPTY] = logging.WARNING
            return []
        if len(learnt) < len(offered):
            notes["have an answer that is empty or has no question, which is only context"] = logging.WARNING
        if learnt[-1] + 1 < len(dialogue.messages):
            notes["have messages after the last answer to learn, which are not used"] = logging.INFO
        dialogue = dialogue._replace(messages=dialogue.messages[: learnt[-1] + 1])

        encoded = self._chat.encode(dialogue, learnt, self._config.seq_len)
        answers = {index: _Words(text) for index, text in encoded.answers.items()}
        if not all(_writes_calls(dialogue.messages[index], written) for index, written in answers.items()):
            notes[f"have tool calls {_LEFT_OUT}, and are skipped"] = logging.WARNING
            return []
        _note_lost_text(dialogue, answers, _Words(encoded.text), notes)
        self._note_idle_keys(dialogue, notes)
        if len(encoded.sequences) > 1:
            notes["are learnt turn by turn, since the chat template rewrites earlier turns"] = logging.INFO
        return self._cut(encoded, len(learnt), notes)

    def _cut(self, encoded: Encoded, turns: int, notes: Notes) -> list[Masked]:
        """Each sequence up to the last token that is learnt within `seq_len`."""
        kept, is_cut = [], len(encoded.answers) < turns
        for ids, mask in encoded.sequences:
            targets = np.flatnonzero(mask[1 : self._config.seq_len + 1])
            end = targets[-1] + 2 if targets.size else 0
            kept += [Masked(ids[:end], mask[:end])] if end else []
            is_cut |= bool(mask[end:].any())
        if is_cut or not kept:
            notes[CUT if kept else EMPTY] = logging.WARNING
        return kept

    def _note_idle_keys(self, dialogue: Dialogue, notes: Notes) -> None:
        """A key is idle if the text is the same without it."""
        messages, variables = dialogue
        keys = dict.fromkeys((message["role"], key) for message in messages for key in message if key not in _SAID)
        if not (keys or variables):
            return
        whole = self._try_to_render(dialogue)
        for name in variables:
            others = {key: value for key, value in variables.items() if key != name}
            is_read = name in self._chat.template.source and name not in ("tools", "documents")  # it may be a default
            if not is_read and self._try_to_render(Dialogue(messages, others)) == whole:
                notes[f"have {name:.40} {_LEFT_OUT}"] = logging.WARNING
        for role, key in keys:
            less = [{k: x for k, x in one.items() if (one["role"], k) != (role, key)} for one in messages]
            if key not in self._chat.template.source or self._try_to_render(Dialogue(less, variables)) == whole:
                is_minor = is_bookkeeping(key) or (role, key) == ("tool", "name")
                level = logging.INFO if is_minor else logging.WARNING
                notes[f"have the key {key!r:.40} in {role} messages, which is not used"] = level

    def _try_to_render(self, dialogue: Dialogue) -> str | None:
        try:
            return self._chat.template.render(*self._chat.template.fit(dialogue), ask=False).text
        except UserError:
            return None


def _has_answer(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _writes_calls(message: Message, written: "_Words") -> bool:
    for call in message.get("tool_calls", ()):
        arguments = parse_json(call["function"]["arguments"])
        parts = [call["function"]["name"], *([*arguments, *arguments.values()] if isinstance(arguments, dict) else [])]
        if not all(written.hold(part) for part in parts if isinstance(part, str)):
            return False
    return True


def _note_lost_text(dialogue: Dialogue, answers: Mapping[int, "_Words"], whole: "_Words", notes: Notes) -> None:
    for index, message in enumerate(dialogue.messages):
        role, content = message["role"], message["content"]
        written = answers.get(index, whole)
        thought, _, said = content.rpartition("</think>") if role == "assistant" else ("", "", content)
        if not written.hold(said):
            notes[f"have {role} text {_LEFT_OUT}"] = logging.WARNING
        reasoning = f"{message.get('reasoning_content', '')} {thought.replace('<think>', ' ')}"
        if index in answers and not written.hold(reasoning):
            notes[f"have reasoning {_LEFT_OUT}"] = logging.WARNING
        if not _writes_calls(message, written):
            notes[f"have tool calls {_LEFT_OUT}"] = logging.WARNING


class _Words:
    """Templates trim and quote what they write, so texts are compared by their words."""

    def __init__(self, text: str) -> None:
        self._text, self._words = text, set(_WORD.findall(text))

    def hold(self, part: str) -> bool:
        missing = set(_WORD.findall(part)) - self._words
        return all(word in self._text or json.dumps(word)[1:-1] in self._text for word in missing)


def _drop_nulls(record: Mapping[str, Any], notes: Notes) -> dict[str, Any]:
    """Arrow gives every object in a column the keys of all, so each tool call has the arguments of all tools."""

    def drop(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [drop(inner, key) for inner in value]
        if not isinstance(value, dict):
            return value
        if key == "arguments" and None in value.values():
            notes["have null arguments, which in a table stand for absent ones"] = logging.INFO
        return {name: drop(inner, name) for name, inner in value.items() if inner is not None}

    return {name: drop(value, name) for name, value in record.items()}
