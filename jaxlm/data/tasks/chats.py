"""A record of a chat file as a dialogue: OpenAI's, ShareGPT's, Alpaca's, or a prompt and a completion.

- OpenAI: `messages`, and perhaps `tools` (or `functions`), `documents` and `chat_template_kwargs`.
- ShareGPT: `conversations` of `from` and `value`, with the roles `human`, `gpt`, `function_call` and `observation`;
  perhaps `system` and `tools`.
- Alpaca: `instruction`, `output`, and perhaps `input` (after a blank line), `system` and `history`.
- `prompt` and `completion`, each a text or a list of messages. Only the completion is learnt.

A list of messages may be given as its JSON, but an answer whose JSON does not open with the assistant is a text. A cell
of a CSV file keeps its leading spaces, unless the header has one after its commas.

A chat as examples, with a note of every part of it that the template leaves out.
"""

import datetime
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import CHAT_NAMES, is_bookkeeping, plain
from jaxlm.data.readers.csv_files import Wanted
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import RULES
from jaxlm.data.readers.text import EndTokens
from jaxlm.data.tasks.examples import CUT, EMPTY, LOSSY, Notes
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat, Masked, find_idle_keys, find_idle_variables, find_omissions
from jaxlm.tokenizer.messages import (
    MESSAGE_FIELDS,
    ROLES,
    Dialogue,
    Message,
    Names,
    list_roles,
    parse_json,
    read_messages,
    read_tools,
)
from jaxlm.tokenizer.template import Template

FIELDS = (
    "messages", "prompt", "input", "completion", "system", "history", "tools", "functions", "documents",
    "chat_template_kwargs",
)  # fmt: skip
SIDES = ("chosen", "rejected")
OTHER_FIELDS = {
    **dict.fromkeys(CHAT_NAMES, "messages"),
    **dict.fromkeys(("output", "response"), "completion"),
    "instruction": "prompt",
    "context": "input",
    "system_prompt": "system",
}

_RENDERERS_OWN = (
    "messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message",
    "return_assistant_tokens_mask",
)  # fmt: skip


def read_names(config: DataConfig) -> Names:
    fields = _read_pairs(config.fields, (*FIELDS, *SIDES, *MESSAGE_FIELDS), "--data.fields", "question=prompt")
    return Names(fields, _read_pairs(config.roles, (*ROLES, "function_call"), "--data.roles", "bot=assistant"))


def read_record(record: Mapping[str, Any], names: Names, notes: Notes) -> tuple[Dialogue, list[int]]:
    """The dialogue, and which of its messages the record offers for learning."""
    fields = names.rename(record, FIELDS, OTHER_FIELDS)
    if "messages" in fields:
        messages = read_messages(fields.pop("messages"), names)
        if any(fields.get("prompt") == message["content"] for message in messages[:2]):  # it only repeats that
            del fields["prompt"]
    else:
        messages = _read_exchange(record, fields, names)
    if fields.get("system") and not (messages and messages[0]["role"] in ("system", "developer")):
        messages = read_messages([{"role": "system", "content": fields.pop("system")}]) + messages
    variables = _read_variables(fields)
    for key in (key for key, value in fields.items() if value not in ("", [], {})):
        notes[f"have the key {key!r:.40}, which is not used"] = logging.INFO if is_bookkeeping(key) else logging.WARNING

    offered = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", None)
        if weight not in (None, 0, 1):
            raise UserError(f"a message has the weight {weight!r:.20}. It is 1 to be learnt, or 0 to be only context")
        if message["role"] == "assistant" and weight != 0:
            offered.append(index)
        elif weight:
            notes[f"have a weight of 1 on a {message['role']} message, which is only context"] = logging.WARNING
    return Dialogue(messages, variables), offered


def _read_exchange(record: Mapping[str, Any], fields: dict[str, Any], names: Names) -> list[Message]:
    """Takes its parts out of `fields`."""
    if {"role", "content"} <= record.keys():
        raise UserError('it is a single message. Put each conversation in a record, as {"messages": [...]}')
    keys = names.rename(dict.fromkeys(record, ""), FIELDS, OTHER_FIELDS)
    if "completion" not in keys and keys.keys() >= set(SIDES):
        raise UserError("it is a preference pair. Use --data.task preference, or --data.fields chosen=completion")
    if "completion" not in keys or not keys.keys() & {"prompt", "input"}:
        raise UserError(
            f"it has {', '.join(map(str, record)):.200}, and neither messages nor a prompt and a completion. "
            "Say which is which with --data.fields, as in question=prompt answer=completion"
        )
    pairs = parse_json(fields.pop("history", None)) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"expected the history as pairs of a question and its answer, not {pairs!r:.60}")
    history = [
        message
        for asked, said in pairs
        for message in as_turn(asked, "user", names) + as_turn(said, "assistant", names)
    ]
    prompt = fields.pop("prompt", "")
    if isinstance(prompt, str) and "input" in fields:
        given = fields.pop("input")
        texts = [
            x if isinstance(x, str) else json.dumps(x, ensure_ascii=False, default=str)
            for x in (given if isinstance(given, list) else [given])
        ]
        prompt = "\n\n".join(text for text in [prompt, *texts] if text.strip()) if prompt else given
    if prompt in ("", []):
        raise UserError("its prompt has no content")
    context = [message | {"weight": 0} for message in as_turn(prompt, "user", names)]
    return history + context + as_turn(fields.pop("completion", ""), "assistant", names)


def as_turn(value: object, role: str, names: Names) -> list[Message]:
    """A text is that role's turn, and a list is of messages. So is a list's JSON, unless it could be no answer."""
    parsed = parse_json(value)
    roles = list_roles(parsed, names)
    is_listing = roles and (role != "assistant" or roles[0] in ("assistant", "function_call"))
    if is_listing or isinstance(value, list | dict):
        return read_messages(parsed if isinstance(parsed, list) else [parsed], names)
    return read_messages([{"role": role, "content": value}])


def _read_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of `fields`."""
    variables = parse_json(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict):
        raise UserError(f"expected chat_template_kwargs as an object, not {variables!r:.60}")
    if taken := [name for name in variables if name in _RENDERERS_OWN]:
        raise UserError(f"its chat_template_kwargs set {taken[0]}, which is not for a record to choose")
    tools = read_tools(fields.pop("tools", []))
    tools += [{"type": "function", "function": function} for function in read_tools(fields.pop("functions", []))]
    given = {"tools": tools, "documents": parse_json(fields.pop("documents", None))}
    if twice := [name for name, value in given.items() if value and variables.get(name, value) != value]:
        raise UserError(f"it has {twice[0]}, and others in its chat_template_kwargs. Keep one of the two")
    return variables | {name: value for name, value in given.items() if value}


def _read_pairs(entries: Sequence[str], known: Sequence[str], flag: str, example: str) -> dict[str, str]:
    pairs = {plain(theirs): plain(ours) for theirs, _, ours in (entry.rpartition("=") for entry in entries)}
    if wrong := [f"{theirs}={ours}" for theirs, ours in pairs.items() if not theirs or ours not in known]:
        raise UserError(
            f"{flag} has {wrong[0].lstrip('=')}. Write the file's word first, as in {example}, and then one of "
            f"{', '.join(known)}."
        )
    return pairs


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
