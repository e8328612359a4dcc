"""Loads the scorers of `validation.score`, and reads the records that validation answers for them."""

from collections.abc import Iterable, Mapping

from jaxlm.config import Config
from jaxlm.config.sections import BUILT_IN_SCORERS
from jaxlm.data.corpus import Corpus
from jaxlm.data.prompts import Prompt, PromptReader
from jaxlm.data.readers.items import ItemReading, Items
from jaxlm.data.sources import Source
from jaxlm.errors import UserError
from jaxlm.inference.answer_scores import spread_evenly
from jaxlm.inference.scorers import Scorer, load_scorers, name_scorer
from jaxlm.launch.request import IN_PYTHON, Request


def open_scorers(request: Request, config: Config, first_stage: int) -> dict[str, Scorer]:
    """Returns the scorers of the stages that are left, by their entries in `validation.score`.

    A run folder may come from anyone. So a file is run only if this command's flags or config name it.
    """
    stages = config.in_each_stage()[first_stage:]
    entries = list(dict.fromkeys(_list_entries(stages)))
    if not entries:
        return {}
    for stage in stages:
        if stage.validation.score and stage.data.task in ("text", "classification"):
            raise UserError(
                f"validation.score judges answers to prompts, and data.task {stage.data.task} has none. "
                "Train on chats or preference pairs, or leave it out."
            )

    named = set(_list_entries(request.config_with_flags.in_each_stage()))
    for entry in entries:
        if entry.startswith(IN_PYTHON) and entry not in request.code.scorers:
            raise UserError(
                f"The run was validated with the function {name_scorer(entry)}, which a run folder does not store. "
                "Pass it again in validation.score, or give --validation.score other scorers or none."
            )
        if entry not in BUILT_IN_SCORERS and entry not in named:
            raise UserError(
                f"The run was validated with {entry}, and jaxlm runs no code that only a run folder names. "
                f"If you trust that file, add --validation.score {' '.join(entries)}."
            )
    scorers = load_scorers([request.code.scorers.get(entry, entry) for entry in entries])
    return dict(zip(entries, scorers, strict=True))


def is_score(metric: str | None, config: Config) -> bool:
    """Returns whether a metric, such as `val/holdout/exact_match`, is the result of a scorer."""
    if not metric or not metric.startswith("val/"):
        return False
    return metric.rpartition("/")[2] in config.score_names


def read_validation_prompts(config: Config, corpus: Corpus, scorers: Mapping[str, Scorer]) -> list[list[Prompt]]:
    """Returns the prompts of each of the corpus's validation sets. `config` is a stage's."""
    context = config.model.max_position_embeddings - config.adapter.prompt_length
    reader = PromptReader(config.data, corpus.tokenizer, context)
    sets = []
    for name, data in corpus.validation.items():
        items = Items(spread_evenly(corpus.task.list_items(data), config.validation.answers), name)
        source = Source(name, (ItemReading(items.file, items=items),))
        prompts = list(reader.read(source, skip_long=True))
        if not prompts and config.validation.score:
            raise UserError(f"No prompt of {name} leaves room for an answer in the model's context. Shorten them.")
        for entry in config.validation.score:
            scorers[entry].check(prompts)
        sets.append(prompts)
    return sets


def _list_entries(stages: Iterable[Config]) -> list[str]:
    return [entry for stage in stages for entry in stage.validation.score]
