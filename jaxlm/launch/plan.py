"""Makes every remaining stage ready before the first step, so that a mistake in a late one shows at once.

This is the last place that writes to the config: the token ids, the lengths in steps, and what fits the devices.
"""

import collections
import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import zlib
from collections.abc import Hashable

from jaxlm.config import Config, DataConfig
from jaxlm.data.identity import pin_training_files
from jaxlm.data.sources import Sources, open_sources
from jaxlm.data.stream import ALL
from jaxlm.data.tasks import AnyCorpus, open_corpus
from jaxlm.errors import UserError
from jaxlm.inference.generation import encode_prompts
from jaxlm.launch.device_plan import fit_to_devices, plan_devices
from jaxlm.launch.resolve import ResolvedRun
from jaxlm.launch.resume import ROW_SETTINGS
from jaxlm.launch.summary import describe_stage
from jaxlm.launch.tokenizer import settle_tokenizer
from jaxlm.models.base import LanguageModel, Provenance
from jaxlm.models.building import build_model
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.parallel import hosts
from jaxlm.parallel.hosts import CollectiveError
from jaxlm.reporting.wandb import require_acceptable
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import require_fit
from jaxlm.training.stage import ActiveStage, DevicePlan

log = logging.getLogger(__name__)


def plan_stages(resolved: ResolvedRun, stack: contextlib.ExitStack) -> tuple[ResolvedRun, list[ActiveStage]]:
    """Returns the run with its final config, and its stages from the current one on. `stack` closes their data."""
    request, config, progress = resolved.request, resolved.config, resolved.progress
    if config.wandb.project:
        require_acceptable(config.wandb)
    if resolved.origin.folder or request.config is None:
        config = fit_to_devices(config, request.overrides)
    indices = range(progress.stage, len(config.all_stages))
    sources = {index: _open_stage_sources(resolved, index) for index in indices}
    config, tokenizer = settle_tokenizer(dataclasses.replace(resolved, config=config), sources[progress.stage][0])

    model = assemble_model(resolved, config)
    for frozen in resolved.frozen_models.values():
        require_fit(tokenizer, frozen.config.vocab_size)
    configs = {index: config.in_stage(index) for index in indices}
    for stage in configs.values():
        encode_prompts(config.model, tokenizer, stage.sample.prompts)
    plans = _plan_each(configs, progress, model)

    corpora: dict[DataConfig, AnyCorpus] = {}
    for index, stage in configs.items():
        if stage.data not in corpora:
            corpus = open_stage_corpus(stage, sources[index][0], tokenizer, model.separates_documents)
            corpora[stage.data] = stack.enter_context(corpus)
    fingerprints = {index: fingerprint for index, (_, fingerprint) in sources.items()}
    lengths, ends = _count_steps(config.lengths, configs, progress, fingerprints, corpora)
    config = config.with_lengths(lengths)

    def activate(index: int) -> ActiveStage:
        stage = config.in_stage(index)
        corpus = corpora[stage.data]
        sets = corpus.validation_sets(stage.validation.batches * stage.train.batch_size)
        if not stage.data.validation and stage.data.train != config.in_stage(0).data.train:
            sets = {f"{name}-stage{index + 1}": one for name, one in sets.items()}  # other text, so another curve
        active = ActiveStage(
            index=index,
            config=stage,
            start=sum(lengths[:index]),
            stop=sum(lengths[: index + 1]),
            data=fingerprints[index],
            end=ends[index],
            corpus=corpus,
            validation=sets,
            plan=plans[index],
            schedule=schedule_of(config, index),
            optimizer=request.code.optimizer_kind(stage),
            reset_optimizer=config.all_stages[index].reset_optimizer,
        )
        steps_left = active.last_step - max(progress.step, active.start)
        return dataclasses.replace(active, description=describe_stage(active, steps_left))

    stages = [activate(index) for index in indices]
    _require_same_on_all_hosts(resolved, stages)
    return dataclasses.replace(resolved, config=config), stages


def assemble_model(resolved: ResolvedRun, config: Config) -> LanguageModel:
    """The run's model as shapes, with every other that its step holds."""
    origin = resolved.origin
    model = build_model(config.model, config.adapter, resolved.request.code.model)
    model.ensemble.extend(build_model(other.config) for other in origin.models[1:])
    for key, frozen in resolved.frozen_models.items():
        model.frozen_models[key.name] = build_model(frozen.config)
    model.provenance = Provenance(generation_config=json.dumps(origin.generation_config))
    return model


