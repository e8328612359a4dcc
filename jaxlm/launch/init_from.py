"""Takes a new run's architecture, tokenizer and weights from the models of `--init-from`."""

import dataclasses
import fnmatch
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.config import Config, ModelConfig, updated
from jaxlm.config.model import CONTEXT, TOKEN_IDS
from jaxlm.config.values import differences, flatten
from jaxlm.console import abridge
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import EMBEDDING, StoredModel, grow_vocabulary, override_config
from jaxlm.convert.token_rows import follow_tokens, without_dropped_tokens
from jaxlm.errors import UserError
from jaxlm.launch.adapters import require_shareable_prompt
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import load_tokenizer

log = logging.getLogger(__name__)


class InitFrom(NamedTuple):
    """The opened models, and the settings that they bring. `Origin` explains each field."""

    models: list[StoredModel]
    tokenizer: Tokenizer | None
    inherited: dict[str, Any]
    fixed: dict[str, Any]


def open_init_from(
    base: Config, settings: Config, flags: Mapping[str, Any], stored_models: Sequence[ModelConfig]
) -> InitFrom:
    """`settings` is `base` with the flags. `stored_models` is empty unless a run restarts from its stored settings."""
    refs = settings.init_from
    is_restart = bool(stored_models)
    model_flags = {name: value for name, value in flags.items() if name.startswith("model.")}
    vocab_size = None
    if settings.from_scratch:  # no weights are taken, so the vocabulary may be smaller than the model's tokenizer
        vocab_size = model_flags.pop("model.vocab_size", stored_models[0].vocab_size if is_restart else None)

    model_overrides = [_stored_architecture(stored_models, index) | model_flags for index in range(len(refs))]
    models = [
        open_model(ref, settings.from_step, overrides=overrides, warn=False)
        for ref, overrides in zip(refs, model_overrides, strict=True)
    ]
    if "data.seq_len" in flags and CONTEXT not in model_flags:
        models = [_extend_context(model, settings.data.seq_len) for model in models]
    require_shareable_prompt(refs, models)

    tokenizer_ref = flags.get("data.tokenizer", _tokenizer_of_config(base, refs, is_restart))
    if not tokenizer_ref:
        tokenizer = models[0].require_tokenizer(refs[0])
        models = [grow_vocabulary(model, tokenizer.vocab_size) for model in models]
    elif tokenizer_ref != "bpe":
        tokenizer = without_dropped_tokens(load_tokenizer(tokenizer_ref), models[0])
        models = [
            _change_tokenizer(ref, model, overrides, tokenizer, settings)
            for ref, model, overrides in zip(refs, models, model_overrides, strict=True)
        ]
    elif settings.from_scratch:
        tokenizer = None  # it is trained on the data later
    else:
        raise UserError(
            f"The weights of {refs[0]} mean nothing with a new tokenizer. Add --from-scratch, or use its own."
        )
    for ref, model in zip(refs, models, strict=True):
        model.require_no_prompt(ref)
        if model.new_tokens and tokenizer and not settings.from_scratch:
            _require_trainable_rows(ref, abridge([tokenizer.spell(token) for token in model.new_tokens]), settings)

    context = min(model.config.max_position_embeddings for model in models) - settings.adapter.prompt_length
    inherited: dict[str, Any] = {
        "data.tokenizer": tokenizer_ref or refs[0],
        "data.seq_len": max(min(base.data.seq_len, context), 1),
    }
    if tokenizer_ref and settings.from_scratch:
        inherited["model.eos_token_id"] = ()  # the model's end tokens are ids of its old tokenizer
    fixed: dict[str, Any] = {"model.vocab_size": vocab_size or models[0].config.vocab_size}
    if len(models) == 1:
        fixed["from_step"] = models[0].step
    if base.init_from == refs and not is_restart:
        warn_of_ignored_model_settings(base.model, models[0].config, {*flags, *fixed})
    return InitFrom(models, tokenizer, inherited, fixed)


def _require_trainable_rows(ref: str, new_tokens: str, settings: Config) -> None:
    cause = f"The tokenizer has tokens that {ref} has not learnt ({new_tokens})"
    if settings.adapter.kind == "prompt":
        raise UserError(f"{cause}, and a soft prompt cannot train their rows. Use --adapter.kind lora.")
    stages = settings.in_each_stage()
    if all(any(fnmatch.fnmatchcase(EMBEDDING, pattern) for pattern in stage.train.freeze) for stage in stages):
        raise UserError(f"{cause}, and train.freeze keeps their rows from being trained. Do not freeze {EMBEDDING}.")


def warn_of_ignored_model_settings(configured: ModelConfig, used: ModelConfig, flags: Collection[str]) -> None:
    """A config file may describe a model, but the architecture of --init-from replaces that."""
    set_in_config = differences(ModelConfig(), configured).keys() - set(TOKEN_IDS)
    for name, (old, new) in differences(configured, used).items():
        if name in set_in_config and f"model.{name}" not in flags:
            log.warning(
                "--init-from makes model.%s %s, and not the config's %s. Only a flag changes it.", name, new, old
            )


def _stored_architecture(stored_models: Sequence[ModelConfig], index: int) -> dict[str, Any]:
    if index >= len(stored_models):
        return {}
    settings = flatten(stored_models[index], "model.")
    del settings["model.vocab_size"]  # it follows from the tokenizer again
    return settings


def _tokenizer_of_config(base: Config, refs: tuple[str, ...], is_restart: bool) -> str | None:
    """The tokenizer that a config file asks for in place of the model's own, if it does."""
    if base.init_from != refs:  # the file's tokenizer belongs to the model that the file names
        return None
    if base.data.tokenizer == refs[0]:
        return None
    if base.data.tokenizer == "bpe" and not is_restart:  # the default, and so no choice of the file's
        return None
    return base.data.tokenizer


def _extend_context(model: StoredModel, seq_len: int) -> StoredModel:
    """If the flags change the RoPE, the context grows to the length of a row, as it does in a stage or a branch."""
    has_new_rope = any(name.startswith("rope_") for name in model.changes)
    if seq_len <= model.config.max_position_embeddings or not has_new_rope:
        return model
    return dataclasses.replace(model, config=override_config(model.config, {"max_position_embeddings": seq_len}))


def _change_tokenizer(
    ref: str, model: StoredModel, overrides: Mapping[str, Any], tokenizer: Tokenizer, settings: Config
) -> StoredModel:
    """Gives a model another tokenizer. Each token keeps its row of the embedding, whatever its new id is."""
    if settings.from_scratch:
        return grow_vocabulary(model, tokenizer.vocab_size)
    model = follow_tokens(model, tokenizer, ref)
    if model.new_tokens:
        new = abridge([tokenizer.spell(token) for token in model.new_tokens])
        log.info("%d token(s) are new to %s, and start from their old pieces: %s.", len(model.new_tokens), ref, new)
    # Token ids that were given as flags refer to the new tokenizer already, so they must not be translated.
    ids = {name: overrides[f"model.{name}"] for name in TOKEN_IDS if f"model.{name}" in overrides}
    return dataclasses.replace(model, config=updated(model.config, ids))
