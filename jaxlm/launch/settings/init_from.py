"""Takes a new run's architecture, tokenizer and weights from the models of `init_from`."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.config import Config, ModelConfig, updated
from jaxlm.config.model import CONTEXT, TOKEN_IDS
from jaxlm.config.values import differences, flatten
from jaxlm.console import abridge
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, grow_vocabulary, override_config
from jaxlm.convert.token_rows import follow_tokens, without_dropped_tokens
from jaxlm.errors import UserError
from jaxlm.launch.adapters import require_alike
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import load_tokenizer

log = logging.getLogger(__name__)


class StartingPoint(NamedTuple):
    models: list[StoredModel]
    tokenizer: Tokenizer | None
    """None if one is to be trained."""
    inherited: dict[str, Any]
    settled: dict[str, Any]
    """The settings that they bring: those that give way to an override, and those that do not."""


def open_starting_point(
    base: Config, wanted: Config, overrides: Mapping[str, Any], earlier: Sequence[ModelConfig]
) -> StartingPoint:
    """`wanted` is `base` with the overrides, and `earlier` the models as a run that starts again had them."""
    refs = wanted.init_from
    typed = {name: value for name, value in overrides.items() if name.startswith("model.")}
    # Where no weights are taken, the vocabulary need not hold the source's tokenizer.
    vocab_size = typed.pop("model.vocab_size", earlier and earlier[0].vocab_size) if wanted.from_scratch else None
    kept = [{name: x for name, x in flatten(one, "model.").items() if name != "model.vocab_size"} for one in earlier]
    each = [own | typed for _, own in zip(refs, [*kept, *[{}] * len(refs)], strict=False)]
    models = [open_model(ref, wanted.from_step, overrides=own, warn=False) for ref, own in zip(refs, each, strict=True)]
    if "data.seq_len" in overrides and CONTEXT not in typed:
        models = [_extend_context(model, wanted.data.seq_len) for model in models]
    require_alike(refs, models)
    # A config file's tokenizer belongs to the model that the same file names.
    unsaid = (refs[0],) if earlier else (refs[0], "bpe")
    paired = base.data.tokenizer if base.init_from == refs and base.data.tokenizer not in unsaid else None
    own_tokenizer = overrides.get("data.tokenizer", paired)
    if own_tokenizer == "bpe" and not wanted.from_scratch:
        raise UserError(
            f"The weights of {refs[0]} mean nothing with a new tokenizer. Add --from-scratch, or use its own."
        )
    tokenizer = None
    if not own_tokenizer:
        tokenizer = models[0].require_tokenizer(refs[0])
        models = [grow_vocabulary(model, tokenizer.vocab_size) for model in models]
    elif own_tokenizer != "bpe":
        tokenizer = without_dropped_tokens(load_tokenizer(own_tokenizer), models[0])
        models = [_take_tokenizer(*one, tokenizer, wanted) for one in zip(refs, models, each, strict=True)]
    for ref, model in zip(refs, models, strict=True):
        model.require_no_prompt(ref)

    context = min(model.config.max_position_embeddings for model in models) - wanted.adapter.prompt_length
    inherited: dict[str, Any] = {
        "data.tokenizer": own_tokenizer or refs[0],
        "data.seq_len": max(min(base.data.seq_len, context), 1),
    }
    settled: dict[str, Any] = {"model.vocab_size": vocab_size or models[0].config.vocab_size}
    if len(models) == 1:
        settled["from_step"] = models[0].step
    if own_tokenizer and wanted.from_scratch:
        inherited["model.eos_token_id"] = ()  # these are ids of the source's tokenizer
    if base.init_from == refs and not earlier:
        report_unused(base.model, models[0].config, {*overrides, *settled})
    return StartingPoint(models, tokenizer, inherited, settled)


def _extend_context(model: StoredModel, seq_len: int) -> StoredModel:
    """As in a stage or a branch, under a new RoPE the context grows to the rows."""
    if seq_len <= model.config.max_position_embeddings or not any(name.startswith("rope_") for name in model.changes):
        return model
    return dataclasses.replace(model, config=override_config(model.config, {"max_position_embeddings": seq_len}))


def _take_tokenizer(
    ref: str, model: StoredModel, overrides: Mapping[str, Any], tokenizer: Tokenizer, wanted: Config
) -> StoredModel:
    if wanted.from_scratch:
        return grow_vocabulary(model, tokenizer.vocab_size)
    model = follow_tokens(model, tokenizer, ref)
    new = abridge([tokenizer.spell(token) for token in model.new_tokens])
    if model.new_tokens and wanted.adapter.kind == "prompt":
        raise UserError(
            f"The tokenizer has tokens that {ref} lacks ({new}), and a soft prompt cannot train their rows. Use the "
            "model's own tokenizer, or --adapter.kind lora."
        )
    if model.new_tokens:
        log.info("%d token(s) are new to %s, and start from their old pieces: %s.", len(model.new_tokens), ref, new)
    ids = {name: overrides[f"model.{name}"] for name in TOKEN_IDS if f"model.{name}" in overrides}
    return dataclasses.replace(model, config=updated(model.config, ids))  # those are the new tokenizer's already


def report_unused(said: ModelConfig, used: ModelConfig, overridden: Collection[str]) -> None:
    """For a config file that has settings for a model which comes from `init_from`."""
    own = differences(ModelConfig(), said).keys() - set(TOKEN_IDS)
    for name, (old, new) in differences(said, used).items():
        if name in own and f"model.{name}" not in overridden:
            log.warning(
                "--init-from makes model.%s %s, and not the config's %s. Only a flag changes it.", name, new, old
            )
