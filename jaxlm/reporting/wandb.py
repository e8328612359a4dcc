"""Sends a run's metrics, samples, code and checkpoints to Weights & Biases.

W&B's client buffers and uploads in a process of its own, so logging does not wait for the network.
If the client raises, jaxlm warns and keeps training.
"""

import contextlib
import functools
import html
import itertools
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pydantic

from jaxlm.config import Config, WandbConfig
from jaxlm.config.values import flatten, plain
from jaxlm.errors import UserError, reason, require_extra
from jaxlm.files import write_bytes
from jaxlm.reporting.records import Record, values_of
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import as_artifact
from jaxlm.runs.retention import rank, read_progress_by_step
from jaxlm.threads import in_background
from jaxlm.urls import hide_secrets, redact

log = logging.getLogger(__name__)

FINISH_TIMEOUT_SECONDS = 60.0
"""How long the end of a run waits for the client's uploads."""
_SLOWEST_UPLOAD = 2e6  # bytes per second. The end of a run also waits as long as its checkpoints take at this rate.


def check_names(config: WandbConfig) -> None:
    """Refuses a project name or a tag that the client would reject. With those, it would not even log offline."""
    require_extra("wandb", "--wandb.project")
    import wandb

    try:
        wandb.Settings(project=config.project, run_tags=config.tags)
    except (wandb.errors.UsageError, ValueError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else reason(error)
        raise UserError(f"W&B refuses these settings: {cause}. Change --wandb.project or --wandb.tags.") from error


class WeightsAndBiases(contextlib.AbstractContextManager):
    """A `Sink` that logs to the W&B run with this run's id. Steps up to `last_logged_step` are not logged again."""

    def __init__(self, run: RunFolder, config: Config, last_logged_step: int) -> None:
        self._run = run
        self._config = config
        self._client: Any = None  # the `wandb.Run`, once it has started
        self._first_step = last_logged_step + 1
        self._last_uploaded_step = -1
        self._failed_actions: set[str] = set()
        self._attempt("start", self._start)
        if config.wandb.code:
            self._attempt("upload the code", self._upload_code)

    def metrics(self, record: Record) -> None:
        self._attempt("log metrics", lambda: self._log(record["step"], values_of(record)))

    def samples(self, records: Sequence[Record]) -> None:
        self._attempt("log samples", lambda: self._log_samples(records))

    def saved(self, step: int) -> None:
        """Uploads a new checkpoint if `wandb.checkpoints` is "all". The checkpoint writer's thread calls this."""
        if self._config.wandb.checkpoints == "all":
            self._attempt("upload a checkpoint", lambda: self._upload_checkpoint(step))

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        timeout = FINISH_TIMEOUT_SECONDS
        if self._config.wandb.checkpoints != "none":
            for step in self._run.steps():
                self._attempt("upload a checkpoint", functools.partial(self._upload_checkpoint, step))
            size = sum(file.stat().st_size for file in self._run.checkpoints.rglob("*"))
            timeout += size / _SLOWEST_UPLOAD
        exit_code = 0 if failure is None else 1
        self._attempt("finish", lambda: self._finish(exit_code, timeout))

    def _attempt(self, action: str, call: Callable[[], None]) -> None:
        """Calls the client. If that raises, it logs a warning, only once for each action."""
        if self._client is None and action != "start":
            return
        try:
            call()
        except Exception as error:  # noqa: BLE001 - no failure of W&B may end a run
            if action not in self._failed_actions:
                log.warning("W&B could not %s: %s. Training is not affected.", action, reason(error))
            self._failed_actions.add(action)

    def _start(self) -> None:
        import wandb

        mode = wandb.setup().settings.mode  # from WANDB_MODE, `wandb offline` or `wandb disabled`
        if not self._config.wandb.offline and mode not in ("offline", "dryrun", "disabled"):
            try:
                self._start_online()
                return
            except Exception as error:  # noqa: BLE001 - the client raises its own errors, and those of the network
                log.warning("W&B could not connect (%s), so it logs offline, for `wandb sync`.", reason(error))

        with contextlib.suppress(OSError, ValueError):  # there is no such file before the first step is logged
            self._first_step = max(self._first_step, int(self._last_step_file.read_bytes()) + 1)
        self._client = wandb.init(**self._init_options(), mode="disabled" if mode == "disabled" else "offline")

    def _start_online(self) -> None:
        import wandb

        # A prompt for the key would hold up a batch job. If the caller has a W&B run of their own open, the client is
        # logged in, although `login` says that it is not.
        if wandb.run is None and not wandb.login(prompt=False):
            raise PermissionError("there is no API key; run `wandb login`")
        self._client = wandb.init(**self._init_options(), resume="allow")
        self._first_step = max(self._first_step, self._client.step)
        log.info("W&B shows this run at %s", self._client.url)

    def _init_options(self) -> dict[str, Any]:
        config = self._config.wandb
        settings: dict[str, Any] = {"silent": True, "console": "off"}
        has_secret_argument = any(hide_secrets(argument) != argument for argument in sys.argv)
        if has_secret_argument:  # W&B would record the command line, in the run's metadata and in a job
            settings |= {"x_disable_meta": True, "disable_job_creation": True}
        return {
            "project": config.project,
            "entity": config.entity,
            "name": config.name or self._run.path.resolve().name,
            "tags": config.tags or None,
            "id": self._run.id(),
            "dir": self._run.path.absolute(),
            "config": plain(flatten(self._config)),
            "reinit": "create_new",
            "settings": settings,
        }

    @property
    def _last_step_file(self) -> Path:
        """The file that holds the last step sent to W&B.

        A resume must not send a step twice, since W&B cannot take one back. Offline, there is no server to ask.
        """
        return self._run.path / "wandb" / f"last-step-{self._run.id()}"

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if step >= self._first_step:
            write_bytes(self._last_step_file, str(step).encode())
            self._client.log(values, step=step)

    def _log_samples(self, records: Sequence[Record]) -> None:
        import wandb

        page = ""
        for record in records:
            page += f"<pre><b>{html.escape(record['prompt'])}</b>{html.escape(record['text'])}</pre>"
        self._log(records[0]["step"], {"samples": wandb.Html(page, data_is_not_path=True)})

    def _upload_checkpoint(self, step: int) -> None:
        # W&B gives the alias `latest` to the last upload, so an older step must never follow a newer one.
        if step <= self._last_uploaded_step:
            return
        aliases = [f"step-{step}"]
        if step == rank(self._run, self._config.checkpoint, read_progress_by_step(self._run)).best_step:
            aliases.append("best")
        self._client.log_artifact(as_artifact(self._run, step), aliases=aliases)
        self._last_uploaded_step = step

    def _upload_code(self) -> None:
        """Uploads jaxlm's own source, and the user's script and config files without the secrets in their URLs."""
        import wandb

        artifact = wandb.Artifact(f"code-{self._run.id()}", type="code")
        root = Path(__file__).parents[2]
        for pattern in ("jaxlm/**/*.py", "bridge/**/*.py", "configs/*.py"):
            for file in root.glob(pattern):
                artifact.add_file(str(file), name=file.relative_to(root).as_posix())
        for file in _files_on_command_line():
            text = file.read_bytes().decode("latin-1")  # latin-1 gives back any bytes unchanged
            with artifact.new_file(file.name, "wb") as copy:
                copy.write(redact(text).encode("latin-1"))
        self._client.log_artifact(artifact)

    def _finish(self, exit_code: int, timeout: float) -> None:
        # During an outage the client would retry for ever. Its own `finish_timeout` has to be set at the start, when
        # the size of the checkpoints is not known yet.
        finishing = in_background(lambda: self._client.finish(exit_code=exit_code))
        try:
            finishing.result(timeout)
        except TimeoutError:
            log.warning("W&B has not finished. Upload the rest with: wandb sync %s/wandb/*run-*", self._run.path)


def _files_on_command_line() -> set[Path]:
    """Returns the script that is running, and each file that was given as `--config`."""
    words = []
    for argument in sys.argv:
        words += argument.split("=", 1)
    paths = [Path(sys.argv[0])]
    paths += [Path(value) for option, value in itertools.pairwise(words) if option == "--config"]
    return {path for path in paths if path.suffix and path.is_file()}  # the `jaxlm` command itself has no suffix
