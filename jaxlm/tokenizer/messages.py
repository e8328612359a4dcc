"""Converts chat messages, in OpenAI's format, ShareGPT's or a similar one, to the format that chat templates take.

- `role` is `system`, `user`, `assistant`, `tool` or `developer`. A `developer` becomes `system` unless the template
  knows that role.
- `content` is a text, or a list of text and thinking parts. Images and audio are refused.
- The arguments of `tool_calls` are an object or a JSON string. In Parquet, a null argument counts as absent. A record
  is skipped if the template does not write its tool calls.
- `reasoning_content` may also be called `reasoning` or `thinking`.
- An answer with a `weight` of 0 is used as context, but is not trained on.
"""

# The errors here are lower-case clauses, because the caller puts the file and the line number before them.

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxlm.errors import UserError

Message = dict[str, Any]
"""A `role` and a text as its `content`. It may also have `tool_calls`, `reasoning_content` and any other keys."""

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGE_FIELDS = ("role", "content", "weight", "name", "tool_calls", "tool_call_id", "reasoning_content")

_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_FIELD_ALIASES = {
    "from": "role",
    "value": "content",
    "function_call": "tool_calls",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")

# A content can be a list of parts, such as {"type": "text", "text": "Hello"}. These are the types of a part.
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text")
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file)(_url)?")
_IGNORED_PART_KEYS = ("annotations", "cache_control", "signature", "logprobs", "closed", "index")


class Dialogue(NamedTuple):
    """Everything that a chat template is given for one conversation."""

    messages: list[Message]
    variables: dict[str, Any]
    """The template's other inputs, such as `tools`."""

    def up_to(self, index: int) -> "Dialogue":
        """Returns the conversation up to and including the message at `index`."""
        return Dialogue(self.messages[: index + 1], self.variables)


@dataclass(frozen=True)
class Names:
    """The user's own names for keys and roles, each mapped to the standard one: `data.fields` and `data.roles`."""

    fields: Mapping[str, str] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)

    def rename(self, entries: Mapping[Any, Any], known: tuple[str, ...], others: Mapping[str, str]) -> dict[str, Any]:
        """Returns the entries that are not null, with their keys changed to the standard names in `known`.

        When several keys mean the same field, the user's own name wins, then the standard name, and then an alias from
        `others`. The keys that lose keep their names, with " (second)" appended if that name is now taken.
        """
        remaining = {str(key): value for key, value in entries.items() if not _is_null(value)}
        renamed: dict[str, Any] = {}
        standard_names = {name: name for name in known}
        for spellings in (self.fields, standard_names, others):
            for key in list(remaining):
                standard = spellings.get(key.strip().casefold())
                if standard in known and standard not in renamed:
                    renamed[standard] = remaining.pop(key)
        unused = {f"{key} (second)" if key in renamed else key: value for key, value in remaining.items()}
        return renamed | unused


def read_messages(value: object, names: Names | None = None) -> list[Message]:
    """Converts a list of messages to the standard format. The list, or each message in it, may be a JSON string."""
    entries = _parse_objects(parse_json(value))
    if entries is None:
        raise UserError(f"expected a list of messages, each with a role and a content, not {value!r:.60}")
    return [_read_message(entry, names or Names()) for entry in entries]


def list_roles(value: object, names: Names) -> list[str]:
    """Returns the roles in a list of messages, or an empty list if the value is something else.

    A list of objects with no known role, such as `[{"role": "manager"}]`, is not a list of messages.
    """
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        return []
    roles = [_read_role(names.rename(entry, MESSAGE_FIELDS, _FIELD_ALIASES), names) for entry in value]
    has_known_role = any(role in (*ROLES, "function_call") for role in roles)
    return roles if has_known_role else []


def read_tools(value: object) -> list[dict[str, Any]]:
    """Returns tools' schemas from a list or a single object, either of which may be a JSON string."""
    tools = _parse_one_or_more_objects(value)
    if tools is None:
        raise UserError(f"expected the tools as a list of JSON schemas, not {value!r:.60}")
    return tools


