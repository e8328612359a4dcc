"""Conversations as ids, through the tokenizer's chat template."""

import functools
from collections.abc import Mapping, Sequence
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

    def encode(self, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which of them are the assistant's words and end token.

        Most templates do not mark those, so a turn is what the text grows by, from the prompt for it to its end.
        """
        whole = self._render(messages, False)
        ids, ends = map(np.array, self._tokenizer.encode_marked(whole))
        assistant_mask = np.zeros(len(ids), bool)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                before, after = self._render(messages[:index], True), self._to_end_of_turn(messages[: index + 1])
                if not (after.startswith(before.rstrip()) and whole.startswith(after)):
                    raise UserError("The chat template rewrites earlier turns, so the assistant's cannot be found.")
                assistant_mask |= (ends > len(before)) & (ends <= len(after))
        return ids.astype(np.int32), assistant_mask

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
        try:
            (text,), _ = render_jinja_template(
                [shielded], chat_template=tokenizer.chat_template, add_generation_prompt=ask, **tokenizer.named_tokens
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"The chat template fails: {error}") from error
        return tokenizer.mark_special(text)
