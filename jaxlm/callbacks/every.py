"""Makes a callback of a user's function."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass

from jaxlm.errors import UserError
from jaxlm.training.run import Callback, Run


@dataclass(frozen=True)
class _Every:
    steps: int
    function: Callable[[Run], object]

    def due(self, run: Run) -> bool:
        return run.step % self.steps == 0

    def __call__(self, run: Run) -> None:
        self.function(run)


def every(steps: int, function: Callable[[Run], object]) -> Callback:
    """A callback that calls `function(run)` after the steps `steps`, `2 * steps` and so on."""
    if not isinstance(steps, numbers.Integral) or steps < 1 or not callable(function):
        raise UserError(f"jaxlm.every takes a number of steps from 1 and a function, not {steps!r} and {function!r}.")
    return _Every(steps, function)
