"""Finds the parts of a conversation that a chat template leaves out: each gets a mark, which is then looked for."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.messages import Dialogue, Message, parse_json

_MARK = re.compile(r"jaxlm(\d+)(text|reasoning|call|arguments)(\d*)x")
_SAID = ("role", "content", "tool_calls", "reasoning_content")


class Omission(NamedTuple):
    message: int
    part: str
    """text, reasoning or tool calls."""


def find_omissions(chat: Chat, dialogue: Dialogue, learnt: Collection[int] = ()) -> set[Omission]:
    """A turn that is `learnt` counts as it is written when it is the last."""
    marks: list[set[str]] = [set() for _ in dialogue.messages]
    messages = [_mark(message, index, marks[index]) for index, message in enumerate(dialogue.messages)]
    fitted = chat.template.fit(dialogue._replace(messages=messages))
    written = _find_marks(chat.template.render(*fitted, ask=not learnt).text)
    if learnt and not written.issuperset(set().union(*marks)):
        # Mistral's template writes the system text only into a prompt that is still to be answered.
        prompt = fitted._replace(messages=fitted.messages[: max(learnt)])
        in_prompt = _find_marks(chat.template.render(*prompt, ask=True).text)
        written |= in_prompt - set().union(*(marks[index] for index in learnt))
    omissions = set()
    for index, own in enumerate(marks):
        lost = own - written
        if index in learnt and (lost or (chat.template.has_tags and len(own) > 1)):
            lost = own - _find_marks(chat.render_answer(fitted._replace(messages=fitted.messages[: index + 1])))
        parts = (found[2] for found in map(_MARK.fullmatch, lost) if found)
        omissions |= {Omission(index, part if part in ("text", "reasoning") else "tool calls") for part in parts}
    return omissions


def find_idle_variables(chat: Chat, dialogue: Dialogue) -> Iterator[str]:
    """Those that change nothing, such as `tools`. A switch may be at its default, so it is tried both ways."""
    messages, variables = dialogue
    for name, value in variables.items():
        other = variables | {name: not value if isinstance(value, bool) else None}
        cuts = [(messages, False), (messages[:-1], True)]
        if all(_try(chat, Dialogue(x, other), ask) == _try(chat, Dialogue(x, variables), ask) for x, ask in cuts):
            yield name


def find_idle_keys(chat: Chat, dialogue: Dialogue) -> Iterator[tuple[str, str]]:
    """Those of messages and of tool calls that change nothing, each after where it stands."""
    messages, source = dialogue.messages, chat.template.source
    for role, key in dict.fromkeys((one["role"], key) for one in messages for key in one if key not in _SAID):
        less = [{k: x for k, x in one.items() if (one["role"], k) != (role, key)} for one in messages]
        if key not in source or _try(chat, dialogue._replace(messages=less), False) == _try(chat, dialogue, False):
            yield f"{role} messages", key
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    for key in dict.fromkeys(key for call in calls for key in call if key not in ("type", "id", "function")):
        if key not in source:
            yield "tool calls", key


def _try(chat: Chat, dialogue: Dialogue, ask: bool) -> str | None:
    try:
        return chat.template.render(*chat.template.fit(dialogue), ask=ask).text
    except UserError:
        return None


def _find_marks(text: str) -> set[str]:
    return {found[0] for found in _MARK.finditer(text)}


def _mark(message: Message, index: int, marks: set[str]) -> Message:
    """Adds the marks that it makes to `marks`."""

    def make(part: str) -> str:
        marks.add(mark := f"jaxlm{index}{part}x")
        return mark

    def extend(text: str, part: str) -> str:
        return text + make(part) if text.replace("<think>", "").strip() else text

    def mark_call(number: int, call: dict[str, Any]) -> dict[str, Any]:
        function, arguments = call["function"], parse_json(call["function"]["arguments"])
        if isinstance(arguments, dict) and arguments:
            function = function | {"arguments": arguments | {"jaxlm": make(f"arguments{number}")}}
        return call | {"function": function | {"name": function["name"] + make(f"call{number}")}}

    thought, end, said = message["content"].rpartition("</think>")
    marked = message | {"content": extend(thought, "reasoning0") + end + extend(said, "text")}
    if "reasoning_content" in message:
        marked["reasoning_content"] = extend(message["reasoning_content"], "reasoning")
    if "tool_calls" in message:
        marked["tool_calls"] = [mark_call(number, call) for number, call in enumerate(message["tool_calls"])]
    return marked
