"""Decides which run a mirror belongs to, and restores a run folder from its mirror.

A mirror is the remote copy of one run, and the `id` in its config.json names that run. At the start of a command,
`Mirror.restore` compares the mirror with the run folder and with the command:

| The mirror holds | The folder holds | What happens | State |
|---|---|---|---|
| nothing | anything | The run claims it before the first step. | `EMPTY` |
| this run | this run | What the folder lacks is downloaded, unless the two have forked. | `OURS` |
| a failed start of this folder | its successor | The uploader clears it. | `OURS` |
| a run with no checkpoint | no checkpoint | Only the same settings may join that run. | `UNSAVED_START` |
| a run with checkpoints | no checkpoint | It is downloaded, and removed if the command is refused. | `ADOPTED` |
| another run | checkpoints | The command is refused. | |

A failed start is a run that ended before its first checkpoint. The next command in its folder replaces it, and keeps
its id in `Description.failed_starts`.
"""

import contextlib
import enum
import logging
import shutil
from collections.abc import Collection, Iterator

from jaxlm.config import Config
from jaxlm.config.values import differences, list_changes
from jaxlm.errors import Outage, UserError
from jaxlm.files import atomic, expand_home
from jaxlm.runs.folder import ENTRIES, Description, RunFolder, find_corruption
from jaxlm.runs.locating import is_remote
from jaxlm.runs.progress import Progress
from jaxlm.runs.remote import RemoteRun
from jaxlm.runs.retention import read_progress_by_step

log = logging.getLogger(__name__)

_USE_ANOTHER_URL = "Give --checkpoint.mirror another URL, or None."


class State(enum.Enum):
    UNKNOWN = enum.auto()
    """There is no mirror, or it did not answer. In the second case, the uploader checks the owner once it does."""
    EMPTY = enum.auto()
    UNSAVED_START = enum.auto()
    ADOPTED = enum.auto()
    OURS = enum.auto()


