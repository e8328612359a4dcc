"""What lasts for one invocation: the hosts, the signal handlers, the held log and the lock on the run folder."""

import contextlib
import logging
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxlm.errors import UserError
from jaxlm.launch.start.request import Request
from jaxlm.launch.start.restore import MirrorState, restore
from jaxlm.parallel import hosts
from jaxlm.reporting.log_file import hold_log
from jaxlm.runs.folder import RunFolder
from jaxlm.training.interrupts import Interrupts

log = logging.getLogger(__name__)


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