def open_stage_corpus(stage: Config, sources: Sources, tokenizer: Tokenizer, packed: bool) -> AnyCorpus:
    if stage.data.mask_documents and not packed:
        raise UserError("A model that is given only ids cannot keep documents apart. Turn data.mask_documents off.")
    return open_corpus(stage.data, sources, tokenizer, stage.train.seed, causal=stage.model.causal, packed=packed)


def _open_stage_sources(resolved: ResolvedRun, index: int) -> tuple[Sources, str]:
    """A stage's sources, and the fingerprint of the rows that they make."""
    config = resolved.config.in_stage(index)
    try:
        sources = open_sources(config.data, resolved.pins, resolved.request.code.items)
        if config.train.epochs and config.data.task == "text":
            sources.require_finite("--train.epochs")
        if config.checkpoint.every_epochs and config.data.task == "text":
            sources.require_finite("--checkpoint.every-epochs")
        files = pin_training_files(sources.train, resolved.pins, index)
    except UserError as error:
        raise type(error)(f"Stage {index + 1}: {error}" if resolved.config.stages else str(error)) from error
    rows = [files, bool(config.data.validation), *(getattr(config.data, name) for name in ROW_SETTINGS)]
    return sources, hashlib.sha256(repr(rows).encode()).hexdigest()[:12]


def _plan_each(configs: dict[int, Config], progress: Progress, model: LanguageModel) -> dict[int, DevicePlan]:
    """Stages that train the same weights on batches of one shape share a plan, and with it a compiled step."""
    plans: dict[int, DevicePlan] = {}
    shared: dict[Hashable, DevicePlan] = {}
    for index, stage in configs.items():
        data, train = stage.data, stage.train
        row = (data.seq_len, data.mask_documents, data.task, len(data.labels))
        key = (row, train.batch_size, train.micro_batch_size, train.freeze)
        if key not in shared:
            past = progress if index == progress.stage else Progress(precision=plans[index - 1].precision)
            shared[key] = plan_devices(stage, past, model)
        plans[index] = shared[key]
    return plans


def _count_steps(
    lengths: list[int],
    configs: dict[int, Config],
    progress: Progress,
    fingerprints: dict[int, str],
    corpora: dict[DataConfig, AnyCorpus],
) -> tuple[list[int], dict[int, int]]:
    """The steps of every stage, and for each that is left, the position at which its data ends."""
    lengths, ends = list(lengths), dict.fromkeys(configs, ALL)
    positions = collections.Counter(progress.positions)
    for index, stage in configs.items():
        data, batch_size = fingerprints[index], stage.train.batch_size
        begun = index == progress.stage
        done = progress.step - sum(lengths[:index]) if begun else 0
        if stage.train.epochs:
            log.info("Counting the tokens.")
            first = max(positions[data] - (progress.stage_rows if begun else 0), 0)
            ends[index] = first + math.ceil(stage.train.epochs * corpora[stage.data].epoch_rows())
            lengths[index] = done + math.ceil(max(ends[index] - positions[data], 0) / batch_size)
        positions[data] = min(positions[data] + (lengths[index] - done) * batch_size, ends[index])
    return lengths, ends


def _require_same_on_all_hosts(resolved: ResolvedRun, stages: list[ActiveStage]) -> None:
    """Paths may differ, but not what is in them."""
    configs = [stage.config for stage in stages]
    settings = [(x.model, x.train, x.optimizer, x.schedule, x.parallel.fsdp, x.parallel.fsdp_gather) for x in configs]
    code = resolved.request.code
    for name, value in {
        "the step to start from; the run folder must be on a file system that all share": resolved.progress.step,
        "the settings": settings,
        "the code that they pass": (code.names, len(code.callbacks)),
        "the tokenizer": stages[0].corpus.tokenizer.fingerprint,
        "the training data": [stage.data for stage in stages],
    }.items():
        if len(set(hosts.gather(zlib.crc32(repr(value).encode()) >> 1))) > 1:
            raise CollectiveError(f"The hosts differ in {name}. Give each the same command and the same files.")
