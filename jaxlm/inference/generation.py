"""Generates text from prompts or chat messages: tokenizing, stop strings, streaming and multi-turn conversations."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlm.config import ModelConfig, updated
from jaxlm.config.sections import Sampling, stated_sampling
from jaxlm.errors import UserError, require_valid_unicode
from jaxlm.inference.decoding import decode
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat, require_nothing_dropped
from jaxlm.tokenizer.loading import require_within_vocabulary
from jaxlm.tokenizer.messages import Dialogue, read_messages, read_tools
from jaxlm.tokenizer.template import QUESTION

log = logging.getLogger(__name__)

OnText = Callable[[int, str], object]
"""A streaming callback, which is given a prompt's index and a new piece of its text."""
Prompt = str | Sequence[Mapping[str, Any]]


@dataclass
class Completion:
    prompt: str
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """The new tokens, including the stop id if one was drawn."""
    finish_reason: str = "length"
    """It is "stop" if the text ended at a stop id or a stop string."""
    entropy: float = 0.0
    """If it was asked for, the entropy of the distribution of each token, summed over the tokens."""


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer | None,
    prompts: Prompt | Sequence[Prompt],
    *,
    on_text: OnText | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
    **sampling: float | str | Sequence[str],
) -> str | list[str]:
    """Continues one prompt and returns the new text, or continues a list of prompts and returns a list.

    Args:
        model: A model from `jaxlm.load`.
        tokenizer: The tokenizer from `jaxlm.load`.
        prompts: A prompt is a text to continue, or a list of messages for the assistant to answer. Give one prompt, or
            a list of prompts of the same kind.
        on_text: A function for streaming. It is called with a prompt's index and each new piece of its text, as soon as
            that piece can no longer change.
        tools: The JSON schemas of the tools, which are passed to the chat template along with the messages.
        **sampling: `max_new_tokens` (100), `temperature` (0.8; 0 is greedy), `top_k` (0: off), `top_p` (1),
            `min_p` (0), `repetition_penalty` (1), `stop` (strings before which the text ends) and `seed` (0). Values in
            the model's `generation_config.json` replace these defaults.
    """
    if tokenizer is None:
        raise UserError("The model has no tokenizer. Name one with jaxlm.load(ref, tokenizer=...).")
    batch, is_single = _as_batch(prompts)
    settings = updated(Sampling(), default_sampling(model) | sampling)
    if all(isinstance(prompt, str) for prompt in batch):
        if tools and batch:
            raise UserError("tools= needs a list of messages as the prompt, since a text skips the chat template.")
        completions = complete(model, tokenizer, batch, settings, on_text)
    else:
        completions = _answer_chats(model, tokenizer, batch, tools, settings, on_text)
    texts = [completion.text for completion in completions]
    return texts[0] if is_single else texts


def _as_batch(prompts: Prompt | Sequence[Prompt]) -> tuple[list[Any], bool]:
    """Returns a list of prompts, and whether the user gave a single prompt instead of a list of them."""
    if isinstance(prompts, Mapping):
        raise UserError("A prompt is a text or a list of messages, and not one dict. Put a single message in a list.")
    if isinstance(prompts, str):
        return [prompts], True
    items = list(prompts)
    if any(isinstance(item, Mapping) for item in items):  # they are the messages of one conversation
        return [items], True
    return items, False


def generate_ids(model: LanguageModel, prompts: Sequence[Sequence[int]], **sampling: float) -> list[list[int]]:
    """Continues lists of token ids, and returns the new ids of each, including the end token if one was drawn.

    Use it in a `rollout`, because tokenizing generated text does not always give back the ids that were sampled. If a
    prompt is repeated, each copy gets its own sample.

    Args:
        model: A model from `jaxlm.load`, or `run.model`. It stops at its `config.eos_token_id`.
        prompts: Any number of prompts, which may differ in length.
        **sampling: The settings of `generate`, except `stop`. The model's `generation_config.json` is not used.
    """
    settings = updated(Sampling(), sampling)
    if settings.stop:
        raise UserError("stop is matched against text, and generate_ids has no tokenizer. Use jaxlm.generate.")
    rows = [_check_prompt_ids(model, prompt) for prompt in prompts]
    results: list[list[int]] = [[] for _ in rows]
    for tokens in decode(model, rows, settings, model.config.eos_token_id):
        for row, token in tokens.items():
            results[row].append(token)
    return results


