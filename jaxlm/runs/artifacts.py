"""Checkpoints as Weights & Biases artifacts. Each is a run folder that holds one step."""

import hashlib
import shutil
import tempfile
from typing import TYPE_CHECKING

from jaxlm.errors import Outage, UserError, reason, require_extra
from jaxlm.files import cache_root
from jaxlm.network import is_hiccup
from jaxlm.runs.folder import RunFolder

if TYPE_CHECKING:
    import wandb

SCHEME = "wandb://"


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

    name = ref.removeprefix(SCHEME)
    try:
        artifact = wandb.Api().artifact(name if ":" in name else f"{name}:latest")
        run = RunFolder(cache_root() / "artifacts" / hashlib.sha256(artifact.digest.encode()).hexdigest()[:16])
        artifact.download(str(run.path), skip_cache=True)
    except Exception as error:  # the client raises its own errors, those of requests, and ValueError
        raise (Outage if is_hiccup(error) or isinstance(error, ConnectionError | TimeoutError) else UserError)(
            f"Cannot download {ref}: {reason(error)}. Write it as {SCHEME}ENTITY/PROJECT/NAME:ALIAS, "
            "and run `wandb login`."
        ) from error
    if not run.is_run():
        raise UserError(f"{ref} is not a jaxlm checkpoint. Those are named run-ID, and have the type model.")
    return run
