"""From prompts to text, at once or turn by turn."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jaxlm.config import ModelConfig, updated
from jaxlm.config.sampling import Sampling
from jaxlm.errors import UserError
from jaxlm.inference.decoding import decode
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.loading import require_fit

log = logging.getLogger(__name__)

OnText = Callable[[int, str], object]


@dataclass
class Completion:
    prompt: str
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """The new tokens, with the stop id if one was drawn."""
    finish_reason: str = "length"


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer | None,
    prompts: str | Sequence[str],
    *,
    on_text: OnText | None = None,
    **sampling: float,
) -> str | list[str]:
    """Continues one prompt, or several in a batch, and returns the new text of each.

    Args:
        model: From `jaxlm.load`.
        tokenizer: From `jaxlm.load`.
        prompts: A text, or a list of them.
        on_text: Called with a prompt's index and each new piece of its text, as soon as that is certain.
        **sampling: `max_new_tokens` (100), `temperature` (0.8; 0 is greedy), `top_k` (0: off), `top_p` (1)
            and `seed` (0).
    """
    if tokenizer is None:
        raise UserError("The model has no tokenizer. Name one with jaxlm.load(ref, tokenizer=...).")
    batch = [prompts] if isinstance(prompts, str) else list(prompts)
    if wrong := [prompt for prompt in batch if not isinstance(prompt, str)]:
        raise UserError(f"A prompt is a text, and not {wrong[0]!r:.60}. tokenizer.decode turns ids into one.")
    completions = complete(model, tokenizer, batch, updated(Sampling(), sampling), on_text)
    texts = [completion.text for completion in completions]
    return texts[0] if isinstance(prompts, str) else texts


def complete(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    sampling: Sampling,
    on_text: OnText | None = None,
) -> list[Completion]:
    completions = continue_ids(model, tokenizer, encode_prompts(model.config, tokenizer, prompts), sampling, on_text)
    return [dataclasses.replace(one, prompt=prompt) for one, prompt in zip(completions, prompts, strict=True)]


def continue_ids(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt_ids: list[list[int]],
    sampling: Sampling,
    on_text: OnText | None = None,
    *,
    stop_id: int | None = None,
    until: Sequence[str] = (),
) -> list[Completion]:
    """A text ends at `stop_id` as at the model's own end tokens, and before any of `until`."""
    if not model.config.causal:
        raise UserError("BERT fills in masks, and cannot continue a text. `jaxlm evaluate` scores it.")
    if any(len(ids) > model.context for ids in prompt_ids):
        raise UserError(f"A prompt is beyond the {model.context} tokens that the soft prompt leaves. Shorten it.")
    completions = [Completion("") for _ in prompt_ids]
    stop_ids = {token for token in (*model.config.eos_token_id, tokenizer.eos_id, stop_id) if token is not None}

    def update(row: int, final: bool) -> None:
        completion = completions[row]
        text = _continuation(
            tokenizer, prompt_ids[row], [token for token in completion.token_ids if token not in stop_ids]
        )
        text = text if final else text.rstrip("\ufffd")  # the next token may complete a character
        if ends := [text.index(stop) for stop in until if stop and stop in text]:
            text, completion.finish_reason = text[: min(ends)], "stop"
        if on_text and len(text) > len(completion.text):
            on_text(row, text[len(completion.text) :])
        completion.text = text

    for tokens in decode(model, prompt_ids, sampling, stop_ids) if prompt_ids else ():
        for row, token in tokens.items():
            completions[row].token_ids.append(token)
            if token in stop_ids:
                completions[row].finish_reason = "stop"
            elif on_text or until:
                update(row, final=False)
        if all(completion.finish_reason == "stop" for completion in completions):
            break
    for row in range(len(prompt_ids)):
        update(row, final=True)
    return completions


def encode_prompts(config: ModelConfig, tokenizer: Tokenizer, prompts: Sequence[str]) -> list[list[int]]:
    """An empty prompt stands for the start of a document."""
    require_fit(tokenizer, config.vocab_size)
    encoded = []
    for prompt in prompts:
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise UserError(f"The prompt {prompt[:40]!r} is not valid UTF-8. Check the terminal's encoding.")
        encoded.append(tokenizer.encode(prompt) or [tokenizer.end_id])
        if len(encoded[-1]) > config.max_position_embeddings:
            raise UserError(
                f"The prompt {prompt[:40]!r}... has {len(encoded[-1])} tokens, beyond the model's context of "
                f"{config.max_position_embeddings}. Shorten it."
            )
    return encoded


def _continuation(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Decodes `new` after the end of the prompt, because some tokenizers drop the space at the start of a text."""
    before, after = tokenizer.decode(prompt[-8:]), tokenizer.decode(prompt[-8:] + new)
    return after[len(before) :] if after.startswith(before) else tokenizer.decode(new)


class Conversation:
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, system: str | None = None) -> None:
        self._model, self._tokenizer, self._chat = model, tokenizer, Chat(tokenizer)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def reply(self, text: str, sampling: Sampling, on_text: OnText | None = None) -> Completion:
        turns = [*self._turns, {"role": "user", "content": text}]
        ids = self._chat.prompt(self._opening + turns)
        while len(ids) >= self._model.context:
            if len(turns) == 1:
                raise UserError(
                    f"That makes {len(ids)} tokens, beyond the context of {self._model.context}. Shorten it."
                )
            log.info("The context is full, so the oldest exchange is forgotten.")
            del turns[:2]
            ids = self._chat.prompt(self._opening + turns)
        (answer,) = continue_ids(self._model, self._tokenizer, [ids], sampling, on_text, stop_id=self._chat.turn_end)
        self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        return dataclasses.replace(answer, prompt=text)
