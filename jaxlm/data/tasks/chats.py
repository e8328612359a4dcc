"""The task `chat` reads each record as a conversation. A record may have any of these forms:

- OpenAI: `messages`, and optionally `tools` (or `functions`), `documents` and `chat_template_kwargs`.
- ShareGPT: `conversations`, whose messages have `from` and `value`, with the roles `human`, `gpt`, `function_call` and
  `observation`. `system` and `tools` are optional.
- Alpaca: `instruction` and `output`, and optionally `system`, `history` and `input`. The input follows the instruction
  after a blank line.
- `prompt` and `completion`, each a text or a list of messages. Only the completion is supervised.

If an answer is a JSON object that is not a chat message, the model is trained to write it as JSON text.

A list of messages may be given as a string of JSON. An answer is read that way only if its first message is the
assistant's, and is otherwise plain text. A cell of a CSV file keeps its leading spaces, unless the header has a space
after its commas.

Every part of a record that is not used, or that the chat template leaves out, is reported.
"""

import datetime
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import CHAT_NAMES, is_metadata, normalize_name
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.text import EndTokens
from jaxlm.data.tasks.examples import EMPTY, UNUSABLE, Notes, truncate
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat, Masked, Omission, find_ignored_keys, find_ignored_variables, find_omissions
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
PAIR_FIELDS = ("chosen", "rejected")
FIELD_ALIASES = {
    **dict.fromkeys(CHAT_NAMES, "messages"),
    "output": "completion",
    "response": "completion",
    "instruction": "prompt",
    "context": "input",
    "system_prompt": "system",
}

_RESERVED_VARIABLES = (
    "messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message",
    "return_assistant_tokens_mask",
)  # fmt: skip

_LEFT_OUT = "that the chat template leaves out"
_TEMPLATE_REMEDY = "Give a --data.chat-template that includes them, or remove them from the data"
_SPELLS_SPECIAL_TOKEN = "spell out a special token, which is kept as text"
_ALREADY_TEMPLATED = (
    "begin with a special token, as if a chat template had been applied already. "
    "Give the messages without it, or train on the whole texts with --data.task text"
)


