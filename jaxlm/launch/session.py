"""Holds what lasts for one command: the hosts' connection, the signal handlers, the log and the folder's lock."""

import contextlib
import logging
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxlm.config import Config
from jaxlm.errors import UserError
from jaxlm.launch.request import Request
from jaxlm.parallel import hosts
from jaxlm.reporting.logs import hold_log
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import ARTIFACT_SCHEME, locate
from jaxlm.runs.mirror import Mirror, State, restoring
from jaxlm.training.interrupts import Interrupts

log = logging.getLogger(__name__)


class Session(contextlib.ExitStack):
    """An existing run is locked from the start. A new run's folder is created and locked only by `claim_folder`."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request
        self._lock = contextlib.ExitStack()
        self._run_existed = False
        self.folder = request.folder
        """Where the command writes. For a smoke run, this is a temporary folder."""
        self.mirror = Mirror(request.folder, request.fresh)
        """Only the leader host talks to the mirror."""
        self.adopted_mirror = False
        """Whether the run was just downloaded from the mirror, for a command that could also have started a new one.

        It may be a different run than the user means, so its settings and data must match the command's.
        """

    def start(self) -> None:
        request = self._request
        parallel = request.config_with_flags.parallel
        self.write_log_to = self.enter_context(hold_log())
        self.enter_context(hosts.connect(parallel))
        self.interrupts = self.enter_context(Interrupts(parallel.timeout_seconds))
        self.enter_context(self._lock)
        with self.barrier():
            require_usable_folder(request)
            # A smoke run neither locks nor restores the folder, unless it has no config and the folder has no run.
            is_read_only = request.smoke and (request.config or request.folder.is_run())
            if hosts.is_leader() and not is_read_only:
                self._lock_existing_run()
                self._restore()
                self._lock_existing_run()  # a download may have created the folder
        self.adopted_mirror = bool(hosts.broadcast(self.mirror.state is State.ADOPTED))
        if request.smoke:
            self.folder = self.enter_context(_temporary_folder_beside(request.folder))

    def barrier(self) -> contextlib.AbstractContextManager[None]:
        """All hosts leave this block together. If one of them raises an error in it, they all do."""
        return hosts.barrier(self.interrupts.watchdog)

    def claim_folder(self) -> None:
        """Creates and locks the folder of a new run. Under --fresh, it first renames the old one."""
        folder = self._request.folder
        if self._request.smoke or (self._run_existed and not self._request.fresh):
            return
        if self._run_existed:
            log.info("The earlier run is now in %s.", folder.set_aside())
        self._lock.close()
        self._lock.enter_context(folder.locked())
        if folder.is_run():
            raise UserError(f"Another process has trained in {folder.path} in the meantime. Try again.")

    def _lock_existing_run(self) -> None:
        self._lock.close()
        self._run_existed = self._request.folder.is_run()
        if self._run_existed:
            self._lock.enter_context(self._request.folder.locked())

    def _restore(self) -> None:
        """Downloads what a W&B artifact or the mirror has and the folder lacks."""
        request = self._request
        folder = request.folder
        had_run = folder.is_run()
        ref = request.config_with_flags.run_dir
        if ref and ref.startswith(ARTIFACT_SCHEME) and not had_run:
            with restoring(folder, ref) as copy:
                shutil.copytree(locate(ref, None)[0].path, copy.path)

        settings: Config = request.config_with_flags
        if request.config is None and folder.is_run():
            settings = request.with_flags(folder.config())
        can_start_new_run = bool(request.config or had_run or settings.init_from or settings.branch_from)
        self.mirror.restore(settings, can_start_new_run)


@contextlib.contextmanager
def open_session(request: Request) -> Iterator[Session]:
    with Session(request) as session:
        session.start()
        try:
            yield session
        except UserError as error:
            if error.status == UserError.status:  # a refusal, and not an outage that a retry may get past
                session.mirror.delete_download()
            raise


def require_usable_folder(request: Request) -> None:
    folder = request.folder
    folder.require_run_or_vacant()
    if request.fresh and folder.is_run() and Path.cwd().is_relative_to(folder.path.resolve()):
        raise UserError(f"--fresh would rename {folder.path.resolve()}, which you are in. Run it from outside.")


@contextlib.contextmanager
def _temporary_folder_beside(folder: RunFolder) -> Iterator[RunFolder]:
    """A smoke run writes beside the run folder, so that it tests the disk that the real run would use."""
    parent = next(path for path in folder.path.resolve().parents if path.is_dir())
    temporary = parent / f".smoke-{hosts.broadcast(secrets.randbits(31))}"
    try:
        yield RunFolder(temporary)
    finally:
        if hosts.is_leader():
            shutil.rmtree(temporary, ignore_errors=True)