def parse_json(value: Any) -> Any:
    """Parses a string that holds a JSON list or object, as a table's cell may. Any other value is returned as is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _read_message(entry: Mapping[str, Any], names: Names) -> Message:
    given = dict(entry)
    if given.get("tool_calls") == []:  # an empty list must not hide a `function_call` beside it
        del given["tool_calls"]
    message = names.rename(given, MESSAGE_FIELDS, _FIELD_ALIASES)
    if "role" not in message:
        raise UserError(f"a message has {_format_keys(entry)}, and no role. Name its key with --data.fields KEY=role")

    role = _read_role(message, names)
    if role == "function_call":  # ShareGPT stores a tool call as a message of its own
        role = "assistant"
        message["tool_calls"] = message.pop("content", None)
    if role not in ROLES:
        raise UserError(
            f"the role {message['role']!r:.40} is not one of {', '.join(ROLES)}. "
            "Map it to one of them with --data.roles, as in bot=assistant"
        )
    calls = _read_tool_calls(message.pop("tool_calls", []))

    if not message.get("content") and message.get("refusal"):
        message["content"] = message.pop("refusal")
    # An answer may be empty. But if it has an unknown key and no tool call, its text is probably under that key.
    has_unknown_keys = any(key not in MESSAGE_FIELDS for key in message)
    may_be_empty = role == "assistant" and (calls or not has_unknown_keys)
    if "content" not in message and not may_be_empty:
        raise UserError(
            f"a message of the {role} has no content. Its keys: {_format_keys(entry)}. "
            "If the content is under another key, name it with --data.fields KEY=content"
        )
    text, reasoning_parts = _read_content(message.get("content", ""), role)
    reasoning_field, _ = _read_content(message.pop("reasoning_content", ""), role)

    message["role"] = role
    message["content"] = text
    if calls:
        message["tool_calls"] = calls
    if reasoning_field or reasoning_parts:
        message["reasoning_content"] = reasoning_field + reasoning_parts
    return message


def _read_role(message: Message, names: Names) -> str:
    role = str(message.get("role")).strip().casefold()
    return names.roles.get(role) or _ROLE_ALIASES.get(role, role)


def _read_content(content: object, role: str) -> tuple[str, str]:
    """Returns the text and the reasoning of a content, which may be a text, a number, parts, or a tool's result."""
    parts = content if isinstance(content, list) else [content]
    is_number = type(content) in (int, float)
    is_tool_data = role == "tool" and not isinstance(content, str) and not any(_is_part(part) for part in parts)
    is_json_answer = role == "assistant" and isinstance(content, dict) and not _is_part(content)
    if is_number or is_tool_data or is_json_answer:
        return json.dumps(content, ensure_ascii=False, default=str), ""

    text = ""
    reasoning = ""
    for entry in parts:
        part_type, part_text = _read_part(entry)
        if not isinstance(part_text, str):
            raise UserError(f"expected text as a message's content, not {content!r:.60}")
        if part_type in _REASONING_TYPES:
            reasoning += part_text
        else:
            text += part_text
    return text, reasoning


def _is_part(entry: object) -> bool:
    if not isinstance(entry, dict):
        return False
    part_type = str(entry.get("type"))
    return part_type in (*_TEXT_TYPES, *_REASONING_TYPES) or bool(_MEDIA_TYPE.fullmatch(part_type))


def _read_part(entry: object) -> tuple[str, object]:
    """Returns the type and the text of one part of a content. The text is under the type's name, or under `text`."""
    if not isinstance(entry, dict):
        return "text", entry
    part = {key: value for key, value in entry.items() if value is not None}
    part_type = str(part.get("type") or "text")
    if part_type not in (*_TEXT_TYPES, *_REASONING_TYPES):
        raise UserError(f"a message's content has a part of the type {part_type!r:.40}, and only text is read")
    unknown_keys = sorted(part.keys() - {"type", "text", part_type, *_IGNORED_PART_KEYS})
    if unknown_keys:
        raise UserError(f"a part of a message's content has {_format_keys(unknown_keys)}, and only its text is read")
    return part_type, part.get(part_type, part.get("text"))


def _read_tool_calls(value: object) -> list[dict[str, Any]]:
    """Converts tool calls to OpenAI's format: `{"type": "function", "function": {"name": ..., "arguments": ...}}`.

    The arguments stay an object or a JSON string, as they were given. `Template` converts them to what it takes.
    """

    def malformed() -> UserError:
        return UserError(f"expected tool calls, each with a name and its arguments, not {value!r:.60}")

    entries = _parse_one_or_more_objects(value)
    if entries is None:
        raise malformed()
    calls = []
    for entry in entries:
        # The name and the arguments may be under `function`, or in the entry itself.
        function = parse_json(entry.pop("function", None))
        if isinstance(function, Mapping):
            entry.update(function)
        call = {key: item for key, item in entry.items() if item}
        name = call.pop("name", None)
        if not isinstance(name, str):
            raise malformed()
        arguments_key = next((key for key in _ARGUMENT_KEYS if key in call), "arguments")
        arguments = call.pop(arguments_key, {})
        calls.append(call | {"type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def _parse_one_or_more_objects(value: object) -> list[dict[str, Any]] | None:
    """Works like `_parse_objects`, and also accepts a single object, a JSON string, or an empty cell."""
    if value == "":
        return []
    parsed = parse_json(value)
    return _parse_objects(parsed if isinstance(parsed, list | tuple) else [parsed])


def _parse_objects(entries: object) -> list[dict[str, Any]] | None:
    """Returns copies of the objects in a list, each of which may be a JSON string, or None for anything else."""
    if not isinstance(entries, list | tuple):
        return None
    parsed = [parse_json(entry) for entry in entries]
    if not all(isinstance(entry, Mapping) for entry in parsed):
        return None
    return [dict(entry) for entry in parsed]


def _is_null(value: object) -> bool:
    """Tells whether a value is None, or the NaN that pandas uses for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _format_keys(keys: Iterable[object]) -> str:
    return ", ".join(f"{key!s:.40}" for key in list(keys)[:20]) or "no keys"
