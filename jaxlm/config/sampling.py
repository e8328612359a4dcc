"""The settings of a generation."""

from dataclasses import dataclass

from jaxlm.config.bounds import Count, Fraction, Mass, Natural, NonNegative, Positive, Seed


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