class Mirror:
    """One command's claim on a mirror. Call `restore`, then `choose_id`, and then `claim` or `delete_download`."""

    def __init__(self, run: RunFolder, fresh: bool) -> None:
        self._run = run
        self._fresh = fresh
        self.state = State.UNKNOWN
        self._unsaved_start: Description | None = None

    def restore(self, settings: Config, can_start_new_run: bool) -> None:
        """Finds out whose the mirror is, and downloads what the folder lacks. The caller holds the folder's lock.

        `can_start_new_run` is false for a command that only names a run to resume, such as `--run-dir URL`.
        """
        if not is_remote(settings.checkpoint.mirror):
            return
        remote = RemoteRun(str(settings.checkpoint.mirror))
        _require_separate_places(self._run, remote.url)
        folder_has_other_mirror = self._folder_has_other_mirror(settings, remote.url)
        try:
            remote_id, remote_steps = remote.probe()
        except Outage as error:
            # Without a checkpoint here, only the mirror can tell a new run from a resume.
            if folder_has_other_mirror or not self._run.steps():
                raise Outage(
                    f"{error} It may hold this run, so nothing was started. Run the same command again."
                ) from error
            log.warning("%s Training continues from this folder's checkpoint.", error)
            return

        if folder_has_other_mirror and remote_id != self._run.id():
            other_url = self._run.config().checkpoint.mirror
            holder = f"the run at {other_url}" if other_url else "another run"
            raise UserError(
                f"{remote.url} would train in {self._run.path}, which holds {holder}. "
                "Give --run-dir a local folder, and --checkpoint.mirror the URL."
            )
        if remote_id is None:
            self.state = State.EMPTY
        else:
            self.state = self._restore_from(remote, remote_id, remote_steps, settings, can_start_new_run)

    def unsaved_starts(self) -> list[Description]:
        """Earlier starts, in the mirror or in the folder, that ended before their first checkpoint."""
        starts = [self._unsaved_start] if self._unsaved_start else []
        if self._run.is_run() and not (self._run.steps() or self._fresh):
            starts.append(self._run.description())
        return starts

    def choose_id(self, new_id: str, config: Config, code: dict[str, str]) -> tuple[str, tuple[str, ...]]:
        """Returns the id of a run that is starting, and the ids of the failed starts that it replaces.

        A start that repeats an unsaved one, in this folder or on another machine, is the same run and keeps the id.
        """
        run_id = new_id
        failed_starts: tuple[str, ...] = ()
        if self._run.is_run() and not (self._fresh and self._run.steps()):
            previous = self._run.description()
            if (previous.config, previous.code) == (config, code) and not self._fresh:
                run_id = previous.id
            failed_starts = tuple(other for other in (*previous.failed_starts, previous.id) if other != run_id)

        holder = self._unsaved_start
        if holder and holder.id not in (run_id, *failed_starts):
            if (holder.config, holder.code) != (config, code):
                raise UserError(
                    f"{config.checkpoint.mirror} holds another run, which has no checkpoint yet. "
                    "Choose another --checkpoint.mirror. If that run was given up, you can also delete what is there."
                )
            run_id = holder.id
        return run_id, failed_starts

    def claim(self, description: Description) -> None:
        """Marks an empty mirror as this run's. If two runs start at the same moment, one of them is refused here."""
        url = description.config.checkpoint.mirror
        if url and self.state is State.EMPTY:
            remote = RemoteRun(url)
            with contextlib.suppress(Outage):  # the uploader claims it once it answers again
                owner = remote.request(lambda: remote.read_id_and_steps()[0] or remote.claim(description))
                if owner != description.id:
                    raise UserError(f"Another run has taken {url} in the meantime. {_USE_ANOTHER_URL}")
        self.state = State.OURS

    def delete_download(self) -> None:
        """Removes a run that was downloaded for a refused command. A corrected command would otherwise resume it."""
        if self.state is State.ADOPTED:
            shutil.rmtree(self._run.path.resolve(), ignore_errors=True)

    def _folder_has_other_mirror(self, settings: Config, url: str) -> bool:
        """With `--run-dir URL`, the local folder is named after the URL's last part, which two URLs may share."""
        if self._fresh or not is_remote(settings.run_dir) or not self._run.is_run():
            return False
        stored_url = self._run.config().checkpoint.mirror or ""
        return stored_url.rstrip("/") != url

    def _restore_from(
        self, remote: RemoteRun, remote_id: str, remote_steps: list[int], settings: Config, can_start_new_run: bool
    ) -> State:
        run = self._run
        local = run.description() if run.is_run() else None
        is_ours = local is not None and _owns(local, remote_id, remote_steps)
        if self._fresh and (remote_steps or run.steps()):
            raise UserError(f"{remote.url} holds a run, which would be overwritten. {_USE_ANOTHER_URL}")
        if run.steps() and not is_ours:
            raise UserError(f"{remote.url} holds another run, which would be overwritten. {_USE_ANOTHER_URL}")
        if local and is_ours and remote_id != local.id:  # a failed start claimed it
            return State.OURS
        if run.steps():
            _download_newer_steps(run, remote, remote_steps)
            return State.OURS

        description = remote.request(remote.description)
        if can_start_new_run and not remote_steps:
            self._unsaved_start = description
            return State.UNSAVED_START
        if local and not is_ours and local.config != description.config:
            raise UserError(
                f"{remote.url} and {run.path} hold different runs. {_USE_ANOTHER_URL} "
                "Or delete the folder, to continue the mirror's run."
            )
        is_adopted = can_start_new_run and not is_ours
        with restoring(run, remote.url) as copy:
            remote.fetch_files(copy)
            if is_adopted:
                _require_same_start(settings, copy, remote.url)
            _download_steps(copy, remote, remote_steps)
            if remote_steps and not copy.steps():
                raise UserError(f"Every checkpoint at {remote.url} is damaged. To start again, choose another mirror.")
        return State.ADOPTED if is_adopted else State.OURS


