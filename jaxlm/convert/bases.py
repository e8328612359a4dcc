"""The frozen models of a run: those under its adapter, and those that its objective asks for.

Each is stored once in `base/`, or pinned on the Hub. A resume with another objective adds to them, since earlier
checkpoints go on with theirs.
"""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import bridge
from jaxlm.config import ModelConfig, updated
from jaxlm.convert.adapters import PEFT_CONFIG, require_unchanged
from jaxlm.convert.formats.hf import DESCRIPTION, open_hugging_face
from jaxlm.convert.stored import BY_TOKEN, StoredModel, Tensors, list_changes, translate_errors
from jaxlm.errors import UserError
from jaxlm.files import json_bytes, read_json
from jaxlm.hub import folder_of
from jaxlm.runs.checksums import find_corruption, write_checksums
from jaxlm.runs.folder import RunFolder


class FrozenRef(NamedTuple):
    """An entry of an objective's `frozen_models`."""

    name: str
    ref: str


def write_bases(run: RunFolder, bases: Sequence[StoredModel], frozen: Mapping[FrozenRef, StoredModel]) -> None:
    models, keys = [*bases, *frozen.values()], [*[None] * len(bases), *frozen]
    if not models:
        shutil.rmtree(run.path / "base", ignore_errors=True)
        return
    with run.replacing_base() as folder:
        folder.mkdir()
        listing = [
            {
                "hub": model.pinned,
                "path": model.path,
                "config": dataclasses.asdict(model.config),
                "changes": model.changes,
                "objective": key,
            }
            for model, key in zip(models, keys, strict=True)
        ]
        (folder / "models.json").write_bytes(json_bytes({"models": listing}))
        for index, model in enumerate(models):
            if not model.pinned:
                (folder / str(index)).mkdir()
                bridge.write_safetensors(model.read(), folder / str(index))
        write_checksums(folder)


def read_bases(run: RunFolder) -> list[StoredModel]:
    return [model for key, model in _read_models(run) if key is None]


def read_frozen_models(run: RunFolder) -> dict[FrozenRef, StoredModel]:
    return {FrozenRef(*key): model for key, model in _read_models(run) if key} if (run.path / "base").exists() else {}


def _read_models(run: RunFolder) -> list[tuple[list[str] | None, StoredModel]]:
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

        changes = tuple(entry.get("changes", ()))
        return StoredModel(config, None, read, pinned=pinned, path=entry.get("path"), changes=changes)

    require_whole("models.json")
    listing = enumerate(read_json(folder / "models.json")["models"])
    return [(entry.get("objective"), base(index, entry)) for index, entry in listing]


def name_for_peft(model: StoredModel, adapter: Tensors) -> str | None:
    """The name under which transformers finds this very model, but for the rows that the adapter replaces.

    None if there is no such name. The folder may have been replaced since the adapter was trained.
    """
    if (name := model.pinned or model.path) is None:
        return None
    try:
        folder = folder_of(name, (*DESCRIPTION, PEFT_CONFIG))
        found = open_hugging_face(name, folder, {})
        if (folder / PEFT_CONFIG).is_file() or not (model.pinned or _has_same_weights(found, model, adapter)):
            return None
    except UserError:
        return None
    require_unchanged([change for change in list_changes(found.config, model.config) if change != "vocab_size"])
    return name


def _has_same_weights(found: StoredModel, model: StoredModel, adapter: Tensors) -> bool:
    theirs, ours = found.read(), model.read()

    def is_same(name: str) -> bool:
        if name not in BY_TOKEN:
            return np.array_equal(theirs[name], ours[name])
        if name in adapter:
            return True
        replaced = adapter.get(f"{name.rpartition('.')[0]}.ids", np.empty(0, np.int32))
        kept = np.setdiff1d(np.arange(model.config.vocab_size), replaced)
        return kept.max(initial=0) < found.config.vocab_size and np.array_equal(theirs[name][kept], ours[name][kept])

    return theirs.keys() == ours.keys() and all(map(is_same, ours))
