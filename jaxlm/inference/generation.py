"""From prompts to text, at once or turn by turn."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlm.config import ModelConfig, updated
from jaxlm.config.sections import Sampling, stated_sampling
from jaxlm.errors import UserError
from jaxlm.inference.decoding import decode
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat, find_omissions
from jaxlm.tokenizer.loading import require_fit
from jaxlm.tokenizer.messages import Dialogue, read_messages, read_tools
from jaxlm.tokenizer.template import QUESTION

log = logging.getLogger(__name__)

_MOST_ROWS = 64
_SEED_STRIDE = 2_654_435_761  # so that no group of rows has the seed of a nearby step

OnText = Callable[[int, str], object]
Prompt = str | Sequence[Mapping[str, Any]]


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
    prompts: Prompt | Sequence[Prompt],
    *,
    on_text: OnText | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
    **sampling: float | str | Sequence[str],
) -> str | list[str]:
    """Continues one prompt, or several in a batch, and returns the new text of each.

    Args:
        model: From `jaxlm.load`.
        tokenizer: From `jaxlm.load`.
        prompts: A text, or a list of messages for the assistant to answer; or a list of either.
        on_text: Called with a prompt's index and each new piece of its text, as soon as that is certain.
        tools: JSON schemas, which the chat template is given with the messages.
        **sampling: `max_new_tokens` (100), `temperature` (0.8; 0 is greedy), `top_k` (0: off), `top_p` (1),
            `min_p` (0), `repetition_penalty` (1), `stop` (strings to end before) and `seed` (0). What the model's
            `generation_config.json` states takes the place of these defaults.
    """
    if tokenizer is None:
        raise UserError("The model has no tokenizer. Name one with jaxlm.load(ref, tokenizer=...).")
    if isinstance(prompts, Mapping):
        raise UserError("A prompt is a text or a list of messages, and not one dict. Put a single message in a list.")
    batch: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    is_single = isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in batch)
    batch = [prompts if isinstance(prompts, str) else batch] if is_single else batch
    settings = updated(Sampling(), sampling_of(model) | sampling)
    if all(isinstance(prompt, str) for prompt in batch):
        if tools and batch:
            raise UserError("tools are for the chat template. Give the prompt as a list of messages.")
        completions = complete(model, tokenizer, batch, settings, on_text)
    else:
        completions = _answer(model, tokenizer, batch, tools, settings, on_text)
    texts = [completion.text for completion in completions]
    return texts[0] if is_single else texts


def generate_ids(model: LanguageModel, prompts: Sequence[Sequence[int]], **sampling: float) -> list[list[int]]:
    """Continues rows of ids, and returns the new ids of each, with the end token if one was drawn.

    It is for a `rollout`, where text would not give back the ids that were sampled. Repeats of a prompt differ.

    Args:
        model: From `jaxlm.load`, or `run.model`. It stops at its `config.eos_token_id`.
        prompts: Any number, of any lengths.
        **sampling: As for `generate`, but without `stop` and the model's `generation_config.json`.
    """
    settings, rows = updated(Sampling(), sampling), [[int(token) for token in prompt] for prompt in prompts]
    if settings.stop:
        raise UserError("stop is for text, and generate_ids has no tokenizer. Use jaxlm.generate.")
    vocab_size = model.config.vocab_size
    if not all(0 < len(row) <= model.context and 0 <= min(row) <= max(row) < vocab_size for row in rows):
        raise UserError(f"Each prompt must have from 1 to {model.context} ids, from 0 to {vocab_size - 1}.")
    drawn: list[list[int]] = []
    size = min(1 << (len(rows) - 1).bit_length(), _MOST_ROWS)  # few sizes, since each is compiled
    for first in range(0, len(rows), size):
        some, seed = rows[first : first + size], (settings.seed + first * _SEED_STRIDE) % 2**32
        group: list[list[int]] = [[] for _ in range(size)]
        filled = some + some[-1:] * (size - len(some))
        for tokens in decode(model, filled, dataclasses.replace(settings, seed=seed), model.config.eos_token_id):
            if min(tokens) >= len(some):
                break
            for row, token in tokens.items():
                group[row].append(token)
        drawn += group[: len(some)]
    return drawn


def sampling_of(model: LanguageModel) -> dict[str, Any]:
    """The settings that the model's generation_config.json states."""
    return stated_sampling(json.loads(model.provenance.generation_config))


