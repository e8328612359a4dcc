"""Computes a weighted average of models, one tensor at a time."""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import bridge
from jaxlm.config.model import sets_context
from jaxlm.convert import exporting
from jaxlm.convert.cards import quote_source
from jaxlm.convert.importing import import_model
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import Lineage, StoredModel, Tensors, interleave_rope, list_changes, untie_head
from jaxlm.errors import UserError
from jaxlm.files import local, require_vacant
from jaxlm.runs.locating import list_steps

log = logging.getLogger(__name__)


def merge(refs: Sequence[str], out: str, weights: Sequence[float], last: int | None, dtype: str | None) -> Path:
    """Writes the average as a Hugging Face folder, or as a run folder if transformers lacks the family.

    The result has the first model's settings. With `last`, that many checkpoints of each run are averaged.
    """
    if exporting.file_suffix(out):
        raise UserError(
            f"A merge is written as a folder, but --out {out} is named like a file. "
            "Name a folder, and then convert that with `jaxlm export`."
        )
    require_vacant(local(out))
    parts = []
    for ref in refs:
        parts += [(ref, step) for step in _choose_steps(ref, last)]
    names = [ref for ref, _ in parts]
    shares = _normalise(weights or [1] * len(parts), len(parts))
    models = _in_one_form([_open_part(ref, step) for ref, step in parts])
    first = models[0]
    for ref, model in zip(names[1:], models[1:], strict=True):
        _require_compatible(names[0], first, ref, model)

    def read() -> Tensors:
        all_weights = [model.read() for model in models]
        loaders = {name: functools.partial(_average, all_weights, shares, name) for name in all_weights[0]}
        return bridge.LazyTensors(loaders)

    lineage = _describe(names, models, shares)
    tokenizer = next((model.tokenizer for model in models if model.tokenizer), None)
    untrained = set(first.new_tokens).intersection(*(model.new_tokens for model in models))
    merged = StoredModel(
        first.config,
        tokenizer,
        read,
        generation_config=first.generation_config,
        lineage=lineage,
        new_tokens=tuple(sorted(untrained)),
    )
    log.info("%s", lineage.sentences[0].replace("`", ""))
    family = first.config.model_type
    if family in exporting.IN_TRANSFORMERS:
        return exporting.write(merged, out, "hf", dtype, weights_only=True)
    if dtype:
        raise UserError(f"A {family} model is merged into a run folder, which is always float32. Leave out --dtype.")
    import_model(dataclasses.replace(merged, layout=first.layout), names[0], local(out), weights_only=True)
    return local(out)


def _choose_steps(ref: str, last: int | None) -> Sequence[int | None]:
    """Returns the latest step first, so that the average takes its settings."""
    if last is None:
        return [None]
    steps = list_steps(ref)
    if not 1 <= last <= len(steps):
        raise UserError(
            f"--last {last} does not fit {ref}, which has checkpoints at the steps {steps}. "
            "--checkpoint.keep sets how many checkpoints a run keeps."
        )
    return steps[::-1][:last]


def _normalise(weights: Sequence[float], count: int) -> list[float]:
    if count < 2:
        raise UserError("An average needs two models or more. Name more, or use --last N for a run's checkpoints.")
    if len(weights) != count:
        raise UserError(f"--weights has {len(weights)} number(s) for {count} models. Give one for each.")
    total = sum(weights)
    if min(weights) < 0 or not 0 < total < math.inf:
        raise UserError(
            f"--weights is {' '.join(map(str, weights))}. Give finite numbers that are not negative, and not all zero."
        )
    return [weight / total for weight in weights]


def _open_part(ref: str, step: int | None) -> StoredModel:
    model = open_model(ref, step)
    model.require_built_in(ref, "It cannot be merged.")
    if model.prompt is not None:
        raise UserError(f"{ref} is a soft prompt, which is not part of a model's weights. Leave it out.")
    if model.config.model_type == "deepseek_v3":  # an export has this form, so a run can be merged with an export
        return untie_head(interleave_rope(model))
    return model


def _in_one_form(models: list[StoredModel]) -> list[StoredModel]:
    """Unties all the heads if any is untied, so that a tied embedding is averaged with the other models' heads too."""
    if all(model.config.tie_word_embeddings for model in models):
        return models
    return [untie_head(model) if model.config.causal else model for model in models]


def _require_compatible(first_ref: str, first: StoredModel, ref: str, model: StoredModel) -> None:
    changes = list_changes(first.config, model.config)
    if changes:
        name = changes[0]
        attribute = "original_context" if name == "rope_original_max_position_embeddings" else name
        remedy = "Only models with the same architecture can be averaged."
        if sets_context(f"model.{name}", first.config):
            remedy = f"The models must have the same RoPE. First export one of them with --set {name}=VALUE."
        raise UserError(
            f"{first_ref} has {name} {getattr(first.config, attribute)}, but {ref} has "
            f"{getattr(model.config, attribute)}. {remedy}"
        )
    if first.tokenizer is None or model.tokenizer is None:
        return
    if not first.tokenizer.extends(model.tokenizer) and not model.tokenizer.extends(first.tokenizer):
        raise UserError(
            f"{ref} has another tokenizer than {first_ref}, so their rows stand for different tokens. Leave it out."
        )


def _average(all_weights: Sequence[Tensors], shares: Sequence[float], name: str) -> np.ndarray:
    """Sums in float64, so that a tensor which is the same in all the models comes back bit for bit."""
    pairs = zip(all_weights, shares, strict=True)
    terms = (np.multiply(weights[name], share, dtype=np.float64) for weights, share in pairs if share)
    return functools.reduce(operator.iadd, terms).astype(np.float32)


def _describe(refs: Sequence[str], models: Sequence[StoredModel], shares: Sequence[float]) -> Lineage:
    terms = []
    base_models: list[str] = []
    data_sets: list[str] = []
    for ref, model, share in zip(refs, models, shares, strict=True):
        name = f"`{model.hub_id}`" if model.hub_id else quote_source(ref)
        if model.step:
            name += f" at step {model.step:,}"
        terms.append(f"{share:.3g} of {name}")
        base_models += model.lineage.base_models
        data_sets += model.lineage.data_sets
    return Lineage(
        sentences=(f"An average made with jaxlm: {', '.join(terms)}.",),
        base_models=tuple(dict.fromkeys(base_models)),
        data_sets=tuple(dict.fromkeys(data_sets)),
    )
