"""The settings of a generation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxlm.config.bounds import Count, Fraction, Mass, Natural, NonNegative, Positive, Seed
from jaxlm.config.values import updated
from jaxlm.errors import UserError

_IN_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: Count = 100
    """Most tokens to generate for each prompt."""
    temperature: NonNegative = 0.8
    """0 is greedy."""
    top_k: Natural = 0
    """Draw from this many of the likeliest tokens. 0: from all."""
    top_p: Mass = 1.0
    """Draw from the likeliest tokens that together have this probability."""
    seed: Seed = 0
    """The same seed and prompt give the same text."""
    min_p: Fraction = 0.0
    """Draw from the tokens that are at least this fraction as likely as the likeliest."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes each token that the prompt or the text has had less likely, as in transformers."""
    stop: tuple[str, ...] = ()
    """End the text before the first of these."""


def stated_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Sampling` that a model's generation_config.json states."""
    stated = {
        name: generation_config[name] for name in _IN_GENERATION_CONFIG if generation_config.get(name) is not None
    }
    if generation_config.get("do_sample") is False:
        stated["temperature"] = 0
    elif generation_config.get("do_sample"):
        stated.setdefault("temperature", 1)
    if stated.get("top_k") == -1:  # vLLM's word for all tokens
        stated["top_k"] = 0
    try:
        checked = updated(Sampling(), stated)
    except UserError as error:
        raise UserError(f"In the model's generation_config.json, {error}") from None
    return {name: getattr(checked, name) for name in stated}
