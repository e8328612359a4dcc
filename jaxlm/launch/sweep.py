"""`jaxlm sweep` trains a grid of runs, one after another in one process.

A sweep stores nothing of its own. Each trial is an ordinary run, in a folder that is named after its values, such as
`runs/tiny-sweep/optimizer.lr=0.001,train.seed=0`. So the same command finds its runs again, and `train` resumes them.
"""

import contextlib
import gc
import hashlib
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax

from jaxlm.config import Config, updated
from jaxlm.config.values import flag, flatten
from jaxlm.console import only_warnings
from jaxlm.errors import UserError
from jaxlm.launch.build import check_before_first_step
from jaxlm.launch.plan import check_length, plan_run
from jaxlm.launch.request import Request, make_request, sweep_trial
from jaxlm.launch.resolve import ResolvedRun, resolve
from jaxlm.launch.session import require_usable_folder
from jaxlm.launch.train import train
from jaxlm.parallel.hosts import CollectiveError, connect, is_multihost
from jaxlm.reporting.comparison import RunResult, has_diverged, read_results
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import ARTIFACT_SCHEME
from jaxlm.training.monitor import Diverged
from jaxlm.training.trainer import Trainer

log = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[object]]
"""The values of each varied setting, by its dotted name."""

_SET_BY_THE_SWEEP = ("name", "run_dir", "checkpoint.mirror", "wandb.name")
_SET_FOR_THE_PROCESS = (
    "parallel.coordinator", "parallel.host_count", "parallel.host_rank", "parallel.timeout_seconds",
)  # fmt: skip
_MAX_VALUE_LENGTH = 40
_MAX_NAME_LENGTH = 200  # a file system allows 255 bytes, and temporary names are a little longer


@dataclass(frozen=True)
class Trial:
    """One run of the grid."""

    folder: Path
    overrides: dict[str, object]

    @property
    def name(self) -> str:
        return self.folder.name

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            error.args = (f"In the run {self.name}: {error}",)  # the error keeps its class, and so its exit status
            raise


@dataclass(frozen=True)
class Failure:
    """Why a trial did not finish. It does not keep the exception, whose traceback holds the run's arrays."""

    message: str
    diverged: bool


class Sweep:
    """Call `check`, then `train`, and then `read_results`. The options are those of `jaxlm.train`."""

    def __init__(
        self,
        config: Config | None,
        overrides: Mapping[str, object],
        grid: Grid,
        *,
        fresh: bool = False,
        allow_changes: bool = False,
        smoke: bool = False,
    ) -> None:
        self._config = config
        self._fresh = fresh
        self._allow_changes = allow_changes
        self._smoke = smoke
        self._diverged_before: set[str] = set()
        self.trials = _list_trials(make_request(config, overrides), grid)

    def check(self) -> None:
        """Refuses a mistake in any trial before the first one trains. It changes no run folder."""
        log.info("Checking the settings and the data of %d run(s).", len(self.trials))
        requests = [self._make_request(trial) for trial in self.trials]
        with connect(requests[0].config_with_flags.parallel), only_warnings():  # each run logs the rest as it starts
            # The settings of all trials come first, because opening the data may take long.
            for trial, request in zip(self.trials, requests, strict=True):
                with trial.naming_errors():
                    require_usable_folder(request)
                    resolve(request)
            for trial, request in zip(self.trials, requests, strict=True):
                with trial.naming_errors():
                    resolved = resolve(request)
                    _check_with_data(resolved)
                if resolved.is_resume and has_diverged(resolved.progress, resolved.config) and not self._allow_changes:
                    self._diverged_before.add(trial.name)

    def train(self) -> dict[str, Failure]:
        """Trains or resumes each trial. Returns those that diverged or failed, by name."""
        failures = {}
        for number, trial in enumerate(self.trials, start=1):
            log.info("\nRun %d of %d: %s", number, len(self.trials), trial.name)
            _free_last_run()
            failure = self._train_one(trial)
            if failure:
                log.warning("%s: %s", trial.name, failure.message)
                failures[trial.name] = failure
        return failures

    def read_results(self, failures: Mapping[str, Failure]) -> list[RunResult]:
        """Returns the comparison of the trials. One that failed before its folder was made is left out."""
        folders = [trial.folder for trial in self.trials if RunFolder(trial.folder).is_run()]
        if not folders:
            return []
        results = read_results(folders)
        for result in results:
            failure = failures.get(result.path.name)
            if failure:
                result.status = "diverged" if failure.diverged else "failed"
        return results

    def _make_request(self, trial: Trial) -> Request:
        return make_request(self._config, trial.overrides, fresh=self._fresh, allow_changes=self._allow_changes)

    def _train_one(self, trial: Trial) -> Failure | None:
        if trial.name in self._diverged_before:
            return Failure("It diverged in an earlier call, so it is skipped.", diverged=True)
        try:
            train(
                self._config,
                trial.overrides,
                fresh=self._fresh,
                allow_changes=self._allow_changes,
                smoke=self._smoke,
                configure_process=False,
            )
        except UserError as error:
            is_outage = error.status != UserError.status
            is_on_all_hosts = isinstance(error, CollectiveError) or not is_multihost()
            if is_outage or not is_on_all_hosts:
                raise
            return Failure(str(error), diverged=isinstance(error, Diverged))
        return None


