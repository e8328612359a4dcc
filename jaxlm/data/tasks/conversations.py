"""A chat as examples, with a note of every part of it that the template leaves out."""

import datetime
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import CHAT_NAMES, is_bookkeeping
from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.end_tokens import EndTokens
from jaxlm.data.readers.files import RULES
from jaxlm.data.tasks.chat_records import read_names, read_record
from jaxlm.data.tasks.examples import CUT, EMPTY, LOSSY, Notes
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat, Masked
from jaxlm.tokenizer.messages import Dialogue, Message
from jaxlm.tokenizer.omissions import find_idle_keys, find_idle_variables, find_omissions
from jaxlm.tokenizer.template import Template

_LEFT_OUT = "that the chat template leaves out"
_OTHER_TEMPLATE = "Give a --data.chat-template that writes that, or take it out of the data"
_SPELT = "spell a special token, and keep it as text"
_TEMPLATED = (
    "begin with a special token, as if a chat template had been applied already. "
    "Give the messages without it, or train on the whole texts with --data.task text"
)


class Conversations:
    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, template: Template | None = None, rules: int = RULES
    ) -> None:
        self._rules, self._end_tokens = rules, EndTokens(tokenizer)
        self._chat, self._config, self._names = Chat(tokenizer, template), config, read_names(config)
        self.csv_column: Wanted = ("prompt", "instruction", "input", *CHAT_NAMES, *self._names.fields)
        source = self._chat.template.source
        today = str(tokenizer.today or datetime.date.today()) if "strftime_now" in source else None
        settings = (config.seq_len, config.fields, config.roles, config.turns)
        self.key: object = [type(self).__name__, tokenizer.chat_templates, tokenizer.named_tokens, today, *settings]

    def __call__(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        record = drop_nulls(record, notes) if reading.pads_records else record
        return self.encode(*read_record(record, self._names, notes), notes)

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        record = drop_nulls(record, {}) if reading.pads_records else record
        dialogue, _ = read_record(record, self._names, {})
        return [(message["role"], message["content"]) for message in dialogue.messages]

    def encode(self, dialogue: Dialogue, offered: list[int], notes: Notes) -> list[Masked]:
        """`offered` are the indices of the answers to learn."""
        if self._rules >= 3:
            dialogue = dialogue._replace(messages=list(map(self._strip_end_token, dialogue.messages)))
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
        if spelling := [message["content"] for message in dialogue.messages if self._spells_special_token(message)]:
            is_templated = any(self._end_tokens.is_templated(text.replace("<think>", "")) for text in spelling)
            notes[_TEMPLATED if is_templated else _SPELT] = LOSSY if is_templated else logging.WARNING

        encoded = self._chat.encode(dialogue, learnt, self._config.seq_len)
        omissions = find_omissions(self._chat, dialogue, set(encoded.turns)) if encoded.turns else set()
        if any(part == "tool calls" and index in encoded.turns for index, part in omissions):
            notes[f"have tool calls {_LEFT_OUT}, and are skipped. {_OTHER_TEMPLATE}"] = LOSSY
            return []
        lost = []  # what the answers may depend on
        for index, part in sorted(omissions):
            if part != "reasoning":
                lost.append(f"{dialogue.messages[index]['role']} text" if part == "text" else part)
            elif index in encoded.turns:
                notes[f"have reasoning {_LEFT_OUT}"] = logging.WARNING
            else:
                notes[f"have reasoning in their context {_LEFT_OUT}"] = logging.INFO
        for name in find_idle_variables(self._chat, dialogue):
            if name in ("tools", "documents"):
                lost.append(name)
            else:
                notes[f"have {name:.40} {_LEFT_OUT}"] = logging.WARNING
        if lost and self._rules >= 3:
            notes |= {f"have {what} {_LEFT_OUT}, and are skipped. {_OTHER_TEMPLATE}": LOSSY for what in lost}
            return []
        notes |= {f"have {what} {_LEFT_OUT}": logging.WARNING for what in lost}
        for place, key in find_idle_keys(self._chat, dialogue):
            is_minor = is_bookkeeping(key) or (place, key) == ("tool messages", "name")
            level = logging.INFO if is_minor else logging.WARNING
            notes[f"have the key {key!r:.40} in {place}, which is not used"] = level
        if len(encoded.sequences) > 1:
            notes["are learnt turn by turn, since the chat template rewrites earlier turns"] = logging.INFO
        return cut(encoded.sequences, self._config.seq_len, notes, is_cut=len(encoded.turns) < len(learnt))

    def _strip_end_token(self, message: Message) -> Message:
        """An answer may end as `text + tokenizer.eos_token` leaves it, and the template ends the turn itself."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        for spelling in map(self._chat.template.tokenizer.spell, self._chat.turn_ends):
            content = content.rstrip().removesuffix(spelling) if content.rstrip().endswith(spelling) else content
        return message | {"content": self._end_tokens.strip(content)}

    def _spells_special_token(self, message: Message) -> bool:
        text = message["content"].replace("<think>", "").replace("</think>", "")
        return self._chat.template.tokenizer.escape_special(text) != text


def cut(sequences: list[Masked], seq_len: int, notes: Notes, is_cut: bool = False) -> list[Masked]:
    """Each sequence up to the last token that is learnt within `seq_len`."""
    kept = []
    for ids, mask in sequences:
        targets = np.flatnonzero(mask[1 : seq_len + 1])
        end = targets[-1] + 2 if targets.size else 0
        kept += [Masked(ids[:end], mask[:end])] if end else []
        is_cut |= bool(mask[end:].any())
    if is_cut or not kept:
        notes[CUT if kept else EMPTY] = logging.WARNING
    return kept


def _has_answer(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def drop_nulls(record: Mapping[str, Any], notes: Notes) -> dict[str, Any]:
    """Arrow gives every object in a column the keys of all, so each tool call has the arguments of all tools."""

    def drop(value: Any, in_arguments: bool) -> Any:
        if isinstance(value, list) and value and all(isinstance(entry, tuple) for entry in value):  # Arrow's map
            value = dict(value)
        if isinstance(value, list):
            return [drop(inner, in_arguments) for inner in value]
        if not isinstance(value, dict):
            return value
        if in_arguments and None in value.values():
            notes["have null arguments, which in a table stand for absent ones"] = logging.INFO
        kept = {name: inner for name, inner in value.items() if inner is not None}
        return {name: drop(inner, in_arguments or name in ("arguments", "parameters")) for name, inner in kept.items()}

    return {name: drop(value, False) for name, value in record.items()}
