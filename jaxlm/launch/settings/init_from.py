"""Takes a new run's architecture, tokenizer and weights from the models of `init_from`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.config import Config, ModelConfig
from jaxlm.config.model import TOKEN_IDS
from jaxlm.config.values import differences, flatten
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, resize_embeddings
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
    each = zip(refs, [*kept, *[{}] * len(refs)], strict=False)
    models = [open_model(ref, wanted.from_step, overrides=own | typed, warn=False) for ref, own in each]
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
    if own_tokenizer != "bpe":
        tokenizer = load_tokenizer(own_tokenizer) if own_tokenizer else models[0].require_tokenizer(refs[0])
        models = [resize_embeddings(model, tokenizer, frozen=wanted.adapter.kind == "prompt") for model in models]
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


def report_unused(said: ModelConfig, used: ModelConfig, overridden: Collection[str]) -> None:
    """For a config file that has settings for a model which comes from `init_from`."""
    own = differences(ModelConfig(), said).keys() - set(TOKEN_IDS)
    for name, (old, new) in differences(said, used).items():
        if name in own and f"model.{name}" not in overridden:
            log.warning(
                "--init-from makes model.%s %s, and not the config's %s. Only a flag changes it.", name, new, old
            )
