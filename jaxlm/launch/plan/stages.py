"""Makes every remaining stage ready before the first step, so that a mistake in a late one shows at once.

This is the last place that writes to the config: the token ids, the lengths in steps, and what fits the devices.
"""

import contextlib
import dataclasses
import datetime
import json
import zlib
from collections.abc import Hashable
from typing import Any

from jaxlm.config import Config, updated
from jaxlm.data.corpus import AnyCorpus, Corpus, ValidationSet, fingerprint_set
from jaxlm.data.room import Stretch
from jaxlm.inference.generation import encode_prompts
from jaxlm.launch.plan.data import StageSources, check_cache, open_stage_data, open_stage_sources, require_same_data
from jaxlm.launch.plan.devices import fit_to_devices, plan_devices
from jaxlm.launch.plan.summary import describe_stage
from jaxlm.launch.plan.tokenizer import settle_tokenizer
from jaxlm.launch.settings.objective import check_frozen_models
from jaxlm.launch.settings.recipe import follow_recipe
from jaxlm.launch.settings.resolve import ResolvedRun
from jaxlm.launch.settings.resume import choose_rewarm, hash_decisive
from jaxlm.models.base import LanguageModel, Provenance
from jaxlm.models.building import build_model
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.parallel import hosts
from jaxlm.parallel.hosts import CollectiveError
from jaxlm.reporting.wandb import require_acceptable
from jaxlm.runs.progress import Progress
from jaxlm.training.stage import ActiveStage, DevicePlan


def plan_stages(resolved: ResolvedRun, stack: contextlib.ExitStack) -> tuple[ResolvedRun, list[ActiveStage]]:
    """Returns the run with its final config, and its stages from the current one on. `stack` closes their data."""
    request, config, progress = resolved.request, resolved.config, resolved.progress
    if config.wandb.project:
        require_acceptable(config.wandb)
    if resolved.origin.folder or request.config is None:
        config = fit_to_devices(config, request.overrides)
    indices = range(progress.stage, len(config.all_stages))
    if resolved.is_resume:
        require_same_data(resolved, range(progress.stage))
    sources = open_stage_sources(resolved, indices)
    today = datetime.date.fromordinal(hosts.broadcast(datetime.date.today().toordinal()))
    config, tokenizer = settle_tokenizer(
        dataclasses.replace(resolved, config=config), sources[indices[0]].sources, today
    )
    resolved = dataclasses.replace(resolved, config=config)

    check_frozen_models(resolved.frozen_models, config, tokenizer)
    for index in indices:
        encode_prompts(config.in_stage(index).model, tokenizer, config.in_stage(index).sample.prompts)
    plans = _plan_each({index: _settings_of(resolved, index) for index in indices}, resolved)

    data = open_stage_data(resolved, sources, tokenizer, plans[indices[0]].model.separates_documents, stack)
    lengths = config.lengths[: progress.stage] + [data[index].steps for index in indices]
    config = follow_recipe(config.with_lengths(lengths), request, resolved.origin)  # epochs have become steps
    resolved = dataclasses.replace(resolved, config=config)
    narrowed = {index: _narrow(_settings_of(resolved, index), data[index].corpus) for index in indices}
    if any(settings.data.task == "preference" for settings in narrowed.values()):
        plans = _plan_each(narrowed, resolved)

    stages: list[ActiveStage] = []
    stretches, rewarm = [], choose_rewarm(resolved.origin, config)
    for index in indices:
        settings, corpus = narrowed[index], data[index].corpus
        stage = ActiveStage(
            index=index,
            config=settings,
            start=sum(lengths[:index]),
            stop=sum(lengths[: index + 1]),
            data=sources[index].fingerprint,
            end=data[index].end,
            step_tokens=config.in_stage(index).step_tokens,
            corpus=corpus,
            validation=_choose_validation(resolved.config, index, corpus),
            plan=plans[index],
            schedule=schedule_of(resolved.config, index, rewarm),
            optimizer=request.code.optimizer_kind(settings),
            reset_optimizer=config.all_stages[index].reset_optimizer,
            stamp={},
        )
        history = stages[-1].stamp["history"] if stages else progress.history
        steps_left = stage.last_step - max(progress.step, stage.start)
        stamp = _make_stamp(resolved, stage, sources[index], history)
        stages.append(dataclasses.replace(stage, stamp=stamp, description=describe_stage(stage, steps_left)))
        if isinstance(corpus, Corpus) and steps_left > 0:
            start = data[index].start
            stretches.append(Stretch(corpus, start, start + steps_left * settings.train.batch_size))
    check_cache(stretches)
    _require_same_on_all_hosts(resolved, stages)
    return resolved, stages


