"""Plans a resolved run: opens its tokenizer and data, counts its epochs, and lays each stage out on the devices.

All remaining stages are planned before the first step, so that a mistake in a late stage shows at once. Planning
writes nothing to the run folder. Training and `--dry-run` both call `plan_run`.
"""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlm.config import Config, updated
from jaxlm.data.corpus import Corpus, ValidationSet, fingerprint_set
from jaxlm.data.prefill import RowRange
from jaxlm.errors import UserError
from jaxlm.inference.generation import encode_prompts
from jaxlm.launch.data import StageData, check_cache, open_stage_data, open_stage_sources, require_same_data
from jaxlm.launch.devices import check_devices, plan_devices, tune_packer
from jaxlm.launch.recipe import recipe_settings
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.launch.resume import hash_training_settings
from jaxlm.launch.scorers import make_rewards, read_training_prompts, read_validation_prompts
from jaxlm.launch.summary import describe_stage
from jaxlm.launch.tokenizer import open_tokenizer, token_settings
from jaxlm.models.base import LanguageModel, Provenance
from jaxlm.models.building import build_model
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.parallel import hosts
from jaxlm.reporting.wandb import check_names
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import require_within_vocabulary
from jaxlm.training.stage import ActiveStage, DevicePlan


@dataclass(frozen=True)
class Plan:
    final_config: Config
    """What the run folder records: the resolved config, plus the token ids and the steps that epochs came to."""
    stages: list[ActiveStage]
    """The stages from the current one on."""


def plan_run(resolved: ResolvedRun, stack: contextlib.ExitStack, device_memory: float | None = None) -> Plan:
    """`stack` closes the data. `device_memory` is each device's bytes to plan for, and defaults to the free memory."""
    progress = resolved.progress
    indices = range(progress.stage, len(resolved.config.all_stages))
    model = check_without_data(resolved, device_memory)
    if resolved.is_checked_as_resume:
        require_same_data(resolved, range(progress.stage))
    sources = open_stage_sources(resolved, indices)
    tokenizer = open_tokenizer(resolved, sources[progress.stage].sources)
    tokens = token_settings(resolved, tokenizer)
    check_tokenizer(resolved, tokenizer)
    data = open_stage_data(resolved, sources, tokenizer, model.separates_documents, stack)

    lengths = resolved.config.lengths[: progress.stage] + [data[index].steps for index in indices]
    config = _make_final_config(resolved, tokens, lengths)
    stages = _plan_stages(resolved, config, data, device_memory)
    check_cache(_positions_to_read(stages, data, progress))
    _require_same_on_all_hosts(resolved, stages)
    return Plan(config, stages)


def check_without_data(resolved: ResolvedRun, device_memory: float | None = None) -> LanguageModel:
    """Makes the checks that need no data, since opening that may take long. Returns the model, as shapes."""
    config = resolved.config
    if config.wandb.project:
        check_names(config.wandb)
    stages = config.in_each_stage()[resolved.progress.stage :]
    model = assemble_model(resolved, stages[0])
    for stage in stages:
        check_devices(stage, model, check_memory=device_memory is None)
    return model


def check_tokenizer(resolved: ResolvedRun, tokenizer: Tokenizer) -> None:
    """Refuses frozen models and sample prompts that do not work with the run's tokenizer."""
    config = resolved.config
    for key, model in resolved.frozen_models.items():
        resolved.objective.check_frozen_model(key, model, config, tokenizer)
        require_within_vocabulary(tokenizer, model.config.vocab_size)
    for stage in config.in_each_stage()[resolved.progress.stage :]:
        encode_prompts(stage.model, tokenizer, stage.sample.prompts)  # raises if a prompt cannot be used


def check_length(resolved: ResolvedRun, config: Config) -> None:
    """Refuses a run that would end before the step that it starts from. `config` must have its length in steps."""
    train = config.train
    progress = resolved.progress
    stored = resolved.origin.stored_config
    path = resolved.folder.path
    if stored and not resolved.is_resume and progress.step >= train.last_step:
        raise UserError(
            f"The branch would start at step {progress.step} and end at {train.last_step}. Raise --train.steps."
        )
    if progress.before_first_step and progress.step >= train.steps:
        raise UserError(f"{path} was imported at step {progress.step}. Say where it ends, with --train.steps.")
    if stored and progress.step > train.steps and train.steps != stored.train.steps:
        raise UserError(
            f"{path} is at step {progress.step}, beyond the {train.steps} steps of this command. For a run of that "
            "length, choose another --run-dir, or branch from an earlier --step."
        )


