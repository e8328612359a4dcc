"""Opens a run's checkpoint as a model, and keeps the run's frozen models in its `base/` folder.

The frozen models are the bases under the run's adapter, and the models that its objective asks for, such as a teacher.
Each is stored once, or only pinned to a commit if it is on the Hub. A resume with another objective adds to them and
removes none, because earlier checkpoints still need theirs.
"""

import dataclasses
import functools
import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import bridge
from bridge import schedulers
from jaxlm.config import Config, ModelConfig, updated
from jaxlm.convert.adapters import PEFT_CONFIG, apply_adapter, require_unchanged
from jaxlm.convert.cards import describe_training
from jaxlm.convert.hf import METADATA_FILES, open_hugging_face
from jaxlm.convert.stored import (
    VOCABULARY_TENSORS,
    WEIGHTS_ONLY_HINT,
    Adapter,
    StoredModel,
    Tensors,
    TrainingState,
    list_changes,
    override_config,
    translate_errors,
    translate_read_errors,
    with_schedule,
)
from jaxlm.errors import UserError
from jaxlm.files import json_bytes, read_json
from jaxlm.hub import folder_of
from jaxlm.models.building import build_model
from jaxlm.models.weights import roles_of
from jaxlm.optimizers.builtin import is_decayed
from jaxlm.optimizers.schedule import Schedule, schedule_of
from jaxlm.runs.folder import WEIGHTS, RunFolder, find_corruption, write_checksums
from jaxlm.runs.locating import locate
from jaxlm.runs.retention import Step

log = logging.getLogger(__name__)


class FrozenRef(NamedTuple):
    """A frozen model that an objective asks for."""

    name: str
    """The keyword argument under which the loss gets the model, such as `teacher`."""
    ref: str


# Checkpoints


def open_run(ref: str, wanted_step: Step, overrides: Mapping[str, object]) -> StoredModel:
    from jaxlm.runs import store  # imported here because Orbax takes a second to import

    run, step = locate(ref, wanted_step, WEIGHTS)
    description = run.description(step)
    settings = description.config
    stage = settings.in_stage(run.progress(step).stage)
    config = override_config(stage.model, overrides)
    own_model = description.code.get("model")

    def read_saved() -> Tensors:
        return bridge.LazyTensors(store.read_lazily(run, step, "params") | store.read_lazily(run, step, "buffers"))

    def read() -> Tensors:
        weights = read_saved() if settings.adapter.kind == "none" else read_bases(run)[0].read()
        if config == stage.model or own_model:
            return weights
        return _checked_against(config, weights, ref)

    model = StoredModel(
        config=config,
        tokenizer=run.tokenizer(),
        read=read,
        read_training_state=functools.partial(_read_training_state, ref, run, step),
        layout=run.layout(),
        generation_config=run.generation_config(),
        lineage=describe_training(run, step),
        data=stage.data,
        step=step,
        run_folder=run,
        own_model=own_model,
        changes=list_changes(stage.model, config),
    )
    if settings.adapter.kind == "none":
        return model

    base = read_bases(run)[0]
    adapter_weights = dict(read_saved())
    unadapted = dataclasses.replace(model, pinned=base.pinned, path=base.path)
    adapter = Adapter(
        weights=adapter_weights,
        scale=settings.adapter.alpha / settings.adapter.rank,
        find_base=functools.partial(name_for_peft, unadapted, adapter_weights),
        tokenizer=model.tokenizer,
        data=stage.data,
        config=config,
        changes=tuple(dict.fromkeys([*base.changes, *list_changes(base.config, config)])),
    )
    return apply_adapter(model, adapter, ref)


def _checked_against(config: ModelConfig, weights: Tensors, ref: str) -> Tensors:
    """Checks the names and shapes of weights against an overridden config, by a round trip through the bridge."""
    fields = dataclasses.asdict(config)
    with translate_errors(ref):
        checked = bridge.tensors_from_hf(bridge.tensors_to_hf(weights, fields), fields)
    return translate_read_errors(checked, ref)


