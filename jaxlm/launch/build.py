"""Builds the state that training starts with: restored from a checkpoint, taken from a model, or newly initialised."""

import dataclasses
import difflib
import logging

from flax import traverse_util
from jaxtyping import PyTree

from jaxlm.config import Config
from jaxlm.console import abridge
from jaxlm.convert.loading import place_weights, require_same_weights, require_shape
from jaxlm.convert.stored import Tensors
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.inference.scoring import list_metrics
from jaxlm.launch.adapters import initial_adapter
from jaxlm.launch.length import tokens_spent
from jaxlm.launch.plan import Plan
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.models.building import FROZEN_MODELS, build_own_model
from jaxlm.models.weights import Weights, fresh_weights
from jaxlm.optimizers.schedule import Schedule, schedule_of
from jaxlm.optimizers.update import flatten_state, has_all_arrays, unflatten_state
from jaxlm.parallel.hosts import is_multihost
from jaxlm.reporting.records import Records, values_of
from jaxlm.runs.progress import Progress
from jaxlm.runs.store import read_item, read_shapes
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.monitor import HOST_METRICS
from jaxlm.training.out_of_memory import explain_out_of_memory
from jaxlm.training.run import Run
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import TrainState, batch_shapes
from jaxlm.training.trainer import Trainer

log = logging.getLogger(__name__)


def build_run(resolved: ResolvedRun, plan: Plan, trainer: Trainer, interrupts: Interrupts) -> Run:
    stage = plan.stages[0]
    step = trainer.steps[stage.index]
    progress = resolved.progress
    stored = resolved.origin.stored_config
    if stored:
        _log_schedule_change(stored, stage.schedule, progress)
    check_before_first_step(resolved, trainer)
    if progress.step < stage.last_step and not is_multihost():  # several hosts must all compile in the same order
        trainer.start_compiling(stage, progress)  # in the background, while the weights are read or initialised
    with explain_out_of_memory(lambda: stage):
        weights = _initial_weights(resolved, plan, step.shapes) | _frozen_weights(resolved, step.shapes)
        optimizer_state = _restore_optimizer(resolved, stage, step.shapes.optimizer)
        state = step.make_state(weights, optimizer_state, progress.loss_scale)
    trained_with = stored if stored and not progress.before_first_step else plan.final_config
    progress = dataclasses.replace(progress, spent_tokens=tokens_spent(trained_with, progress))
    return Run(resolved.folder, stage, state, progress, Records(resolved.folder), interrupts)


def check_before_first_step(resolved: ResolvedRun, trainer: Trainer) -> None:
    """Checks `checkpoint.best_metric`, and reads the first batch, so that a fault in the data shows at once."""
    _check_best_metric(resolved, trainer)
    stage = trainer.stages[0]
    stage.restore_bookmarks(resolved.progress)
    stage.next_batch(resolved.progress)


def _initial_weights(resolved: ResolvedRun, plan: Plan, shapes: TrainState) -> Weights:
    config = plan.final_config
    stage = plan.stages[0]
    origin = resolved.origin
    wanted = shapes.params | shapes.buffers
    if origin.folder:
        step = origin.progress.step
        stored = read_shapes(origin.folder, step, "params") | read_shapes(origin.folder, step, "buffers")
        require_same_weights([name for (name,) in stored], wanted, origin.folder.path)
        for (name,), like in stored.items():
            require_shape(name, like.shape, wanted[name].shape)
        params = read_item(origin.folder, step, "params", shapes.params)
        return params | read_item(origin.folder, step, "buffers", shapes.buffers)
    if config.adapter.kind != "none":
        return place_weights(initial_adapter(config, wanted, origin.models, stage.corpus.tokenizer), wanted)

    pretrained: Weights = {}
    if origin.models and not config.from_scratch:
        pretrained = _take_by_name(origin.models[0].read(), wanted, config.init_from[0])
    model = stage.plan.model
    if resolved.request.code.model:  # a user's module may have initialisers of its own, which need real arrays
        model = build_own_model(resolved.request.code.model, config.model, config.train.seed)
    missing = {name: like for name, like in wanted.items() if name not in pretrained}
    std = config.model.initializer_range
    return pretrained | fresh_weights(model, std, config.train.seed, missing, config.train.zero_init_outputs)


def _take_by_name(tensors: Tensors, wanted: Weights, ref: str) -> Weights:
    """Takes the weights that both models have. A user's model may have more or fewer than the one it starts from."""
    shared = {name: like for name, like in wanted.items() if name in tensors}
    if not shared:
        raise UserError(f"No weight of {ref} has a name that the model has. Add --from-scratch, or drop --init-from.")
    if new := sorted(wanted.keys() - shared.keys()):
        log.info("%d weight(s) are not in %s, and start fresh: %s.", len(new), ref, abridge(new))
    if unused := sorted(tensors.keys() - shared.keys()):
        log.warning("The model has no place for %d weight(s) of %s: %s.", len(unused), ref, abridge(unused))
    return place_weights(tensors, shared)


