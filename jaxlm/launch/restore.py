"""Fills a run folder from its mirror or a W&B artifact, if that is ahead."""

import contextlib
import logging
import shutil
from collections.abc import Iterator

from jaxlm.config import Config
from jaxlm.errors import UserError
from jaxlm.files import atomic
from jaxlm.launch.request import Request
from jaxlm.launch.resume import announce_takeover
from jaxlm.runs import artifacts
from jaxlm.runs.checksums import find_corruption
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import is_remote, locate
from jaxlm.runs.remote import Outage, RemoteRun

log = logging.getLogger(__name__)


def restore(request: Request) -> None:
    """Brings in what the mirror or the artifact has and the folder lacks. The caller holds an existing run's lock."""
    run, config, fresh = request.run, request.config, request.fresh
    known = config or (run.config() if run.is_run() else None)
    asked = request.preview(known or Config())
    if asked.run_dir and asked.run_dir.startswith(artifacts.SCHEME) and not run.is_run():
        with _fill_in_place_of(run, asked.run_dir) as copy:
            shutil.copytree(locate(asked.run_dir, None)[0].path, copy.path)
        asked = request.preview(config or run.config())
    url = asked.checkpoint.mirror or ""
    if not is_remote(url):
        return
    remote = RemoteRun(url)
    try:
        their_id, steps = remote.probe()
    except Outage as error:
        startable = (known or asked.init_from or asked.branch_from) and not is_remote(asked.run_dir)
        if not (startable or run.steps()):
            raise
        anew = "This run starts from the beginning. If one is there already, stop now: it will not be overwritten."
        log.warning("%s %s", error, "Training goes on from this folder's checkpoint." if run.steps() else anew)
        return
    if not steps and (known or their_id is None):
        return
    if fresh or (run.steps() and their_id != run.id()):
        raise UserError(
            f"{url} holds {'a' if fresh else 'another'} run, which would be overwritten. "
            "Give --checkpoint.mirror another URL, or None."
        )
    if run.steps():
        _catch_up(run, remote, steps)
        return
    with _fill_in_place_of(run, url) as copy:
        remote.fetch_files(copy)
        if asked.branch_from not in (None, copy.config().branch_from):
            raise UserError(f"{url} holds another run than this branch. Choose another --checkpoint.mirror.")
        _fetch(copy, remote, steps)
        if steps and not copy.steps():
            raise UserError(f"Every checkpoint at {url} is damaged. To start again, choose another mirror.")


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
    whole = next((step for step in reversed(run.steps()) if find_corruption(run.checkpoint(step)) is None), -1)
    if ahead := [step for step in steps if step > whole]:
        if ahead[-1] > run.steps()[-1]:
            before = run.config()
            remote.fetch_files(run)
            announce_takeover(remote.url, before, run.config())
        for step in set(ahead) & set(run.steps()):
            log.warning("The checkpoint of step %d is damaged, and is now in %s.", step, run.set_step_aside(step))
        _fetch(run, remote, ahead)


def _fetch(run: RunFolder, remote: RemoteRun, steps: list[int]) -> None:
    for step in steps:
        if fault := remote.fetch_step(run, step):
            log.warning("The checkpoint of step %d at %s is damaged (%s), so it is left.", step, remote.url, fault)