def assemble_model(resolved: ResolvedRun, config: Config) -> LanguageModel:
    """The run's model as shapes, with every other that its step holds."""
    origin = resolved.origin
    model = build_model(config.model, config.adapter, resolved.request.code.model)
    model.ensemble.extend(build_model(other.config) for other in origin.models[1:])
    for key, frozen in resolved.frozen_models.items():
        model.frozen_models[key.name] = build_model(frozen.config)
    model.provenance = Provenance(generation_config=json.dumps(origin.generation_config))
    return model


def _settings_of(resolved: ResolvedRun, index: int) -> Config:
    """A stage that has just ended holds the optimizer's state for the next, so it keeps the optimizer that it had."""
    config, progress, stored = resolved.config, resolved.progress, resolved.origin.stored
    stage = config.in_stage(index)
    has_ended = progress.ends_stage and progress.step == sum(config.lengths[: index + 1])
    if not (stored and index == progress.stage and has_ended and index + 1 < len(config.stages)):
        return stage
    then = stored.config.in_stage(index)
    return updated(stage, {"optimizer": then.optimizer, "train.freeze": then.train.freeze})


def _narrow(settings: Config, corpus: AnyCorpus) -> Config:
    """With rows as long as those of the batches."""
    return settings if isinstance(corpus, Corpus) else updated(settings, {"data.seq_len": corpus.width})


def _choose_validation(config: Config, index: int, corpus: AnyCorpus) -> dict[str, ValidationSet]:
    stage = config.in_stage(index)
    width = _narrow(stage, corpus).data.seq_len * stage.data.sides
    most_rows = stage.validation.most_rows(stage.train.batch_size, width)
    sets = corpus.validation_sets(most_rows, whole_holdout=corpus.holdout.was_sized_for(stage.validation))
    if stage.data.validation or stage.data.train == config.in_stage(0).data.train:
        return sets
    return {f"{name}-stage{index + 1}": one for name, one in sets.items()}  # other text, so another curve


def _make_stamp(
    resolved: ResolvedRun, stage: ActiveStage, sources: StageSources, history: list[tuple[int, str]]
) -> dict[str, Any]:
    first = max(stage.start, resolved.progress.step)
    decisive = hash_decisive(stage.config, stage.data, stage.schedule, stage.optimizer, stage.reset_optimizer)
    is_new = first < stage.stop and not (history and history[-1][1] == decisive)
    scored = {f"val/{name}": fingerprint_set(stage.corpus, one) for name, one in stage.validation.items()}
    objective = stage.config.objective
    by = "" if objective.kind == "cross_entropy" else f" by {zlib.crc32(repr(objective).encode()):x}"
    scored = {name: rows + by * (objective.kind == "dpo") for name, rows in scored.items()}
    return {
        "optimizer": stage.optimizer,
        "rewarm": stage.schedule.rewarm,
        "mixtures": sources.mixtures,
        "history": [*history, (first, decisive)] if is_new else history,
        "metrics": {},
        "measured_on": {"train": stage.data + by} | scored,
        "best_metric": stage.config.checkpoint.best_metric,
        "best_mode": stage.config.checkpoint.best_mode,
    }


def _plan_each(configs: dict[int, Config], resolved: ResolvedRun) -> dict[int, DevicePlan]:
    """Stages that train the same weights on batches of one shape share a plan, and with it a compiled step."""
    plans: dict[int, DevicePlan] = {}
    shared: dict[Hashable, DevicePlan] = {}
    progress = resolved.progress
    for index, stage in configs.items():
        data, train = stage.data, stage.train
        row = (data.seq_len, data.mask_documents, data.task, data.pack, len(data.labels))
        key = (stage.model, row, train.batch_size, train.micro_batch_size, train.freeze)
        if key not in shared:
            past = progress if index == progress.stage else Progress(precision=plans[index - 1].precision)
            shared[key] = plan_devices(stage, past, assemble_model(resolved, stage))
        plans[index] = shared[key]
    return plans


def _require_same_on_all_hosts(resolved: ResolvedRun, stages: list[ActiveStage]) -> None:
    """Paths may differ, but not what is in them."""
    configs = [stage.config for stage in stages]
    settings = [(x.model, x.train, x.optimizer, x.schedule, x.parallel.fsdp, x.parallel.fsdp_gather) for x in configs]
    objective = dataclasses.replace(resolved.config.objective, reference=None, teacher=None)
    code = resolved.request.code
    for name, value in {
        "the step to start from; the run folder must be on a file system that all share": resolved.progress.step,
        "the settings": (settings, objective),
        "the code that they pass": (code.names, len(code.callbacks)),
        "the tokenizer": stages[0].corpus.tokenizer.fingerprint,
        "the training data": [stage.data for stage in stages],
    }.items():
        if len(set(hosts.gather(zlib.crc32(repr(value).encode()) >> 1))) > 1:
            raise CollectiveError(f"The hosts differ in {name}. Give each the same command and the same files.")
