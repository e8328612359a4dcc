"""Traces a few steps with JAX's profiler."""

import contextlib
import dataclasses
import logging
from pathlib import Path

import jax

from jaxlm.training.run import Run

log = logging.getLogger(__name__)


_WARM_STEPS = 2


@dataclasses.dataclass
class Profile(contextlib.AbstractContextManager):
    folder: Path
    steps: int
    first_step: int
    tracing: bool = False
    name: str = "profile"

    def due(self, run: Run) -> bool:
        begins = self.first_step + _WARM_STEPS
        return self.steps > 0 and run.step >= (begins + self.steps if self.tracing else begins)

    def __call__(self, run: Run) -> None:
        if self.tracing:
            self.__exit__()
        else:
            jax.profiler.start_trace(self.folder, create_perfetto_trace=True)
            self.tracing = True

    def __exit__(self, *exception: object) -> None:
        if self.tracing:
            jax.profiler.stop_trace()
            log.info("The trace is in %s. Open it with xprof, or its perfetto_trace.json.gz in Perfetto.", self.folder)
        elif self.steps and exception[:1] == (None,):
            log.warning("There is no trace, as the run ended within the %d steps that warm up.", _WARM_STEPS)
        self.tracing, self.steps = False, 0
