"""Opens a checkpoint of a run as a model."""

import dataclasses
import functools
from collections.abc import Mapping

import bridge
from jaxlm.convert.adapters import apply_adapter
from jaxlm.convert.bases import name_for_peft, read_bases
from jaxlm.convert.cards import describe_training
from jaxlm.convert.schedulers import group_extras, update_scheduler_state
from jaxlm.convert.stored import (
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
from jaxlm.models.building import build_model
from jaxlm.models.weights import roles_of
from jaxlm.optimizers.builtin import is_decayed
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.runs.checksums import WEIGHTS, find_corruption
from jaxlm.runs.locating import locate
from jaxlm.runs.retention import Step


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