def _check_prompt_ids(model: LanguageModel, prompt: Sequence[int]) -> list[int]:
    ids = [int(token) for token in prompt]
    if not 1 <= len(ids) <= model.context:
        raise UserError(f"A prompt has {len(ids)} ids. Each prompt must have from 1 to {model.context} ids.")
    if min(ids) < 0 or max(ids) >= model.config.vocab_size:
        raise UserError(
            f"A prompt's ids run from {min(ids)} to {max(ids)}. Each prompt must have ids from 0 to "
            f"{model.config.vocab_size - 1}, from the model's own tokenizer."
        )
    return ids


def default_sampling(model: LanguageModel) -> dict[str, Any]:
    """Returns the sampling settings in the model's generation_config.json."""
    return stated_sampling(json.loads(model.provenance.generation_config))


def complete(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    sampling: Sampling,
    on_text: OnText | None = None,
) -> list[Completion]:
    """Continues plain texts, without a chat template."""
    prompt_ids = encode_prompts(model.config, tokenizer, prompts)
    completions = continue_ids(model, tokenizer, prompt_ids, sampling, on_text)
    for completion, prompt in zip(completions, prompts, strict=True):
        completion.prompt = prompt
    return completions


def encode_prompts(config: ModelConfig, tokenizer: Tokenizer, prompts: Sequence[str]) -> list[list[int]]:
    """Tokenizes prompts, and refuses any that is too long. An empty prompt means the start of a new document."""
    require_within_vocabulary(tokenizer, config.vocab_size)
    encoded = []
    for prompt in prompts:
        require_valid_unicode(prompt, f"The prompt {prompt[:40]!r}")
        ids = tokenizer.encode(prompt) or [tokenizer.end_id]
        if len(ids) > config.max_position_embeddings:
            raise UserError(
                f"The prompt {prompt[:40]!r}... has {len(ids)} tokens, beyond the model's context of "
                f"{config.max_position_embeddings}. Shorten it or, if the model was made for more, raise "
                "max_position_embeddings with --set."
            )
        encoded.append(ids)
    return encoded


def continue_ids(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt_ids: list[list[int]],
    sampling: Sampling,
    on_text: OnText | None = None,
    *,
    end_ids: Sequence[int] = (),
) -> list[Completion]:
    """Generates text after tokenized prompts. A text ends at the model's own end tokens, and at any of `end_ids`."""
    completions = dict(stream_completions(model, tokenizer, prompt_ids, sampling, [end_ids] * len(prompt_ids), on_text))
    return [completions[row] for row in range(len(prompt_ids))]


