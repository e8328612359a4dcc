"""Weights & Biases. Every call to it is made in one thread of its own, where no failure or delay reaches training."""

import contextlib
import html
import itertools
import logging
import queue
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
from jaxlm.runs.retention import rank, survey
from jaxlm.threads import in_background
from jaxlm.urls import hide_secrets, redact

log = logging.getLogger(__name__)

CLOSING_PATIENCE_SECONDS = 60.0
_SLOWEST_UPLOAD = 2e6  # bytes a second that closing waits for, on top of its patience


def require_acceptable(config: WandbConfig) -> None:
    """With a project or a tag that the client refuses, it would not even log offline."""
    require_extra("wandb", "--wandb.project")
    import wandb

    try:
        wandb.Settings(project=config.project, run_tags=config.tags)
    except (wandb.errors.UsageError, ValueError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else reason(error)
        raise UserError(f"W&B refuses these settings: {cause}. Change --wandb.project or --wandb.tags.") from error


class WeightsAndBiases(contextlib.AbstractContextManager):
    def __init__(self, run: RunFolder, config: Config, recorded_step: int) -> None:
        self._run, self._config = run, config
        self._client: Any = None
        self._first_step = recorded_step + 1
        self._uploaded = -1
        self._warned: set[str] = set()
        self._calls: queue.SimpleQueue[tuple[str, Callable[[], None]] | None] = queue.SimpleQueue()
        self._calls.put(("start", self._start))
        if config.wandb.code:
            self._calls.put(("upload the code", self._upload_code))
        self._worker = in_background(self._work)

    def metrics(self, record: Record) -> None:
        self._calls.put(("log metrics", lambda: self._log(record["step"], values_of(record))))

    def samples(self, records: Sequence[Record]) -> None:
        def send() -> None:
            import wandb

            blocks = (f"<pre><b>{html.escape(r['prompt'])}</b>{html.escape(r['text'])}</pre>" for r in records)
            self._log(records[0]["step"], {"samples": wandb.Html("".join(blocks), data_is_not_path=True)})

        self._calls.put(("log samples", send))

    def saved(self, step: int) -> None:
        if self._config.wandb.checkpoints == "all":
            self._calls.put(("upload a checkpoint", lambda: self._upload(step)))

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        uploads = self._run.steps() if self._config.wandb.checkpoints != "none" else []
        for step in uploads:
            self._calls.put(("upload a checkpoint", lambda step=step: self._upload(step)))  # type: ignore[misc]
        self._calls.put(("finish", lambda: self._client.finish(exit_code=int(failure is not None))))
        self._calls.put(None)
        size = sum(file.stat().st_size for file in self._run.checkpoints.rglob("*"))
        try:
            self._worker.result(CLOSING_PATIENCE_SECONDS + (size / _SLOWEST_UPLOAD if uploads else 0))
        except TimeoutError:
            log.warning("W&B has not finished. Upload the rest with: wandb sync %s/wandb/*run-*", self._run.path)

    def _work(self) -> None:
        for what, call in iter(self._calls.get, None):
            try:
                if self._client is not None or what == "start":
                    call()
            except Exception as error:  # noqa: BLE001 - whatever the client raises, training goes on
                if what not in self._warned:
                    log.warning("W&B could not %s: %s. Training goes on.", what, reason(error))
                self._warned.add(what)

    def _start(self) -> None:
        import wandb

        settings = self._config.wandb
        options: dict[str, Any] = {
            "project": settings.project,
            "entity": settings.entity,
            "name": settings.name or self._run.path.resolve().name,
            "tags": settings.tags or None,
            "id": self._run.id(),
            "dir": self._run.path.absolute(),
            "config": plain(flatten(self._config)),
            "reinit": "create_new",
            "settings": {"silent": True, "console": "off"},
        }
        if any(hide_secrets(argument) != argument for argument in sys.argv):  # these two record the command line
            options["settings"] |= {"x_disable_meta": True, "disable_job_creation": True}
        own = wandb.setup().settings  # from the variables, and from `wandb offline` and `wandb disabled`
        if not settings.offline and own.mode not in ("offline", "dryrun", "disabled"):
            try:
                # A question from this thread would be lost under the progress bar. Beside a run of the caller's own,
                # the client is signed in, but says that it is not.
                if wandb.run is None and not wandb.login(prompt=False):
                    raise PermissionError("there is no API key; run `wandb login`")
                self._client = wandb.init(**options, resume="allow")
                self._first_step = max(self._first_step, self._client.step)
                log.info("W&B shows this run at %s", self._client.url)
                return
            except Exception as error:  # noqa: BLE001 - its own errors, and those of the network
                log.warning("W&B could not connect (%s), so it logs offline, for `wandb sync`.", reason(error))
        self._client = wandb.init(**options, mode="disabled" if own.mode == "disabled" else "offline")
        with contextlib.suppress(OSError, ValueError):
            self._first_step = max(self._first_step, int(self._mark.read_bytes()) + 1)

    @property
    def _mark(self) -> Path:
        """The last step that was logged. Offline there is no server to ask, and a sent step cannot be taken back."""
        return self._run.path / "wandb" / f"last-step-{self._run.id()}"

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if step >= self._first_step:
            write_bytes(self._mark, b"%d" % step)
            self._client.log(values, step=step)

    def _upload(self, step: int) -> None:
        """Never an older step after a newer one, as the alias `latest` goes to whatever came last."""
        if step > self._uploaded and self._run.checkpoint(step).exists():
            best = list(rank(self._run, self._config.checkpoint, survey(self._run)).values)[:1]
            aliases = [f"step-{step}", "best"] if step in best else [f"step-{step}"]
            self._client.log_artifact(as_artifact(self._run, step), aliases=aliases)
            self._uploaded = step

    def _upload_code(self) -> None:
        import wandb

        artifact, root = wandb.Artifact(f"code-{self._run.id()}", type="code"), Path(__file__).parents[2]
        for file in (*root.glob("jaxlm/**/*.py"), *root.glob("bridge/**/*.py"), *root.glob("configs/*.py")):
            artifact.add_file(str(file), name=file.relative_to(root).as_posix())
        arguments = [part for argument in sys.argv for part in argument.split("=", 1)]
        named = (value for option, value in itertools.pairwise(arguments) if option == "--config")
        for file in {Path(name) for name in (sys.argv[0], *named) if Path(name).suffix and Path(name).is_file()}:
            with artifact.new_file(file.name, "wb") as copy:
                copy.write(redact(file.read_bytes().decode("latin-1")).encode("latin-1"))
        self._client.log_artifact(artifact)
