"""Uploads an export to the Hugging Face Hub."""

import shlex
from pathlib import Path

import huggingface_hub

from jaxlm.errors import Outage, UserError
from jaxlm.hub import ask, refusal
from jaxlm.network import may_pass


def require_access(repo: str) -> None:
    try:
        huggingface_hub.utils.validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"--push-to-hub {repo} is not a repository's name: {error}") from error
    try:
        ask(huggingface_hub.HfApi().whoami)
    except ConnectionError as error:
        raise refusal(error, f"Cannot sign in to the Hugging Face Hub ({error}). Run `hf auth login`.") from error


def push(export: Path, repo: str) -> str:
    """A new repository is private. Weights that an earlier export left there go, as they could shadow these."""
    api = huggingface_hub.HfApi()
    try:
        url = api.create_repo(repo, private=True, exist_ok=True)
        if export.is_dir():
            api.upload_folder(repo_id=url.repo_id, folder_path=export, delete_patterns="model*.safetensors*")
        else:
            api.upload_file(repo_id=url.repo_id, path_or_fileobj=export, path_in_repo=export.name)
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise (Outage if may_pass(error) else UserError)(
            f"The upload to {repo} failed: {str(error).strip()[:300]}\n"
            f"The export is whole. Try again with: hf upload --private {repo} {shlex.quote(str(export))}"
        ) from error
    return str(url)
