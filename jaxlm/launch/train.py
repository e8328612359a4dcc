"""A whole run. Everything that can be refused is refused before the run folder is touched."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxlm.callbacks.builtin import open_callbacks
from jaxlm.config import Config
from jaxlm.console import show_logs
from jaxlm.data.readers.items import Indexable
from jaxlm.launch.build import build_run
from jaxlm.launch.outputs import finish_if_done, open_outputs
from jaxlm.launch.plan.stages import plan_stages
from jaxlm.launch.request import OwnCode, make_request
from jaxlm.launch.session import open_session
from jaxlm.launch.settings.resolve import resolve
from jaxlm.launch.timing import spend_minutes
from jaxlm.models.building import ModelBuilder
from jaxlm.objectives.base import Objective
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
    objective: Objective | None = None,
    optimizer: Optimizer | None = None,
    data: Indexable | None = None,
    callbacks: Sequence[Callback] = (),
    fresh: bool = False,
    allow_changes: bool = False,
    smoke: bool = False,
    configure_process: bool = True,
) -> Path:
    """Trains a model, or resumes the run that the run folder or its mirror holds, and returns that folder.

    Args:
        config: A `Config`, a config file or a preset's name. None takes the settings from the run folder.
        overrides: Settings by dotted name, such as `{"run_dir": "runs/a", "train.steps": 100}`. They win over
            `config`, and over what `init_from` brings.
        model: A function from the `ModelConfig`, and `rngs` if it asks for them, to an `nnx.Module`.
        objective: A function from the model and a `Batch` to `LossSums`.
        optimizer: A function from the learning rate to an optax transformation.
        data: In place of `data.train`, anything with `__len__` and `__getitem__`: of texts, records or arrays of ids.
        callbacks: From `jaxlm.every`.
        fresh: Rename an existing run folder and start again.
        allow_changes: Let a resume change the optimizer, the objective, the schedule, the batch size or the seed.
        smoke: Take one step of each stage, validate, sample and save, all in a temporary folder.
        configure_process: For the whole process: print jaxlm's log, turn on JAX's compilation cache and, if JAX has
            yet to start, take 90% of a GPU as `jaxlm train` does.
    """
    if configure_process:
        configure_for_training()
        show_logs()
        enable_compilation_cache()
    code = OwnCode(model, objective, optimizer, data, callbacks)
    request = make_request(config, overrides, code, fresh=fresh, allow_changes=allow_changes, smoke=smoke)

    with open_session(request) as session:  # joins the hosts, locks the folder and fetches its mirror
        with session.barrier():
            resolved = resolve(request, session.folder, session.mirror.adopted)  # new, resumed or branched
        if resolved.needs_timing:
            with session.barrier():
                resolved = spend_minutes(resolved, session.interrupts, session.mirror.rival)
        if not (resolved.counts_epochs or session.mirror.adopted) and finish_if_done(resolved):
            return request.run.path
        with session.barrier():
            resolved, stages = plan_stages(resolved, session)  # the tokenizer, the data and the devices
        if finish_if_done(resolved):
            return request.run.path
        with session.barrier():
            trainer = Trainer(stages, resolved.objective, optimizer)
            run = build_run(resolved, trainer, session.interrupts)  # the first state, and the compiled step
        with (
            session.interrupts.deferred(),
            open_outputs(resolved, run, session) as writer,  # claims the folder and its mirror
            open_callbacks(run, trainer, writer, code.callbacks) as all_callbacks,  # validation, samples and saving
        ):
            trainer.train(run, all_callbacks)
    return request.run.path
