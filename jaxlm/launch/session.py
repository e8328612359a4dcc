"""What lasts for one invocation: the hosts, the signal handlers, the held log and the lock on the run folder.

Settles at the start whose a mirror is, and fills a run folder from it or from a W&B artifact, if that is ahead.
"""

import contextlib
import logging
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxlm.config import Config
from jaxlm.config.values import differences, list_changes
from jaxlm.errors import Outage, UserError
from jaxlm.files import atomic, expand_home
from jaxlm.launch.request import Request
from jaxlm.parallel import hosts
from jaxlm.reporting.logs import hold_log
from jaxlm.runs.folder import Description, RunFolder, find_corruption
from jaxlm.runs.locating import ARTIFACT_SCHEME, is_remote, locate
from jaxlm.runs.mirror import has_forked
from jaxlm.runs.remote import RemoteRun
from jaxlm.training.interrupts import Interrupts

log = logging.getLogger(__name__)

_ELSEWHERE = "Give --checkpoint.mirror another URL, or None."


class MirrorState(NamedTuple):
    is_vacant: bool = False
    rival: Description | None = None
    """A start that holds it, and has no checkpoint there. It may turn out to be this one."""
    adopted: bool = False
    """Whether a command that could have begun a run has found one there, and has restored it."""


def restore(request: Request) -> MirrorState:
    """Brings in what the mirror or the artifact has and the folder lacks. The caller holds an existing run's lock."""
    run, config = request.run, request.config
    known = config or (run.config() if run.is_run() else None)
    asked = request.preview(known or Config())
    if asked.run_dir and asked.run_dir.startswith(ARTIFACT_SCHEME) and not run.is_run():
        with _fill_in_place_of(run, asked.run_dir) as copy:
            shutil.copytree(locate(asked.run_dir, None)[0].path, copy.path)
        asked = request.preview(config or run.config())
    if not is_remote(asked.checkpoint.mirror):
        return MirrorState()
    remote = RemoteRun(str(asked.checkpoint.mirror))
    _require_apart(run, remote.url)
    can_begin = bool(known or asked.init_from or asked.branch_from)
    try:
        their_id, steps = remote.probe()
    except Outage as error:
        # With no checkpoint here, only the mirror can tell a new run from one that is to go on.
        if _has_other_url(request, asked, remote.url) or not run.steps():
            raise Outage(
                f"{error} It may hold this run, so nothing was started. Run the same command again."
            ) from error
        log.warning("%s Training goes on from this folder's checkpoint.", error)
        return MirrorState()
    if _has_other_url(request, asked, remote.url) and their_id != run.id():
        mirror = run.config().checkpoint.mirror
        holder = f"the run at {mirror}" if mirror else "another run"
        raise UserError(
            f"{remote.url} would train in {run.path}, which holds {holder}. "
            "Give --run-dir a local folder, and --checkpoint.mirror the URL."
        )
    if their_id is None:
        return MirrorState(is_vacant=True)

    ours = run.description() if run.is_run() else None
    is_ours = ours is not None and ours.owns(their_id, steps)
    if request.fresh and (steps or run.steps()):
        raise UserError(f"{remote.url} holds a run, which would be overwritten. {_ELSEWHERE}")
    if run.steps() and not is_ours:
        raise UserError(f"{remote.url} holds another run, which would be overwritten. {_ELSEWHERE}")
    if ours and is_ours and their_id != ours.id:  # it is a failed start's, and passes to this one
        return MirrorState()
    if run.steps():
        _catch_up(run, remote, steps)
        return MirrorState()
    theirs = remote.ask(remote.description)
    if can_begin and not steps:
        return MirrorState(rival=theirs)
    if ours and not is_ours and ours.config != theirs.config:
        raise UserError(
            f"{remote.url} holds another run than {run.path}. {_ELSEWHERE} "
            "Or delete the folder, to go on with that run."
        )
    _download(run, remote, steps, asked, can_begin and not is_ours)
    return MirrorState(adopted=can_begin and not is_ours)


def claim_mirror(url: str, description: Description) -> None:
    """Of two runs that start at once, one is refused. After an outage, the mirror's thread makes the claim."""
    remote = RemoteRun(url)
    with contextlib.suppress(Outage):
        if remote.ask(lambda: remote.look()[0] or remote.claim(description)) != description.id:
            raise UserError(f"Another run has taken {url} in the meantime. {_ELSEWHERE}")


def _require_apart(run: RunFolder, url: str) -> None:
    protocol, _, path = url.partition("://")
    ours, theirs = run.path.resolve(), expand_home(path).resolve()
    if protocol in ("file", "local") and (ours.is_relative_to(theirs) or theirs.is_relative_to(ours)):
        raise UserError(f"The mirror {url} and the run folder {run.path} lie one in the other. Keep them apart.")


def _has_other_url(request: Request, asked: Config, url: str) -> bool:
    """URLs that end alike share a local folder."""
    if not (is_remote(asked.run_dir) and request.run.is_run()) or request.fresh:
        return False
    return (request.run.config().checkpoint.mirror or "").rstrip("/") != url


def _download(run: RunFolder, remote: RemoteRun, steps: list[int], asked: Config, is_doubtful: bool) -> None:
    with _fill_in_place_of(run, remote.url) as copy:
        remote.fetch_files(copy)
        theirs = copy.config()
        says_no_more = not (asked.init_from or asked.branch_from) and (is_remote(asked.run_dir) or copy.imported_from())
        if is_doubtful and not says_no_more and describe_start(asked) != describe_start(theirs):
            raise UserError(
                f"{remote.url} holds another run, which began from {describe_start(theirs)}. {_ELSEWHERE} "
                "To go on with that run, give its URL alone, as --run-dir."
            )
        _fetch(copy, remote, steps)
        if steps and not copy.steps():
            raise UserError(f"Every checkpoint at {remote.url} is damaged. To start again, choose another mirror.")


