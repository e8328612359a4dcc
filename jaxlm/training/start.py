"""Decides what a command means: a new run, a resume or a branch, and with which settings and weights."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlm.checkpoints.bases import read_bases
from jaxlm.checkpoints.growing import grown
from jaxlm.checkpoints.locating import locate
from jaxlm.checkpoints.progress import Progress
from jaxlm.checkpoints.references import open_model
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.checkpoints.stored import StoredModel
from jaxlm.config import Config, ModelConfig, updated
from jaxlm.config.values import differences, flag, flatten
from jaxlm.data.identity import unpinned
from jaxlm.data.sources import Pins
from jaxlm.errors import UserError
from jaxlm.files import expanded
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import load_tokenizer
from jaxlm.training.adapting import require_alike
from jaxlm.training.changes import review
from jaxlm.training.overrides import applied, require_effect

log = logging.getLogger(__name__)

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Start:
    config: Config
    run: RunFolder
    origin: RunFolder | None = None
    """Holds the checkpoint to go on from: the run itself, or the one that it branches from. None for a new run."""
    progress: Progress = field(default_factory=Progress)
    sources: tuple[StoredModel, ...] = ()
    """The models that a new run starts from, or that an adapter's run keeps frozen."""
    tokenizer: Tokenizer | None = None
    """The run's or the source's. None when `data.tokenizer` is still to be loaded or trained."""
    pins: Pins = field(default_factory=dict)

    @property
    def peers(self) -> list[ModelConfig]:
        return [model.config for model in self.sources[1:]]


def resolve(
    run: RunFolder, config: Config | None, overrides: Mapping[str, Any], fresh: bool = False, changes: bool = False
) -> Start:
    """Settings come from `config` or else the run folder, then from `init_from`, and last from `overrides`."""
    start = _resolve(run, config, overrides, fresh, changes)
    require_effect(start.config, overrides, start.progress.stage)
    return start


def _resolve(run: RunFolder, config: Config | None, overrides: Mapping[str, Any], fresh: bool, changes: bool) -> Start:
    asked = updated(config or Config(), overrides)
    stored = run.config() if run.is_run() and not (fresh and config) else None
    if config is None and stored is None and not (asked.init_from or asked.branch_from):
        url = asked.checkpoint.mirror
        where = f"{run.path}, and only training fetches one from {url}" if url else run.path
        raise UserError(f"There is no run in {where}. Give --config a file or a preset, such as tiny.")
    base = config or stored or Config()
    if stored and run.steps() and not fresh:
        if asked.init_from and asked.init_from != stored.init_from:
            log.warning("%s exists, so it resumes and --init-from is not used. For a new run, set --run-dir.", run.path)
        if asked.branch_from not in (None, stored.branch_from) or asked.from_step not in (None, stored.from_step):
            raise UserError(
                f"{run.path} holds a run already. To start from that step, give --branch-from and --run-dir."
            )
        spent = {"branch_from": stored.branch_from, "from_step": stored.from_step}
        return _going_on(run, *locate(str(run.path), None), base, {**overrides, **spent}, changes)
    if ref := updated(base, overrides).branch_from:
        return _branch(run, ref, config or stored, overrides)
    if config is None and stored and updated(stored, overrides).init_from == stored.init_from:
        frozen = read_bases(run) if stored.adapter.kind != "none" and (run.path / "base").exists() else []
        return _new(run, stored, overrides, [model.config for model in frozen] or [stored.model])
    return _new(run, base, overrides)


