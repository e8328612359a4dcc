"""All of a run's callbacks, in their order."""

import contextlib
from collections.abc import Iterator, Sequence

from jaxlm.callbacks.find_nan import FindNan
from jaxlm.callbacks.profile import Profile
from jaxlm.callbacks.sample import Sample
from jaxlm.callbacks.save import Save
from jaxlm.callbacks.validate import Validate
from jaxlm.runs.store import CheckpointWriter
from jaxlm.training.loop import Callbacks
from jaxlm.training.run import Callback, Run
from jaxlm.training.trainer import Trainer


@contextlib.contextmanager
def open_callbacks(
    run: Run, trainer: Trainer, writer: CheckpointWriter, own: Sequence[Callback]
) -> Iterator[Callbacks]:
    with Profile(run.folder.path / "profile", run.stage.config.debug.profile_steps, run.step) as profile:
        periodic: list[Callback] = [FindNan(trainer, run.progress), profile, Sample(), Validate(trainer.objective)]
        yield Callbacks(periodic, own, Save(run, writer))