def describe_start(config: Config) -> str:
    models = " ".join(config.init_from) + (", without its weights" if config.from_scratch else "")
    return config.branch_from or models or "fresh weights"


@contextlib.contextmanager
def _fill_in_place_of(run: RunFolder, ref: str) -> Iterator[RunFolder]:
    """Yields a folder to fill, which then takes the run's place whole."""
    log.info("Restoring %s from %s.", run.path, ref)
    with atomic(run.path.resolve()) as scratch:
        yield RunFolder(scratch)
        if set(run.path.resolve().glob("*")) - {scratch}:
            log.info("What was there had no checkpoint, and is now in %s.", run.set_aside())


def _catch_up(run: RunFolder, remote: RemoteRun, steps: list[int]) -> None:
    """For a run that has gone on elsewhere in the meantime, or whose newest checkpoint is whole only in the mirror."""
    if steps and has_forked(run, remote.ask(lambda: remote.progress(steps[-1]))):
        raise UserError(
            f"{run.path} and {remote.url} are copies of one run that have been trained in different ways, and neither "
            f"may replace the other. {_ELSEWHERE} Or move the folder away, to go on from the mirror."
        )
    whole = next((step for step in reversed(run.steps()) if find_corruption(run.checkpoint(step)) is None), -1)
    if ahead := [step for step in steps if step > whole]:
        if ahead[-1] > run.steps()[-1]:
            before = run.config()
            remote.fetch_files(run)
            _announce_takeover(remote.url, before, run.config())
        for step in set(ahead) & set(run.steps()):
            log.warning("The checkpoint of step %d is damaged, and is now in %s.", step, run.set_step_aside(step))
        _fetch(run, remote, ahead)


def _fetch(run: RunFolder, remote: RemoteRun, steps: list[int]) -> None:
    for step in steps:
        if fault := remote.fetch_step(run, step):
            log.warning("The checkpoint of step %d at %s is damaged (%s), so it is left.", step, remote.url, fault)


def _announce_takeover(url: str, ours: Config, theirs: Config) -> None:
    changes = differences(ours, theirs)
    listing = f" Its settings replace this folder's:\n{list_changes(changes, list(changes))}" if changes else ""
    log.warning("The run has gone on elsewhere, and is taken over from %s.%s", url, listing)


class Session(contextlib.ExitStack):
    """Other trainers are kept out of an existing run from the start, and of a new one once nothing can refuse it."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request, self._existed = request, False
        self._lock = contextlib.ExitStack()
        self.folder = request.run
        """Where the invocation writes. For a smoke run, that is a temporary folder."""
        self.mirror = MirrorState()
        self._is_claimed = False

    def start(self) -> None:
        request, parallel = self._request, self._request.asked.parallel
        self.write_log_to = self.enter_context(hold_log())
        self.enter_context(hosts.connect(parallel))
        self.interrupts = self.enter_context(Interrupts(parallel.timeout_seconds))
        self.enter_context(self._lock)
        with self.barrier():
            run = request.run
            run.require_run_or_vacant()
            if request.fresh and run.is_run() and Path.cwd().is_relative_to(run.path.resolve()):
                raise UserError(f"--fresh would rename {run.path.resolve()}, which you are in. Run it from outside.")
            if hosts.is_leader() and not (request.smoke and (request.config or run.is_run())):
                self._lock_if_run()
                self.mirror = restore(request)
                self._lock_if_run()
        self.mirror = self.mirror._replace(adopted=bool(hosts.broadcast(self.mirror.adopted)))
        if request.smoke:
            self.folder = self.enter_context(_make_scratch_beside(run))

    def barrier(self) -> contextlib.AbstractContextManager[None]:
        return hosts.barrier(self.interrupts.watchdog)

    def claim(self) -> None:
        """Makes the folder this invocation's."""
        run, fresh, self._is_claimed = self._request.run, self._request.fresh, True
        if self._request.smoke or (self._existed and not fresh):
            return
        if self._existed:
            log.info("The earlier run is now in %s.", run.set_aside())
        self._lock.close()
        self._lock.enter_context(run.locked())
        if run.is_run():
            raise UserError(f"Another process has trained in {run.path} in the meantime. Try again.")

    def disown(self, refusal: UserError) -> None:
        """Removes a run that was restored for a command that does not fit it. A corrected one would inherit it."""
        if self.mirror.adopted and not self._is_claimed and refusal.status == UserError.status and hosts.is_leader():
            shutil.rmtree(self._request.run.path.resolve(), ignore_errors=True)

    def _lock_if_run(self) -> None:
        self._lock.close()
        self._existed = self._request.run.is_run()
        if self._existed:
            self._lock.enter_context(self._request.run.locked())


@contextlib.contextmanager
def open_session(request: Request) -> Iterator[Session]:
    with Session(request) as session:
        session.start()
        try:
            yield session
        except UserError as error:
            session.disown(error)
            raise


@contextlib.contextmanager
def _make_scratch_beside(run: RunFolder) -> Iterator[RunFolder]:
    """So that a smoke run tries the disk that the real run would use."""
    parent = next(folder for folder in run.path.resolve().parents if folder.is_dir())
    folder = parent / f".smoke-{hosts.broadcast(secrets.randbits(31))}"
    try:
        yield RunFolder(folder)
    finally:
        if hosts.is_leader():
            shutil.rmtree(folder, ignore_errors=True)
