"""Opens anything that holds a model: a run, here or remote, a Hugging Face folder, a Hub id or a PyTorch file."""

import dataclasses
import functools
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bridge
from jaxlm.checkpoints.adapters import PEFT_CONFIG, adapted, read_adapter
from jaxlm.checkpoints.bases import read_bases
from jaxlm.checkpoints.checksums import WEIGHTS, damage
from jaxlm.checkpoints.choosing import Step
from jaxlm.checkpoints.locating import is_remote, locate
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.checkpoints.schedulers import brought_up_to_date, group_extras
from jaxlm.checkpoints.stored import Adapter, StoredModel, Tensors, Training, bridging, guarded
from jaxlm.config import ModelConfig, updated
from jaxlm.config.schedule import schedule_of
from jaxlm.config.settings_files import read_settings
from jaxlm.errors import UserError
from jaxlm.files import read_json
from jaxlm.hub import folder_of
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import HUB_FILES, load_tokenizer, require_fit, tokenizer_in

log = logging.getLogger(__name__)

_WITHOUT_OPTIMIZER = "\nAdd --weights-only to go on without the optimizer's state."


def open_model(
    ref: str | Path,
    step: Step = None,
    tokenizer: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    adapter: str | Path | None = None,
) -> StoredModel:
    overrides = {name.removeprefix("model.").replace("-", "_"): value for name, value in (overrides or {}).items()}
    path = None if is_remote(ref) else folder_of(str(ref), (*HUB_FILES, "generation_config.json", PEFT_CONFIG))
    if path is None or RunFolder(path).is_run():
        model = _open_run(str(path or ref), step, overrides)
    elif step is not None:
        raise UserError(f"--step {step} chooses a checkpoint of a run folder, and {ref} is not one. Leave it out.")
    elif path.is_file():
        model = _open_file(path, overrides, wants_tokenizer=tokenizer is None)
    elif (path / PEFT_CONFIG).is_file() and not (path / "config.json").is_file():
        if not (base := (peft := read_json(path / PEFT_CONFIG)).get("base_model_name_or_path")):
            raise UserError(f"{ref} is an adapter that names no base. Give the base as MODEL, and this as --adapter.")
        base += f"@{peft['revision']}" if peft.get("revision") and not Path(base).exists() else ""
        model = open_model(base, None, str(path) if tokenizer_in(path) else None, overrides, adapter=ref)
    elif (path / "config.json").is_file():
        model = _open_hugging_face(str(ref), path, overrides)
    else:
        raise UserError(f"{ref} has no config.json. Give a run folder, a Hugging Face model, or a PyTorch file itself.")
    if tokenizer is not None:
        model = dataclasses.replace(model, tokenizer=load_tokenizer(tokenizer))
    if model.tokenizer is not None:
        require_fit(model.tokenizer, model.config.vocab_size)
    if adapter is None:
        return model
    if trained := _adapter_run(str(adapter)):  # its data settings say how the adapter is used
        model = dataclasses.replace(model, data=trained.data)
    found = trained.adapter if trained and trained.adapter else open_adapter(str(adapter), model.config)
    return adapted(model, found._replace(base=_for_peft(model, str(ref))), adapter)


def open_adapter(ref: str, config: ModelConfig) -> Adapter:
    """From a run that trained one, a PEFT folder or Hub id, or a soft prompt's file."""
    if (trained := _adapter_run(ref)) is None:
        return read_adapter(folder_of(ref, ("adapter_*", "*soft_prompt.pt")), config)
    if trained.adapter is None:
        raise UserError(f"{ref} trained a whole model, and no adapter. Give it as the MODEL.")
    return trained.adapter


def open_bases(run: RunFolder) -> list[StoredModel]:
    return read_bases(run, lambda pinned, config: open_model(pinned, overrides=dataclasses.asdict(config)).read())


def _for_peft(model: StoredModel, ref: str) -> str | None:
    """The name under which transformers finds this very model, if there is one."""
    folder = Path(ref).expanduser()
    if model.pinned or not (folder / "config.json").is_file() or RunFolder(folder).is_run():
        return model.pinned
    return (
        str(folder.resolve())
        if read_json(folder / "config.json").get("vocab_size") == model.config.vocab_size
        else None
    )


def _adapter_run(ref: str) -> StoredModel | None:
    return _open_run(ref, None, {}) if is_remote(ref) or RunFolder(Path(ref).expanduser()).is_run() else None


