"""Applies a chat template, after adapting a conversation to what that template expects.

One template takes a tool call's arguments as an object and another as a JSON string. One ends the text with an end
token and another with a generation prompt. Templates do not declare such things, so `Template` finds them out by
rendering small made-up conversations, called probes, and looking at the result.
"""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.tokenizer import renderer
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.messages import Dialogue, Message, parse_json

Span = tuple[int, int]
"""The start and the end of a part of a text, in characters."""

# The probes use words that no template contains, so that they can be found in the output.
QUESTION: Message = {"role": "user", "content": "jaxlm0question"}
ANSWER: Message = {"role": "assistant", "content": "jaxlm0answer"}
_PROBE_ARGUMENTS = {"jaxlm0key": "jaxlm0value"}
_PROBE_FUNCTION = {
    "name": "f",
    "description": "f",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]},
}

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TAGS_IN_ANSWERS = ("<think>", "</think>", "<|tool_call_start|>", "<|tool_call_end|>")
"""In an answer, these do stand for their special tokens. LFM2 writes its tool calls between the last two."""


class Rendering(NamedTuple):
    text: str
    """The template's output, after `Tokenizer.mark_special`."""
    generation_spans: list[Span]
    """The parts of the text that the template wrote between `{% generation %}` tags."""


class _CallFormat(NamedTuple):
    """One way to pass a message with a tool call to a template."""

    empty_content: str | None
    """The content of a message that has only a call: "" or None."""
    as_string: bool
    """Whether the arguments are a JSON string instead of an object."""