def _require_all_written(chat: Chat, dialogue: Dialogue) -> None:
    """Templates drop the reasoning of earlier turns on purpose. The model would never see anything else they drop."""
    omissions = sorted(omission for omission in find_omissions(chat, dialogue) if omission.part != "reasoning")
    lost = [f"the {part} of a {dialogue.messages[index]['role']} message" for index, part in omissions]
    if dialogue.variables.get("tools") and "tools" not in chat.template.source:
        lost.append("tools")
    if lost:
        raise UserError(
            f"The chat template leaves out {lost[0]}, so the model would not be told. Write that into a user message, "
            "or name a tokenizer whose template has it."
        )


def _answer(
    model: LanguageModel,
    tokenizer: Tokenizer,
    conversations: list[Any],
    tools: object,
    sampling: Sampling,
    on_text: OnText | None,
) -> list[Completion]:
    for prompt in conversations:
        if not isinstance(prompt, list | tuple) or not prompt or not isinstance(prompt[0], Mapping):
            raise UserError(
                f"A prompt is a text, and not {prompt!r:.60}; or all are lists of messages. "
                "tokenizer.decode turns ids into a text."
            )
    require_fit(tokenizer, model.config.vocab_size)
    chat, variables = Chat(tokenizer), {"tools": read_tools(tools)} if tools else {}
    if re.search("[\ud800-\udfff]", json.dumps([conversations, variables], ensure_ascii=False, default=str)):
        raise UserError("A message is not valid UTF-8: it holds half of a surrogate pair. Remove that.")
    dialogues = [Dialogue(read_messages(messages), variables) for messages in conversations]
    for dialogue in dialogues:
        _require_all_written(chat, dialogue)
    prompt_ids = [chat.prompt(dialogue) for dialogue in dialogues]
    return continue_ids(model, tokenizer, prompt_ids, sampling, on_text, end_ids=chat.turn_ends)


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
    end_ids: Sequence[int] = (),
) -> list[Completion]:
    """A text ends at any of `end_ids`, as at the model's own end tokens."""
    if not model.config.causal:
        raise UserError("BERT fills in masks, and cannot continue a text. `jaxlm evaluate` scores it.")
    if any(len(ids) > model.context for ids in prompt_ids):
        room = "that the soft prompt leaves" if model.prompt_length else "of the model's context"
        raise UserError(f"A prompt is beyond the {model.context} tokens {room}. Shorten it.")
    completions = [Completion("") for _ in prompt_ids]
    stop_ids = {token for token in (*model.config.eos_token_id, tokenizer.eos_id, *end_ids) if token is not None}
    stops = [stop for stop in sampling.stop if stop]

    def update(row: int, final: bool) -> None:
        completion = completions[row]
        text = tokenizer.decode_after(prompt_ids[row], [x for x in completion.token_ids if x not in stop_ids])
        text = text if final else text.rstrip("\ufffd")  # the next token may complete a character
        if ends := [text.index(stop) for stop in stops if stop in text]:
            text, completion.finish_reason = text[: min(ends)], "stop"
        elif not final:  # or a stop string
            begun = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
            text = text[: len(text) - max(begun, default=0)]
        if on_text and len(text) > len(completion.text):
            on_text(row, text[len(completion.text) :])
        completion.text = text

    for tokens in decode(model, prompt_ids, sampling, stop_ids) if prompt_ids else ():
        for row, token in tokens.items():
            if completions[row].finish_reason == "stop":
                continue
            completions[row].token_ids.append(token)
            if token in stop_ids:
                completions[row].finish_reason = "stop"
            elif on_text or stops:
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
                f"{config.max_position_embeddings}. Shorten it or, if the model was made for more, raise "
                "max_position_embeddings with --set."
            )
    return encoded


class Conversation:
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, system: str | None = None) -> None:
        self._model, self._tokenizer, self._chat = model, tokenizer, Chat(tokenizer)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        if system:
            _require_all_written(self._chat, Dialogue([*self._opening, QUESTION], {}))

    def reply(self, text: str, sampling: Sampling, on_text: OnText | None = None) -> Completion:
        turns = [*self._turns, {"role": "user", "content": text}]
        ids = self._chat.prompt(Dialogue(self._opening + turns, {}))
        while len(ids) >= self._model.context:
            if len(turns) == 1:
                raise UserError(
                    f"That makes {len(ids)} tokens, beyond the context of {self._model.context}. Shorten it."
                )
            log.info("The context is full, so the oldest exchange is forgotten.")
            del turns[:2]
            ids = self._chat.prompt(Dialogue(self._opening + turns, {}))
        (answer,) = continue_ids(self._model, self._tokenizer, [ids], sampling, on_text, end_ids=self._chat.turn_ends)
        self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        return dataclasses.replace(answer, prompt=text)