def _open_run(ref: str, asked: Step, overrides: Mapping[str, Any]) -> StoredModel:
    from jaxlm.checkpoints import store  # late, as Orbax takes a second to import

    run, step = locate(ref, asked, WEIGHTS)
    settings, progress = run.config(), run.progress(step)
    config = _checked(settings.model, overrides)

    def saved() -> Tensors:
        return bridge.LazyTensors(store.read_lazily(run, step, "params") | store.read_lazily(run, step, "buffers"))

    def read() -> Tensors:
        tensors = saved() if settings.adapter.kind == "none" else open_bases(run)[0].read()
        if config == settings.model:
            return tensors
        with bridging(ref):  # a round trip checks the tensors against the overridden config
            plain = dataclasses.asdict(config)
            return guarded(bridge.tensors_from_hf(bridge.tensors_to_hf(tensors, plain), plain), ref)

    def training() -> Training | None:
        if progress.optimizer == "muon":
            raise UserError(f"{ref} was trained with Muon, and only AdamW's state converts.{_WITHOUT_OPTIMIZER}")
        if progress.optimizer is None:
            return None
        whole = locate(ref, step)[0] if damage(run.checkpoint(step), ["optimizer"]) else run
        adam, schedule = settings.in_stage(progress.stage).optimizer, schedule_of(settings, progress.stage)
        mu, nu = (bridge.LazyTensors(store.read_lazily(whole, step, "optimizer", part)) for part in ("mu", "nu"))
        decayed = frozenset(name for name, array in mu.items() if adam.decays(name, array.ndim))
        numbers = (schedule.next_rate(step), (adam.beta1, adam.beta2), adam.eps, adam.weight_decay)
        adamw = bridge.AdamW(store.read_updates(whole, step), mu, nu, *numbers, decayed, group_extras(schedule))
        if layout := run.layout():
            layout = dataclasses.replace(layout, scheduler=brought_up_to_date(layout.scheduler, schedule))
        return Training(adamw, layout, step - schedule.start)

    trained = f"Trained with jaxlm for {step:,} steps, on {progress.tokens:,} tokens."
    origin = StoredModel.origin if progress.untouched else trained
    data = settings.in_stage(progress.stage).data
    model = StoredModel(config, run.tokenizer(), read, training, run.layout(), run.generation_config(), origin, data)
    if (adapter := settings.adapter).kind == "none":
        return model
    base = _for_peft(open_bases(run)[0], settings.init_from[0])
    return adapted(model, Adapter(dict(saved()), adapter.alpha / adapter.rank, base), ref)


def _open_hugging_face(ref: str, folder: Path, overrides: Mapping[str, Any]) -> StoredModel:
    generation = read_json(file) if (file := folder / "generation_config.json").is_file() else {}
    stored = read_json(folder / "config.json") | {key: overrides[key] for key in ["model_type"] if key in overrides}
    with bridging(ref):
        values = bridge.config_from_hf(stored)
    if generation.get("eos_token_id") is not None:  # these are the ids at which transformers stops
        values["eos_token_id"] = generation["eos_token_id"]
    config = _checked(ModelConfig(), values | dict(overrides))

    pinned = None if Path(ref).expanduser().exists() else f"{ref.partition('@')[0]}@{folder.name}"

    @functools.cache
    def read() -> Tensors:
        found = folder_of(pinned or ref, ("model*.safetensors", "model.safetensors.index.json"))
        found = found if any(found.glob("model*.safetensors")) else folder_of(pinned or ref, ("pytorch_model*.bin*",))
        with bridging(ref):
            return guarded(bridge.tensors_from_hf(bridge.read_weights(found), dataclasses.asdict(config)), ref)

    def training() -> Training | None:
        """transformers' Trainer saves the optimizer and the scheduler beside the model."""
        files = {name: file for name in ("optimizer", "scheduler") if (file := folder / f"{name}.pt").is_file()}
        if "optimizer" not in files:
            return None
        plain = dataclasses.asdict(config)
        with bridging(ref, _WITHOUT_OPTIMIZER):
            content = {f"{name}_state_dict": bridge.read_torch(file) for name, file in files.items()}
            content |= {"model_state_dict": dict(bridge.tensors_to_hf(read(), plain)), "config": stored}
            content |= {"args": bridge.read_torch(file)} if (file := folder / "training_args.bin").is_file() else {}
            return _training(ref, bridge.checkpoint_from(content, **_typed(overrides)))

    return StoredModel(config, tokenizer_in(folder), read, training, generation_config=generation, pinned=pinned)


def _open_file(file: Path, overrides: Mapping[str, Any], wants_tokenizer: bool) -> StoredModel:
    names = ("config.json", "config.yaml", "config.yml")
    neighbours = [_neighbour(beside) for name in names if (beside := file.with_name(name)).is_file()]
    with bridging(file):
        checkpoint = bridge.read_checkpoint(file, neighbours, **_typed(overrides))
    config = _checked(ModelConfig(), checkpoint.config | dict(overrides))
    tokenizer = _tokenizer_of(checkpoint, file, config) if wants_tokenizer else None
    weights = guarded(checkpoint.weights, file)
    return StoredModel(config, tokenizer, lambda: weights, lambda: _training(file, checkpoint), checkpoint.layout)


def _neighbour(file: Path) -> dict[str, Any]:
    try:
        return read_settings(file)
    except UserError as error:  # nobody has named it, and it may belong to something else
        log.warning("%s is not used: %s", file.name, error)
        return {}


def _tokenizer_of(checkpoint: bridge.Checkpoint, file: Path, config: ModelConfig) -> Tokenizer | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in checkpoint.tokenizer.items():
            Path(folder, name).write_bytes(content)
        if held := tokenizer_in(Path(folder)):
            return held
    if (beside := tokenizer_in(file.parent)) is None or beside.vocab_size > config.vocab_size:
        return None
    log.info("Using the tokenizer beside %s. --tokenizer names another.", file)
    return beside


def _training(ref: object, checkpoint: bridge.Checkpoint) -> Training | None:
    with bridging(ref, _WITHOUT_OPTIMIZER):
        if (found := checkpoint.adamw()) is None:
            return None
    adamw = dataclasses.replace(found[0], mu=guarded(found[0].mu, ref), nu=guarded(found[0].nu, ref))
    return Training(adamw, found[1], clip_norm=checkpoint.clip_norm)


def _typed(overrides: Mapping[str, Any]) -> dict[str, Any]:
    config = updated(ModelConfig(), overrides, "model.")
    return {name: getattr(config, name) for name in overrides}


def _checked(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    config = updated(config, changes, "model.")
    config.check()
    return config
