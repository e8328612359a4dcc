"""Keeps a remote copy of a run folder up to date, from a thread that training never waits for."""

import contextlib
import io
import logging
import threading
import time
from typing import IO, Self

from jaxlm.errors import Outage, UserError, reason
from jaxlm.runs.folder import CHECKSUMS, ENTRIES, RunFolder, parse_checksums
from jaxlm.runs.progress import Progress
from jaxlm.runs.remote import RemoteRun
from jaxlm.runs.retention import find_expired, survey

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 120.0
RETRY_DELAYS: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60)  # the last repeats for as long as the run lasts
CLOSING_PATIENCE_SECONDS = 60.0
_REMINDER_SECONDS = 600


class Mirror(contextlib.AbstractContextManager):
    def __init__(self, run: RunFolder, url: str) -> None:
        self._run, self._remote = run, RemoteRun(url, self._note_progress)
        self._id = run.id()
        self._progress: dict[int, Progress | None] = {}  # of the steps that only the mirror has
        self._sent: dict[str, tuple[int, int]] = {}
        self._confirmed: set[int] = set()
        self._wake, self._closing, self._abandoned = threading.Event(), False, False
        self._progressed, self._failure = time.monotonic(), "no answer"
        self._has_turn = self._is_refused = False
        self._thread = threading.Thread(target=self._follow, name="mirror", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def saved(self, step: int) -> None:
        self._wake.set()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Waits for the last upload, for as long as that keeps moving. Without it, the command has not succeeded."""
        self._closing = True
        self._note_progress()
        self._wake.set()
        self._thread.join(2)
        if self._thread.is_alive():
            log.info("Waiting for the upload to %s.", self._remote.url)
        while self._thread.is_alive() and time.monotonic() - self._progressed < CLOSING_PATIENCE_SECONDS:
            self._thread.join(0.1)
        if not (self._thread.is_alive() or self._abandoned):
            return
        self._abandoned = True
        behind = f"The mirror {self._remote.url} is behind ({self._failure}). Everything is in {self._run.path}."
        if failure:  # that is what the command ends with
            log.warning("%s", behind)
        elif self._is_refused:
            raise UserError(f"{behind} To keep a copy, run the command again with another --checkpoint.mirror.")
        else:
            raise Outage(f"{behind} Run the same command to upload the rest.")

    def _note_progress(self) -> None:
        self._progressed = time.monotonic()

    def _follow(self) -> None:
        failures, warned = 0, -float("inf")
        while not self._abandoned:
            self._wake.clear()
            last = self._closing
            try:
                self._update()
            except Exception as error:  # noqa: BLE001 - whatever the back end raises, training goes on
                self._failure = reason(error)
                self._is_refused = isinstance(error, UserError) and not isinstance(error, Outage)
                self._abandoned |= last and self._is_refused  # no wait would change that
                if time.monotonic() - warned > _REMINDER_SECONDS and not self._abandoned:
                    log.warning("Mirroring to %s failed, and will be tried again: %s.", self._remote.url, reason(error))
                    warned = time.monotonic()
                self._wake.wait(RETRY_DELAYS[min(failures, 1 if last else len(RETRY_DELAYS) - 1)])
                failures += 1
                continue
            if failures:
                log.info("The mirror %s has caught up.", self._remote.url)
            if last:
                return
            failures, warned = 0, -float("inf")
            self._wake.wait(LOG_INTERVAL_SECONDS)

    def _update(self) -> None:
        """Logs go before checkpoints and deletions last, so that the copy can be resumed at every moment."""
        run, remote = self._run, self._remote
        run.require_id(self._id)
        theirs, ours = self._take_possession(), run.steps()
        if theirs[-1:] > ours[-1:]:
            raise UserError(f"it has step {theirs[-1]}, which is ahead of this folder")
        if theirs and theirs[-1] not in self._confirmed and has_forked(run, remote.progress(theirs[-1])):
            raise UserError("it holds a copy of this run that was trained otherwise")
        if not self._has_turn:
            remote.take_turn()
            self._has_turn = True
        remote.require_turn()
        self._send_files()
        missing = [step for step in reversed(ours) if step not in self._confirmed or step not in theirs]
        if all([self._send_step(step) for step in missing]):  # noqa: C419 - each is sent, whatever befalls the others
            self._remove_expired(ours, theirs)

    def _take_possession(self) -> list[int]:
        """Returns the mirror's steps."""
        remote, description = self._remote, self._run.description()
        their_id, theirs = remote.look()
        if their_id is None:
            self._sent.clear()
            their_id = remote.claim(description)
        if not (their_id and description.owns(their_id, theirs)):
            raise UserError("it holds another run")
        if their_id == self._id:
            return theirs
        for step in theirs:  # a failed start has left it
            remote.remove_step(step)
        for entry in set(ENTRIES) - {"config.json"}:
            remote.remove(entry)
        return []

    def _remove_expired(self, ours: list[int], theirs: list[int]) -> None:
        """Judged over the steps of both sides, since the folder may lack some that are still to be kept."""
        run, remote = self._run, self._remote
        only_theirs = set(theirs) - set(ours)
        for step in only_theirs - self._progress.keys():
            self._progress[step] = remote.progress(step)
        sent = {step: progress for step, progress in survey(run).items() if step in ours}
        saved = {step: self._progress[step] for step in only_theirs} | sent
        kept = only_theirs - set(find_expired(run, run.config().checkpoint, saved))
        for step in set(remote.begun_steps()) - set(ours) - kept:
            remote.remove_step(step)

    def _send_files(self) -> None:
        files = self._run.files()
        first = not self._sent
        for name, file in files.items():
            with contextlib.ExitStack() as stack:
                try:
                    status, content = file.stat(), stack.enter_context(file.open("rb"))
                except FileNotFoundError:
                    continue
                version = (status.st_size, status.st_mtime_ns)
                if self._sent.get(name) != version:
                    growing = not name.startswith("base/")  # frozen weights are large, and never change
                    self._remote.put_file(name, io.BytesIO(content.read(status.st_size)) if growing else content)
                    self._sent[name] = version
        if first:  # a resume has written TensorBoard's events anew, and dropped the last summary
            for entry in ("tensorboard", "data", "summary.txt", "plot.png"):
                for name in set(self._remote.files(entry)) - files.keys():
                    self._remote.remove(name)

    def _send_step(self, step: int) -> bool:
        """False if the step has expired in the meantime. Once its files are open, that does them no harm."""
        folder = self._run.checkpoint(step)
        with contextlib.ExitStack() as stack:
            try:
                sums = (folder / CHECKSUMS).read_bytes()
                names = (*parse_checksums(sums), CHECKSUMS)
                files: dict[str, IO[bytes]] = {name: stack.enter_context((folder / name).open("rb")) for name in names}
            except (FileNotFoundError, ValueError):
                return folder.exists()  # one that is damaged must not hold up the rest
            if self._remote.checksums(step) != sums:
                self._remote.put_step(step, files)
        self._confirmed.add(step)
        return True


def has_forked(run: RunFolder, theirs: Progress | None) -> bool:
    ours = [progress for progress in survey(run).values() if progress]
    return bool(ours and theirs and theirs.forks_from(ours[-1]))
