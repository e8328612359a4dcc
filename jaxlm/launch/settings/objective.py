"""A run's objective, and the frozen models that it needs."""

import contextlib
from collections.abc import Sequence

from jaxlm.config import Config, ObjectiveConfig
from jaxlm.convert.from_run import FrozenRef, read_frozen_models
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.request import OwnCode, Request
from jaxlm.launch.settings.origin import Origin
from jaxlm.objectives.base import Objective
from jaxlm.objectives.distillation import Distillation
from jaxlm.objectives.preference import Preference
from jaxlm.runs.folder import Description, RunFolder
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import require_fit
from jaxlm.training.on_policy import OnPolicyDistillation

_THE_START = FrozenRef("reference", "the model at its start")


def choose_objective(config: Config, code: OwnCode) -> Objective | None:
    """None for the cross-entropy."""
    settings = config.objective
    if settings.kind == "cross_entropy":
        if code.objective is None and any(stage.data.task == "preference" for stage in config.in_each_stage()):
            raise UserError("--data.task preference needs an objective for pairs. Add --objective.kind dpo.")
        return code.objective
    if code.objective:
        raise UserError(f"objective.kind is {settings.kind}, and objective= is given too. Leave one out.")
    if settings.kind == "dpo":
        return Preference(settings)
    return OnPolicyDistillation(settings) if settings.on_policy else Distillation(settings)


def open_frozen_models(config: Config, origin: Origin, request: Request) -> dict[FrozenRef, StoredModel]:
    """A run that goes on takes its own copies."""
    stored, models = {}, {}
    if origin.folder == request.run:
        stored = read_kept_models(request.run)
    elif origin.folder and origin.stored:
        stored = _read_models_of(origin.folder, [origin.stored])
    for key in [*request.code.frozen_models, *_list_built_in(config, origin, _THE_START in stored)]:
        if request.fresh and expand_home(key.ref).resolve() == request.run.path.resolve():
            raise UserError(f"A run cannot replace its own {key.name}, {key.ref}. Choose another --run-dir.")
        model = stored.get(key) or (_open_start(origin) if key == _THE_START else open_model(key.ref))
        if model.prompt is not None and key == _THE_START:
            raise UserError("The start of this run has a soft prompt. Name a model with --objective.reference.")
        model.require_no_prompt(key.ref)
        model.require_built_in(key.ref, "It cannot be one of an objective's frozen models.")
        models[key] = model
    return models


def read_kept_models(run: RunFolder) -> dict[FrozenRef, StoredModel]:
    """The copies that the run or one of its checkpoints goes on with, and none that a failed resume has left."""
    descriptions = [run.description()]
    for step in run.steps():
        with contextlib.suppress(UserError):  # it is damaged
            descriptions.append(run.description(step))
    return _read_models_of(run, descriptions)


def check_frozen_models(models: dict[FrozenRef, StoredModel], config: Config, tokenizer: Tokenizer) -> None:
    """Those of a built-in objective score the run's own rows. A copy in the run has passed this before."""
    longest = max(stage.data.seq_len for stage in config.in_each_stage())
    for (name, ref), model in models.items():
        if config.objective.kind != "cross_entropy":
            if not model.config.causal:
                raise UserError(f"The {name}, {ref}, is a BERT, which predicts no next token. Name a causal model.")
            if model.tokenizer and ref != _THE_START.ref and not model.tokenizer.extends(tokenizer):
                raise UserError(
                    f"The {name}, {ref}, has another tokenizer than this run, so their ids mean other tokens. Name a "
                    f"{name} with the same one or, for a model from scratch, take it with --data.tokenizer {ref}."
                )
            if longest > (context := model.config.max_position_embeddings):
                raise UserError(f"data.seq_len {longest} is beyond the context of the {name}, {context}. Lower it.")
        require_fit(tokenizer, model.config.vocab_size)


def _read_models_of(run: RunFolder, descriptions: Sequence[Description]) -> dict[FrozenRef, StoredModel]:
    has_own = any("objective" in one.code for one in descriptions)  # only its code knows what that needs
    named = {_name_frozen_model(one.config.objective) for one in descriptions}
    return {key: model for key, model in read_frozen_models(run).items() if has_own or key in named}


def _name_frozen_model(objective: ObjectiveConfig) -> FrozenRef | None:
    if objective.kind == "dpo":
        return FrozenRef("reference", objective.reference) if objective.reference else _THE_START
    return FrozenRef("teacher", str(objective.teacher)) if objective.kind == "distill" else None


def _list_built_in(config: Config, origin: Origin, has_start: bool) -> list[FrozenRef]:
    key, adapter = _name_frozen_model(config.objective), config.adapter
    before = _name_frozen_model(origin.stored.config.objective) if origin.stored else key
    if key == before == _THE_START and not has_start:
        if adapter.kind != "none" and not adapter.modules_to_save:  # the base is the reference
            return []
        if origin.folder and not origin.progress.untouched:
            raise UserError(
                f"{origin.folder.path} lacks the reference of step {origin.progress.step}. "
                "Name a model with --objective.reference."
            )
    return [key] if key else []


def _open_start(origin: Origin) -> StoredModel:
    return open_model(origin.folder.path, origin.progress.step) if origin.folder else origin.models[0]
