"""Finds a checkpoint of a run that is in a folder, at a URL or in a W&B artifact.

Checkpoints as Weights & Biases artifacts. Each is a run folder that holds one step.
"""

import hashlib
import shutil
import tempfile
from typing import TYPE_CHECKING

from jaxlm.errors import Outage, UserError, reason, require_extra
from jaxlm.files import cache_root, expand_home
from jaxlm.network import is_hiccup
from jaxlm.runs.folder import CHECKSUMS, ENTRIES, Items, RunFolder, find_corruption
from jaxlm.runs.remote import RemoteRun
from jaxlm.runs.retention import Step, Survey, choose, survey

if TYPE_CHECKING:
    import wandb

ARTIFACT_SCHEME = "wandb://"


def as_artifact(run: RunFolder, step: int) -> "wandb.Artifact":
    import wandb

    artifact = wandb.Artifact(f"run-{run.id()}", type="model", metadata={"step": step})
    for file in run.checkpoint(step).rglob("*"):
        if file.is_file():
            artifact.add_file(str(file), name=file.relative_to(run.checkpoints.parent).as_posix(), skip_cache=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, file in run.files().items():
            if not name.startswith("tensorboard/"):
                # The client hashes a file and then copies it, so a log must not grow in between.
                still = shutil.copy(file, folder) if file.suffix in (".jsonl", ".log") else file
                artifact.add_file(str(still), name=name, skip_cache=True)
    return artifact


def download_artifact(ref: str) -> RunFolder:
    """Brings `wandb://ENTITY/PROJECT/NAME:ALIAS` into the cache."""
    require_extra("wandb", ref)
    import wandb

    name = ref.removeprefix(ARTIFACT_SCHEME)
    try:
        artifact = wandb.Api().artifact(name if ":" in name else f"{name}:latest")
        run = RunFolder(cache_root() / "artifacts" / hashlib.sha256(artifact.digest.encode()).hexdigest()[:16])
        artifact.download(str(run.path), skip_cache=True)
    except Exception as error:  # the client raises its own errors, those of requests, and ValueError
        raise (Outage if is_hiccup(error) or isinstance(error, ConnectionError | TimeoutError) else UserError)(
            f"Cannot download {ref}: {reason(error)}. Write it as {ARTIFACT_SCHEME}ENTITY/PROJECT/NAME:ALIAS, "
            "and run `wandb login`."
        ) from error
    if not run.is_run():
        raise UserError(f"{ref} is not a jaxlm checkpoint. Those are named run-ID, and have the type model.")
    return run


def is_remote(ref: object) -> bool:
    return "://" in str(ref)


def locate(ref: str, step: Step, items: Items = None) -> tuple[RunFolder, int]:
    """A local folder in which these items of the chosen step are whole. A remote run comes by way of the cache."""
    from_mirror = is_remote(ref) and not ref.startswith(ARTIFACT_SCHEME)
    run, found = _from_mirror(RemoteRun(ref), step, items) if from_mirror else _from_folder(ref, step, items)
    if not run.is_own(found):
        raise UserError(
            f"Step {found} in {ref} was made by another run. Move it out, and use --branch-from to go on from that run."
        )
    return run, found


def list_steps(ref: str) -> list[int]:
    """A run's checkpoints, from the earliest."""
    if is_remote(ref) and not ref.startswith(ARTIFACT_SCHEME):
        return sorted(RemoteRun(ref).probe()[1])
    return _from_folder(ref, None, ())[0].steps()


def _from_folder(ref: str, asked: Step, items: Items) -> tuple[RunFolder, int]:
    run = download_artifact(ref) if is_remote(ref) else RunFolder(expand_home(ref))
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
