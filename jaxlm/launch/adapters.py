"""Sets up an adapter, which is LoRA or a soft prompt: its initial weights, and the tokens whose rows it trains."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.config import Config
from jaxlm.console import abridge
from jaxlm.convert.references import open_adapter, open_model
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.models.adapters import PROMPT, PROMPT_START
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat

log = logging.getLogger(__name__)


def require_shareable_prompt(refs: Sequence[str], models: Sequence[StoredModel]) -> None:
    """Refuses models that cannot share one soft prompt, because their width, kind or tokenizer differs."""

    def describe(model: StoredModel) -> str:
        return f"a {model.config.model_type} of width {model.config.hidden_size}"

    first = models[0]
    for ref, model in zip(refs[1:], models[1:], strict=True):
        if (model.config.hidden_size, model.config.causal) != (first.config.hidden_size, first.config.causal):
            raise UserError(
                f"{refs[0]} is {describe(first)}, and {ref} is {describe(model)}. They cannot share a soft prompt."
            )
        if model.tokenizer and first.tokenizer and model.tokenizer.fingerprint != first.tokenizer.fingerprint:
            raise UserError(f"{ref} has another tokenizer than {refs[0]}, so they cannot share a soft prompt.")


def initial_adapter(
    config: Config, shapes: Mapping[str, Any], bases: Sequence[StoredModel], tokenizer: Tokenizer
) -> dict[str, np.ndarray]:
    """Makes the adapter's weights for a new run. LoRA starts as no change: B is zero, and A is drawn as in PEFT."""
    if config.adapter.kind == "prompt":
        return dict.fromkeys((PROMPT, PROMPT_START), _initial_prompt(config, bases, tokenizer))

    base = bases[0].read()
    token_ids = find_tokens(config.adapter.tokens or (), tokenizer)

    def make(name: str, shape: tuple[int, int]) -> np.ndarray:
        module, _, part = name.rpartition(".")
        if part == "lora_A":
            bound = shape[1] ** -0.5
            return np.random.default_rng([config.train.seed, zlib.crc32(name.encode())]).uniform(-bound, bound, shape)
        if part == "lora_B":
            return np.zeros(shape)
        if part == "rows":
            return base[f"{module}.weight"][token_ids]
        if part == "ids":
            return np.array(token_ids)
        return base[name]  # a module of adapter.modules_to_save

    return {name: make(name, like.shape) for name, like in shapes.items()}


def choose_trained_tokens(
    config: Config, base: StoredModel, tokenizer: Tokenizer, is_new_run: bool
) -> tuple[str, ...] | None:
    """Returns `adapter.tokens` for LoRA. If that is not set, a new run trains the tokens that its base never saw."""
    adapter = config.adapter
    untrained = _find_untrained_tokens(config, base, tokenizer)
    saved_modules = {"embed_tokens", "lm_head"} & set(adapter.modules_to_save)
    if len(saved_modules) == 2 or (saved_modules and config.model.tie_word_embeddings):  # every row is trained anyway
        return adapter.tokens
    if adapter.tokens is None and is_new_run:
        spellings = [tokenizer.spell(token) for token in untrained]
        if spellings:
            log.info("The base has not learnt %s, so their rows are trained too.", abridge(spellings, 8))
        return tuple(spellings)

    trained = set(find_tokens(adapter.tokens or (), tokenizer))
    new_and_left_out = [tokenizer.spell(token) for token in sorted(set(base.new_tokens) - trained)]
    if new_and_left_out:
        raise UserError(
            f"The base has no trained rows for {abridge(new_and_left_out)}, and adapter.tokens leaves them out. "
            "Add them, or leave out --adapter.tokens."
        )
    left_out = [tokenizer.spell(token) for token in untrained if token not in trained]
    if left_out:
        log.warning(
            "The base has not learnt %s, and this adapter does not train their rows, so the model may never end its "
            "turn. Start a run with them in --adapter.tokens, or without that flag.",
            abridge(left_out),
        )
    return adapter.tokens


