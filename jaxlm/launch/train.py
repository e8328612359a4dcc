"""`jaxlm.train`, from the settings to the last step. The settings and the data are checked before a run is stored."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxlm.callbacks.builtin import open_callbacks
from jaxlm.callbacks.validation import Validate
from jaxlm.config import Config
from jaxlm.console import show_logs
from jaxlm.data.readers.items import Indexable
from jaxlm.launch.build import build_run
from jaxlm.launch.outputs import finish_if_done, open_outputs
from jaxlm.launch.plan import plan_run
from jaxlm.launch.request import UserCode, make_request
from jaxlm.launch.resolve import resolve
from jaxlm.launch.session import open_session
from jaxlm.launch.timing import resolve_minutes
from jaxlm.losses.sums import LossFunction
from jaxlm.models.building import ModelBuilder
from jaxlm.optimizers.update import Optimizer
from jaxlm.parallel.devices import enable_compilation_cache
from jaxlm.parallel.environment import configure_for_training
from jaxlm.training.run import Callback
from jaxlm.training.trainer import Trainer


def train(
    config: Config | str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    model: ModelBuilder | None = None,
    objective: LossFunction | None = None,
    optimizer: Optimizer | None = None,
    data: Indexable | None = None,
    validation: Indexable | None = None,
    callbacks: Sequence[Callback] = (),
    fresh: bool = False,
    allow_changes: bool = False,
    smoke: bool = False,
    configure_process: bool = True,
) -> Path:
    """Trains a model, or resumes the run that the run folder or its mirror holds, and returns that folder.

    Args:
        config: A `Config`, a config file or a preset's name. With None, an existing run keeps its settings, and
            jaxlm chooses those of a new fine-tune.
        overrides: Settings by dotted name, such as `{"run_dir": "runs/a", "train.steps": 100}`. They override
            `config`, and the settings that come with `init_from`. `validation.score` and `objective.reward` also take
            functions.
        model: A function that builds an `nnx.Module` from the `ModelConfig`. It also gets `rngs`, if it takes that.
        objective: A function from the model and a `Batch` to `LossSums`.
        optimizer: A function from the learning rate to an optax transformation.
        data: Texts, records or arrays of ids to train on in place of `data.train`. It can be any object with
            `__len__` and `__getitem__`.
        validation: Likewise, data to validate on in place of `data.validation`.
        callbacks: Functions to call between steps, each wrapped by `jaxlm.every`.
        fresh: Rename an existing run folder and start again.
        allow_changes: Let a resume change the optimizer, the objective, the schedule, the batch size or the seed.
        smoke: Take one step of each stage, validate, sample and save, all in a temporary folder.
        configure_process: Set the process up as `jaxlm train` does: print jaxlm's log, turn on JAX's compilation
            cache, and reserve 90% of a GPU's memory if JAX has not started yet.
    """
    if configure_process:
        configure_for_training()
        show_logs()
        enable_compilation_cache()
    code = UserCode(model, objective, optimizer, data, callbacks, validation)
    request = make_request(config, overrides, code, fresh=fresh, allow_changes=allow_changes, smoke=smoke)

    with open_session(request) as session:  # connects the hosts, locks the folder and downloads from its mirror
        with session.barrier():  # an error on one host is raised on all of them
            resolved = resolve(request, session.folder, adopted_mirror=session.adopted_mirror)
        if resolved.needs_timing:
            with session.barrier():
                resolved = resolve_minutes(resolved, session.interrupts, session.mirror.unsaved_starts())

        # Return early if the run is finished. Usually that is known before the data is opened. It is known only
        # afterwards if epochs have to be counted, or if a downloaded run's data has to be compared with the command's.
        needs_data = resolved.counts_epochs or session.adopted_mirror
        if not needs_data and finish_if_done(resolved, resolved.config):
            return request.folder.path
        with session.barrier():
            plan = plan_run(resolved, session)  # the tokenizer, the data and the devices
        if needs_data and finish_if_done(resolved, plan.final_config):
            return request.folder.path

        with session.barrier():
            trainer = Trainer(plan.stages, resolved.objective, optimizer)
            run = build_run(resolved, plan, trainer, session.interrupts)  # the first state, and the compiled step
        validate = Validate(resolved.objective, resolved.scorers, trainer.reference_scores)
        with (
            session.interrupts.deferred(),
            open_outputs(resolved, plan, run, session) as writer,  # stores the run in its folder and its mirror
            open_callbacks(run, validate, trainer, writer, callbacks) as all_callbacks,
        ):
            trainer.train(run, all_callbacks)
    return request.folder.path
