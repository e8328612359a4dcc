"""Keeps a run's mirror up to date, from a thread that training never waits for."""

import concurrent.futures
import contextlib
import io
import logging
import math
import threading
import time
from typing import IO, Self

from jaxlm.errors import Outage, UserError, reason
from jaxlm.runs.folder import CHECKSUMS, RunFolder, parse_checksums
from jaxlm.runs.mirror import has_forked, take_over
from jaxlm.runs.progress import Progress
from jaxlm.runs.remote import RemoteRun
from jaxlm.runs.retention import find_expired, read_progress_by_step
from jaxlm.threads import in_background

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 120.0
RETRY_DELAYS: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60)  # the last one repeats for as long as the run lasts
CLOSING_PATIENCE_SECONDS = 60.0
_WARNING_INTERVAL_SECONDS = 600


class Uploader(contextlib.AbstractContextManager):
    """Uploads after each checkpoint, every two minutes for the logs, and a last time on exit."""

    def __init__(self, run: RunFolder, url: str) -> None:
        self._run = run
        self._run_id = run.id()
        self._remote = RemoteRun(url, on_progress=self._note_activity)
        self._has_lease = False
        self._sent_files: dict[str, tuple[int, int]] = {}
        """The size and modification time that each file had when it was uploaded."""
        self._sent_steps: set[int] = set()
        self._remote_progress: dict[int, Progress | None] = {}
        """The progress of the checkpoints that only the mirror has."""
        self._wake = threading.Event()
        self._closing = False
        self._gave_up = False
        self._last_activity = time.monotonic()
        self._last_error: Exception | None = None

    def __enter__(self) -> Self:
        self._thread = in_background(self._upload_until_closed, name="mirror")
        return self

    def saved(self, step: int) -> None:
        self._wake.set()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Waits for the last upload as long as it makes progress. A command with an incomplete mirror has failed."""
        self._closing = True
        self._note_activity()
        self._wake.set()
        concurrent.futures.wait([self._thread], timeout=2)
        if not self._thread.done():
            log.info("Waiting for the upload to %s.", self._remote.url)
        while not self._thread.done() and time.monotonic() - self._last_activity < CLOSING_PATIENCE_SECONDS:
            concurrent.futures.wait([self._thread], timeout=0.1)
        if self._thread.done() and not self._gave_up:
            self._thread.result()
            return

        self._gave_up = True
        cause = reason(self._last_error) if self._last_error else "no answer"
        message = f"The mirror {self._remote.url} is behind ({cause}). Everything is in {self._run.path}."
        if failure:  # the command ends with that error
            log.warning("%s", message)
        elif _is_refusal(self._last_error):
            raise UserError(f"{message} To keep a copy, run the command again with another --checkpoint.mirror.")
        else:
            raise Outage(f"{message} Run the same command to upload the rest.")

    def _note_activity(self) -> None:
        self._last_activity = time.monotonic()

    def _upload_until_closed(self) -> None:
        failures = 0
        last_warning = -math.inf
        while not self._gave_up:
            self._wake.clear()
            is_last = self._closing
            try:
                self._upload()
            except Exception as error:  # noqa: BLE001 - whatever the back end raises, training continues
                self._last_error = error
                if is_last and _is_refusal(error):  # waiting would not help
                    self._gave_up = True
                if self._gave_up:
                    return
                if time.monotonic() - last_warning > _WARNING_INTERVAL_SECONDS:
                    log.warning("Mirroring to %s failed, and will be tried again: %s.", self._remote.url, reason(error))
                    last_warning = time.monotonic()
                delays = RETRY_DELAYS[:2] if is_last else RETRY_DELAYS
                self._wake.wait(delays[min(failures, len(delays) - 1)])
                failures += 1
                continue
            if failures:
                log.info("The mirror %s has caught up.", self._remote.url)
            if is_last:
                return
            failures = 0
            last_warning = -math.inf
            self._wake.wait(LOG_INTERVAL_SECONDS)

    def _upload(self) -> None:
        """Sends logs before checkpoints and deletes last, so that the mirror can be resumed from at every moment."""
        self._run.require_id(self._run_id)
        remote_steps = take_over(self._remote, self._run.description())
        if remote_steps is None:
            self._sent_files.clear()
            remote_steps = []
        local_steps = self._run.steps()
        self._require_mirror_behind(local_steps, remote_steps)
        if not self._has_lease:
            self._remote.take_lease()
            self._has_lease = True
        self._remote.require_lease()

        self._send_files()
        steps_are_current = True
        for step in reversed(local_steps):
            if step not in self._sent_steps or step not in remote_steps:
                steps_are_current &= self._send_step(step)
        if steps_are_current:
            self._remove_expired(local_steps, remote_steps)

    def _require_mirror_behind(self, local_steps: list[int], remote_steps: list[int]) -> None:
        if not remote_steps:
            return
        newest = remote_steps[-1]
        if newest > max(local_steps, default=-1):
            raise UserError(f"it has step {newest}, which is ahead of this folder")
        if newest not in self._sent_steps and has_forked(self._run, self._remote.progress(newest)):
            raise UserError("it holds a copy of this run that was trained in a different way")

    def _send_files(self) -> None:
        """Sends the files outside the checkpoints that have changed."""
        files = self._run.files()
        is_first_upload = not self._sent_files
        for name, file in files.items():
            with contextlib.ExitStack() as stack:
                try:
                    status = file.stat()
                    content: IO[bytes] = stack.enter_context(file.open("rb"))
                except FileNotFoundError:
                    continue
                version = (status.st_size, status.st_mtime_ns)
                if self._sent_files.get(name) == version:
                    continue
                if not name.startswith("base/"):  # a log may grow during the upload, but frozen weights never change
                    content = io.BytesIO(content.read(status.st_size))
                self._remote.put_file(name, content)
                self._sent_files[name] = version
        if is_first_upload:  # a resume rewrites TensorBoard's events, and deletes the last summary
            for entry in ("tensorboard", "data", "summary.txt", "plot.png"):
                for name in set(self._remote.files(entry)) - files.keys():
                    self._remote.remove(name)

    def _send_step(self, step: int) -> bool:
        """Sends a checkpoint, or returns False if retention has deleted it in the meantime.

        All its files are opened first, so that deleting them during the upload does no harm.
        """
        folder = self._run.checkpoint(step)
        with contextlib.ExitStack() as stack:
            try:
                checksums = (folder / CHECKSUMS).read_bytes()
                names = (*parse_checksums(checksums), CHECKSUMS)
                files: dict[str, IO[bytes]] = {name: stack.enter_context((folder / name).open("rb")) for name in names}
            except (FileNotFoundError, ValueError):
                return folder.exists()  # a damaged checkpoint must not hold up the others
            if self._remote.checksums(step) != checksums:
                self._remote.put_step(step, files)
        self._sent_steps.add(step)
        return True

    def _remove_expired(self, local_steps: list[int], remote_steps: list[int]) -> None:
        """Applies retention to the steps of both sides together, since the folder may lack some that are to be kept."""
        only_remote = set(remote_steps) - set(local_steps)
        checkpoints = {}
        for step in only_remote:
            if step not in self._remote_progress:
                self._remote_progress[step] = self._remote.progress(step)
            checkpoints[step] = self._remote_progress[step]
        checkpoints |= {
            step: progress for step, progress in read_progress_by_step(self._run).items() if step in local_steps
        }
        expired = find_expired(self._run, self._run.config().checkpoint, checkpoints)
        kept = set(local_steps) | (only_remote - set(expired))
        for step in set(self._remote.begun_steps()) - kept:
            self._remote.remove_step(step)


def _is_refusal(error: Exception | None) -> bool:
    """Whether the mirror answered, and turned out not to be ours to write to."""
    return isinstance(error, UserError) and not isinstance(error, Outage)