def assemble_model(resolved: ResolvedRun, config: Config) -> LanguageModel:
    """Builds the run's model as shapes, together with its ensemble and the objective's frozen models."""
    origin = resolved.origin
    model = build_model(config.model, config.adapter, resolved.request.code.model)
    model.ensemble.extend(build_model(other.config) for other in origin.models[1:])
    for key, frozen in resolved.frozen_models.items():
        model.frozen_models[key.name] = build_model(frozen.config)
    model.provenance = Provenance(generation_config=json.dumps(origin.generation_config))
    return model


def _make_final_config(resolved: ResolvedRun, tokens: dict[str, object], lengths: list[int]) -> Config:
    config = updated(resolved.config, tokens | resolved.config.length_settings(lengths))
    if config.recipe and (resolved.counts_epochs or config.train.minutes):  # its rates depend on the number of steps
        config = updated(config, recipe_settings(config, resolved.request, resolved.origin))
    return config


def _plan_stages(
    resolved: ResolvedRun, config: Config, data: dict[int, StageData], device_memory: float | None
) -> list[ActiveStage]:
    progress = resolved.progress
    rewarm = _choose_rewarm(resolved, config)
    device_plans: dict[Hashable, DevicePlan] = {}
    stages: list[ActiveStage] = []
    for index, stage_data in data.items():
        stage_config = _stage_config(resolved, config, index, stage_data.corpus)
        key = _step_signature(stage_config)
        if key not in device_plans:  # stages with the same signature share a plan, and so a compiled step
            past = progress
            if stages:
                previous = stages[-1].plan
                past = Progress(precision=previous.precision, scans_layers=previous.model.execution.scan_layers)
            model = assemble_model(resolved, stage_config)
            own_objective = resolved.request.code.objective is not None
            device_plans[key] = plan_devices(stage_config, past, model, device_memory, own_objective)
        validation = _choose_validation(config, index, stage_config, stage_data.corpus)
        prompts = {}
        training_prompts = read_training_prompts(stage_config, stage_data.corpus)
        sample = stage_config.sample
        samples_from_validation = stage_config.data.has_turns and sample.every and not sample.prompts
        if stage_config.validation.score or samples_from_validation or training_prompts:
            sets = read_validation_prompts(stage_config, stage_data.corpus, resolved.scorers)
            prompts = dict(zip(validation, sets, strict=True))
        stage = ActiveStage(
            index=index,
            config=stage_config,
            start_step=sum(config.lengths[:index]),
            stop_step=sum(config.lengths[: index + 1]),
            data_fingerprint=stage_data.fingerprint,
            end_row=stage_data.end,
            step_tokens=config.in_stage(index).step_tokens,
            corpus=stage_data.corpus,
            validation=validation,
            prompts=prompts,
            plan=device_plans[key],
            packer=tune_packer(device_plans[key], stage_config, stage_data.corpus),
            schedule=schedule_of(config, index, rewarm),
            optimizer=resolved.request.code.optimizer_kind(stage_config),
            reset_optimizer=config.all_stages[index].reset_optimizer,
            progress_fields={},
            training_prompts=training_prompts,
            rewards=make_rewards(stage_config, training_prompts, resolved.scorers) if training_prompts else None,
        )
        history = stages[-1].progress_fields["history"] if stages else progress.history
        progress_fields = _progress_fields(resolved, stage, stage_data, history)
        description = describe_stage(stage, resolved.objective, _steps_left(stage, progress))
        stages.append(dataclasses.replace(stage, progress_fields=progress_fields, description=description))
    return stages


def _stage_config(resolved: ResolvedRun, config: Config, index: int, corpus: Corpus) -> Config:
    """The config that a stage's step is built from."""
    stage_config = config.in_stage(index)
    progress = resolved.progress
    stored = resolved.origin.stored_config
    changes: dict[str, object] = {}
    if corpus.width != stage_config.data.seq_len:  # every example is shorter than seq_len, so the rows are narrowed
        changes["data.seq_len"] = corpus.width

    has_just_ended = (
        index == progress.stage and progress.ends_stage and progress.step == sum(config.lengths[: index + 1])
    )
    if stored and has_just_ended and index + 1 < len(config.stages):
        # The stage takes no more steps. It only hands its optimizer state to the next, so it keeps its old optimizer.
        old = stored.in_stage(index)
        changes |= {"optimizer": old.optimizer, "train.freeze": old.train.freeze}
    return updated(stage_config, changes) if changes else stage_config


