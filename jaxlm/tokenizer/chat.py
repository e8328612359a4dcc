"""Conversations as ids, with a mask on the assistant's turns.

A turn is learnt after the prompt that it gets in use. Most templates only add to their text, so all turns lie in one
sequence. Where a template rewrites what came before, each such turn gets a sequence of its own.

- Qwen3's and Mistral's are such templates. They take more tokens, unless `data.turns` is `last`.
- If a template opens a `<think>` that finished turns lack (DeepSeek), each answer is as in the finished conversation.
- A trailer that always asks for an answer, or closes with an end token, is left out.
- With `{% generation %}` tags, what they enclose of each turn is learnt, and its end token.
- A template that ends a turn with no token of its own (GLM) is refused, since no model could learn to stop.
- A template runs in Jinja's sandbox, in a process of its own. It is refused if one conversation takes it more than
  5 seconds or 1 GB, or becomes a text of over a million characters and eight times its own size.
- A special token's spelling stays text, but for `<think>` and `</think>` in an answer.

Finds the parts of a conversation that a chat template leaves out: each gets a mark, which is then looked for.
"""

import contextlib
import functools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.messages import Dialogue, Message, parse_json
from jaxlm.tokenizer.template import ANSWER, QUESTION, Span, Template

_HEADER_CHARACTERS = 256


class Masked(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray
    """Whether each is learnt."""


class Encoded(NamedTuple):
    sequences: list[Masked]
    turns: list[int]
    """The messages that are learnt in them."""


class _Turn(NamedTuple):
    text: str
    start: int
    end: int
    spans: list[Span]
    """What is learnt of it."""

    def move(self, text: str, distance: int) -> "_Turn":
        spans = [(start + distance, end + distance) for start, end in self.spans]
        return _Turn(text, self.start + distance, self.end + distance, spans)


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: Template | None = None) -> None:
        self._tokenizer, self.template = tokenizer, template or Template(tokenizer)

    @functools.cached_property
    def turn_ends(self) -> list[int]:
        """The token with which the assistant ends an answer and, if it is another, that which ends a tool call."""
        plain, call = Dialogue([QUESTION, ANSWER], {}), self.template.example_call
        ends = [self._find_last_token(dialogue) for dialogue in filter(None, (plain, call))]
        if not self._tokenizer.is_added(ends[0]):
            raise UserError("The chat template ends a reply with no special token, so no model could learn to stop.")
        return list(dict.fromkeys(filter(self._tokenizer.is_added, ends)))

    @property
    def added_tokens(self) -> list[int]:
        """Those of the tokenizer that the template can write."""
        spelled = self._tokenizer.mark_special(self.template.source)
        written = self.template.render([QUESTION, ANSWER], {}, ask=True).text
        return sorted(set(filter(self._tokenizer.is_added, self._tokenizer.encode_marked(spelled + written)[0])))

    def prompt(self, dialogue: Dialogue) -> list[int]:
        """Up to where the assistant is to speak."""
        return self._tokenizer.encode_marked(self.template.render(*self.template.fit(dialogue), ask=True).text)[0]

    def encode(self, dialogue: Dialogue, learnt: Sequence[int], limit: float = math.inf) -> Encoded:
        """`learnt` are indices of the assistant's messages. Turns that start beyond `limit` ids are left out."""
        tokenize = functools.cache(self._tokenizer.encode_marked)
        fitted = self.template.fit(dialogue)
        last = self._render_last_turn(fitted._replace(messages=fitted.messages[: learnt[-1] + 1]))
        ends = tokenize(last.text)[1]
        reach = ends[int(limit)] if limit < len(ends) else math.inf

        whole: list[Span] = []
        apart: list[tuple[str, list[Span]]] = []
        reached = []
        for index, turn in self._find_turns(fitted, learnt, last):
            if turn.start >= reach:
                break
            reached.append(index)
            if turn.text is last.text:
                whole += turn.spans
            else:
                earlier = apart.pop()[1] if apart and turn.text.startswith(apart[-1][0]) else []
                apart.append((turn.text, earlier + turn.spans))
        sequences = [_mask(*tokenize(text), spans) for text, spans in [*apart, (last.text, whole)]]
        return Encoded(sequences, reached)

    def render_answer(self, fitted: Dialogue) -> str:
        """What is learnt of its last turn."""
        turn = self._render_last_turn(fitted)
        return "".join(turn.text[start:end] for start, end in sorted(turn.spans))

    def _find_turns(self, dialogue: Dialogue, learnt: Sequence[int], last: _Turn) -> Iterator[tuple[int, _Turn]]:
        """Each in the text of the last, if it stands there as it did when it was new.

        Rendering all that precedes each would take quadratic time. So the turns after the first are left out, unless
        the template then writes something else than the whole text has.
        """
        messages, whole = dialogue.messages, last.text
        placed: list[tuple[int, int]] = []  # for each turn in the whole text, how many messages and characters it ends
        for index in learnt[:-1]:
            turn = None
            if len(placed) > 1:
                (kept, opening), (done, end) = placed[0], placed[-1]
                with contextlib.suppress(UserError):
                    shortened = dialogue._replace(messages=messages[:kept] + messages[done : index + 1])
                    short = self._render_last_turn(shortened)
                    if whole.startswith(short.text[:opening]) and whole.startswith(short.text[opening:], end):
                        turn = short.move(whole, end - opening)
            if turn is None:
                turn = self._render_last_turn(dialogue._replace(messages=messages[: index + 1]))
                turn = turn.move(whole, 0) if whole.startswith(turn.text) else turn
            if turn.text is whole:
                placed.append((index + 1, turn.end))
            yield index, turn
        yield learnt[-1], last

    def _render_last_turn(self, dialogue: Dialogue) -> _Turn:
        messages, variables = dialogue
        asked = self.template.render(messages[:-1], variables, ask=True).text
        finished, tagged = self.template.render(messages, variables, ask=False)
        finished = finished.rstrip().removesuffix(self.template.trailer).rstrip()
        if finished.startswith(asked.rstrip()):
            return _make_turn(finished, _skip_prompt(finished, asked), tagged)

        def render(messages: list[Message], ask: bool) -> str:
            return self.template.render(messages, variables, ask).text

        header = _share_start(finished, render([*messages[:-1], ANSWER], False).rpartition(ANSWER["content"])[0])
        shared = _share_start(finished, asked)
        if len(asked) - len(shared) <= len(render([QUESTION], True).rpartition(QUESTION["content"])[2]):
            # Only the generation prompt differs, as when it opens a <think> that finished turns lack.
            return _make_turn(finished, min(len(shared), len(header)), tagged)
        # The prompt is written otherwise once it is answered, as when the system text moves.
        start = _align(asked, header)
        return _make_turn(finished, start, tagged).move(asked + finished[start:], len(asked) - start)

    def _find_last_token(self, dialogue: Dialogue) -> int:
        return self._tokenizer.encode_marked(self._render_last_turn(dialogue).text)[0][-1]


