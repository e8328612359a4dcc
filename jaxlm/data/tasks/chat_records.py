"""A record of a chat file as a dialogue: OpenAI's, ShareGPT's, Alpaca's, or a prompt and a completion.

- OpenAI: `messages`, and perhaps `tools` (or `functions`), `documents` and `chat_template_kwargs`.
- ShareGPT: `conversations` of `from` and `value`, with the roles `human`, `gpt`, `function_call` and `observation`;
  perhaps `system` and `tools`.
- Alpaca: `instruction`, `output`, and perhaps `input` (after a blank line), `system` and `history`.
- `prompt` and `completion`, each a text or a list of messages. Only the completion is learnt.

A list of messages may be given as its JSON, but an answer whose JSON does not open with the assistant is a text. A cell
of a CSV file keeps its leading spaces, unless the header has one after its commas.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import CHAT_NAMES, is_bookkeeping, plain
from jaxlm.data.tasks.examples import Notes
from jaxlm.errors import UserError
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
