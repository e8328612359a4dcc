"""Turns a conversation into ids, with a loss mask on the assistant's turns.

Each answer is trained after exactly the prompt that the model would get for it at inference. Most templates only
append to their text as a conversation grows, so all the turns fit in one sequence.

- Some templates rewrite earlier turns: Qwen3's removes old reasoning, and Mistral's moves the system text. Each
  affected turn then gets its own sequence, which costs more tokens unless `data.turns` is `last`.
- If the generation prompt opens a `<think>` that finished turns lack (DeepSeek), each answer is trained as it appears
  in the finished conversation.
- If a template always ends the text with a generation prompt or an extra end token, that ending is dropped.
- With `{% generation %}` tags, the loss covers the tagged part of each turn, and the turn's end token.
- A template that does not end a turn with a special token (GLM) is refused, because a model could not learn to stop.
- A template runs in Jinja's sandbox, in a separate process. It is refused if one conversation takes more than 5 seconds
  or 1 GB, or if the text exceeds a million characters plus eight times the size of the input.
- A special token's spelling in a message stays ordinary text. The exceptions are `<think>`, `</think>` and LFM2's tags
  for a tool call, in an answer.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.messages import Dialogue, Message, parse_json
from jaxlm.tokenizer.template import ANSWER, QUESTION, Span, Template

_MAX_HEADER_CHARACTERS = 256
"""The longest header, such as `<|im_start|>assistant`, that is looked for before an answer."""


class Masked(NamedTuple):
    """A sequence of ids with its loss mask."""

    ids: np.ndarray
    mask: np.ndarray
    """True for each token that the model is trained to predict."""


class Encoded(NamedTuple):
    """The training sequences of one conversation."""

    sequences: list[Masked]
    turns: list[int]
    """The indices of the messages that the sequences train on."""


class _Turn(NamedTuple):
    """The position of one answer in a rendered text."""

    text: str
    start: int
    end: int
    loss_spans: list[Span]
    """The parts of the answer that are trained on."""

    def moved_to(self, text: str, offset: int) -> "_Turn":
        """Returns the same answer in another text, where it starts `offset` characters later."""
        spans = [(start + offset, end + offset) for start, end in self.loss_spans]
        return _Turn(text, self.start + offset, self.end + offset, spans)


class _Prefix(NamedTuple):
    """A number of messages from the start of a conversation, and the number of characters that they render to."""

    messages: int
    characters: int


class Chat:
    """Encodes conversations with a tokenizer's chat template, for training and for generation."""

    def __init__(self, tokenizer: Tokenizer, template: Template | None = None) -> None:
        self._tokenizer = tokenizer
        self.template = template or Template(tokenizer)

    @functools.cached_property
    def turn_ends(self) -> list[int]:
        """The token that ends an answer, followed by the one that ends a tool call if that is different."""
        answer_end = self._last_token(Dialogue([QUESTION, ANSWER], {}))
        if not self._tokenizer.is_added(answer_end):
            raise UserError(
                "The chat template ends a reply with no special token, so a model could not learn to stop. "
                "Use a template that writes one, such as {{ eos_token }}, after each reply."
            )
        if self.template.example_call:
            call_end = self._last_token(self.template.example_call)
            if call_end != answer_end and self._tokenizer.is_added(call_end):
                return [answer_end, call_end]
        return [answer_end]

    @property
    def added_tokens(self) -> list[int]:
        """The tokenizer's added tokens that appear in the template's source or in its output."""
        source = self._tokenizer.mark_special(self.template.source)
        output = self.template.render([QUESTION, ANSWER], {}, add_generation_prompt=True).text
        ids, _ = self._tokenizer.encode_marked(source + output)
        return sorted({token for token in ids if self._tokenizer.is_added(token)})

    @property
    def sample_ids(self) -> list[int]:
        """The ids of a few short conversations, which have what the template writes around each kind of message."""
        dialogues = [
            Dialogue([QUESTION, ANSWER, QUESTION], {}),
            Dialogue([QUESTION | {"role": "system"}, QUESTION], {}),
            self.template.example_call,
        ]
        ids = []
        for dialogue in filter(None, dialogues):
            with contextlib.suppress(UserError):  # not every template takes a system message
                ids += self.prompt(dialogue)
        return ids

    def prompt(self, dialogue: Dialogue) -> list[int]:
        """Returns the ids of a conversation, followed by the generation prompt for the assistant's next turn."""
        text = self.template.render(*self.template.fit(dialogue), add_generation_prompt=True).text
        ids, _ = self._tokenizer.encode_marked(text)
        return ids

    def encode(self, dialogue: Dialogue, trained: Sequence[int], limit: float = math.inf) -> Encoded:
        """Returns the sequences that train on the assistant's messages with the indices `trained`.

        Turns that start after the first `limit` tokens are left out.
        """
        tokenize = functools.cache(self._tokenizer.encode_marked)
        fitted = self.template.fit(dialogue)
        last_turn = self._render_last_turn(fitted.up_to(trained[-1]))
        full_text = last_turn.text
        _, token_ends = tokenize(full_text)
        character_limit = token_ends[int(limit)] if limit < len(token_ends) else math.inf

        full_text_spans: list[Span] = []
        other_texts: list[tuple[str, list[Span]]] = []  # for the turns that the template rewrites later
        included = []
        for index, turn in self._find_turns(fitted, trained, last_turn):
            if turn.start >= character_limit:
                break
            included.append(index)
            if turn.text is full_text:
                full_text_spans += turn.loss_spans
            elif other_texts and turn.text.startswith(other_texts[-1][0]):  # the two turns can share a sequence
                _, earlier_spans = other_texts.pop()
                other_texts.append((turn.text, earlier_spans + turn.loss_spans))
            else:
                other_texts.append((turn.text, turn.loss_spans))

        texts = [*other_texts, (full_text, full_text_spans)]
        return Encoded([_mask_spans(*tokenize(text), spans) for text, spans in texts], included)

    def render_answer(self, fitted: Dialogue) -> str:
        """Returns the text that is trained on in the last turn of a conversation from `Template.fit`."""
        turn = self._render_last_turn(fitted)
        return "".join(turn.text[start:end] for start, end in sorted(turn.loss_spans))

    def _find_turns(self, dialogue: Dialogue, trained: Sequence[int], last_turn: _Turn) -> Iterator[tuple[int, _Turn]]:
        """Yields each index of `trained` with its turn.

        A turn is located in the full text, `last_turn.text`, if the conversation up to it renders to a prefix of that
        text. Otherwise the template has rewritten something, and the turn comes with a text of its own.
        """
        full_text = last_turn.text
        located: list[_Prefix] = []  # the conversation up to each turn that was found in the full text
        for index in trained[:-1]:
            turn = None
            if len(located) > 1:
                turn = self._find_turn_quickly(dialogue.up_to(index), full_text, located[0], located[-1])
            if turn is None:
                turn = self._render_last_turn(dialogue.up_to(index))
                if full_text.startswith(turn.text):
                    turn = turn.moved_to(full_text, 0)
            if turn.text is full_text:
                located.append(_Prefix(messages=index + 1, characters=turn.end))
            yield index, turn
        yield trained[-1], last_turn

    def _find_turn_quickly(self, dialogue: Dialogue, full_text: str, first: _Prefix, latest: _Prefix) -> _Turn | None:
        """Locates a conversation's last turn in `full_text`, without rendering the messages from `first` to `latest`.

        Rendering everything before each turn would take quadratic time. This returns None if leaving those messages out
        changes the text around them, as it does when a template numbers its turns.
        """
        messages = dialogue.messages[: first.messages] + dialogue.messages[latest.messages :]
        try:
            turn = self._render_last_turn(Dialogue(messages, dialogue.variables))
        except UserError:
            return None
        before_gap = turn.text[: first.characters]
        after_gap = turn.text[first.characters :]
        if full_text.startswith(before_gap) and full_text.startswith(after_gap, latest.characters):
            return turn.moved_to(full_text, latest.characters - first.characters)
        return None

    def _render_last_turn(self, dialogue: Dialogue) -> _Turn:
        """Renders a conversation that ends with an answer, and locates that answer by comparing it with its prompt."""
        messages, variables = dialogue
        prompt = self.template.render(messages[:-1], variables, add_generation_prompt=True).text
        finished, generation_spans = self.template.render(messages, variables, add_generation_prompt=False)
        finished = finished.rstrip().removesuffix(self.template.trailer).rstrip()

        # Usually the finished text is the prompt followed by the answer.
        if finished.startswith(prompt.rstrip()):
            return _make_turn(finished, _answer_start(finished, prompt), generation_spans)

        # Otherwise a probe in place of the answer shows where the answer begins.
        with_probe = self.template.render([*messages[:-1], ANSWER], variables, add_generation_prompt=False).text
        before_answer = _common_prefix(finished, with_probe.rpartition(ANSWER["content"])[0])
        shared_length = len(_common_prefix(finished, prompt))
        probe_prompt = self.template.render([QUESTION], variables, add_generation_prompt=True).text
        generation_prompt = probe_prompt.rpartition(QUESTION["content"])[2]
        if len(prompt) - shared_length <= len(generation_prompt):
            # Only the generation prompt differs, as when it opens a <think> that finished turns lack.
            return _make_turn(finished, min(shared_length, len(before_answer)), generation_spans)

        # The template writes the earlier messages differently once they are answered, as when it moves the system text.
        # So the answer is cut out of the finished text, and appended to the prompt.
        start = _find_prompt_end(prompt, before_answer)
        turn = _make_turn(finished, start, generation_spans)
        return turn.moved_to(prompt + finished[start:], len(prompt) - start)

    def _last_token(self, dialogue: Dialogue) -> int:
        ids, _ = self._tokenizer.encode_marked(self._render_last_turn(dialogue).text)
        return ids[-1]