def uses_template(config: Config, tokenizer: Tokenizer) -> bool:
    tasks = {stage.data.task for stage in config.in_each_stage()}
    return "chat" in tasks or (not tasks.isdisjoint({"preference", "prompt"}) and bool(tokenizer.chat_template))


def find_tokens(spellings: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    ids: dict[int, str] = {}
    for spelling in spellings:
        token = tokenizer.find_token(spelling)
        if token is None:
            raise UserError(
                f"adapter.tokens has {spelling!r}, which is not a single token. Spell it as the tokenizer does."
            )
        if token in ids:
            raise UserError(
                f"adapter.tokens has {spelling!r}, which is the same token as {ids[token]!r}. Name it once."
            )
        ids[token] = spelling
    return list(ids)


def _find_untrained_tokens(config: Config, base: StoredModel, tokenizer: Tokenizer) -> list[int]:
    """The tokens that the base's tokenizer lacks, and those of a chat template that the base was not tuned with.

    A base model often has a template's tokens in its vocabulary, and even the template. What gives it away is that
    the template's end-of-turn token is not among its end tokens.
    """
    untrained = set(base.new_tokens)
    if not uses_template(config, tokenizer):
        return sorted(untrained)
    chat = Chat(tokenizer)
    base_tokenizer = base.tokenizer or tokenizer
    end_ids = set(base.config.eos_token_id)
    if base.tokenizer and base.tokenizer.eos_id is not None:  # the run's tokenizer may give that token another id
        end_ids.add(tokenizer.vocabulary.get(base.tokenizer.spell(base.tokenizer.eos_id), -1))
    was_chat_tuned = chat.turn_ends[0] in end_ids and base_tokenizer.chat_templates == tokenizer.chat_templates
    if not was_chat_tuned:
        untrained |= set(chat.added_tokens) - end_ids - set(tokenizer.opening)
    return sorted(untrained)


def _initial_prompt(config: Config, bases: Sequence[StoredModel], tokenizer: Tokenizer) -> np.ndarray:
    adapter = config.adapter
    shape = (adapter.length, config.model.hidden_size)
    if adapter.init_prompt:
        saved = open_adapter(adapter.init_prompt, config.model).weights.get(PROMPT)
        if saved is None or saved.shape != shape:
            found = "no soft prompt" if saved is None else f"{len(saved)} vectors of width {saved.shape[1]}"
            raise UserError(f"{adapter.init_prompt} holds {found}, and this run needs {shape}. See --adapter.length.")
        return saved

    models = list(bases)
    if adapter.init_models:
        models = [open_model(ref) for ref in adapter.init_models]
        require_shareable_prompt([config.init_from[0], *adapter.init_models], [bases[0], *models])
    if adapter.init_text:
        return _embed_text(config, adapter.init_text, models, tokenizer)
    std = bases[0].read()["embed_tokens.weight"].astype(np.float32).std() * config.model.embedding_scale
    return np.random.default_rng(config.train.seed).normal(0, std, shape)


def _embed_text(config: Config, text: str, models: Sequence[StoredModel], tokenizer: Tokenizer) -> np.ndarray:
    """Embeds a text that is repeated or cut to the prompt's length, and combines the models' embeddings of it."""
    adapter = config.adapter
    (ids,) = tokenizer.encode_plain([text])
    if not ids:
        raise UserError(f"adapter.init_text {text!r} has no tokens. Give it some words.")
    if adapter.init_embeddings == "first":
        models = models[:1]
    embeddings = []
    for model in models:
        vectors = model.read()["embed_tokens.weight"][np.resize(ids, adapter.length)]
        embeddings.append(vectors.astype(np.float32) * model.config.embedding_scale)
    if adapter.init_embeddings == "chunks":
        chunks = [np.array_split(vectors, len(models))[index] for index, vectors in enumerate(embeddings)]
        return np.concatenate(chunks)
    return np.mean(embeddings, axis=0)