def take_over(remote: RemoteRun, description: Description) -> list[int] | None:
    """Makes sure that a mirror is this run's before an upload, and returns the steps that it has.

    Returns None if it had to be claimed, or cleared of a failed start. It then holds nothing but config.json.
    """
    remote_id, remote_steps = remote.read_id_and_steps()
    if remote_id == description.id:
        return remote_steps
    remote_id = remote_id or remote.claim(description)
    if not (remote_id and _owns(description, remote_id, remote_steps)):
        raise UserError("it holds another run")
    for step in remote_steps:
        remote.remove_step(step)
    if remote_id != description.id:
        for entry in set(ENTRIES) - {"config.json"}:
            remote.remove(entry)
    return None


def has_forked(run: RunFolder, remote_progress: Progress | None) -> bool:
    """Whether the folder and a checkpoint in its mirror took the same step with different data or settings."""
    local = [progress for progress in read_progress_by_step(run).values() if progress]
    return bool(local and remote_progress and remote_progress.forks_from(local[-1]))


@contextlib.contextmanager
def restoring(run: RunFolder, source: str) -> Iterator[RunFolder]:
    """Yields a temporary folder to download into. Once that is complete, it replaces the run folder."""
    log.info("Restoring %s from %s.", run.path, source)
    with atomic(run.path.resolve()) as scratch:
        yield RunFolder(scratch)
        if set(run.path.resolve().glob("*")) - {scratch}:
            log.info("The folder's old content had no checkpoint, and is now in %s.", run.set_aside())


def _owns(description: Description, remote_id: str, remote_steps: Collection[int]) -> bool:
    """Whether a run may write to a mirror with this id and these steps."""
    if remote_id == description.id:
        return True
    # A failed branch has one checkpoint, which it copied from its parent.
    has_saved_nothing = set(remote_steps) <= {description.parent_step}
    return remote_id in description.failed_starts and has_saved_nothing


def _require_separate_places(run: RunFolder, url: str) -> None:
    protocol, _, path = url.partition("://")
    if protocol not in ("file", "local"):
        return
    folder = run.path.resolve()
    mirror = expand_home(path).resolve()
    if folder.is_relative_to(mirror) or mirror.is_relative_to(folder):
        raise UserError(f"The mirror {url} and the run folder {run.path} overlap. Put neither inside the other.")


def _require_same_start(settings: Config, downloaded: RunFolder, url: str) -> None:
    """Refuses to adopt a run that began from other weights than the command asks for."""
    names_a_start = settings.init_from or settings.branch_from
    if not names_a_start and (is_remote(settings.run_dir) or downloaded.imported_from()):
        return
    start = downloaded.config().describe_start()
    if settings.describe_start() != start:
        raise UserError(
            f"{url} holds another run, which began from {start}. {_USE_ANOTHER_URL} "
            "To continue that run, give only its URL, as --run-dir."
        )


def _download_newer_steps(run: RunFolder, remote: RemoteRun, remote_steps: list[int]) -> None:
    """Catches up with a run that has continued on another machine, or whose newest local checkpoint is damaged."""
    if remote_steps and has_forked(run, remote.request(lambda: remote.progress(remote_steps[-1]))):
        raise UserError(
            f"{run.path} and {remote.url} are copies of one run that were trained in different ways, so neither "
            f"may replace the other. {_USE_ANOTHER_URL} Or move the folder away, to continue from the mirror."
        )
    intact_steps = (step for step in reversed(run.steps()) if find_corruption(run.checkpoint(step)) is None)
    last_intact = next(intact_steps, -1)
    newer = [step for step in remote_steps if step > last_intact]
    if not newer:
        return
    if newer[-1] > run.steps()[-1]:
        old_config = run.config()
        remote.fetch_files(run)
        changes = differences(old_config, run.config())
        note = f" Its settings replace this folder's:\n{list_changes(changes, list(changes))}" if changes else ""
        log.warning("The run has continued elsewhere, so it is updated from %s.%s", remote.url, note)
    for step in set(newer) & set(run.steps()):
        log.warning("The checkpoint of step %d is damaged, and is now in %s.", step, run.set_step_aside(step))
    _download_steps(run, remote, newer)


def _download_steps(run: RunFolder, remote: RemoteRun, steps: list[int]) -> None:
    for step in steps:
        damage = remote.fetch_step(run, step)
        if damage:
            log.warning("The checkpoint of step %d at %s is damaged (%s), so it is skipped.", step, remote.url, damage)