def _make_turn(text: str, start: int, generation_spans: Sequence[Span]) -> _Turn:
    """Returns the turn that runs from `start` to the end of the text.

    Generation tags can only narrow the loss within a turn. They cannot add its header, or remove its end token.
    """
    end = len(text)
    if start >= end:
        raise UserError("The chat template writes nothing for the assistant's turn. Use a template that does.")
    loss_spans = []
    for span_start, span_end in generation_spans:
        if span_start < end and span_end > start:
            loss_spans.append((max(span_start, start), min(span_end, end)))
    if not loss_spans:
        return _Turn(text, start, end, [(start, end)])
    last_character = (end - 1, end)  # this selects the whole end token
    return _Turn(text, start, end, [*loss_spans, last_character])


def _answer_start(text: str, prompt: str) -> int:
    """Returns where the answer starts in a text that begins with the prompt, but may lack its trailing white space."""
    stripped = len(prompt.rstrip())
    shared_space = _common_prefix(text[stripped : len(prompt)], prompt[stripped:])
    return stripped + len(shared_space)


def _find_prompt_end(prompt: str, before_answer: str) -> int:
    """Returns the position near the end of `before_answer` at which the longest piece of the prompt's ending ends."""
    prompt_backwards = prompt[-_MAX_HEADER_CHARACTERS:][::-1]

    def matching_length(position: int) -> int:
        text_backwards = before_answer[max(position - _MAX_HEADER_CHARACTERS, 0) : position][::-1]
        return len(_common_prefix(prompt_backwards, text_backwards))

    last = len(before_answer)
    first = max(last - _MAX_HEADER_CHARACTERS + 1, 0)
    best = max(reversed(range(first, last + 1)), key=matching_length)  # of equal matches, the latest wins
    if matching_length(best) == 0:
        raise UserError(
            "The chat template's generation prompt does not match the start of the assistant's turn in a finished "
            "conversation. Use a template that writes the two alike."
        )
    return best


