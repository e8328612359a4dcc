"""A model and its optimizer as the content of a PyTorch or a Lightning checkpoint."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.checkpoints import PLACES, Layout
from bridge.configs import config_to_hf, family_of
from bridge.families.table import Config
from bridge.optimizers import AdamW, Group, optimizers_to_torch
from bridge.tensors import HEAD, Tensors, bare, by_bare_key, is_rope_table, keyed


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
    """What to give `torch.save`, once its NumPy arrays are tensors. `step` is the scheduler's position."""
    layout = layout or Layout([])
    tensors = _laid_out(config, weights, layout)
    if layout.keys and not layout.places and adamw is None and not lightning:
        return tensors
    prefix = "model." if lightning and not layout.lightning else ""
    tensors = {prefix + key: array for key, array in tensors.items()}
    done = adamw.updates if adamw else layout.updates
    step = done if step is None else step
    counters = {name: x if name == "epoch" else x + done - layout.updates for name, x in layout.counters.items()}

    parts: dict[str, Any] = {"model": tensors}
    if adamw:
        groups = [group | {"params": [prefix + key for key in group["params"]]} for group in layout.groups]
        parts["optimizer"] = optimizers_to_torch(adamw, list(tensors), config, groups)
        if layout.scheduler or "optimizer" not in layout.places:
            parts["scheduler"] = [_scheduler_at(layout.scheduler, step, x["param_groups"]) for x in parts["optimizer"]]
    training = {role: x[::-1] if layout.muon_first else x for role, x in parts.items() if role != "model"}
    described = {"config": config_to_hf(config, next(iter(tensors.values())).dtype.name)}
    described |= {"tokenizer": dict(tokenizer)} if tokenizer else {}
    if not lightning:
        own = {} if layout.lightning else layout.places
        entries = {own.get("model", PLACES["model"][0]): tensors}
        for role, states in training.items():
            apart = own.get("muon" if role == "optimizer" else "muon_scheduler")
            if apart and len(states) > 1:
                states, entries[apart] = parts[role][:1], parts[role][1]
            entries[own.get(role, PLACES[role][0])] = states if len(states) > 1 else states[0]
        return entries | (counters or {"step": step}) | described
    step = counters.get("global_step", step)
    return described | {
        "epoch": counters.get("epoch", 0),
        "global_step": step,
        "pytorch-lightning_version": layout.lightning or "2.0.0",
        "state_dict": tensors,
        "loops": {"fit_loop": _fit_loop(step, counters.get("epoch", 0))},
        **{PLACES[role][1]: training.get(role, []) for role in ("optimizer", "scheduler") if adamw},
    }


def _laid_out(config: Config, weights: Tensors, layout: Layout) -> dict[str, np.ndarray]:
    """Under the layout's keys if the model still has just those tensors, and else under its family's."""
    family, old = family_of(config), by_bare_key(layout.keys)
    tensors = dict(keyed(list(family.table(config)), weights, old))
    if config["tie_word_embeddings"]:
        tensors[HEAD] = next(iter(tensors.values()))
    found = {bare(key): array for key, array in tensors.items()}
    optional = {HEAD, "embed_tokens.weight"} if config["tie_word_embeddings"] else set()
    if old and found.keys() - optional == {name for name in old if not is_rope_table(name)} - optional:
        return {key: layout.buffers[key] if is_rope_table(name) else found[name] for name, key in old.items()}
    return tensors | family.buffers(config)


def _scheduler_at(stored: dict[str, Any] | None, step: int, groups: list[Group]) -> dict[str, Any]:
    """A scheduler's state after `step` steps. With none stored, it is what any of torch's needs to find its place."""
    base: list[Any] = [group.get("initial_lr", group["lr"]) for group in groups]
    state = dict(stored or {"base_lrs": base, "lr_lambdas": [None] * len(groups), "_step_count": 0})
    if "ns_coefficients" in groups[0]:
        state = _at_rates(state, base)
    state |= {"last_epoch": step, "_last_lr": [group["lr"] for group in groups]}
    if "_step_count" in state:
        state["_step_count"] = step + 1
    if milestones := state.get("_milestones"):  # a SequentialLR, of which the running part has a count of its own
        index = sum(milestone <= step for milestone in milestones)
        parts = state["_schedulers"] = list(state["_schedulers"])
        parts[index] = _scheduler_at(parts[index], step - [0, *milestones][index], groups)
    return state


def _at_rates(state: dict[str, Any], base: list[float]) -> dict[str, Any]:
    """AdamW's scheduler as Muon's, whose groups start from these rates."""
    own: dict[str, Any] = {"base_lrs": base, "lr_lambdas": [None] * len(base)}
    own["_schedulers"] = [_at_rates(part, base) for part in state.get("_schedulers", ())]
    if state.get("eta_min") and state.get("base_lrs"):
        own["eta_min"] = state["eta_min"] * base[0] / state["base_lrs"][0]
    return {name: own.get(name, value) for name, value in state.items()}


def _fit_loop(step: int, epoch: int) -> dict[str, Any]:
    """Lightning takes its step from here, and not from `global_step`. This puts it at the start of an epoch."""

    def progress(total: int, current: int, *stages: str) -> dict[str, Any]:
        stages = ("ready", "completed", *stages)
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