def _make_turn(text: str, start: int, tagged: Sequence[Span]) -> _Turn:
    """Generation tags can only narrow a turn: neither its header is learnt, nor is its end token left out."""
    end = len(text)
    if start >= end:
        raise UserError("The chat template writes nothing for the assistant's turn.")
    within = [(max(first, start), min(last, end)) for first, last in tagged if first < end and last > start]
    return _Turn(text, start, end, [*within, (end - 1, end)] if within else [(start, end)])


def _skip_prompt(text: str, prompt: str) -> int:
    """Where the answer starts in a text that may lack the white space at the prompt's end."""
    start = len(prompt.rstrip())
    return start + len(_share_start(text[start : len(prompt)], prompt[start:]))


def _align(prompt: str, header: str) -> int:
    """The place near the end of `header` before which it has most of the prompt's ending."""
    ending = prompt[-_HEADER_CHARACTERS:][::-1]

    def count_shared(place: int) -> int:
        return len(_share_start(ending, header[max(place - _HEADER_CHARACTERS, 0) : place][::-1]))

    place = max(range(len(header), max(len(header) - _HEADER_CHARACTERS, -1), -1), key=count_shared)
    if not count_shared(place):
        raise UserError("The chat template's generation prompt does not lead to the turn that it then writes.")
    return place


def _share_start(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071 - by characters is what is wanted


def _mask(ids: list[int], ends: list[int], spans: Sequence[Span]) -> Masked:
    mask = np.zeros(len(ids), bool)
    for first, last in np.searchsorted(ends, spans, side="right"):
        mask[first:last] = True
    return Masked(np.array(ids, np.int32), mask)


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
