"""The frozen models of a run that trains an adapter. Each is stored once in `base/`, or pinned on the Hub."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

import bridge
from jaxlm.checkpoints.checksums import damage, seal
from jaxlm.checkpoints.from_hf import DESCRIPTION, open_hugging_face
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.checkpoints.stored import StoredModel, Tensors, bridging
from jaxlm.config import ModelConfig, updated
from jaxlm.errors import UserError
from jaxlm.files import atomic, json_bytes, read_json
from jaxlm.hub import folder_of


def write_bases(run: RunFolder, models: Sequence[StoredModel]) -> None:
    with atomic(run.path / "base") as folder:
        folder.mkdir()
        listing = [{"hub": model.pinned, "config": dataclasses.asdict(model.config)} for model in models]
        (folder / "models.json").write_bytes(json_bytes({"models": listing}))
        for index, model in enumerate(models):
            if not model.pinned:
                (folder / str(index)).mkdir()
                bridge.write_safetensors(model.read(), folder / str(index))
        seal(folder)
        shutil.rmtree(run.path / "base", ignore_errors=True)


def read_bases(run: RunFolder) -> list[StoredModel]:
    folder = run.path / "base"

    def base(index: int, pinned: str | None, config: ModelConfig) -> StoredModel:
        def read() -> Tensors:
            if pinned:
                return open_hugging_face(pinned, folder_of(pinned, DESCRIPTION), dataclasses.asdict(config)).read()
            if fault := damage(folder, [str(index)]):
                raise UserError(f"The frozen model in {folder} is damaged ({fault}). Restore it from a copy.")
            with bridging(folder):
                return bridge.read_safetensors(folder / str(index))

        return StoredModel(config, None, read, pinned=pinned)

    listing = enumerate(read_json(folder / "models.json")["models"])
    return [base(index, entry["hub"], updated(ModelConfig(), entry["config"])) for index, entry in listing]


def name_for_peft(model: StoredModel, ref: str) -> str | None:
    """The name under which transformers finds this very model, if there is one."""
    folder = Path(ref).expanduser()
    if model.pinned or not (folder / "config.json").is_file() or RunFolder(folder).is_run():
        return model.pinned
    has_grown = read_json(folder / "config.json").get("vocab_size") != model.config.vocab_size
    return None if has_grown else str(folder.resolve())