class ChatConverter:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._chat = Chat(tokenizer)
        self._end_tokens = EndTokens(tokenizer)
        self._names = read_names(config)

        date = None
        if "strftime_now" in self._chat.template.source:
            date = str(tokenizer.today or datetime.date.today())
        settings = [config.seq_len, config.fields, config.roles, config.turns]
        self.cache_key: object = ["chat", tokenizer.chat_templates, tokenizer.named_tokens, date, *settings]

    def records(self, reading: Reading) -> Iterator[tuple[int, Any]]:
        return reading.records(("prompt", "instruction", "input", *CHAT_NAMES, *self._names.fields))

    def convert(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        if reading.is_arrow:
            record = drop_nulls(record, notes)
        dialogue, answers = read_record(record, self._names, notes)
        return self.encode(dialogue, answers, reading, notes)

    def identify(self, record: Mapping[str, Any], reading: Reading) -> object:
        if reading.is_arrow:
            record = drop_nulls(record, {})
        dialogue, _ = read_record(record, self._names, {})
        return [(message["role"], message["content"]) for message in dialogue.messages]

    def encode(self, dialogue: Dialogue, answers: list[int], reading: Reading, notes: Notes) -> list[Masked]:
        """Applies the template and tokenizes. `answers` has the indices of the messages that may be supervised."""
        messages = [self._strip_end_token(message) for message in dialogue.messages]
        supervised = self._choose_supervised(messages, answers, notes)
        if not supervised:
            return []
        dialogue = dialogue._replace(messages=messages[: supervised[-1] + 1])
        self._note_special_tokens(dialogue.messages, notes)

        encoded = self._chat.encode(dialogue, supervised, self._config.seq_len)
        omissions = find_omissions(self._chat, dialogue, set(encoded.turns)) if encoded.turns else set()
        if any((index, "tool calls") in omissions for index in encoded.turns):
            notes[f"have tool calls {_LEFT_OUT}, and are skipped. {_TEMPLATE_REMEDY}"] = UNUSABLE
            return []
        lost_context = self._find_lost_context(dialogue, omissions, encoded.turns, notes)
        if lost_context and reading.file.policy.is_strict:
            for lost in lost_context:
                notes[f"have {lost} {_LEFT_OUT}, and are skipped. {_TEMPLATE_REMEDY}"] = UNUSABLE
            return []
        for lost in lost_context:
            notes[f"have {lost} {_LEFT_OUT}"] = logging.WARNING

        for place, key in find_ignored_keys(self._chat, dialogue):
            is_minor = is_metadata(key) or (place, key) == ("tool messages", "name")
            level = logging.INFO if is_minor else logging.WARNING
            notes[f"have the key {key!r:.40} in {place}, which is not used"] = level
        if len(encoded.sequences) > 1:
            notes["are trained on turn by turn, since the chat template rewrites earlier turns"] = logging.INFO
        return truncate(encoded.sequences, self._config.seq_len, notes, is_cut=len(encoded.turns) < len(supervised))

    def _choose_supervised(self, messages: list[Message], answers: list[int], notes: Notes) -> list[int]:
        if self._config.turns == "last":
            answers = answers[-1:]
        supervised = [index for index in answers if index > 0 and _has_content(messages[index])]
        if not supervised:
            notes[EMPTY] = logging.WARNING
            return []
        if len(supervised) < len(answers):
            notes["have an answer that is empty or has no question, which is only context"] = logging.WARNING
        if supervised[-1] < len(messages) - 1:
            notes["have messages after the last supervised answer, which are not used"] = logging.INFO
        return supervised

    def _find_lost_context(
        self, dialogue: Dialogue, omissions: set[Omission], supervised: Sequence[int], notes: Notes
    ) -> list[str]:
        """Returns what the template leaves out although the answers may depend on it. Lesser losses go to `notes`."""
        lost = []
        for index, part in sorted(omissions):
            if part == "text":
                lost.append(f"{dialogue.messages[index]['role']} text")
            elif part != "reasoning":
                lost.append(part)
            elif index in supervised:
                notes[f"have reasoning {_LEFT_OUT}"] = logging.WARNING
            else:
                notes[f"have reasoning in their context {_LEFT_OUT}"] = logging.INFO
        for name in find_ignored_variables(self._chat, dialogue):
            if name in ("tools", "documents"):
                lost.append(name)
            else:
                notes[f"have {name:.40} {_LEFT_OUT}"] = logging.WARNING
        return lost

    def _strip_end_token(self, message: Message) -> Message:
        """Removes an end token that a script appended to an answer, since the template ends the turn itself."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        for token in self._chat.turn_ends:
            spelling = self._chat.template.tokenizer.spell(token)
            if content.rstrip().endswith(spelling):
                content = content.rstrip().removesuffix(spelling)
        return message | {"content": self._end_tokens.strip(content)}

    def _note_special_tokens(self, messages: list[Message], notes: Notes) -> None:
        """`<think>` and `</think>` are expected in a message, and do not count."""
        suspects = []
        for message in messages:
            text = message["content"].replace("<think>", "")
            without_tags = text.replace("</think>", "")
            if self._chat.template.tokenizer.escape_special(without_tags) != without_tags:
                suspects.append(text)
        if any(self._end_tokens.is_templated(text) for text in suspects):
            notes[_ALREADY_TEMPLATED] = UNUSABLE
        elif suspects:
            notes[_SPELLS_SPECIAL_TOKEN] = logging.WARNING


def _has_content(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


# From a record to a dialogue


def read_names(config: DataConfig) -> Names:
    """Parses `data.fields` and `data.roles`."""
    known_fields = (*FIELDS, *PAIR_FIELDS, *MESSAGE_FIELDS)
    fields = _parse_mapping(config.fields, known_fields, "--data.fields", example="question=prompt")
    roles = _parse_mapping(config.roles, (*ROLES, "function_call"), "--data.roles", example="bot=assistant")
    return Names(fields, roles)


def names_of_messages(names: Names) -> Names:
    """Returns the names for a record whose own keys have been renamed already. Only those of its messages are left."""
    return Names({theirs: ours for theirs, ours in names.fields.items() if ours not in FIELDS}, names.roles)


def read_record(record: Mapping[str, Any], names: Names, notes: Notes) -> tuple[Dialogue, list[int]]:
    """Returns the record's dialogue, and the indices of the answers that it does not exclude with a weight of 0."""
    fields = names.rename(record, FIELDS, FIELD_ALIASES)  # each field is removed from this as it is used
    if "messages" in fields:
        messages = read_messages(fields.pop("messages"), names)
        if any(fields.get("prompt") == message["content"] for message in messages[:2]):  # it only repeats a message
            del fields["prompt"]
    else:
        _require_prompt_and_completion(record, names)
        messages = _pop_history(fields, names) + _pop_prompt(fields, names)
        messages += as_messages(fields.pop("completion", ""), "assistant", names)

    has_system_message = bool(messages) and messages[0]["role"] in ("system", "developer")
    if fields.get("system") and not has_system_message:
        messages = read_messages([{"role": "system", "content": fields.pop("system")}]) + messages
    variables = _pop_template_variables(fields)
    note_unused_fields(fields, notes)

    answers = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", None)
        if weight not in (None, 0, 1):
            raise UserError(f"a message has the weight {weight!r:.20}. Use 1 to supervise it, or 0 to make it context")
        if message["role"] == "assistant" and weight != 0:
            answers.append(index)
        elif weight:
            notes[f"have a weight of 1 on a {message['role']} message, which is only context"] = logging.WARNING
    return Dialogue(messages, variables), answers


def as_messages(value: object, role: str, names: Names) -> list[Message]:
    """Reads a field that holds either messages or the text of one message with this role."""
    parsed = parse_json(value)
    roles = list_roles(parsed, names)
    holds_messages = bool(roles)
    if roles and role == "assistant":  # an answer may well be the JSON of some conversation
        holds_messages = roles[0] in ("assistant", "function_call")
    if role == "assistant" and isinstance(value, dict) and not _is_message(value, names):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if holds_messages or isinstance(value, list | dict):
        return read_messages(parsed if isinstance(parsed, list) else [parsed], names)
    return read_messages([{"role": role, "content": value}])


def _is_message(value: Mapping[str, Any], names: Names) -> bool:
    """An object such as `{"name": "Ann", "role": "manager"}` is not one, since it has no known role and no content."""
    fields = names.rename(value, MESSAGE_FIELDS, {"from": "role", "value": "content"})
    return bool(list_roles([value], names)) or fields.keys() >= {"role", "content"}


def note_unused_fields(fields: Mapping[str, Any], notes: Notes) -> None:
    for key, value in fields.items():
        if value not in ("", [], {}):
            level = logging.INFO if is_metadata(key) else logging.WARNING
            notes[f"have the key {key!r:.40}, which is not used"] = level


def drop_nulls(record: Mapping[str, Any], notes: Notes) -> dict[str, Any]:
    """Removes the nulls that Arrow adds. It gives each object in a column the keys of all, even a call's arguments."""

    def drop(value: Any, in_arguments: bool) -> Any:
        is_arrow_map = isinstance(value, list) and value and all(isinstance(entry, tuple) for entry in value)
        if is_arrow_map:
            value = dict(value)
        if isinstance(value, list):
            return [drop(item, in_arguments) for item in value]
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, item in value.items():
            if item is not None:
                kept[key] = drop(item, in_arguments or key in ("arguments", "parameters"))
            elif in_arguments:
                notes["have null arguments, which in a table stand for absent ones"] = logging.INFO
        return kept

    return {key: drop(value, in_arguments=False) for key, value in record.items()}


def _require_prompt_and_completion(record: Mapping[str, Any], names: Names) -> None:
    if {"role", "content"} <= record.keys():
        raise UserError('it is a single message. Put each conversation in a record, as {"messages": [...]}')
    keys = names.rename(dict.fromkeys(record, ""), FIELDS, FIELD_ALIASES).keys()  # also those whose value is null
    if "completion" not in keys and keys >= set(PAIR_FIELDS):
        raise UserError("it is a preference pair. Use --data.task preference, or --data.fields chosen=completion")
    if "completion" not in keys or not keys & {"prompt", "input"}:
        raise UserError(
            f"it has {', '.join(map(str, record)):.200}, and neither messages nor a prompt and a completion. "
            "Say which is which with --data.fields, as in question=prompt answer=completion"
        )


def _pop_history(fields: dict[str, Any], names: Names) -> list[Message]:
    pairs = parse_json(fields.pop("history", None)) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"expected the history as pairs of a question and its answer, not {pairs!r:.60}")
    messages = []
    for question, answer in pairs:
        messages += as_messages(question, "user", names)
        messages += as_messages(answer, "assistant", names)
    return messages


