"""Messages as people store them, from OpenAI's form to ShareGPT's, in the one form that chat templates take.

- `role` is `system`, `user`, `assistant`, `tool`, or `developer`, which is `system` unless the template knows it.
- `content` is a text, or a list of text and thinking parts. Images and sound are refused.
- The arguments of `tool_calls` are an object or a string of JSON. In Parquet, a null argument counts as absent. A
  record whose calls the template does not write is skipped.
- `reasoning_content` may also be called `reasoning` or `thinking`.
- A `weight` of 0 makes an answer context alone.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxlm.errors import UserError

Message = dict[str, Any]
"""A `role` and a `content` that is text. It may have `tool_calls`, `reasoning_content` and keys of its own."""

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGE_FIELDS = ("role", "content", "weight", "name", "tool_calls", "tool_call_id", "reasoning_content")

_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
_OTHER_FIELDS = {
    "from": "role",
    "value": "content",
    "function_call": "tool_calls",
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
}
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "content"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text"), "reasoning_content"),
}

_MEDIA = re.compile(r"(input_)?(image|audio|video|file)(_url)?")
_OF_NO_MEANING = ("type", "text", "annotations", "cache_control", "signature", "logprobs", "closed", "index")


class Dialogue(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""


@dataclass(frozen=True)
class Names:
    """The user's own words for keys and roles, each with the usual one."""

    fields: Mapping[str, str] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)

    def rename(self, entries: Mapping[Any, Any], known: tuple[str, ...], others: Mapping[str, str]) -> dict[str, Any]:
        """The entries that have a value. One whose usual name is taken keeps its own."""
        given = {str(key): value for key, value in entries.items() if value is not None and not _is_nan(value)}
        renamed: dict[str, Any] = {}
        for spellings in (self.fields, {name: name for name in known}, others):
            for key in list(given):
                usual = spellings.get(key.strip().casefold())
                if usual in known and usual not in renamed:
                    renamed[usual] = given.pop(key)
        return renamed | {f"{key} (second)" if key in renamed else key: value for key, value in given.items()}


def read_messages(value: object, names: Names | None = None) -> list[Message]:
    listed = parse_json(value)
    entries = [parse_json(entry) for entry in listed] if isinstance(listed, list | tuple) else None
    if entries is None or not all(isinstance(entry, Mapping) for entry in entries):
        raise UserError(f"expected a list of messages, each with a role and a content, not {value!r:.60}")
    return [_read_message(entry, names or Names()) for entry in entries]


def list_roles(value: object, names: Names) -> list[str]:
    """Those of a list of messages. Anything else has none, such as records with a `role` of another meaning."""
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        return []
    roles = [_read_role(names.rename(entry, MESSAGE_FIELDS, _OTHER_FIELDS), names) for entry in value]
    return roles if any(role in (*ROLES, "function_call") for role in roles) else []


def read_tools(value: object) -> list[dict[str, Any]]:
    tools = _list_objects(value)
    if tools is None:
        raise UserError(f"expected the tools as a list of JSON schemas, not {value!r:.60}")
    return tools


def parse_json(value: Any) -> Any:
    """Tables hold lists and objects as their JSON. Anything else comes back as it is."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        return value


def _is_nan(value: object) -> bool:
    """pandas' null."""
    return isinstance(value, float) and math.isnan(value)


def _read_message(entry: Mapping[str, Any], names: Names) -> Message:
    given = {key: value for key, value in entry.items() if (key, value) != ("tool_calls", [])}
    message = names.rename(given, MESSAGE_FIELDS, _OTHER_FIELDS)
    if "role" not in message:
        raise UserError(f"a message has {_list_keys(entry)}, and no role. Name its key with --data.fields KEY=role")
    role = _read_role(message, names)
    if role == "function_call":  # ShareGPT has a call as a turn of its own
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    if role not in ROLES:
        raise UserError(
            f"the role {message['role']!r:.40} is not one of {', '.join(ROLES)}. "
            "Say which it is with --data.roles, as in bot=assistant"
        )
    calls = _read_calls(message.pop("tool_calls", []))
    if not message.get("content") and message.get("refusal"):
        message["content"] = message.pop("refusal")
    is_silent = role == "assistant" and (calls or message.keys() <= set(MESSAGE_FIELDS))
    if "content" not in message and not is_silent:
        raise UserError(
            f"a message of the {role} has no content. Its keys: {_list_keys(entry)}. "
            "If the content is under another, name that with --data.fields KEY=content"
        )
    texts = _read_content(message.get("content", ""), role)
    reasoning = _read_content(message.pop("reasoning_content", ""), role)["content"] + texts["reasoning_content"]
    message |= {"role": role, "content": texts["content"]}
    return message | {key: value for key, value in (("tool_calls", calls), ("reasoning_content", reasoning)) if value}


def _read_role(message: Message, names: Names) -> str:
    speaker = str(message.get("role")).strip().casefold()
    return names.roles.get(speaker) or _OTHER_ROLES.get(speaker, speaker)


def _read_content(content: object, role: str) -> dict[str, str]:
    """Its words, and its reasoning."""
    texts = {"content": "", "reasoning_content": ""}
    parts = content if isinstance(content, list) else [content]
    kinds = [str(part.get("type")) for part in parts if isinstance(part, dict)]
    has_parts = any(kind in _PARTS or _MEDIA.fullmatch(kind) for kind in kinds)
    if type(content) in (int, float) or (role == "tool" and not has_parts and not isinstance(content, str)):
        return texts | {"content": json.dumps(content, ensure_ascii=False, default=str)}
    for entry in parts:
        part = {key: x for key, x in entry.items() if x is not None} if isinstance(entry, dict) else {"text": entry}
        kind = str(part.get("type") or "text")
        if kind not in _PARTS:
            raise UserError(f"a message's content has a part of the type {kind!r:.40}, and only text is read")
        if others := part.keys() - {kind, *_OF_NO_MEANING}:
            raise UserError(
                f"a part of a message's content has {_list_keys(sorted(others))}, and only its text is read"
            )
        text = part.get(kind, part.get("text"))
        if not isinstance(text, str):
            raise UserError(f"expected text as a message's content, not {content!r:.60}")
        texts[_PARTS[kind]] += text
    return texts


def _read_calls(value: object) -> list[dict[str, Any]]:
    """In OpenAI's form. The arguments stay an object or a string, since templates differ in which they take."""
    found, calls = _list_objects(value), []
    for call in found or ():
        function = parse_json(call.pop("function", None) or {})
        given = {key: x for key, x in {**call, **(function if isinstance(function, Mapping) else {})}.items() if x}
        if isinstance(given.get("name"), str):
            key = next((key for key in ("arguments", "parameters", "args", "input") if key in given), "")
            function = {"name": given.pop("name"), "arguments": given.pop(key, {})}
            calls.append(given | {"type": "function", "function": function})
    if found is None or len(calls) < len(found):
        raise UserError(f"expected tool calls, each with a name and its arguments, not {value!r:.60}")
    return calls


def _list_objects(value: object) -> list[dict[str, Any]] | None:
    """From a list of objects or a single one, either perhaps as JSON. None if it is something else."""
    parsed = [] if value == "" else parse_json(value)
    entries = [parse_json(entry) for entry in parsed] if isinstance(parsed, list | tuple) else [parsed]
    return [dict(entry) for entry in entries] if all(isinstance(entry, Mapping) for entry in entries) else None


def _list_keys(keys: Any) -> str:
    return ", ".join(f"{key!s:.40}" for key in list(keys)[:20]) or "no keys"