def stream_completions(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt_ids: list[list[int]],
    sampling: Sampling,
    end_ids: Sequence[Sequence[int]],
    on_text: OnText | None = None,
    copy_numbers: Sequence[int] | None = None,
    measure_entropy: bool = False,
) -> Iterator[tuple[int, Completion]]:
    """Yields each prompt's index and completion as soon as that has ended, which need not be in order.

    `end_ids` has the further end tokens of each prompt. `copy_numbers` is as for `decode`.
    """
    if not model.config.causal:
        raise UserError("BERT fills in masks, and cannot continue a text. Use `jaxlm evaluate` to score it.")
    if not prompt_ids:
        return
    longest = max(len(ids) for ids in prompt_ids)
    if longest > model.context:
        room = "that the soft prompt leaves" if model.prompt_length else "of the model's context"
        raise UserError(f"A prompt has {longest} tokens, beyond the {model.context} tokens {room}. Shorten it.")

    model_end_ids = {*model.config.eos_token_id, tokenizer.eos_id}
    stop_strings = [stop for stop in sampling.stop if stop]
    completions = [Completion("") for _ in prompt_ids]

    def is_end_token(row: int, token: int) -> bool:
        return token in model_end_ids or token in end_ids[row]

    def update_text(row: int, final: bool) -> None:
        completion = completions[row]
        text_ids = [token for token in completion.token_ids if not is_end_token(row, token)]
        text = tokenizer.decode_after(prompt_ids[row], text_ids)
        if not final:
            text = text.rstrip("\ufffd")  # the next token may complete a partial UTF-8 character
        stop_positions = [text.index(stop) for stop in stop_strings if stop in text]
        if stop_positions:
            text = text[: min(stop_positions)]
            completion.finish_reason = "stop"
        elif not final:
            text = _without_partial_stop(text, stop_strings)
        if on_text and len(text) > len(completion.text):
            on_text(row, text[len(completion.text) :])
        completion.text = text

    ended: set[int] = set()
    entropies = [0.0] * len(prompt_ids)
    for tokens in decode(model, prompt_ids, sampling, (), copy_numbers, ended, entropies if measure_entropy else None):
        for row, token in tokens.items():
            completion = completions[row]
            completion.token_ids.append(token)
            if is_end_token(row, token):
                completion.finish_reason = "stop"
            elif on_text or stop_strings:
                update_text(row, final=False)
            if completion.finish_reason == "stop" or len(completion.token_ids) == sampling.max_new_tokens:
                update_text(row, final=True)
                completion.entropy = entropies[row]
                ended.add(row)
                yield row, completion


def _without_partial_stop(text: str, stop_strings: list[str]) -> str:
    """Holds back an ending that may grow into a stop string. With the stop string "END", "a EN" becomes "a "."""
    held_back = 0
    for stop in stop_strings:
        for length in range(1, len(stop)):
            if text.endswith(stop[:length]):
                held_back = max(held_back, length)
    return text[: len(text) - held_back]


def _answer_chats(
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
                f"Cannot use {prompt!r:.60} as a prompt. Give either only texts or only lists of messages. "
                "To turn token ids into a text, use tokenizer.decode."
            )
    require_within_vocabulary(tokenizer, model.config.vocab_size)
    chat = Chat(tokenizer)
    variables = {"tools": read_tools(tools)} if tools else {}
    require_valid_unicode(json.dumps([conversations, variables], ensure_ascii=False, default=str), "A message")
    dialogues = [Dialogue(read_messages(messages), variables) for messages in conversations]
    for dialogue in dialogues:
        require_nothing_dropped(chat, dialogue)
    prompt_ids = [chat.prompt(dialogue) for dialogue in dialogues]
    return continue_ids(model, tokenizer, prompt_ids, sampling, on_text, end_ids=chat.turn_ends)


class Conversation:
    """A multi-turn chat. When it outgrows the model's context, the oldest exchanges are dropped."""

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, system: str | None = None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._chat = Chat(tokenizer)
        self._system_messages: list[dict[str, str]] = []
        self._turns: list[dict[str, str]] = []
        if system:
            self._system_messages.append({"role": "system", "content": system})
            require_nothing_dropped(self._chat, Dialogue([*self._system_messages, QUESTION], {}))

    def reply(self, text: str, sampling: Sampling, on_text: OnText | None = None) -> Completion:
        """Answers the user's next message, and adds both to the conversation."""
        turns = [*self._turns, {"role": "user", "content": text}]
        ids = self._encode(turns)
        while len(ids) >= self._model.context:
            if len(turns) == 1:
                raise UserError(
                    f"That message makes a prompt of {len(ids)} tokens, which leaves no room for an answer in the "
                    f"model's context of {self._model.context}. Shorten it."
                )
            log.info("The context is full, so the oldest exchange is forgotten.")
            del turns[:2]
            ids = self._encode(turns)
        (answer,) = continue_ids(self._model, self._tokenizer, [ids], sampling, on_text, end_ids=self._chat.turn_ends)
        self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        return dataclasses.replace(answer, prompt=text)

    def forget(self) -> None:
        """Begins a new conversation, with the same system message."""
        self._turns = []

    def _encode(self, turns: list[dict[str, str]]) -> list[int]:
        return self._chat.prompt(Dialogue(self._system_messages + turns, {}))