def _read_training_state(ref: str, run: RunFolder, step: int) -> TrainingState | None:
    from jaxlm.runs import store

    config = run.config(step)
    progress = run.progress(step)
    stage = config.in_stage(progress.stage)
    if progress.optimizer is None:
        return None
    if progress.optimizer not in ("adamw", "muon"):
        raise UserError(f"{ref} has an optimizer of its own, whose state cannot be converted.{WEIGHTS_ONLY_HINT}")
    if stage.train.freeze:
        raise UserError(f"{ref} has no optimizer state for the weights of train.freeze.{WEIGHTS_ONLY_HINT}")

    source = run
    if find_corruption(run.checkpoint(step), ["optimizer"]):  # so far, only the weights were downloaded and checked
        source, _ = locate(ref, step)
    mu = bridge.LazyTensors(store.read_lazily(source, step, "optimizer", "mu"))
    nu = bridge.LazyTensors(store.read_lazily(source, step, "optimizer", "nu"))

    optimizer = stage.optimizer
    muon = None
    muon_names = frozenset(mu) - frozenset(nu)  # Muon keeps no second moment
    if muon_names:
        muon = bridge.Muon(
            names=muon_names,
            lr_ratio=optimizer.muon_lr_ratio,
            momentum=optimizer.muon_momentum,
            weight_decay=optimizer.decay_of_muon,
            scaling=optimizer.muon_scaling,
        )
    schedule = schedule_of(config, progress.stage)
    group_rates = schedulers.group_rates_for(
        schedulers.Schedule(schedule.peak, schedule.steps, dataclasses.asdict(schedule.config))
    )
    roles = roles_of(build_model(config.model))
    adamw = bridge.AdamW(
        updates=store.read_updates(source, step),
        mu=mu,
        nu=nu,
        lr=schedule.next_rate(step),
        betas=(optimizer.beta1, optimizer.beta2),
        eps=optimizer.eps,
        weight_decay=optimizer.weight_decay,
        decayed=frozenset(name for name in mu if is_decayed(optimizer, name, roles[name])),
        extras=group_rates,
        muon=muon,
    )

    layout = run.layout()
    if layout and layout.scheduler and _has_schedule_changed(layout.scheduler, group_rates, schedule):
        # torch would load the old schedule from the scheduler's state, over the one that the user has built.
        log.warning(
            "The schedule has changed since the import, so the file holds only the scheduler's position. "
            "Build the scheduler with the new settings before you load it."
        )
        layout = dataclasses.replace(layout, scheduler=schedulers.keep_position_only(layout.scheduler))
    return TrainingState(adamw, layout, step - schedule.start)


