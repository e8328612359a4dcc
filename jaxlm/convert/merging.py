"""A weighted average of models, a tensor at a time."""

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
from jaxlm.convert.hf import interleave_rope
from jaxlm.convert.importing import import_model
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import Lineage, StoredModel, Tensors, list_changes, untie_head
from jaxlm.errors import UserError
from jaxlm.files import local, require_vacant
from jaxlm.runs.locating import list_steps

log = logging.getLogger(__name__)


def merge(refs: Sequence[str], out: str, weights: Sequence[float], last: int | None, dtype: str | None) -> Path:
    """Writes a Hugging Face folder or, for a family that has none, a run folder. All else is the first model's."""
    require_vacant(local(out))
    parts = [(ref, step) for ref in refs for step in _choose_steps(ref, last)]
    shares = _normalise(weights or [1] * len(parts), len(parts))
    models = [open_model(ref, step) for ref, step in parts]
    for (ref, _), model in zip(parts, models, strict=True):
        model.require_built_in(ref, "It cannot be merged.")
        if model.prompt is not None:
            raise UserError(f"{ref} is a soft prompt, which is not part of a model's weights. Leave it out.")
    # An export has DeepSeek's weights in another arrangement than its run has.
    models = [untie_head(interleave_rope(x)) if x.config.model_type == "deepseek_v3" else x for x in models]
    if not all(model.config.tie_word_embeddings for model in models):  # a tied model's embedding is its head too
        models = [untie_head(model) if model.config.causal else model for model in models]
    for (ref, _), model in zip(parts[1:], models[1:], strict=True):
        _require_alike(refs[0], models[0], ref, model)

    def read() -> Tensors:
        each = [model.read() for model in models]
        return bridge.LazyTensors({name: functools.partial(_average, each, shares, name) for name in each[0]})

    first, lineage = models[0], _describe([ref for ref, _ in parts], models, shares)
    tokenizer = next((model.tokenizer for model in models if model.tokenizer), None)
    merged = StoredModel(first.config, tokenizer, read, generation_config=first.generation_config, lineage=lineage)
    log.info("%s", lineage.sentences[0].replace("`", ""))
    if first.config.model_type in exporting.IN_TRANSFORMERS:
        return exporting.write(merged, out, "hf", dtype, weights_only=True)
    if dtype:
        raise UserError(
            f"A {first.config.model_type} model is merged into a run folder, in float32. Leave out --dtype."
        )
    import_model(dataclasses.replace(merged, layout=first.layout), refs[0], local(out), weights_only=True)
    return local(out)


def _choose_steps(ref: str, last: int | None) -> list[int | None]:
    """The latest comes first, as its settings are the ones to keep."""
    if last is None:
        return [None]
    steps = list_steps(ref)
    if not 1 <= last <= len(steps):
        raise UserError(
            f"--last {last} does not fit {ref}, which has checkpoints of the steps {steps}. "
            "A run keeps as many as --checkpoint.keep says."
        )
    return [*steps[::-1][:last]]


def _normalise(weights: Sequence[float], count: int) -> list[float]:
    if count < 2:
        raise UserError("An average takes two models or more. Name more, or a run's checkpoints with --last N.")
    if len(weights) != count:
        raise UserError(f"--weights has {len(weights)} number(s) for {count} models. Give one for each.")
    if min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise UserError(f"--weights has {' '.join(map(str, weights))}. Give numbers from 0, and not only zeros.")
    return [weight / sum(weights) for weight in weights]


def _require_alike(first_ref: str, first: StoredModel, ref: str, model: StoredModel) -> None:
    for name in list_changes(first.config, model.config):
        kept, other = getattr(first.config, name), getattr(model.config, name)
        if name == "rope_original_max_position_embeddings":
            kept, other = first.config.original_context, model.config.original_context
        remedy = "Only like models can be averaged."
        if sets_context(f"model.{name}", first.config):
            remedy = f"An average has one RoPE. Choose it by exporting one of them with --set {name}=VALUE first."
        raise UserError(f"{first_ref} has {name} {kept}, and {ref} has {other}. {remedy}")
    one, two = first.tokenizer, model.tokenizer
    if one and two and not (one.extends(two) or two.extends(one)):
        raise UserError(f"{ref} has another tokenizer than {first_ref}, so their rows mean other tokens. Leave it out.")


def _average(each: Sequence[Tensors], shares: Sequence[float], name: str) -> np.ndarray:
    """In float64, so that a tensor which they share comes back bit for bit."""
    terms = (np.multiply(x[name], share, dtype=np.float64) for x, share in zip(each, shares, strict=True) if share)
    return functools.reduce(operator.iadd, terms).astype(np.float32)


def _describe(refs: Sequence[str], models: Sequence[StoredModel], shares: Sequence[float]) -> Lineage:
    names = [
        (f"`{model.hub_id}`" if model.hub_id else quote_source(ref))
        + (f" at step {model.step:,}" if model.step else "")
        for ref, model in zip(refs, models, strict=True)
    ]
    listing = ", ".join(f"{share:.3g} of {name}" for share, name in zip(shares, names, strict=True))
    bases = dict.fromkeys(base for model in models for base in model.lineage.base_models)
    data_sets = dict.fromkeys(name for model in models for name in model.lineage.data_sets)
    return Lineage((f"An average made with jaxlm: {listing}.",), tuple(bases), tuple(data_sets))
