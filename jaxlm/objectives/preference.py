"""Direct preference optimisation (DPO)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlm.config import Config
from jaxlm.convert.from_run import FrozenRef
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.losses.language_model import (
    PerAnswer,
    answer_logprobs,
    count_answer_tokens,
    sum_by_answer,
    weighted_logprobs,
)
from jaxlm.losses.sums import LossSums
from jaxlm.models.base import LanguageModel
from jaxlm.objectives.base import Objective, ReferenceFunction, choose_reference, reference_of


class Preference(Objective):
    settings = ("loss", "beta", "reference")
    tasks = ("preference",)
    rate_factor = 0.7
    replaces_validation_loss = True

    def __call__(self, model: LanguageModel, batch: Batch, **frozen_models: LanguageModel) -> LossSums:
        """`batch.extras` has the reference's log-probabilities, if the trainer has computed them already."""
        without_dropout = batch._replace(seeds=None)  # dropout would be noise in the rewards
        # A mixture of experts has made its forward pass on `batch` already, for the routers, and that pass is reused.
        log_probs = answer_logprobs(model, batch if model.config.expert_layers else without_dropout)
        by_token = (
            _score_by_reference(model, without_dropout, **frozen_models) if batch.extras is None else batch.extras
        )
        reference_log_probs = sum_by_answer(by_token, batch)
        tokens, is_pair = count_answer_tokens(batch)

        log_ratios = log_probs - reference_log_probs
        chosen_reward, rejected_reward = self.config.beta * log_ratios
        metrics = {
            "chosen_reward": chosen_reward,
            "rejected_reward": rejected_reward,
            "margin": chosen_reward - rejected_reward,
            "accuracy": chosen_reward > rejected_reward,
            "likelihood_accuracy": log_probs[0] > log_probs[1],
        }
        loss = (self._pair_losses(log_ratios, tokens) * is_pair).sum()
        return LossSums(loss, is_pair.sum(), {name: (values * is_pair).sum() for name, values in metrics.items()})

    def _pair_losses(self, log_ratios: PerAnswer, tokens: PerAnswer) -> Float[Array, " pairs"]:
        beta = self.config.beta
        chosen, rejected = log_ratios
        if self.config.loss == "sigmoid":
            return -jax.nn.log_sigmoid(beta * (chosen - rejected))
        if self.config.loss == "ipo":
            return jnp.square(chosen / tokens[0] - rejected / tokens[1] - 1 / (2 * beta))
        return jax.nn.sigmoid(-beta * chosen) + jax.nn.sigmoid(beta * rejected)  # apo_zero

    def check(self, config: Config) -> None:
        starts_trained = config.branch_from or (config.init_from and not config.from_scratch)
        if not (starts_trained or self.config.reference):
            raise UserError("--objective.kind dpo tunes a trained model. Give --init-from, without --from-scratch.")
        super().check(config)

    @property
    def frozen_models(self) -> list[FrozenRef]:
        return [choose_reference(self.config)]

    @property
    def reference_function(self) -> ReferenceFunction:
        return _score_by_reference

    def describe(self) -> str:
        return f"dpo, {self.config.loss} loss, beta {self.config.beta:g}, against {self.frozen_models[0].ref}"


def _score_by_reference(
    model: LanguageModel, batch: Batch, **frozen_models: LanguageModel
) -> Float[Array, "rows time"]:
    return jax.lax.stop_gradient(weighted_logprobs(reference_of(model, frozen_models), batch))
