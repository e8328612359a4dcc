"""Builds the content of a PyTorch or Lightning checkpoint from a model and its optimizer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.checkpoints import ENTRY_NAMES, Layout
from bridge.configs import config_to_hf, family_of
from bridge.families.table import Config
from bridge.optimizers import AdamW, optimizers_to_torch
from bridge.schedulers import scheduler_to_torch
from bridge.tensors import EMBEDDING, HEAD, Tensors, by_canonical_key, canonical_key, is_rope_table, to_keys


def checkpoint_to_torch(
    config: Config,
    weights: Tensors,
    adamw: AdamW | None = None,
    *,
    step: int | None = None,
    layout: Layout | None = None,
    lightning: bool = False,
    tokenizer: Mapping[str, bytes] | None = None,
) -> dict[str, Any]:
    """Returns the dict to give `torch.save`, with NumPy arrays that the caller must first turn into tensors.

    Args:
        config: The model's config.
        weights: The weights, under jaxlm's names.
        adamw: The optimizer's state, if it is to be included.
        step: The scheduler's position. The default is the number of optimizer updates.
        layout: The structure of the file that the model was imported from, which the result then follows.
        lightning: Whether to build a Lightning checkpoint.
        tokenizer: The files of a tokenizer to include, by file name.
    """
    layout = layout or Layout(keys=[])
    state_dict = _build_state_dict(config, weights, layout)
    was_bare_state_dict = layout.keys and not layout.places
    if was_bare_state_dict and adamw is None and not lightning:
        return state_dict
    prefix = "model." if lightning and not layout.lightning else ""
    state_dict = {prefix + key: array for key, array in state_dict.items()}

    updates = adamw.updates if adamw else layout.updates
    if step is None:
        step = updates
    new_updates = updates - layout.updates
    counters = {name: count if name == "epoch" else count + new_updates for name, count in layout.counters.items()}

    # In both lists, AdamW's entry comes before Muon's.
    optimizers = []
    schedulers = []
    if adamw:
        groups = [_with_prefix(group, prefix) for group in layout.groups]
        optimizers = optimizers_to_torch(adamw, list(state_dict), config, groups)
        had_no_scheduler = "optimizer" in layout.places and not layout.scheduler
        if not had_no_scheduler:
            schedulers = [scheduler_to_torch(layout.scheduler, step, one["param_groups"]) for one in optimizers]

    dtype = next(iter(state_dict.values())).dtype.name
    description: dict[str, Any] = {"config": config_to_hf(config, dtype)}
    if tokenizer:
        description["tokenizer"] = dict(tokenizer)
    if lightning:
        return description | _lightning_entries(state_dict, optimizers, schedulers, layout, counters, step)
    return _torch_entries(state_dict, optimizers, schedulers, layout) | (counters or {"step": step}) | description


def _build_state_dict(config: Config, weights: Tensors, layout: Layout) -> dict[str, np.ndarray]:
    """Uses the layout's keys if the model still has exactly those tensors, and otherwise its family's keys."""
    family = family_of(config)
    imported_keys = by_canonical_key(layout.keys)
    state_dict = dict(to_keys(list(family.table(config)), weights, imported_keys))
    optional = set()
    if config["tie_word_embeddings"]:
        embedding = next(iter(state_dict.values()))  # every family lists it first
        state_dict[HEAD] = embedding
        optional = {HEAD, EMBEDDING}  # the file may have had only one of the two

    arrays = {canonical_key(key): array for key, array in state_dict.items()}
    imported_weights = {canonical for canonical in imported_keys if not is_rope_table(canonical)}
    if not imported_keys or arrays.keys() - optional != imported_weights - optional:
        return state_dict | family.buffers(config)
    return {
        key: layout.buffers[key] if is_rope_table(canonical) else arrays[canonical]
        for canonical, key in imported_keys.items()
    }


def _with_prefix(group: dict[str, Any], prefix: str) -> dict[str, Any]:
    return group | {"params": [prefix + key for key in group["params"]]}


def _in_imported_order(states: list[Any], layout: Layout) -> list[Any]:
    return states[::-1] if layout.muon_first else states


def _torch_entries(state_dict: Tensors, optimizers: list[Any], schedulers: list[Any], layout: Layout) -> dict[str, Any]:
    names = {part: options[0] for part, options in ENTRY_NAMES.items()}
    if not layout.lightning:
        names |= layout.places
    entries: dict[str, Any] = {names["model"]: state_dict}
    for part, muon_part, states in (("optimizer", "muon", optimizers), ("scheduler", "muon_scheduler", schedulers)):
        if len(states) == 1:
            entries[names[part]] = states[0]
        elif states and muon_part in names:
            entries[names[muon_part]] = states[1]
            entries[names[part]] = states[0]
        elif states:
            entries[names[part]] = _in_imported_order(states, layout)
    return entries


def _lightning_entries(
    state_dict: Tensors,
    optimizers: list[Any],
    schedulers: list[Any],
    layout: Layout,
    counters: Mapping[str, int],
    step: int,
) -> dict[str, Any]:
    global_step = counters.get("global_step", step)
    epoch = counters.get("epoch", 0)
    entries = {
        "epoch": epoch,
        "global_step": global_step,
        "pytorch-lightning_version": layout.lightning or "2.0.0",
        "state_dict": state_dict,
        "loops": {"fit_loop": _fit_loop_state(global_step, epoch)},
    }
    if optimizers:
        entries["optimizer_states"] = _in_imported_order(optimizers, layout)
        entries["lr_schedulers"] = _in_imported_order(schedulers, layout)
    return entries


def _fit_loop_state(step: int, epoch: int) -> dict[str, Any]:
    """Returns the state of Lightning's loop at the start of an epoch. It resumes from this, not from `global_step`."""

    def progress(total: int, current: int, *more_stages: str) -> dict[str, Any]:
        stages = ("ready", "completed", *more_stages)
        return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}

    optimizer = {"step": progress(step, 0), "zero_grad": progress(step, 0, "started")}
    return {
        "state_dict": {},
        "epoch_progress": progress(epoch, epoch, "started", "processed"),
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": progress(step, 0, "started", "processed") | {"is_last_batch": False},
        "epoch_loop.scheduler_progress": progress(step, 0),
        "epoch_loop.automatic_optimization.state_dict": {},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
        "epoch_loop.manual_optimization.state_dict": {},
        "epoch_loop.manual_optimization.optim_step_progress": progress(step, 0),
        "epoch_loop.val_loop.state_dict": {},
    }
