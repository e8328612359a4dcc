"""The frozen models of a run that trains an adapter. Each is stored once in `base/`, or pinned on the Hub."""

import dataclasses
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np

import bridge
from jaxlm.config import ModelConfig, updated
from jaxlm.config.values import differences
from jaxlm.convert.formats.hf import DESCRIPTION, open_hugging_face
from jaxlm.convert.stored import StoredModel, Tensors, translate_errors
from jaxlm.errors import UserError
from jaxlm.files import atomic, json_bytes, read_json
from jaxlm.hub import folder_of
from jaxlm.runs.checksums import find_corruption, write_checksums
from jaxlm.runs.folder import RunFolder


def write_bases(run: RunFolder, models: Sequence[StoredModel]) -> None:
    with atomic(run.path / "base") as folder:
        folder.mkdir()
        listing = [
            {"hub": model.pinned, "path": model.path, "config": dataclasses.asdict(model.config)} for model in models
        ]
        (folder / "models.json").write_bytes(json_bytes({"models": listing}))
        for index, model in enumerate(models):
            if not model.pinned:
                (folder / str(index)).mkdir()
                bridge.write_safetensors(model.read(), folder / str(index))
        write_checksums(folder)
        shutil.rmtree(run.path / "base", ignore_errors=True)


def read_bases(run: RunFolder) -> list[StoredModel]:
    folder = run.path / "base"

    def require_whole(item: str) -> None:
        if fault := find_corruption(folder, [item]):
            raise UserError(f"The frozen model in {folder} is damaged ({fault}). Restore it from a copy.")

    def base(index: int, entry: dict[str, Any]) -> StoredModel:
        pinned, config = entry["hub"], updated(ModelConfig(), entry["config"])

        def read() -> Tensors:
            if pinned:
                return open_hugging_face(pinned, folder_of(pinned, DESCRIPTION), dataclasses.asdict(config)).read()
            require_whole(str(index))
            with translate_errors(folder):
                return bridge.read_safetensors(folder / str(index))

        return StoredModel(config, None, read, pinned=pinned, path=entry.get("path"))

    require_whole("models.json")
    listing = enumerate(read_json(folder / "models.json")["models"])
    return [base(index, entry) for index, entry in listing]


def name_for_peft(model: StoredModel) -> str | None:
    """The name under which transformers finds this very model, if there is one.

    The folder may have been replaced since the adapter was trained, and `--set` may have changed the config.
    """
    if (name := model.pinned or model.path) is None:
        return None
    try:
        folder = folder_of(name, DESCRIPTION)
        found = open_hugging_face(name, folder, {})
        if differences(found.config, model.config).keys() - {"bos_token_id", "eos_token_id", "pad_token_id"}:
            return None
        if model.pinned:
            return name
        theirs, ours = found.read(), model.read()
        return name if all(np.array_equal(theirs[key], ours[key]) for key in ours) else None
    except UserError:
        return None