def _common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 - these are texts, to compare by character


def _mask_spans(ids: list[int], token_ends: list[int], spans: Sequence[Span]) -> Masked:
    """Puts the loss on each token whose last character lies in one of the spans."""
    mask = np.zeros(len(ids), bool)
    for first, last in np.searchsorted(token_ends, spans, side="right"):
        mask[first:last] = True
    return Masked(np.array(ids, np.int32), mask)


# A template may silently ignore a part of a conversation, such as a system message. The functions below find such
# parts, so that the user can be told.

_SENTINEL = re.compile(r"jaxlm\d+(?P<part>text|reasoning|call|arguments)\d*x")
_PART_NAMES = {"text": "text", "reasoning": "reasoning", "call": "tool calls", "arguments": "tool calls"}
_MAIN_MESSAGE_KEYS = ("role", "content", "tool_calls", "reasoning_content")
_MAIN_CALL_KEYS = ("type", "id", "function")


class Omission(NamedTuple):
    """A part of a message that the template does not write."""

    message: int
    """The index of the message."""
    part: str
    """Which part is missing: "text", "reasoning" or "tool calls"."""


def find_omissions(chat: Chat, dialogue: Dialogue, trained: Collection[int] = ()) -> set[Omission]:
    """Returns the parts of the messages that the template leaves out.

    Each part gets a unique word, a sentinel, which is then looked for in the output. A turn whose index is in `trained`
    is judged by the text that is trained on, in which it is the last turn.
    """
    messages = []
    sentinels = []  # a set for each message
    for index, message in enumerate(dialogue.messages):
        copy, own = _with_sentinels(message, index)
        messages.append(copy)
        sentinels.append(own)
    fitted = chat.template.fit(Dialogue(messages, dialogue.variables))

    written = _find_sentinels(chat.template.render(*fitted, add_generation_prompt=not trained).text)
    if trained and not all(own <= written for own in sentinels):
        # Mistral's template writes the system text only into a prompt that has not been answered yet.
        last_prompt = fitted.up_to(max(trained) - 1)
        in_prompt = _find_sentinels(chat.template.render(*last_prompt, add_generation_prompt=True).text)
        for index in trained:
            in_prompt -= sentinels[index]
        written |= in_prompt

    omissions = set()
    for index, own in enumerate(sentinels):
        missing = own - written
        tags_may_exclude_a_part = chat.template.has_tags and len(own) > 1
        if index in trained and (missing or tags_may_exclude_a_part):
            missing = own - _find_sentinels(chat.render_answer(fitted.up_to(index)))
        for match in _SENTINEL.finditer(" ".join(missing)):
            omissions.add(Omission(index, _PART_NAMES[match["part"]]))
    return omissions


