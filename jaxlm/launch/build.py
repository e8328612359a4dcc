"""Makes the state that an invocation starts with: restored, taken from a model, or fresh. It writes nothing."""

import dataclasses
import difflib
import logging

from flax import traverse_util
from jaxtyping import PyTree

from jaxlm.callbacks.builtin import choose_scoring
from jaxlm.console import abridge
from jaxlm.convert.loading import place_weights, require_same_weights, require_shape
from jaxlm.convert.stored import Tensors
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.inference.scoring import list_metrics
from jaxlm.launch.adapters import first_adapter
from jaxlm.launch.settings.budget import count_spent
from jaxlm.launch.settings.resolve import ResolvedRun
from jaxlm.launch.settings.resume import announce_schedule
from jaxlm.models.building import FROZEN_MODELS, build_own_model
from jaxlm.models.weights import Weights, fresh_weights
from jaxlm.optimizers.update import covers, flatten_state, unflatten_state
from jaxlm.parallel.hosts import is_multihost
from jaxlm.reporting.records import Records, values_of
from jaxlm.runs.store import read_item, read_shapes
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.monitor import HOST_METRICS
from jaxlm.training.out_of_memory import explain_out_of_memory
from jaxlm.training.run import Run
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import TrainState, batch_shapes
from jaxlm.training.trainer import Trainer

log = logging.getLogger(__name__)


def build_run(resolved: ResolvedRun, trainer: Trainer, interrupts: Interrupts) -> Run:
    stage, progress = trainer.stages[0], resolved.progress
    step = trainer.steps[stage.index]
    if resolved.origin.stored:
        announce_schedule(resolved.origin.stored.config, stage.schedule, progress)
    _check_best_metric(resolved, trainer)
    stage.read_on(progress)
    position, rows = stage.position(progress), stage.local_rows
    stage.corpus.batch(position + rows.start, position + rows.stop, stage.end)  # a fault in the data shows here
    if progress.step < stage.last_step and not is_multihost():  # hosts have to compile in one order
        trainer.start_compiling(stage)  # while the weights are read or drawn
    with explain_out_of_memory(lambda: stage):
        weights = _first_weights(resolved, stage, step.shapes) | _frozen_weights(resolved, step.shapes)
        optimizer_state = _restore_optimizer(resolved, stage, step.shapes.optimizer)
        state = step.make_state(weights, optimizer_state, progress.loss_scale)
    past = resolved.origin.stored.config if resolved.origin.stored and not progress.untouched else resolved.config
    progress = dataclasses.replace(progress, spent_tokens=count_spent(past, progress))
    return Run(resolved.run, stage, state, progress, Records(resolved.run), interrupts)


def _first_weights(resolved: ResolvedRun, stage: ActiveStage, shapes: TrainState) -> Weights:
    config, origin, step = resolved.config, resolved.origin, resolved.progress.step
    wanted = shapes.params | shapes.buffers
    if origin.folder:
        stored = read_shapes(origin.folder, step, "params") | read_shapes(origin.folder, step, "buffers")
        require_same_weights([name for (name,) in stored], wanted, origin.folder.path)
        for (name,), like in stored.items():
            require_shape(name, like.shape, wanted[name].shape)
        params = read_item(origin.folder, step, "params", shapes.params)
        return params | read_item(origin.folder, step, "buffers", shapes.buffers)
    if config.adapter.kind != "none":
        return place_weights(first_adapter(config, wanted, origin.models, stage.corpus.tokenizer), wanted)

    taken: Weights = {}
    if origin.models and not config.from_scratch:
        taken = _take_by_name(origin.models[0].read(), wanted, config.init_from[0])
    build, seed = resolved.request.code.model, config.train.seed
    model = stage.plan.model if build is None else build_own_model(build, config.model, seed)
    rest = {name: like for name, like in wanted.items() if name not in taken}
    std, train = config.model.initializer_range, config.train
    return taken | fresh_weights(model, std, seed, rest, train.zero_init_outputs)


def _take_by_name(tensors: Tensors, wanted: Weights, ref: str) -> Weights:
    """A model of the user's own may have more weights than the one that it starts from, or fewer."""
    shared = {name: like for name, like in wanted.items() if name in tensors}
    if not shared:
        raise UserError(f"No weight of {ref} has a name that the model has. Add --from-scratch, or leave it out.")
    if new := sorted(wanted.keys() - shared.keys()):
        log.info("%d weight(s) are not in %s, and start fresh: %s.", len(new), ref, abridge(new))
    if unused := sorted(tensors.keys() - shared.keys()):
        log.warning("The model has no place for %d weight(s) of %s: %s.", len(unused), ref, abridge(unused))
    return place_weights(tensors, shared)


def _frozen_weights(resolved: ResolvedRun, state: TrainState) -> Weights:
    models = {f"{FROZEN_MODELS}{key.name}.": model for key, model in resolved.frozen_models.items()}
    if resolved.config.adapter.kind != "none":
        first, *others = resolved.origin.models
        models |= {f"ensemble.{index}.": model for index, model in enumerate(others)} | {"": first}
    weights: Weights = {}
    for prefix, model in models.items():  # the first model comes last, and is whatever is left
        own = {
            name.removeprefix(prefix): x
            for name, x in state.base.items()
            if name.startswith(prefix) and name not in weights
        }
        tensors = model.read()
        require_same_weights([name for name in tensors if prefix + name not in state.params], own, "The frozen model")
        weights |= {prefix + name: array for name, array in place_weights(tensors, own).items()}
    return weights


def _restore_optimizer(resolved: ResolvedRun, stage: ActiveStage, shapes: PyTree) -> PyTree:
    """None if it starts anew."""
    folder, progress = resolved.origin.folder, resolved.progress
    if folder is None or progress.optimizer is None:
        return None
    stored, wanted = read_shapes(folder, progress.step, "optimizer"), flatten_state(shapes)
    fits = progress.optimizer == stage.optimizer and covers(stored, shapes)
    if not (resolved.may_change or (fits and stored.keys() == wanted.keys())):
        raise UserError(
            f"The optimizer's state in {folder.path} has other parts than this optimizer's. "
            "Pass the one that the run was trained with, or go on with this one by allow_changes=True."
        )
    if not fits:
        log.info("The optimizer starts from zero moments.")
        return None
    tree = read_item(folder, progress.step, "optimizer", traverse_util.unflatten_dict(wanted))
    return unflatten_state(traverse_util.flatten_dict(tree), shapes)


def _check_best_metric(resolved: ResolvedRun, trainer: Trainer) -> None:
    metric = resolved.config.checkpoint.best_metric
    if metric is None:
        return
    past = resolved.origin.folder
    records = read_lines(past.metrics, containing=metric.partition("/")[0]) if past else []
    known = [*HOST_METRICS, *{name: None for record in records for name in values_of(record)}]
    for stage in trainer.stages:
        model, batch = stage.plan.model, batch_shapes(stage.config, stage.plan.model)
        scored = list_metrics(model, batch, choose_scoring(trainer.objective, stage.config))
        known += [f"val/{name}/{kind}" for name in stage.validation for kind in scored]
        if metric not in known and not trainer.rollout:
            known += [name for name in trainer.steps[stage.index].lower().out_info[1] if "/" in name]
    if metric in known:
        return
    if resolved.request.code.callbacks or trainer.rollout:
        log.info("checkpoint.best_metric %s is none of jaxlm's own, so it is left to your code to log.", metric)
    else:
        similar = ", ".join(difflib.get_close_matches(metric, set(known), cutoff=0))
        raise UserError(f"checkpoint.best_metric {metric} is not logged by this run. The closest are {similar}.")
