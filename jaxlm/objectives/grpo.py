"""Group relative policy optimisation (GRPO).

The model answers each prompt several times. An answer's advantage is its reward, standardised within its group, and a
step makes each answer likelier in proportion to that. Samples are trained on once, by the weights that drew them. So
the probability ratio of PPO is always 1, and there is nothing to clip.
"""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlm.config import Config
from jaxlm.config.sections import PROMPT_TASKS, REWARD
from jaxlm.convert.from_run import FrozenRef
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.losses.sums import LossSums
from jaxlm.models.base import LanguageModel
from jaxlm.objectives.base import Objective, Rollout, RolloutResult, choose_reference, reference_of
from jaxlm.objectives.groups import GROUP_METRICS, Group, list_answers, sample_groups, summarize_groups

if TYPE_CHECKING:
    from jaxlm.training.run import Run

_EPSILON = 1e-4  # is added to a group's standard deviation, as in TRL


class GRPO(Objective):
    settings = (
        "reward", "reward_weights", "group_size", "sample_tokens", "temperature", "normalization", "mask_cut",
        "kl_weight", "reference",
    )  # fmt: skip
    tasks = PROMPT_TASKS
    rate_factor = 0.3
    replaces_validation_loss = True

    def __call__(self, model: LanguageModel, batch: Batch, **frozen_models: LanguageModel) -> LossSums:
        """`batch` is from `make_batch`, and has each token's advantage in its `extras`."""
        config = self.config
        without_dropout = batch._replace(seeds=None)  # the samples were drawn without it
        targets = jnp.ravel(batch.targets)
        weights = jnp.ravel(batch.weights)
        advantages = jnp.ravel(batch.extras)
        is_answer = weights > 0
        count = is_answer.sum()
        # A mixture of experts has made its forward pass on `batch` already, for the routers, and that pass is reused.
        states = _final_states(model, batch if model.config.expert_layers else without_dropout)

        if config.temperature == 1 and not config.kl_weight:
            # The gradient is that of a cross-entropy that is weighted by the advantages, which has a faster kernel.
            cross_entropy = model.sum_loss(states, targets, weights * advantages)
            return LossSums(cross_entropy - jax.lax.stop_gradient(cross_entropy) - (weights * advantages).sum(), count)

        log_probs = model.log_probs(states, targets, is_answer, config.temperature)
        ratio = jnp.exp(log_probs - jax.lax.stop_gradient(log_probs))  # it is 1, but has a gradient
        if not config.kl_weight:
            return LossSums(-(weights * ratio * advantages).sum(), count)

        reference = reference_of(model, frozen_models)
        reference_states = _final_states(reference, without_dropout)
        reference_log_probs = reference.log_probs(reference_states, targets, is_answer, config.temperature)
        log_ratio = jax.lax.stop_gradient(reference_log_probs) - log_probs
        kl = jnp.expm1(log_ratio) - log_ratio
        return LossSums((weights * ratio * (config.kl_weight * kl - advantages)).sum(), count, {"kl": kl.sum()})

    def compute_advantages(self, group: Group) -> Float[np.ndarray, " answers"]:
        """An answer that no scorer has judged is left out of the mean and the deviation, and gets 0."""
        rewards = group.rewards
        if group.has_equal_rewards:  # exactly 0, which the rounding of a mean would not give
            return np.zeros(len(rewards))
        advantages = rewards - np.nanmean(rewards)
        if self.config.normalization != "dr_grpo":
            advantages /= np.nanstd(rewards, ddof=1) + _EPSILON
        return np.nan_to_num(advantages)

    def make_batch(self, groups: Sequence[Group], advantages: np.ndarray, prompt_count: int, width: int) -> Batch:
        """Makes a row for each answer of a step. An answer that adds nothing to the gradient gets an empty one."""
        config = self.config
        samples = [(group.prompt.ids, sample) for group in groups for sample in group.samples]
        ids = np.zeros((prompt_count * config.group_size, width + 1), np.int32)
        is_trained = np.zeros(ids.shape, bool)
        row_advantages = np.zeros((len(ids), 1), np.float32)
        answer_tokens = 0
        for row, ((prompt, sample), advantage) in enumerate(zip(samples, advantages.ravel(), strict=True)):
            if config.mask_cut and sample.is_cut:
                continue
            answer_tokens += len(sample.ids)
            if advantage or config.kl_weight:
                end = len(prompt) + len(sample.ids)
                ids[row, :end] = prompt + sample.ids
                is_trained[row, len(prompt) : end] = True
                row_advantages[row] = advantage

        # The step divides by the tokens that it computes. These weights turn that into the method's own divisor.
        divisor = len(samples) * config.sample_tokens if config.normalization == "dr_grpo" else answer_tokens
        weights = is_trained[:, 1:] * np.float32(is_trained.sum() / max(divisor, 1))
        return Batch(ids[:, :-1], ids[:, 1:], weights, extras=is_trained[:, 1:] * row_advantages)

    def _roll_out(self, run: "Run", _prompts: Batch) -> RolloutResult:
        """The prompts are read again as whole records, since a reward needs their other columns."""
        config = run.stage.config
        groups = sample_groups(run)
        advantages = np.array([self.compute_advantages(group) for group in groups])
        batch = self.make_batch(groups, advantages, config.train.batch_size, config.row_length)

        rows = run.stage.rows_to_read
        of_this_host = slice(rows.start * self.config.group_size, rows.stop * self.config.group_size)
        metrics = {f"train/{name}": value for name, value in summarize_groups(groups).items()}
        metrics["tokens"] = sum(len(sample.ids) for group in groups for sample in group.samples)
        return RolloutResult(jax.tree.map(lambda x: x[of_this_host], batch), metrics, list_answers(groups, advantages))

    @property
    def rollout(self) -> Rollout:
        return self._roll_out

    @property
    def has_known_shapes(self) -> bool:
        return True

    @property
    def rollout_metrics(self) -> list[str]:
        rewards = [f"{REWARD}/{name}" for name in self.config.reward_names]
        return [f"train/{name}" for name in (REWARD, *rewards, *GROUP_METRICS)]

    def check(self, config: Config) -> None:
        settings = self.config
        weights = settings.reward_weights
        if not settings.reward:
            raise UserError(
                "--objective.kind grpo needs a reward. Give --objective.reward a scorer, such as exact_match, number "
                "or FILE.py:FUNCTION."
            )
        if weights and len(weights) != len(settings.reward):
            raise UserError(
                f"objective.reward_weights has {len(weights)} weight(s) for {len(settings.reward)} reward(s). "
                "Give one for each."
            )
        if REWARD in settings.reward_names and (len(settings.reward) > 1 or weights not in ((), (1,))):
            raise UserError(
                f"A function is named {REWARD}, which is the name of the weighted sum. Rename the function."
            )
        if settings.reference and not settings.kl_weight:
            raise UserError("objective.reference is for the KL penalty, which is off. Set --objective.kl-weight.")
        if len(config.init_from) > 1:
            raise UserError("--objective.kind grpo samples from one model, but --init-from names several.")
        if not (config.branch_from or (config.init_from and not config.from_scratch)):
            raise UserError("--objective.kind grpo tunes a trained model. Give --init-from, without --from-scratch.")
        super().check(config)

    @property
    def frozen_models(self) -> list[FrozenRef]:
        return [choose_reference(self.config)] if self.config.kl_weight else []

    def scoring(self, task: str) -> None:
        return None

    @property
    def fingerprint(self) -> str:
        config = self.config
        return f" by {zlib.crc32(repr((config.reward_names, config.reward_weights, config.sample_tokens)).encode()):x}"

    def describe(self) -> str:
        config = self.config
        weights = config.reward_weights or [1] * len(config.reward)
        terms = [name if w == 1 else f"{w:g} x {name}" for w, name in zip(weights, config.reward_names, strict=True)]
        text = f"grpo, with the reward {' + '.join(terms)}"
        if config.temperature != 1:
            text += f", sampled at a temperature of {config.temperature:g}"
        if config.kl_weight:
            text += f", and a KL weight of {config.kl_weight:g} against {self.frozen_models[0].ref}"
        return text


def _final_states(model: LanguageModel, batch: Batch) -> Float[Array, "tokens embed"]:
    states = model.forward(batch).states
    return states.reshape(-1, states.shape[-1])
