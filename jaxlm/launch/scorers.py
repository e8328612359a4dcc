"""Loads the scorers of `validation.score` and `objective.reward`, and reads the records that are answered for them."""

from collections.abc import Iterable, Mapping, Sequence

from jaxlm.config import Config
from jaxlm.config.sections import BUILT_IN_SCORERS, REWARD
from jaxlm.config.values import flag
from jaxlm.data.corpus import Corpus
from jaxlm.data.prompts import Prompt, PromptReader
from jaxlm.data.readers.items import ItemReading, Items
from jaxlm.data.sources import Source
from jaxlm.data.tasks.example_rows import ExampleTask
from jaxlm.data.tasks.prompts import PromptRecords
from jaxlm.errors import UserError
from jaxlm.inference.answer_scores import spread_evenly
from jaxlm.inference.answering import Answer
from jaxlm.inference.generation import Completion
from jaxlm.inference.rewards import Rewards
from jaxlm.inference.scorers import BuiltInScorer, Scorer, list_columns, load_scorers, name_scorer
from jaxlm.launch.request import IN_PYTHON, Request

_CHECKED_PROMPTS = 256


def open_scorers(request: Request, config: Config, first_stage: int) -> dict[str, Scorer]:
    """Returns the scorers of the stages that are left, by their entries in the config.

    A run folder may come from anyone. So a file is run only if this command's flags or config name it.
    """
    stages = config.in_each_stage()[first_stage:]
    rewards = config.objective.reward if config.objective.kind == "grpo" else ()
    validation_entries = _list_validation_entries(stages)
    entries = list(dict.fromkeys([*rewards, *validation_entries]))
    if not entries:
        return {}
    for stage in stages:
        if stage.validation.score and stage.data.task in ("text", "classification"):
            raise UserError(
                f"validation.score judges answers to prompts, and data.task {stage.data.task} has none. "
                "Train on chats or preference pairs, or leave it out."
            )

    _require_named(request, "objective.reward", rewards, "trained")
    _require_named(request, "validation.score", validation_entries, "validated")
    scorers = load_scorers([request.code.scorers.get(entry, entry) for entry in entries], only_prompts=bool(rewards))
    if rewards and REWARD in [name_scorer(entry) for entry in entries if entry not in rewards]:
        raise UserError(f"The run's reward is logged as {REWARD}, and a scorer has that name too. Rename the scorer.")
    return dict(zip(entries, scorers, strict=True))


def _require_named(request: Request, setting: str, entries: Sequence[str], verb: str) -> None:
    given = request.config_with_flags
    named = {*given.objective.reward, *_list_validation_entries(given.in_each_stage())}
    for entry in entries:
        if entry.startswith(IN_PYTHON) and entry not in request.code.scorers:
            raise UserError(
                f"The run was {verb} with the function {name_scorer(entry)}, which a run folder does not store. "
                f"Pass it again in {setting}, or give {flag(setting)} other scorers."
            )
        if entry not in BUILT_IN_SCORERS and entry not in named:
            raise UserError(
                f"The run was {verb} with {entry}, and jaxlm runs no code that only a run folder names. "
                f"If you trust that file, add {flag(setting)} {' '.join(entries)}."
            )


def is_score(metric: str | None, config: Config) -> bool:
    """Returns whether a metric, such as `val/holdout/exact_match`, is the result of a scorer."""
    if metric and metric.startswith(f"train/{REWARD}") and config.objective.reward_names:
        return True
    if not metric or not metric.startswith("val/"):
        return False
    return metric.rpartition("/")[2] in config.score_names


def read_validation_prompts(config: Config, corpus: Corpus, scorers: Mapping[str, Scorer]) -> list[list[Prompt]]:
    """Returns the prompts of each of the corpus's validation sets. `config` is a stage's."""
    reader = PromptReader(config.data, corpus.tokenizer, config.context)
    sets = []
    for name, data in corpus.validation.items():
        if config.data.samples_answers:
            records = PromptRecords(data.examples, config.data, corpus.tokenizer)
            prompts = spread_evenly(records, config.validation.answers)
        else:
            items = Items(spread_evenly(corpus.task.list_items(data), config.validation.answers), name)
            prompts = list(reader.read(Source(name, (ItemReading(items.file, items=items),)), skip_long=True))
        if not prompts and config.validation.score:
            raise UserError(f"No prompt of {name} leaves room for an answer in the model's context. Shorten them.")
        for entry in config.validation.score:
            scorers[entry].check(prompts, list_columns(prompts))
        sets.append(prompts)
    return sets


def read_training_prompts(config: Config, corpus: Corpus) -> list[PromptRecords]:
    """Returns the records of each training source, or none if the model does not answer them."""
    if not config.data.samples_answers:
        return []
    assert isinstance(corpus.task, ExampleTask)
    return [PromptRecords(examples, config.data, corpus.tokenizer) for examples in corpus.task.training_examples]


def make_rewards(config: Config, sources: Sequence[PromptRecords], scorers: Mapping[str, Scorer]) -> Rewards:
    """Refuses a reward that cannot judge these records."""
    objective = config.objective
    weights = objective.reward_weights or [1.0] * len(objective.reward)
    rewards = Rewards([scorers[entry] for entry in objective.reward], weights, list_columns(sources))
    some_prompts = [prompt for records in sources for prompt in spread_evenly(records, _CHECKED_PROMPTS)]
    for scorer in rewards.scorers:
        scorer.check(some_prompts, rewards.columns)
    if all(isinstance(scorer, BuiltInScorer) for scorer in rewards.scorers):
        for records in sources:
            _require_judged(spread_evenly(records, _CHECKED_PROMPTS), rewards)
    return rewards


def _require_judged(prompts: Sequence[Prompt], rewards: Rewards) -> None:
    """In a mixture, the references of one source could hide that another has none."""
    scores = rewards([Answer(prompt, Completion("")) for prompt in prompts], step=0, last_step=1)
    if all(one[REWARD] is None for one in scores):
        raise UserError(
            f"No reward can judge the answers to {prompts[0].place} or to the other records of its source, since they "
            "have no usable reference. If it is under another key, name that as in --data.fields answer=completion."
        )


def _list_validation_entries(stages: Iterable[Config]) -> list[str]:
    return list(dict.fromkeys(entry for stage in stages for entry in stage.validation.score))
