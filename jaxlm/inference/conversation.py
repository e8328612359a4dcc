"""A chat with a model, turn by turn."""

import dataclasses
import logging

from jaxlm.config.sampling import Sampling
from jaxlm.errors import UserError
from jaxlm.inference.generation import Completion, OnText, continue_ids
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, system: str | None = None) -> None:
        self._model, self._tokenizer, self._chat = model, tokenizer, Chat(tokenizer)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def reply(self, text: str, sampling: Sampling, on_text: OnText | None = None) -> Completion:
        turns = [*self._turns, {"role": "user", "content": text}]
        while len(ids := self._chat.prompt(self._opening + turns)) >= self._model.context:
            if len(turns) == 1:
                raise UserError(
                    f"That makes {len(ids)} tokens, beyond the context of {self._model.context}. Shorten it."
                )
            log.info("The context is full, so the oldest exchange is forgotten.")
            del turns[:2]
        (answer,) = continue_ids(self._model, self._tokenizer, [ids], sampling, on_text, stop_id=self._chat.turn_end)
        self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        return dataclasses.replace(answer, prompt=text)
