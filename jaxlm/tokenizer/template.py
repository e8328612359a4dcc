"""A chat template, and its habits. Templates declare none, so each is found by rendering a made-up conversation."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.tokenizer import renderer
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.messages import Dialogue, Message, parse_json

Span = tuple[int, int]

QUESTION: Message = {"role": "user", "content": "jaxlm0question"}
ANSWER: Message = {"role": "assistant", "content": "jaxlm0answer"}

_ARGUMENTS = {"jaxlm0key": "jaxlm0value"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS: list[Any] = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}]
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINK_TAGS = ("<think>", "</think>")


class Rendering(NamedTuple):
    text: str
    """With its special tokens marked."""
    tagged: list[Span]
    """What the template has between generation tags."""


class _CallForm(NamedTuple):
    no_content: str | None
    """What a turn without words has as its content."""
    as_string: bool
    """Whether the arguments are a string of JSON, or an object."""


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "The tokenizer has no chat template. Name a tokenizer that has one with --tokenizer or, to train, "
                "a Jinja file with --data.chat-template."
            )
        self.tokenizer = tokenizer
        self._sources = {name: _fix_date(text, tokenizer.today) for name, text in tokenizer.chat_templates.items()}
        self.source = "".join(tokenizer.chat_templates.values())
        self.has_tags = bool(_GENERATION_TAG.search(self.source))
        self._exceeded: str | None = None
        self._takes_parts = False
        if not self._writes_answers():  # those of models that see pictures take a content only as a list of parts
            self._takes_parts = True
            self._takes_parts = self._writes_answers()

    def fit(self, dialogue: Dialogue) -> Dialogue:
        """In the form that this template takes, with each special token's spelling kept as text."""
        variables = self._escape(dialogue.variables)
        if isinstance(variables.get("tools"), list) and not self._takes_bare_tools:
            variables["tools"] = [_wrap_tool(tool) for tool in variables["tools"]]
        return Dialogue([self._fit_message(message) for message in dialogue.messages], variables)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], ask: bool) -> Rendering:
        """Of what `fit` gave. `ask` adds the generation prompt."""
        tokenizer = self.tokenizer
        if self._takes_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"] or ""}]} for one in messages]
        source = (variables.get("tools") and self._sources.get("tool_use")) or self._sources["default"]
        options = {
            **tokenizer.named_tokens,
            **variables,
            "chat_template": source,
            "add_generation_prompt": ask,
            "return_assistant_tokens_mask": self.has_tags and bool(_GENERATION_TAG.search(source)),
        }
        text, spans = self._render_within_limits(list(messages), options)
        cuts = sorted(cut for span in spans for cut in span)
        pieces = [tokenizer.mark_special(text[start:end]) for start, end in itertools.pairwise([0, *cuts, len(text)])]
        ends = list(itertools.accumulate(map(len, pieces[:-1])))
        return Rendering("".join(pieces), list(zip(ends[::2], ends[1::2], strict=True)))

    @functools.cached_property
    def trailer(self) -> str:
        """What follows the last turn and is no part of it: a closing end token, or an unbidden generation prompt."""
        finished = self.render([QUESTION, ANSWER], {}, ask=False).text.rstrip()
        asked = self.render([QUESTION], {}, ask=True).text.rstrip()
        closes = not self.render([QUESTION, ANSWER], {}, ask=True).text.startswith(finished)
        tail = finished.partition(ANSWER["content"])[2]
        for token, end in zip(*self.tokenizer.encode_marked(tail), strict=True):
            rest = tail[end:].strip()
            is_header = asked.endswith(rest) and not (self.end_of_text and self.end_of_text in rest)
            if self.tokenizer.is_added(token) and (is_header or (closes and rest == self.end_of_text)):
                return rest
        return ""

    @property
    def end_of_text(self) -> str:
        return self.tokenizer.mark_special(self.tokenizer.named_tokens.get("eos_token", ""))

    @property
    def example_call(self) -> Dialogue | None:
        """A question and a tool call, if the template writes those."""
        return self._make_call(self._call_forms[0]) if self._call_forms else None

    @functools.cached_property
    def _call_forms(self) -> list[_CallForm]:
        """Those that come out right, and alike: not as a quoted string, nor as Python's spelling of a dict."""
        written = {}
        for form in itertools.starmap(_CallForm, itertools.product(("", None), (False, True))):
            with contextlib.suppress(UserError):
                text = self.render(*self._make_call(form), ask=False).text
                if "jaxlm0value" in text and not re.search(r"""(\\"|')jaxlm0key""", text):
                    written[form] = text
        return [form for form, text in written.items() if text == next(iter(written.values()))]

    @functools.cached_property
    def _takes_bare_tools(self) -> bool:
        """Whether it writes a schema that is not under `function`, as ShareGPT has them."""
        try:
            tools = [_TOOLS[0]["function"] | {"name": "jaxlm0tool"}]
            return "jaxlm0tool" in self.render([QUESTION], {"tools": tools}, ask=True).text
        except UserError:
            return False

    def _render_within_limits(self, messages: list[Message], options: dict[str, Any]) -> tuple[str, list[Span]]:
        """A template that has exceeded a limit is not run again, as each probe of its habits would take as long."""
        if self._exceeded is None:
            try:
                return renderer.render(messages, options)
            except renderer.TemplateFailed as error:
                raise UserError(f"The chat template fails: {error}") from error
            except renderer.LimitExceeded as error:
                self._exceeded = str(error)
        raise UserError(
            f"The chat template is refused, as {self._exceeded} for one conversation. Name another tokenizer with "
            "--tokenizer or, to train, another template with --data.chat-template."
        )

    def _writes_answers(self) -> bool:
        try:
            return ANSWER["content"] in self.render([QUESTION, ANSWER], {}, ask=False).text
        except UserError:
            return False

    def _make_call(self, form: _CallForm) -> Dialogue:
        function = {"name": "f", "arguments": json.dumps(_ARGUMENTS) if form.as_string else _ARGUMENTS}
        call = {"type": "function", "id": "123456789", "function": function}  # Mistral wants nine characters
        return Dialogue([QUESTION, ANSWER | {"content": form.no_content, "tool_calls": [call]}], {"tools": _TOOLS})

    def _fit_message(self, message: Message) -> Message:
        fitted = dict(message)
        if message["role"] == "developer" and "developer" not in self.source:
            fitted["role"] = "system"
        if message.get("tool_calls") and self._call_forms:
            fitted["tool_calls"] = [self._fit_call(call) for call in message["tool_calls"]]
            fitted["content"] = message["content"] or self._call_forms[0].no_content
        if "reasoning_content" in message:  # templates differ in where they look
            fitted |= dict.fromkeys(("reasoning", "thinking"), message["reasoning_content"])
        fitted = self._escape(fitted)
        for tag in _THINK_TAGS if message["role"] == "assistant" and fitted["content"] else ():
            fitted["content"] = fitted["content"].replace(self.tokenizer.escape_special(tag), tag)
        return fitted

    def _fit_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        takes = {form.as_string for form in self._call_forms if form.no_content == self._call_forms[0].no_content}
        if not isinstance(parse_json(arguments), Mapping):
            raise UserError(f"the arguments of a tool call are not a JSON object: {arguments!r:.60}")
        if isinstance(arguments, str) and True not in takes:
            arguments = parse_json(arguments)
        elif not isinstance(arguments, str) and False not in takes:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": call["function"] | {"arguments": arguments}}

    def _escape(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(inner) for inner in value]
        return self.tokenizer.escape_special(value) if isinstance(value, str) else value


def _wrap_tool(tool: Any) -> Any:
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool


def _fix_date(source: str, today: datetime.date | None) -> str:
    """transformers lets a template's caller pass no function, so the date is written into its text."""
    if today is None:
        return source
    fixed = _DATE_CALL.sub(lambda call: json.dumps(today.strftime(call[2])), source)
    if re.search(r"strftime_now\s*\(", fixed):
        raise UserError(
            "The chat template calls strftime_now with a format that is not written out, so a resume on another day "
            "would see other rows. Write the format, or the date, into the template."
        )
    return fixed