class Template:
    """A tokenizer's chat template. Pass a conversation through `fit`, and the result to `render`.

    Attributes:
        source: The Jinja source of all the tokenizer's templates, to search for the names that they use.
        has_tags: Whether the source has `{% generation %}` tags.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "The tokenizer has no chat template. Name a tokenizer that has one with --tokenizer or, to train, "
                "a Jinja file with --data.chat-template."
            )
        self.tokenizer = tokenizer
        self.source = "".join(tokenizer.chat_templates.values())
        self.has_tags = bool(_GENERATION_TAG.search(self.source))
        self._sources = {name: _fix_date(text, tokenizer.today) for name, text in tokenizer.chat_templates.items()}
        self._exceeded_limit: str | None = None

        # The templates of vision models take a content only as a list of parts.
        self._content_as_parts = False
        if not self._writes_answers():
            self._content_as_parts = True
            if not self._writes_answers():  # parts do not help either
                self._content_as_parts = False

    def fit(self, dialogue: Dialogue) -> Dialogue:
        """Converts a conversation to the form that this template takes, and escapes the special tokens in its text."""
        variables = self._escape(dialogue.variables)
        if isinstance(variables.get("tools"), list) and not self._takes_bare_tools:
            variables["tools"] = [_wrap_tool(tool) for tool in variables["tools"]]
        return Dialogue([self._fit_message(message) for message in dialogue.messages], variables)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], add_generation_prompt: bool
    ) -> Rendering:
        """Renders a conversation from `fit`. `add_generation_prompt` opens the assistant's turn at the end."""
        if self._content_as_parts:
            messages = [_with_content_as_parts(message) for message in messages]
        source = self._sources["default"]
        if variables.get("tools") and self._sources.get("tool_use"):
            source = self._sources["tool_use"]
        options = {
            **self.tokenizer.named_tokens,
            **variables,
            "chat_template": source,
            "add_generation_prompt": add_generation_prompt,
            "return_assistant_tokens_mask": self.has_tags and bool(_GENERATION_TAG.search(source)),
        }
        text, spans = self._render_within_limits(list(messages), options)
        return self._mark_special_tokens(text, spans)

    def _render_within_limits(self, messages: list[Message], options: dict[str, Any]) -> tuple[str, list[Span]]:
        """Runs the template, unless it has already exceeded a limit. Every probe would hit that limit again."""
        if self._exceeded_limit is None:
            try:
                return renderer.render(messages, options)
            except renderer.TemplateFailed as error:
                raise UserError(f"The chat template fails: {error}") from error
            except renderer.LimitExceeded as error:
                self._exceeded_limit = str(error)
        raise UserError(
            f"The chat template is refused, because {self._exceeded_limit} for one conversation. Name another "
            "tokenizer with --tokenizer or, to train, another template with --data.chat-template."
        )

    def _mark_special_tokens(self, text: str, spans: list[Span]) -> Rendering:
        """Applies `mark_special` piece by piece, because it changes the text's length and so moves the spans."""
        boundaries = sorted([start for start, _ in spans] + [end for _, end in spans])
        marked = ""
        new_boundaries = []
        position = 0
        for boundary in boundaries:
            marked += self.tokenizer.mark_special(text[position:boundary])
            new_boundaries.append(len(marked))
            position = boundary
        marked += self.tokenizer.mark_special(text[position:])
        return Rendering(marked, list(zip(new_boundaries[::2], new_boundaries[1::2], strict=True)))

    # Adapting a conversation

    def _fit_message(self, message: Message) -> Message:
        fitted = dict(message)
        if message["role"] == "developer" and "developer" not in self.source:
            fitted["role"] = "system"
        if message.get("tool_calls") and self._call_formats:
            fitted["tool_calls"] = [self._fit_call(call) for call in message["tool_calls"]]
            fitted["content"] = message["content"] or self._call_formats[0].empty_content
        if "reasoning_content" in message:  # templates differ in which of the three keys they read
            fitted["reasoning"] = message["reasoning_content"]
            fitted["thinking"] = message["reasoning_content"]

        fitted = self._escape(fitted)
        if message["role"] == "assistant" and fitted["content"]:
            for tag in _TAGS_IN_ANSWERS:
                fitted["content"] = fitted["content"].replace(self.tokenizer.escape_special(tag), tag)
        return fitted

    def _fit_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """Converts a call's arguments between an object and a JSON string, if the template takes only the other."""
        arguments = call["function"]["arguments"]
        if not isinstance(parse_json(arguments), Mapping):
            raise UserError(f"the arguments of a tool call are not a JSON object: {arguments!r:.60}")
        is_string = isinstance(arguments, str)
        if self._call_formats[0]._replace(as_string=is_string) not in self._call_formats:
            arguments = parse_json(arguments) if is_string else json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": call["function"] | {"arguments": arguments}}

    def _escape(self, value: Any) -> Any:
        """Applies `escape_special` to every string in a nested value, including the keys."""
        if isinstance(value, str):
            return self.tokenizer.escape_special(value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(inner) for inner in value]
        return value

    # Probes

    @functools.cached_property
    def trailer(self) -> str:
        """The text that the template writes after the last turn, but that is not part of that turn.

        It is a generation prompt that the template always adds, an end token that closes the whole text, or "".
        """
        prompt = self.render([QUESTION], {}, add_generation_prompt=True).text.rstrip()
        finished = self.render([QUESTION, ANSWER], {}, add_generation_prompt=False).text.rstrip()
        continued = self.render([QUESTION, ANSWER], {}, add_generation_prompt=True).text
        closes_finished_text = not continued.startswith(finished)

        # The turn ends with an added token. Look for one that is followed by nothing but a trailer.
        after_answer = finished.partition(ANSWER["content"])[2]
        ids, token_ends = self.tokenizer.encode_marked(after_answer)
        for token, token_end in zip(ids, token_ends, strict=True):
            if not self.tokenizer.is_added(token):
                continue
            rest = after_answer[token_end:].strip()
            has_end_token = bool(self.end_of_text) and self.end_of_text in rest
            if prompt.endswith(rest) and not has_end_token:
                return rest
            if closes_finished_text and rest == self.end_of_text:
                return rest
        return ""

    @property
    def end_of_text(self) -> str:
        """The end token as it appears in a rendered text, or "" if the tokenizer has none."""
        return self.tokenizer.mark_special(self.tokenizer.named_tokens.get("eos_token", ""))

    @property
    def example_call(self) -> Dialogue | None:
        """A question that is answered with a tool call, or None if the template does not write tool calls."""
        return _probe_call(self._call_formats[0]) if self._call_formats else None

    @functools.cached_property
    def _call_formats(self) -> list[_CallFormat]:
        """The formats in which the template writes a tool call correctly. All of them give the same text."""
        texts = {}
        for empty_content in ("", None):
            for as_string in (False, True):
                call_format = _CallFormat(empty_content, as_string)
                text = self._render_probe(_probe_call(call_format), add_generation_prompt=False)
                # The wrong format comes out as a quoted string, {\"key\": ...}, or as a Python dict, {'key': ...}.
                is_garbled = '\\"jaxlm0key' in text or "'jaxlm0key" in text
                if "jaxlm0value" in text and not is_garbled:
                    texts[call_format] = text
        first_text = next(iter(texts.values()), None)
        return [call_format for call_format, text in texts.items() if text == first_text]

    @functools.cached_property
    def _takes_bare_tools(self) -> bool:
        """Whether the template writes a tool's schema that is not nested under `function`, as ShareGPT stores it."""
        bare_tool = _PROBE_FUNCTION | {"name": "jaxlm0tool"}
        return "jaxlm0tool" in self._render_probe(
            Dialogue([QUESTION], {"tools": [bare_tool]}), add_generation_prompt=True
        )

    def _writes_answers(self) -> bool:
        return ANSWER["content"] in self._render_probe(Dialogue([QUESTION, ANSWER], {}), add_generation_prompt=False)

    def _render_probe(self, probe: Dialogue, add_generation_prompt: bool) -> str:
        """Returns a probe's text, or "" if the template fails on it."""
        try:
            return self.render(probe.messages, probe.variables, add_generation_prompt).text
        except UserError:
            return ""


def _probe_call(call_format: _CallFormat) -> Dialogue:
    arguments = json.dumps(_PROBE_ARGUMENTS) if call_format.as_string else _PROBE_ARGUMENTS
    call = {
        "type": "function",
        "id": "123456789",  # Mistral's template requires nine characters
        "function": {"name": "f", "arguments": arguments},
    }
    answer = ANSWER | {"content": call_format.empty_content, "tool_calls": [call]}
    return Dialogue([QUESTION, answer], {"tools": [_wrap_tool(_PROBE_FUNCTION)]})


def _wrap_tool(tool: Any) -> Any:
    """Nests a bare schema under `function`, as in OpenAI's format."""
    if isinstance(tool, dict) and "name" in tool:
        return {"type": "function", "function": tool}
    return tool


def _with_content_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _fix_date(source: str, today: datetime.date | None) -> str:
    """Replaces each `strftime_now(...)` in a template with `today`, so that a resumed run sees the same text.

    The source is edited because transformers does not let a caller pass a function to a template.
    """
    if today is None:
        return source
    fixed = _DATE_CALL.sub(lambda call: json.dumps(today.strftime(call["format"])), source)
    if re.search(r"strftime_now\s*\(", fixed):
        raise UserError(
            "The chat template calls strftime_now with a format that is not a literal string, so a run that resumes on "
            "another day would see different data. Write the format, or the date itself, into the call."
        )
    return fixed