def _with_sentinels(message: Message, index: int) -> tuple[Message, set[str]]:
    """Returns a copy of a message with a sentinel appended to each of its parts, and the set of those sentinels."""
    sentinels: set[str] = set()

    def new_sentinel(part: str) -> str:
        sentinel = f"jaxlm{index}{part}x"
        sentinels.add(sentinel)
        return sentinel

    def append_sentinel(text: str, part: str) -> str:
        is_blank = not text.replace("<think>", "").strip()
        return text if is_blank else text + new_sentinel(part)

    copy = dict(message)
    reasoning, closing_tag, text = message["content"].rpartition("</think>")
    copy["content"] = append_sentinel(reasoning, "reasoning0") + closing_tag + append_sentinel(text, "text")
    if "reasoning_content" in message:
        copy["reasoning_content"] = append_sentinel(message["reasoning_content"], "reasoning")
    if "tool_calls" in message:
        copy["tool_calls"] = []
        for number, call in enumerate(message["tool_calls"]):
            function: dict[str, Any] = dict(call["function"])
            function["name"] += new_sentinel(f"call{number}")
            arguments = parse_json(function["arguments"])
            if isinstance(arguments, dict) and arguments:
                function["arguments"] = arguments | {"jaxlm": new_sentinel(f"arguments{number}")}
            copy["tool_calls"].append(call | {"function": function})
    return copy, sentinels


def _find_sentinels(text: str) -> set[str]:
    return {match[0] for match in _SENTINEL.finditer(text)}


def require_nothing_dropped(chat: Chat, dialogue: Dialogue) -> None:
    """Refuses a conversation if the chat template drops part of it, since the model would never see that part."""
    dropped = []
    for index, part in sorted(find_omissions(chat, dialogue)):
        if part != "reasoning":  # templates drop the reasoning of earlier turns on purpose
            dropped.append(f"the {part} of a {dialogue.messages[index]['role']} message")
    if dialogue.variables.get("tools") and "tools" not in chat.template.source:
        dropped.append("tools")
    if dropped:
        raise UserError(
            f"The chat template leaves out {dropped[0]}, so the model would never see that. Put it in a user message, "
            "or use a tokenizer whose template includes it."
        )


def find_ignored_variables(chat: Chat, dialogue: Dialogue) -> Iterator[str]:
    """Yields the names of the variables that the template ignores, such as `tools` for one that cannot write them."""
    for name, value in dialogue.variables.items():
        # A switch may be set to the template's default, so it is flipped instead of removed.
        other_value = (not value) if isinstance(value, bool) else None
        changed = Dialogue(dialogue.messages, dialogue.variables | {name: other_value})
        if not _renders_alike(chat, dialogue, changed, add_generation_prompt=False):
            continue
        before_answer = len(dialogue.messages) - 2
        if _renders_alike(
            chat, dialogue.up_to(before_answer), changed.up_to(before_answer), add_generation_prompt=True
        ):
            yield name


def find_ignored_keys(chat: Chat, dialogue: Dialogue) -> Iterator[tuple[str, str]]:
    """Yields the extra keys that the template ignores, each after its place, as in `("user messages", "name")`."""
    message_keys = []
    call_keys = []
    for message in dialogue.messages:
        message_keys += [(message["role"], key) for key in message if key not in _MAIN_MESSAGE_KEYS]
        for call in message.get("tool_calls", ()):
            call_keys += [key for key in call if key not in _MAIN_CALL_KEYS]

    source = chat.template.source
    for role, key in dict.fromkeys(message_keys):
        if key not in source or _renders_alike(
            chat, dialogue, _without_key(dialogue, role, key), add_generation_prompt=False
        ):
            yield f"{role} messages", key
    for key in dict.fromkeys(call_keys):
        if key not in source:
            yield "tool calls", key


def _without_key(dialogue: Dialogue, role: str, key: str) -> Dialogue:
    messages = [dict(message) for message in dialogue.messages]
    for message in messages:
        if message["role"] == role:
            message.pop(key, None)
    return Dialogue(messages, dialogue.variables)


def _renders_alike(chat: Chat, first: Dialogue, second: Dialogue, add_generation_prompt: bool) -> bool:
    """Tells whether the template gives the same text for two conversations, or fails on both."""

    def render(dialogue: Dialogue) -> str | None:
        try:
            return chat.template.render(*chat.template.fit(dialogue), add_generation_prompt=add_generation_prompt).text
        except UserError:
            return None

    return render(first) == render(second)