def _step_signature(stage_config: Config) -> Hashable:
    """What decides the shapes of a step: the model, the weights that are trained, and the form of a batch."""
    data = stage_config.data
    train = stage_config.train
    row = (data.seq_len, data.mask_documents, data.task, data.pack, len(data.labels))
    return (
        stage_config.model,
        train.freeze,
        row,
        train.batch_size,
        train.micro_batch_size,
        bool(stage_config.router.balance_loss),
    )


def _choose_rewarm(resolved: ResolvedRun, config: Config) -> tuple[int, float] | None:
    """The step and the rate from which an extended run warms up again. An imported run is not being extended."""
    progress = resolved.progress
    stored = resolved.origin.stored_config
    if stored is None or progress.before_first_step:
        return None
    old_schedule = schedule_of(stored, progress.stage, progress.rewarm)
    return schedule_of(config, progress.stage).after(old_schedule, progress.step).rewarm


def _choose_validation(config: Config, index: int, stage_config: Config, corpus: Corpus) -> dict[str, ValidationSet]:
    validation = stage_config.validation
    data = stage_config.data
    max_rows = validation.max_rows(stage_config.train.batch_size, data.seq_len * data.sides)
    sets = corpus.validation_sets(max_rows, whole_holdout=corpus.holdout.was_sized_for(validation))
    if data.validation or data.train == config.in_stage(0).data.train:
        return sets
    # This stage's holdout differs from the first stage's, so its loss is logged under a name of its own.
    return {f"{name}-stage{index + 1}": rows for name, rows in sets.items()}


def _progress_fields(
    resolved: ResolvedRun, stage: ActiveStage, data: StageData, history: list[tuple[int, str]]
) -> dict[str, Any]:
    """The fields of `Progress` that every checkpoint of this stage gets."""
    first_step = max(stage.start_step, resolved.progress.step)
    settings_hash = hash_training_settings(
        stage.config, stage.data_fingerprint, stage.schedule, stage.optimizer, stage.reset_optimizer
    )
    has_new_settings = not history or history[-1][1] != settings_hash
    if has_new_settings and first_step < stage.stop_step:
        history = [*history, (first_step, settings_hash)]

    objective = resolved.objective
    measured_on = {"train": stage.data_fingerprint + objective.fingerprint}
    validation_mark = objective.fingerprint if objective.replaces_validation_loss else ""
    for name, rows in stage.validation.items():
        measured_on[f"val/{name}"] = fingerprint_set(stage.corpus, rows) + validation_mark
    return {
        "optimizer": stage.optimizer,
        "rewarm": stage.schedule.rewarm,
        "mixtures": data.mixtures,
        "history": history,
        "metrics": {},
        "measured_on": measured_on,
        "best_metric": stage.config.checkpoint.best_metric,
        "best_mode": stage.config.checkpoint.best_mode,
    }


def _steps_left(stage: ActiveStage, progress: Progress) -> int:
    return stage.last_step - max(progress.step, stage.start_step)


def _positions_to_read(stages: Sequence[ActiveStage], data: dict[int, StageData], progress: Progress) -> list[RowRange]:
    """The rows that this command will read."""
    ranges = []
    for stage in stages:
        rows = _steps_left(stage, progress) * stage.config.train.batch_size
        if rows > 0:
            start = data[stage.index].start
            ranges.append(RowRange(stage.corpus, start, start + rows))
    return ranges


def _require_same_on_all_hosts(resolved: ResolvedRun, stages: Sequence[ActiveStage]) -> None:
    """Hosts may have their files at different paths, but must compute the same steps and pause at the same ones."""
    if len(set(hosts.gather(resolved.progress.step))) > 1:
        raise hosts.CollectiveError(
            "The hosts differ in the step to start from. Put the run folder on a file system that they all share."
        )

    settings: list[object] = [dataclasses.replace(resolved.config.objective, reference=None, teacher=None)]
    for stage in stages:
        config = stage.config
        parallel = config.parallel
        settings += [config.model, config.train, config.optimizer, config.schedule, parallel.fsdp, parallel.fsdp_gather]
        settings += [config.adapter, config.router, config.kernels]
        settings += [config.log, config.validation, config.sample, dataclasses.replace(config.checkpoint, mirror=None)]
    code = resolved.request.code
    compared = {
        "the settings": settings,
        "the code that they pass": (code.names, len(code.callbacks)),
        "the tokenizer": stages[0].corpus.tokenizer.fingerprint,
        "the training data": [stage.data_fingerprint for stage in stages],
    }
    for name, value in compared.items():
        checksum = zlib.crc32(repr(value).encode()) >> 1  # hosts exchange signed 32-bit numbers
        if len(set(hosts.gather(checksum))) > 1:
            raise hosts.CollectiveError(f"The hosts differ in {name}. Give each the same command and the same files.")
