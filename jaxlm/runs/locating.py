"""Finds a checkpoint of a run that is in a local folder, at a mirror's URL, or in a Weights & Biases artifact.

A remote run is downloaded into the cache, so the result is always a local folder.
A W&B artifact is a run folder with a single checkpoint.
"""

import hashlib
import shutil
import tempfile
from typing import TYPE_CHECKING

from jaxlm.errors import Outage, UserError, reason, require_extra
from jaxlm.files import cache_root, expand_home
from jaxlm.network import is_server_failure
from jaxlm.runs.folder import CHECKSUMS, ENTRIES, Items, RunFolder, find_corruption
from jaxlm.runs.remote import RemoteRun
from jaxlm.runs.retention import ProgressByStep, Step, choose_step, read_progress_by_step

if TYPE_CHECKING:
    import wandb

ARTIFACT_SCHEME = "wandb://"


def is_remote(ref: object) -> bool:
    return "://" in str(ref)


def locate(ref: str, step: Step, items: Items = None) -> tuple[RunFolder, int]:
    """Returns a local run folder and the number of the chosen step. These items of that checkpoint are undamaged."""
    if _is_mirror(ref):
        run, chosen = _locate_in_mirror(RemoteRun(ref), step, items)
    else:
        run, chosen = _locate_in_folder(ref, step, items)
    if not run.is_own(chosen):
        raise UserError(
            f"Step {chosen} in {ref} was made by another run. Move it out of this folder. "
            "To continue from that run, use --branch-from."
        )
    return run, chosen


def list_steps(ref: str) -> list[int]:
    """Returns the steps of a run's checkpoints, from the earliest to the latest."""
    if _is_mirror(ref):
        _, steps = RemoteRun(ref).probe()
        return sorted(steps)
    run, _ = _locate_in_folder(ref, None, items=())
    return run.steps()


def as_artifact(run: RunFolder, step: int) -> "wandb.Artifact":
    """Packs one checkpoint and the run's other files as a W&B artifact."""
    import wandb

    artifact = wandb.Artifact(f"run-{run.id()}", type="model", metadata={"step": step})
    for file in run.checkpoint(step).rglob("*"):
        if file.is_file():
            artifact.add_file(str(file), name=file.relative_to(run.checkpoints.parent).as_posix(), skip_cache=True)
    with tempfile.TemporaryDirectory() as snapshots:
        for name, file in run.files().items():
            if name.startswith("tensorboard/"):
                continue
            # The client hashes a file and then copies it. A log may grow in between, so it gets a snapshot of that.
            is_growing = file.suffix in (".jsonl", ".log")
            source = shutil.copy(file, snapshots) if is_growing else file
            artifact.add_file(str(source), name=name, skip_cache=True)
    return artifact


def _is_mirror(ref: str) -> bool:
    return is_remote(ref) and not ref.startswith(ARTIFACT_SCHEME)


def _locate_in_folder(ref: str, asked: Step, items: Items) -> tuple[RunFolder, int]:
    run = _download_artifact(ref) if is_remote(ref) else RunFolder(expand_home(ref))
    run.config()  # raises if this is not a run, or if a newer jaxlm wrote it

    def find_damage(step: int) -> str | None:
        return find_corruption(run.checkpoint(step), items)

    return run, choose_step(ref, run, run.steps(), asked, find_damage, lambda: read_progress_by_step(run))


def _locate_in_mirror(remote: RemoteRun, asked: Step, items: Items) -> tuple[RunFolder, int]:
    run_id, steps = remote.probe()
    if run_id is None:
        raise UserError(f"There is no run at {remote.url}. Give the URL that was its --checkpoint.mirror.")
    run = _folder_in_cache("runs", f"{remote.url} {run_id}")

    # base/ is large. Its checksums are fetched first, to see whether the cached copy is still right.
    remote.fetch_files(run, (f"base/{CHECKSUMS}",))
    unneeded = ["tensorboard"]
    if not find_corruption(run.path / "base"):
        unneeded.append("base")
    remote.fetch_files(run, tuple(entry for entry in ENTRIES if entry not in unneeded))
    run.config()  # raises if a newer jaxlm wrote the run
    for deleted in set(run.steps()) - set(steps):
        shutil.rmtree(run.checkpoint(deleted), ignore_errors=True)

    def fetch_and_find_damage(step: int) -> str | None:
        return remote.fetch_step(run, step, items)

    def read_checkpoints() -> ProgressByStep:
        return remote.request(lambda: {step: remote.progress(step) for step in steps})

    return run, choose_step(remote.url, run, steps, asked, fetch_and_find_damage, read_checkpoints)


def _download_artifact(ref: str) -> RunFolder:
    """Downloads `wandb://ENTITY/PROJECT/NAME:ALIAS` into the cache."""
    require_extra("wandb", ref)
    import wandb

    name = ref.removeprefix(ARTIFACT_SCHEME)
    if ":" not in name:
        name += ":latest"
    try:
        artifact = wandb.Api().artifact(name)
        run = _folder_in_cache("artifacts", artifact.digest)
        artifact.download(str(run.path), skip_cache=True)
    except Exception as error:  # the client raises its own errors, those of requests, and ValueError
        message = (
            f"Cannot download {ref}: {reason(error)}. Write it as {ARTIFACT_SCHEME}ENTITY/PROJECT/NAME:ALIAS, "
            "and run `wandb login`."
        )
        if is_server_failure(error) or isinstance(error, ConnectionError | TimeoutError):
            raise Outage(message) from error
        raise UserError(message) from error
    if not run.is_run():
        raise UserError(f"{ref} is not a jaxlm checkpoint. Those are named run-ID, and have the type model.")
    return run


def _folder_in_cache(kind: str, key: str) -> RunFolder:
    return RunFolder(cache_root() / kind / hashlib.sha256(key.encode()).hexdigest()[:16])
