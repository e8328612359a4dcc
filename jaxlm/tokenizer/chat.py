"""Conversations as ids, through the tokenizer's chat template."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

Messages = Sequence[Mapping[str, Any]]


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "The tokenizer has no chat template. Name a tokenizer that has one with --tokenizer or, to train, "
                "a Jinja file with --data.chat-template."
            )
        self._tokenizer = tokenizer

    @functools.cached_property
    def turn_end(self) -> int:
        """The token with which the assistant ends its turn."""
        ids, assistant_mask = self.encode([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        reply = ids[assistant_mask].tolist()
        if not reply or not self._tokenizer.is_added(reply[-1]):
            raise UserError("The chat template ends a reply with no special token, so no model could learn to stop.")
        return reply[-1]

    def prompt(self, messages: Messages) -> list[int]:
        """Up to where the assistant is to speak."""
        return self._tokenizer.encode_marked(self._render(messages, True))[0]

    def encode(self, messages: Messages, limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which of them are the assistant's words and end token.

        Beyond the first `limit` ids, only one more turn is marked.
        """
        whole = self._render(messages, False)
        ids, ends = map(np.array, self._tokenizer.encode_marked(whole))
        assistant_mask = np.zeros(len(ids), bool)
        for span in self._find_turns(messages, whole):
            first, last = np.searchsorted(ends, span, side="right")
            assistant_mask[first:last] = True
            if limit is not None and first >= limit:
                break
        return ids.astype(np.int32), assistant_mask

    def _find_turns(self, messages: Messages, whole: str) -> Iterator[tuple[int, int]]:
        """Where each of the assistant's turns starts and ends in the text.

        Most templates do not mark those, so a turn is what the text grows by, from the prompt for it to its end.
        Rendering all that precedes each would take quadratic time. So the turns after the first are left out, unless
        the template then writes something else than the whole text has.
        """
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        opening = end = 0
        for previous, index in itertools.pairwise([0, *turns]):
            span = None
            if previous > turns[0]:
                shortened = [*messages[: turns[0] + 1], *messages[previous + 1 : index + 1]]
                with contextlib.suppress(UserError):
                    span = self._find_last_turn(shortened, whole, opening, left_out=end - opening)
            span = span or self._find_last_turn(messages[: index + 1], whole)
            if span is None:
                raise UserError("The chat template rewrites earlier turns, so the assistant's cannot be found.")
            opening, end = opening or span[1], span[1]
            yield span

    def _find_last_turn(
        self, messages: Messages, whole: str, opening: int = 0, left_out: int = 0
    ) -> tuple[int, int] | None:
        """The messages' text lacks `left_out` characters of the whole, after its first `opening`."""
        before, after = self._render(messages[:-1], True), self._to_end_of_turn(messages)
        agrees = whole.startswith(after[:opening]) and whole.startswith(after[opening:], opening + left_out)
        return (len(before) + left_out, len(after) + left_out) if agrees and after.startswith(before.rstrip()) else None

    def _to_end_of_turn(self, messages: Messages) -> str:
        """Some templates close the whole text with a further end token, which belongs to no turn."""
        text = self._render(messages, False).rstrip()
        closing = self._tokenizer.mark_special(self._tokenizer.named_tokens.get("eos_token", ""))
        if text.endswith(closing) and not self._render(messages, True).startswith(text):
            return text.removesuffix(closing).rstrip()
        return text

    def _render(self, messages: Messages, ask: bool) -> str:
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        tokenizer = self._tokenizer
        shielded = [{**message, "content": tokenizer.escape_special(message["content"])} for message in messages]
        variables: dict[str, Any] = {"strftime_now": tokenizer.today.strftime} if tokenizer.today else {}
        variables |= tokenizer.named_tokens
        try:
            (text,), _ = render_jinja_template(
                [shielded], chat_template=tokenizer.chat_template, add_generation_prompt=ask, **variables
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"The chat template fails: {error}") from error
        return tokenizer.mark_special(text)