def _has_schedule_changed(scheduler: schedulers.State, group_rates: Mapping[str, float], schedule: Schedule) -> bool:
    """Returns whether the state of an imported scheduler describes a schedule other than the run's."""
    imported = schedulers.schedule_from_scheduler(scheduler, group_rates)
    if imported is None:
        return False
    old = schedule_of(with_schedule(Config(), imported), 0)
    if old.steps != schedule.steps:
        return True
    if not all(math.isclose(rate, group_rates["initial_lr"]) for rate in schedulers.base_rates(scheduler)):
        return True
    sampled_steps = range(0, schedule.steps, schedule.steps // 16 + 1)
    return not all(math.isclose(old(step), schedule(schedule.start + step)) for step in sampled_steps)


# Frozen models


def write_bases(run: RunFolder, bases: Sequence[StoredModel], frozen: Mapping[FrozenRef, StoredModel]) -> None:
    """Replaces `base/` with the bases under the run's adapter and the frozen models of its objective."""
    models: list[tuple[FrozenRef | None, StoredModel]] = [(None, base) for base in bases]
    models += frozen.items()
    if not models:
        shutil.rmtree(run.path / "base", ignore_errors=True)
        return
    with run.replacing_base() as folder:
        folder.mkdir()
        entries = []
        for index, (key, model) in enumerate(models):
            entries.append(
                {
                    "hub": model.pinned,
                    "path": model.path,
                    "config": dataclasses.asdict(model.config),
                    "changes": model.changes,
                    "objective": key,
                }
            )
            if not model.pinned:
                (folder / str(index)).mkdir()
                bridge.write_safetensors(model.read(), folder / str(index))
        (folder / "models.json").write_bytes(json_bytes({"models": entries}))
        write_checksums(folder)


def read_bases(run: RunFolder) -> list[StoredModel]:
    """Returns the models under the run's adapter."""
    return [model for key, model in _read_models(run.path / "base") if key is None]


def read_frozen_models(run: RunFolder) -> dict[FrozenRef, StoredModel]:
    """Returns the models that the run's objectives have asked for."""
    if not (run.path / "base").exists():
        return {}
    return {FrozenRef(*key): model for key, model in _read_models(run.path / "base") if key}


def _read_models(folder: Path) -> list[tuple[list[str] | None, StoredModel]]:
    _require_intact(folder, "models.json")
    entries = read_json(folder / "models.json")["models"]
    return [(entry.get("objective"), _open_entry(folder, str(index), entry)) for index, entry in enumerate(entries)]


def _open_entry(folder: Path, subfolder: str, entry: Mapping[str, Any]) -> StoredModel:
    pinned = entry["hub"]
    config = updated(ModelConfig(), entry["config"])

    def read() -> Tensors:
        if pinned:
            return open_hugging_face(pinned, folder_of(pinned, METADATA_FILES), dataclasses.asdict(config)).read()
        _require_intact(folder, subfolder)
        with translate_errors(folder):
            return bridge.read_safetensors(folder / subfolder)

    changes = tuple(entry.get("changes", ()))
    return StoredModel(config, tokenizer=None, read=read, pinned=pinned, path=entry.get("path"), changes=changes)


def _require_intact(folder: Path, item: str) -> None:
    fault = find_corruption(folder, [item])
    if fault:
        raise UserError(f"The frozen model in {folder} is damaged ({fault}). Restore it from a copy.")


def name_for_peft(model: StoredModel, adapter: Tensors) -> str | None:
    """Returns the folder or `ID@COMMIT` from which transformers would load `model`, or None if there is none.

    A folder's weights are compared with the model's, as it may have been overwritten since the adapter was trained.
    """
    name = model.pinned or model.path
    if name is None:
        return None
    try:
        folder = folder_of(name, (*METADATA_FILES, PEFT_CONFIG))
        found = open_hugging_face(name, folder, {})
        if (folder / PEFT_CONFIG).is_file():  # transformers would apply that adapter too
            return None
        if not model.pinned and not _has_same_weights(found, model, adapter):
            return None
    except UserError:
        return None
    require_unchanged([change for change in list_changes(found.config, model.config) if change != "vocab_size"])
    return name


def _has_same_weights(found: StoredModel, model: StoredModel, adapter: Tensors) -> bool:
    """Compares two models' weights, apart from the token rows that the adapter replaces."""
    theirs = found.read()
    ours = model.read()

    def is_same(name: str) -> bool:
        if name not in VOCABULARY_TENSORS:
            return np.array_equal(theirs[name], ours[name])
        if name in adapter:
            return True
        module = name.rpartition(".")[0]
        replaced = adapter.get(f"{module}.ids", np.empty(0, np.int32))
        kept = np.setdiff1d(np.arange(model.config.vocab_size), replaced)
        return kept.max(initial=0) < found.config.vocab_size and np.array_equal(theirs[name][kept], ours[name][kept])

    return theirs.keys() == ours.keys() and all(map(is_same, ours))