def _frozen_weights(resolved: ResolvedRun, state: TrainState) -> Weights:
    """Reads the models that are not trained: the objective's frozen models, and the bases under an adapter."""
    models = {f"{FROZEN_MODELS}{key.name}.": model for key, model in resolved.frozen_models.items()}
    if resolved.config.adapter.kind != "none":
        first_base, *other_bases = resolved.origin.models
        models |= {f"ensemble.{index}.": model for index, model in enumerate(other_bases)}
        models[""] = first_base  # its names have no prefix, so it comes last and takes those that are left

    weights: Weights = {}
    for prefix, model in models.items():
        shapes = {}
        for name, like in state.frozen.items():
            if name.startswith(prefix) and name not in weights:
                shapes[name.removeprefix(prefix)] = like
        tensors = model.read()
        require_same_weights(
            [name for name in tensors if prefix + name not in state.params], shapes, "The frozen model"
        )
        weights |= {prefix + name: array for name, array in place_weights(tensors, shapes).items()}
    return weights


def _restore_optimizer(resolved: ResolvedRun, stage: ActiveStage, shapes: PyTree) -> PyTree:
    """Reads the optimizer's state from the checkpoint. Returns None if the optimizer is to start from zero moments."""
    folder = resolved.origin.folder
    progress = resolved.progress
    if folder is None or progress.optimizer is None:
        return None
    stored = read_shapes(folder, progress.step, "optimizer")
    wanted = flatten_state(shapes)
    is_usable = progress.optimizer == stage.optimizer and has_all_arrays(stored, shapes)
    is_identical = is_usable and stored.keys() == wanted.keys()
    if not is_identical and not _may_change_optimizer(resolved):
        raise UserError(
            f"The optimizer's state in {folder.path} does not match this optimizer. "
            "Pass the optimizer that the run was trained with, or allow_changes=True to continue with this one."
        )
    if not is_usable:
        log.info("The optimizer starts from zero moments.")
        return None
    tree = read_item(folder, progress.step, "optimizer", traverse_util.unflatten_dict(wanted))
    return unflatten_state(traverse_util.flatten_dict(tree), shapes)


def _may_change_optimizer(resolved: ResolvedRun) -> bool:
    origin = resolved.origin
    if resolved.request.allow_changes or not resolved.is_checked_as_resume:
        return True
    is_at_parents_checkpoint = origin.stored is not None and origin.stored.parent_step == origin.progress.step
    return is_at_parents_checkpoint or origin.progress.before_first_step


def _check_best_metric(resolved: ResolvedRun, trainer: Trainer) -> None:
    """Refuses a `checkpoint.best_metric` that the run would never log, which is most likely a typing error."""
    metric = resolved.config.checkpoint.best_metric
    if metric is None:
        return
    objective = resolved.objective
    known = {*HOST_METRICS, *objective.rollout_metrics}
    if resolved.origin.folder:
        for record in read_lines(resolved.origin.folder.metrics, containing=metric.partition("/")[0]):
            known.update(values_of(record))
    for stage in trainer.stages:
        model = stage.plan.model
        scoring = objective.scoring(stage.config.data.task)
        scores = list_metrics(model, batch_shapes(stage.config, model), scoring) if scoring else []
        for score in [*scores, *stage.config.score_names]:
            known.update(f"val/{name}/{score}" for name in stage.validation)
        if metric not in known and objective.has_known_shapes:  # tracing the step is slow, so it is the last resort
            _, step_metrics = trainer.steps[stage.index].lower().out_info
            known.update(name for name in step_metrics if "/" in name)

    if metric in known:
        return
    if resolved.request.code.callbacks or not objective.has_known_shapes:
        log.info("jaxlm does not log checkpoint.best_metric %s, so your code has to.", metric)
        return
    similar = ", ".join(difflib.get_close_matches(metric, known, cutoff=0))
    raise UserError(f"checkpoint.best_metric {metric} is not logged by this run. The closest are {similar}.")


def _log_schedule_change(stored: Config, new: Schedule, progress: Progress) -> None:
    """Says what a new length or a new schedule does to the learning rate."""
    old = schedule_of(stored, progress.stage, progress.rewarm)
    step = progress.step
    end = new.start + new.steps
    if old == new or not 0 < step < end:
        return
    warms_up_again = new.rewarm and new.rewarm[0] == step
    joins_at = step + (new.count_rewarm_steps(step) if warms_up_again else 1)
    log.info(
        "%s",
        f"The schedule was {old.config.kind} over {old.steps} steps, and is now {new.config.kind} over {new.steps}. "
        f"So the rate goes from {old(step - 1):.3g} at step {step} to {new(joins_at - 1):.3g} at step {joins_at}, "
        f"and ends at {new(end - 1):.3g}.",
    )
