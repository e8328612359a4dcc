"""Finds a checkpoint of a run that is in a folder, at a URL or in a W&B artifact."""

import hashlib
import shutil

from jaxlm.errors import UserError
from jaxlm.files import cache_root, expand_home
from jaxlm.runs import artifacts
from jaxlm.runs.checksums import CHECKSUMS, Items, find_corruption
from jaxlm.runs.folder import ENTRIES, RunFolder
from jaxlm.runs.remote import RemoteRun
from jaxlm.runs.retention import Step, Survey, choose, survey


def is_remote(ref: object) -> bool:
    return "://" in str(ref)


def locate(ref: str, step: Step, items: Items = None) -> tuple[RunFolder, int]:
    """A local folder in which these items of the chosen step are whole. A remote run comes by way of the cache."""
    from_mirror = is_remote(ref) and not ref.startswith(artifacts.SCHEME)
    run, found = _from_mirror(RemoteRun(ref), step, items) if from_mirror else _from_folder(ref, step, items)
    if not run.is_own(found):
        raise UserError(
            f"Step {found} in {ref} was made by another run. Move it out, and use --branch-from to go on from that run."
        )
    return run, found


def list_steps(ref: str) -> list[int]:
    """A run's checkpoints, from the earliest."""
    if is_remote(ref) and not ref.startswith(artifacts.SCHEME):
        return sorted(RemoteRun(ref).probe()[1])
    return _from_folder(ref, None, ())[0].steps()


def _from_folder(ref: str, asked: Step, items: Items) -> tuple[RunFolder, int]:
    run = artifacts.download_artifact(ref) if is_remote(ref) else RunFolder(expand_home(ref))
    run.config()  # refuses what is no run, or one of a later release

    def check(step: int) -> str | None:
        return find_corruption(run.checkpoint(step), items)

    return run, choose(ref, run, run.steps(), asked, check, lambda: survey(run))


def _from_mirror(remote: RemoteRun, asked: Step, items: Items) -> tuple[RunFolder, int]:
    run_id, steps = remote.probe()
    if run_id is None:
        raise UserError(f"There is no run at {remote.url}. Give the URL that was its --checkpoint.mirror.")
    run = RunFolder(cache_root() / "runs" / hashlib.sha256(f"{remote.url} {run_id}".encode()).hexdigest()[:16])
    remote.fetch_files(run, (f"base/{CHECKSUMS}",))  # which tell whether a copy from an earlier day still holds
    spared = ("tensorboard",) if find_corruption(run.path / "base") else ("tensorboard", "base")
    remote.fetch_files(run, tuple(entry for entry in ENTRIES if entry not in spared))
    run.config()
    for gone in set(run.steps()) - set(steps):
        shutil.rmtree(run.checkpoint(gone), ignore_errors=True)

    def look() -> Survey:
        return remote.ask(lambda: {step: remote.progress(step) for step in steps})

    return run, choose(remote.url, run, steps, asked, lambda step: remote.fetch_step(run, step, items), look)
