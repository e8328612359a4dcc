"""Opens the frozen models that an objective asks for, such as a teacher, or DPO's reference.

A run keeps a copy of each in its `base/` folder. A resume or a branch uses that copy, since the original may be gone.
"""

import contextlib
from collections.abc import Sequence

from jaxlm.config import Config
from jaxlm.convert.from_run import FrozenRef, read_frozen_models
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.files import expand_home
from jaxlm.launch.origin import Origin
from jaxlm.launch.request import Request
from jaxlm.objectives import builtin_objective
from jaxlm.objectives.base import INITIAL_MODEL, Objective
from jaxlm.runs.folder import Description, RunFolder

FrozenModels = dict[FrozenRef, StoredModel]


def open_frozen_models(objective: Objective, config: Config, origin: Origin, request: Request) -> FrozenModels:
    copies: FrozenModels = {}
    if origin.folder == request.folder:
        copies = read_copies_in_use(request.folder)
    elif origin.folder and origin.stored:
        copies = _read_copies(origin.folder, [origin.stored])
        if origin.stored.config.objective.kind != config.objective.kind:  # the new objective begins at the branch
            copies.pop(INITIAL_MODEL, None)

    models = {}
    for key in objective.frozen_models:
        if request.fresh and expand_home(key.ref).resolve() == request.folder.path.resolve():
            raise UserError(f"A run cannot replace its own {key.name}, {key.ref}. Choose another --run-dir.")
        if key in copies:
            model: StoredModel | None = copies[key]
        elif key == INITIAL_MODEL:
            model = _open_initial_model(config, origin)
        else:
            model = open_model(key.ref)
        if model is not None:
            model.require_no_prompt(key.ref)
            model.require_built_in(key.ref, "It cannot be one of an objective's frozen models.")
            models[key] = model
    return models


def read_copies_in_use(run: RunFolder) -> FrozenModels:
    """The copies that the run or one of its checkpoints needs. A resume that failed may have left others."""
    descriptions = [run.description()]
    for step in run.steps():
        with contextlib.suppress(UserError):  # a damaged checkpoint needs nothing
            descriptions.append(run.description(step))
    return _read_copies(run, descriptions)


def _read_copies(run: RunFolder, descriptions: Sequence[Description]) -> FrozenModels:
    copies = read_frozen_models(run)
    if any("objective" in description.code for description in descriptions):  # only the user's code knows its needs
        return copies
    needed = set()
    for description in descriptions:
        needed.update(builtin_objective(description.config.objective).frozen_models)
    return {key: model for key, model in copies.items() if key in needed}


def _open_initial_model(config: Config, origin: Origin) -> StoredModel | None:
    """Opens the model as it is when the objective begins. Returns None if that is the base under the adapter."""
    stored = origin.stored_config
    objective_begins_later = stored and (
        stored.objective.kind != config.objective.kind
        or INITIAL_MODEL not in builtin_objective(stored.objective).frozen_models
    )
    if not objective_begins_later:
        if config.adapter.kind != "none" and not config.adapter.modules_to_save:
            return None
        if origin.folder and not origin.progress.before_first_step:
            raise UserError(
                f"{origin.folder.path} lacks the reference of step {origin.progress.step}. "
                "Name a model with --objective.reference."
            )
    model = open_model(origin.folder.path, origin.progress.step) if origin.folder else origin.models[0]
    if model.prompt is not None:
        raise UserError("The start of this run has a soft prompt. Name a model with --objective.reference.")
    return model
