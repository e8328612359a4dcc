"""Uploads an export to the Hugging Face Hub."""

import shlex
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from jaxlm.convert.adapters import PEFT_CONFIG
from jaxlm.errors import Outage, UserError
from jaxlm.hub import ask, refusal
from jaxlm.network import may_pass

# What an earlier export may have left, and transformers would read together with this one's files or in their place.
_OLD_WEIGHTS = ["model*.safetensors*"]
_OLD_TOKENIZER = [
    "tokenizer.model", "added_tokens.json", "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*",
]  # fmt: skip


def check_repository(repo: str, format: str) -> None:
    """Refuses before the export is written."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"--push-to-hub {repo} is not a repository's name: {error}") from error
    api = huggingface_hub.HfApi()
    try:
        user = ask(api.whoami)["name"]
        files = ask(lambda: _list_files(api, repo if "/" in repo else f"{user}/{repo}"))
    except ConnectionError as error:
        raise refusal(error, f"Cannot sign in to the Hugging Face Hub ({error}). Run `hf auth login`.") from error
    held, marker = ("a whole model", "config.json") if format == "peft" else ("an adapter", PEFT_CONFIG)
    if format in ("hf", "peft") and marker in files:
        raise UserError(
            f"{repo} holds {held}. transformers applies an adapter that lies beside a model, so one repository cannot "
            f"hold both. Push to another, or delete {marker} and its weights there."
        )


def _list_files(api: huggingface_hub.HfApi, repo: str) -> list[str]:
    try:
        return api.list_repo_files(repo)
    except RepositoryNotFoundError:
        return []


def push(export: Path, repo: str) -> str:
    """A new repository is private."""
    api = huggingface_hub.HfApi()
    try:
        url = api.create_repo(repo, private=True, exist_ok=True)
        if export.is_dir():
            stale = _OLD_WEIGHTS if (export / "config.json").is_file() else []
            stale = stale + _OLD_TOKENIZER if (export / "tokenizer.json").is_file() else stale
            api.upload_folder(repo_id=url.repo_id, folder_path=export, delete_patterns=stale or None)
        else:
            api.upload_file(repo_id=url.repo_id, path_or_fileobj=export, path_in_repo=export.name)
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise (Outage if may_pass(error) else UserError)(
            f"The upload to {repo} failed: {str(error).strip()[:300]}\n"
            f"The export is whole. Try again with: hf upload --private {repo} {shlex.quote(str(export))}"
        ) from error
    return str(url)