def _pop_prompt(fields: dict[str, Any], names: Names) -> list[Message]:
    """Returns the messages of `prompt` and `input`. They get a weight of 0, since only the completion is supervised."""
    prompt = fields.pop("prompt", "")
    if isinstance(prompt, str) and "input" in fields:
        given_input = fields.pop("input")
        prompt = _append_input(prompt, given_input) if prompt else given_input
    if prompt in ("", []):
        raise UserError("its prompt has no content")
    return [message | {"weight": 0} for message in as_messages(prompt, "user", names)]


def _append_input(instruction: str, value: object) -> str:
    """The input may be a text, an object such as a table, or a list of those."""
    texts = [instruction]
    items = value if isinstance(value, list) else [value]
    for item in items:
        texts.append(item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str))
    return "\n\n".join(text for text in texts if text.strip())


def _pop_template_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns what the template gets besides the messages: tools, documents and `chat_template_kwargs`."""
    variables = parse_json(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict):
        raise UserError(f"expected chat_template_kwargs as an object, not {variables!r:.60}")
    for name in variables:
        if name in _RESERVED_VARIABLES:
            raise UserError(f"its chat_template_kwargs set {name}, which jaxlm sets itself. Remove it")

    tools = read_tools(fields.pop("tools", []))
    tools += [{"type": "function", "function": function} for function in read_tools(fields.pop("functions", []))]
    documents = parse_json(fields.pop("documents", None))
    variables = dict(variables)
    for name, value in [("tools", tools), ("documents", documents)]:
        if not value:
            continue
        if variables.get(name, value) != value:
            raise UserError(f"it has {name}, and different ones in its chat_template_kwargs. Keep one of the two")
        variables[name] = value
    return variables


def _parse_mapping(entries: Sequence[str], known: Sequence[str], flag: str, example: str) -> dict[str, str]:
    """Parses entries such as `question=prompt`, which map the file's word to one of `known`."""
    mapping = {}
    for entry in entries:
        file_word, _, standard_word = map(normalize_name, entry.rpartition("="))
        if not file_word or standard_word not in known:
            raise UserError(
                f"{flag} has {entry}. Write the file's word first, as in {example}, and then one of {', '.join(known)}."
            )
        mapping[file_word] = standard_word
    return mapping
