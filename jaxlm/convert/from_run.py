"""Opens a checkpoint of a run as a model.

The frozen models of a run: those under its adapter, and those that its objective asks for.

Each is stored once in `base/`, or pinned on the Hub. A resume with another objective adds to them, since earlier
checkpoints go on with theirs.
"""

import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import bridge
from jaxlm.config import ModelConfig, updated
from jaxlm.convert.adapters import PEFT_CONFIG, apply_adapter, require_unchanged
from jaxlm.convert.cards import describe_training
from jaxlm.convert.hf import DESCRIPTION, open_hugging_face
from jaxlm.convert.schedulers import group_extras, update_scheduler_state
from jaxlm.convert.stored import (
    BY_TOKEN,
    WITHOUT_OPTIMIZER,
    Adapter,
    StoredModel,
    Tensors,
    Training,
    guard_tensors,
    list_changes,
    override_config,
    translate_errors,
)
from jaxlm.errors import UserError
from jaxlm.files import json_bytes, read_json
from jaxlm.hub import folder_of
from jaxlm.models.building import build_model
from jaxlm.models.weights import roles_of
from jaxlm.optimizers.builtin import is_decayed
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.runs.folder import WEIGHTS, RunFolder, find_corruption, write_checksums
from jaxlm.runs.locating import locate
from jaxlm.runs.retention import Step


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


def open_run(ref: str, asked: Step, overrides: Mapping[str, object]) -> StoredModel:
    from jaxlm.runs import store  # late, as Orbax takes a second to import

    run, step = locate(ref, asked, WEIGHTS)
    description, progress = run.description(step), run.progress(step)
    settings, code = description.config, description.code
    trained = settings.in_stage(progress.stage).model
    config = override_config(trained, overrides)

    def saved() -> Tensors:
        return bridge.LazyTensors(store.read_lazily(run, step, "params") | store.read_lazily(run, step, "buffers"))

    def read() -> Tensors:
        tensors = saved() if settings.adapter.kind == "none" else read_bases(run)[0].read()
        if config == trained or "model" in code:
            return tensors
        with translate_errors(ref):  # a round trip checks the tensors against the overridden config
            plain = dataclasses.asdict(config)
            return guard_tensors(bridge.tensors_from_hf(bridge.tensors_to_hf(tensors, plain), plain), ref)

    def training() -> Training | None:
        if progress.optimizer is None:
            return None
        if progress.optimizer not in ("adamw", "muon"):
            raise UserError(f"{ref} has an optimizer of its own, whose state does not convert.{WITHOUT_OPTIMIZER}")
        if settings.in_stage(progress.stage).train.freeze:
            raise UserError(f"{ref} has no optimizer state for the weights of train.freeze.{WITHOUT_OPTIMIZER}")
        whole = locate(ref, step)[0] if find_corruption(run.checkpoint(step), ["optimizer"]) else run
        adam, schedule = settings.in_stage(progress.stage).optimizer, schedule_of(settings, progress.stage)
        mu, nu = (bridge.LazyTensors(store.read_lazily(whole, step, "optimizer", part)) for part in ("mu", "nu"))
        roles = roles_of(build_model(settings.model))
        decayed = frozenset(name for name in mu if is_decayed(adam, name, roles[name]))
        muon = bridge.Muon(
            frozenset(mu) - {*nu}, adam.muon_lr_ratio, adam.muon_momentum, adam.decay_of_muon, adam.muon_scaling
        )
        adamw = bridge.AdamW(
            updates=store.read_updates(whole, step),
            mu=mu,
            nu=nu,
            lr=schedule.next_rate(step),
            betas=(adam.beta1, adam.beta2),
            eps=adam.eps,
            weight_decay=adam.weight_decay,
            decayed=decayed,
            extras=group_extras(schedule),
            muon=muon if muon.names else None,
        )
        if layout := run.layout():
            layout = dataclasses.replace(layout, scheduler=update_scheduler_state(layout.scheduler, schedule))
        return Training(adamw, layout, step - schedule.start)

    data = settings.in_stage(progress.stage).data
    model = StoredModel(
        config,
        run.tokenizer(),
        read,
        training,
        run.layout(),
        run.generation_config(),
        describe_training(run, step),
        data,
        step=step,
        own_model=code.get("model"),
        changes=list_changes(trained, config),
    )
    adapter = settings.adapter
    if adapter.kind == "none":
        return model
    frozen, weights = read_bases(run)[0], dict(saved())
    changes = tuple(dict.fromkeys([*frozen.changes, *list_changes(frozen.config, config)]))
    base = dataclasses.replace(model, pinned=frozen.pinned, path=frozen.path)
    name = functools.partial(name_for_peft, base, weights)
    scale = adapter.alpha / adapter.rank
    return apply_adapter(
        model, Adapter(weights, scale, name, model.tokenizer, data, config=config, changes=changes), ref
    )
