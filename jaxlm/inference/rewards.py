"""The reward of an answer, which is a weighted sum of scorers."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxlm.config.sections import REWARD
from jaxlm.inference.answering import Answer
from jaxlm.inference.scorers import OwnScorer, Score, Scorer


@dataclass(frozen=True)
class Rewards:
    scorers: Sequence[Scorer]
    weights: Sequence[float]
    columns: Sequence[str]
    """The columns that a scorer gets. One that a record lacks is None."""

    def __call__(self, answers: Sequence[Answer], step: int, last_step: int) -> list[dict[str, Score]]:
        """Returns each answer's scores by name, after its `reward`. That is None if no scorer has judged the answer."""
        by_scorer = [_refusing_nan(scorer)(answers, self.columns, step, last_step) for scorer in self.scorers]
        results = []
        for scores in zip(*by_scorer, strict=True):
            terms = [weight * score for weight, score in zip(self.weights, scores, strict=True) if score is not None]
            named = {scorer.name: score for scorer, score in zip(self.scorers, scores, strict=True)}
            results.append({REWARD: sum(terms) if terms else None, **named})
        return results


def _refusing_nan(scorer: Scorer) -> Scorer:
    """A NaN most likely comes from a bug, which would otherwise go on to shape the whole run."""
    return dataclasses.replace(scorer, allows_nan=False) if isinstance(scorer, OwnScorer) else scorer