def _new(run: RunFolder, base: Config, overrides: Mapping[str, Any], earlier: Sequence[ModelConfig] = ()) -> Start:
    """`earlier` are the models as this run had them, if it starts again from its own stored settings."""
    wanted = applied(base, overrides)
    if not (refs := wanted.init_from):
        wanted.check()
        return Start(wanted, run)
    if wanted.adapter.kind != "none" and run.path.resolve() in (expanded(ref).resolve() for ref in refs):
        raise UserError(f"An adapter's run cannot replace its own base, {run.path}. Choose another --run-dir.")
    typed = {name: value for name, value in overrides.items() if name.startswith("model.")}
    # Where no weights are taken, the vocabulary need not hold the source's tokenizer.
    vocab_size = typed.pop("model.vocab_size", earlier and earlier[0].vocab_size) if wanted.from_scratch else None
    kept = [{name: x for name, x in flatten(one, "model.").items() if name != "model.vocab_size"} for one in earlier]
    each = zip(refs, kept or [{}] * len(refs), strict=True)
    models = [open_model(ref, wanted.from_step, overrides=own | typed) for ref, own in each]
    require_alike(refs, models)
    # A config file's tokenizer belongs to the model that the same file names.
    unsaid = (refs[0],) if earlier else (refs[0], "bpe")
    paired = base.data.tokenizer if base.init_from == refs and base.data.tokenizer not in unsaid else None
    own_tokenizer = overrides.get("data.tokenizer", paired)
    if own_tokenizer == "bpe" and not wanted.from_scratch:
        raise UserError(
            f"The weights of {refs[0]} mean nothing with a new tokenizer. Add --from-scratch, or use its own."
        )
    tokenizer = None
    if own_tokenizer != "bpe":
        tokenizer = load_tokenizer(own_tokenizer) if own_tokenizer else models[0].require_tokenizer(refs[0])
        models = [grown(model, tokenizer, frozen=wanted.adapter.kind != "none") for model in models]
    for ref, model in zip(refs, models, strict=True):
        model.require_no_prompt(ref)

    context = min(model.config.max_position_embeddings for model in models) - wanted.adapter.prompt_length
    inherited: dict[str, Any] = {
        "data.tokenizer": own_tokenizer or refs[0],
        "data.seq_len": max(min(base.data.seq_len, context), 1),
    }
    settled: dict[str, Any] = {"model.vocab_size": vocab_size or models[0].config.vocab_size}
    if own_tokenizer and wanted.from_scratch:
        inherited["model.eos_token_id"] = ()  # these are ids of the source's tokenizer
    wanted = applied(dataclasses.replace(base, model=models[0].config), inherited | dict(overrides) | settled)
    for model in models:
        dataclasses.replace(wanted, model=model.config).check()
    if base.init_from == refs and not earlier:
        _report_unused(base.model, wanted.model, {*overrides, *settled})
    return Start(wanted, run, sources=tuple(models), tokenizer=tokenizer)


def _report_unused(said: ModelConfig, used: ModelConfig, overridden: Collection[str]) -> None:
    """For a config file that names a model to start from, and has settings for the model as well."""
    own = differences(ModelConfig(), said).keys() - set(_TOKEN_IDS)
    for name, (old, new) in differences(said, used).items():
        if name in own and f"model.{name}" not in overridden:
            option = flag(f"model.{name}")
            log.warning(
                "model.%s is %s, from --init-from, and not the config's %s. %s sets it.", name, new, old, option
            )


def _branch(run: RunFolder, ref: str, config: Config | None, overrides: Mapping[str, Any]) -> Start:
    if overrides.get("init_from"):
        raise UserError("--branch-from and --init-from both say where the weights come from. Give one of them.")
    origin, step = locate(ref, updated(config or Config(), overrides).from_step)
    if origin.path.resolve() == run.path.resolve():
        raise UserError(f"A branch of {ref} needs a folder of its own. Name another with --run-dir.")
    log.info("Branching from step %d of %s.", step, ref)
    base = config or updated(origin.config(), {"checkpoint.mirror": None, "wandb.name": None, "from_step": None})
    return _going_on(run, origin, step, base, overrides, changes=True)


def _going_on(
    run: RunFolder, origin: RunFolder, step: int, base: Config, overrides: Mapping[str, Any], changes: bool
) -> Start:
    stored, progress, tokenizer = origin.config(), origin.progress(step), origin.tokenizer()
    inherited = {f"model.{name}": getattr(stored.model, name) for name in _TOKEN_IDS}
    bases = read_bases(origin) if stored.adapter.kind != "none" else []
    if tokenizer is None and overrides.get("data.tokenizer") is None:
        raise UserError(f"{origin.path} holds no tokenizer. Name the one that its weights belong to, with --tokenizer.")
    if tokenizer is None and overrides["data.tokenizer"] == "bpe":
        log.warning(
            "The weights of %s mean nothing with a new tokenizer, so training all but starts again.", origin.path
        )
    if stored.init_from:  # it is spent, but what it settled stays settled
        base = dataclasses.replace(base, model=stored.model)
        context = min(model.max_position_embeddings for model in (stored.model, *(one.config for one in bases)))
        seq_len = min(base.data.seq_len, context - stored.adapter.prompt_length)
        inherited |= {"data.tokenizer": stored.data.tokenizer, "data.seq_len": seq_len}
    spent = {"name": stored.name, "init_from": stored.init_from, "from_scratch": stored.from_scratch}
    wanted = applied(base, inherited | dict(overrides) | spent, counted=stored)
    wanted.check()
    branch = origin != run
    review(origin.path, stored, wanted, progress, tokenizer, allow_changes=changes, branch=branch)
    pins = unpinned(origin.pins(), progress.stage + (not branch)) if not progress.untouched else {}
    return Start(wanted, run, origin, progress, tuple(bases), tokenizer, pins)