def require_success(trials: Sequence[Trial], failures: Mapping[str, Failure]) -> None:
    """Raises if a trial has failed. A trial that diverges is a result of the sweep, unless all of them do."""
    failed = [f"  {name}: {failure.message}" for name, failure in failures.items() if not failure.diverged]
    if failed:
        causes = "\n".join(failed)
        raise UserError(f"{len(failed)} of {len(trials)} runs failed. The same command tries them again.\n{causes}")
    if len(failures) == len(trials):
        raise UserError("Every run of the sweep diverged. Try lower values of --optimizer.lr.")


def _free_last_run() -> None:
    """Frees the programs and the arrays of the run before, so that the next one plans with all of the memory."""
    jax.clear_caches()  # a program that is needed again comes from the compilation cache on disk
    gc.collect()  # reference cycles can hold arrays


def _check_with_data(resolved: ResolvedRun) -> None:
    """Makes the checks that `train` makes before its first step. The tokens that it reads stay in the cache."""
    with contextlib.ExitStack() as stack:
        plan = plan_run(resolved, stack)
        if not resolved.needs_timing:
            check_length(resolved, plan.final_config)
        check_before_first_step(resolved, Trainer(plan.stages, resolved.objective, None))


# The grid


def _list_trials(base: Request, grid: Grid) -> list[Trial]:
    """Returns a trial for each combination of values. The last setting changes fastest."""
    if sweep_trial():
        raise UserError("WANDB_SWEEP_ID is set, so all runs would share one W&B run. Give the agent `jaxlm train`.")
    parent = _choose_parent_folder(base)
    settings = base.config_with_flags
    axes = [_check_values(base, name, values) for name, values in grid.items()]
    trials = []
    for combination in itertools.product(*axes):
        varied = dict(zip(grid, combination, strict=True))
        name = _name_trial(varied)
        places = {"run_dir": str(parent / name)}
        if settings.checkpoint.mirror:
            places["checkpoint.mirror"] = f"{settings.checkpoint.mirror.rstrip('/')}/{name}"
        if settings.wandb.name:  # without one, W&B shows the folder's name
            places["wandb.name"] = f"{settings.wandb.name}/{name}"
        trials.append(Trial(parent / name, base.overrides | varied | places))
    return trials


def _choose_parent_folder(base: Request) -> Path:
    run_dir = base.config_with_flags.run_dir
    if run_dir is None:
        return Path(f"{base.folder.path}-sweep")
    if run_dir.startswith(ARTIFACT_SCHEME) or base.folder.is_run() or base.folder.path.is_file():
        raise UserError(
            f"--run-dir {run_dir} is a run or a file, but a sweep needs a folder to put its runs in. Choose another. "
            "To start each run from that one, give it as --init-from or --branch-from."
        )
    return base.folder.path


def _check_values(base: Request, name: str, values: Sequence[object]) -> list[object]:
    """Returns a setting's values as the config holds them, so that `1e-3` and `0.001` name the same folder."""
    if name in _SET_BY_THE_SWEEP:
        raise UserError(f"--vary cannot change {name}: the sweep names each run itself. Give it as {flag(name)}.")
    if name in _SET_FOR_THE_PROCESS or name == "stages":
        raise UserError(f"--vary cannot change {name}, which all runs of a sweep share. Start a sweep for each value.")
    if name in base.overrides:
        raise UserError(f"Both {flag(name)} and --vary set {name}. Give one of them.")
    checked: list[object] = []
    for value in values:
        converted = flatten(updated(base.config_with_flags, {name: value}))[name]
        if converted in checked:
            raise UserError(f"--vary gives {name} the value {value} twice. Leave one out.")
        checked.append(converted)
    return checked


def _name_trial(varied: Mapping[str, object]) -> str:
    """Returns a folder's name, such as `optimizer.lr=0.001,train.seed=0`, whatever the order of the settings."""
    name = ",".join(f"{setting}={_name_value(varied[setting])}" for setting in sorted(varied))
    if len(name) > _MAX_NAME_LENGTH:
        return f"{name[:_MAX_NAME_LENGTH]}-{_short_hash(name)}"
    return name


def _name_value(value: object) -> str:
    """Returns a value as part of a folder's name and a URL. If it has to be altered, a hash keeps the names apart."""
    if isinstance(value, float):
        return repr(value).replace("+", "")
    text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    safe_text = re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[-_MAX_VALUE_LENGTH:]  # the end of a path says most
    if safe_text == text:
        return text
    return f"{safe_text}-{_short_hash(repr(value))}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
