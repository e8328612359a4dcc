"""The callback that validates: it measures the loss on each validation set, and scores generated answers."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxlm.config.sections import REWARD, Sampling
from jaxlm.data.batch import Batch
from jaxlm.data.prompts import Prompt
from jaxlm.inference.answer_scores import choose_answer_length, score_answers, summarize_scores
from jaxlm.inference.answering import answer_prompts
from jaxlm.inference.scorers import Scorer, list_columns
from jaxlm.inference.scoring import Scoring, add_up, format_metrics
from jaxlm.objectives.base import Objective
from jaxlm.parallel.hosts import gather_results
from jaxlm.training.forward import sum_over_rows
from jaxlm.training.reference_scores import ReferenceScores
from jaxlm.training.run import Run

log = logging.getLogger(__name__)

MetricsBySet = dict[str, dict[str, float]]


class Validate:
    """Logs the metrics as `val/SET/NAME`. `scorers` has every scorer of the run, by its entry in `validation.score`."""

    name = "validate"

    def __init__(
        self, objective: Objective, scorers: Mapping[str, Scorer], reference_scores: ReferenceScores | None
    ) -> None:
        self._objective = objective
        self._scorers = scorers
        self._reference_scores = reference_scores

    def due(self, run: Run) -> bool:
        config = run.stage.config.validation
        wanted = run.is_time(config.every) or (run.progress.before_first_step and config.at_start)
        return wanted and run.step > run.records.validated

    def __call__(self, run: Run) -> None:
        results = run.interrupts.wait_for(lambda: self._measure_losses(run))
        if run.stage.config.validation.score or run.stage.rewards:
            for name, prompts in run.stage.prompts.items():
                results[name] |= self._score_answers(run, prompts)

        values: dict[str, float] = {}
        for name, metrics in results.items():
            log.info("step %d  validation on %s: %s", run.step, name, format_metrics(metrics))
            values |= {f"val/{name}/{metric}": value for metric, value in metrics.items()}
        run.log(values)
        run.records.validated = run.step

    def _measure_losses(self, run: Run) -> MetricsBySet:
        stage = run.stage
        size = stage.validation_batch_size
        scoring = self._objective.scoring(stage.config.data.task)
        if scoring is None:
            return {name: {} for name in stage.validation}

        def batches(name: str, rows: list[Any]) -> Iterator[Batch]:
            for first in range(0, len(rows), size):
                batch = stage.corpus.pack(rows[first : first + size], size)
                if self._reference_scores:
                    batch = self._reference_scores.for_validation(run, batch, key=(stage.index, name, size, first))
                for micro_batch in stage.micro_batches(batch, one_layout=True):
                    run.interrupts.check()
                    yield micro_batch

        results = {}
        for name, (rows, text_bytes) in stage.validation.items():
            sums = (sum_over_rows(run, batch, Scoring.sum_losses, scoring) for batch in batches(name, rows))
            results[name] = scoring.take_means(add_up(sums), text_bytes)
        return results

    def _score_answers(self, run: Run, prompts: list[Prompt]) -> dict[str, float]:
        """Every host answers the same prompts greedily, so none of them has to wait for another."""
        config = run.stage.config
        rewards = run.stage.rewards
        entries = [entry for entry in config.validation.score if not rewards or entry not in config.objective.reward]
        scorers = [self._scorers[entry] for entry in entries]
        length = config.objective.sample_tokens if rewards else choose_answer_length(prompts, run.tokenizer)
        sampling = Sampling(config.validation.max_new_tokens or length, temperature=0)

        # Only the answering is done in another thread. A scorer may need the main one, to time itself out by a signal.
        stream = answer_prompts(run.model, run.tokenizer, prompts, sampling)
        answers = [run.interrupts.wait_for(lambda: next(stream)) for _ in prompts]
        scored = score_answers(iter(answers), list_columns(prompts), scorers, rewards, run.step, config.train.steps)
        with run.interrupts.immediate():
            metrics, *_ = gather_results(lambda: summarize_scores(list(scored)))  # if one host fails, all can save
        return {REWARD: math.nan} | metrics if rewards else metrics  # it is NaN if no answer was judged
