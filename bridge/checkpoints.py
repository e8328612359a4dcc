"""Reads PyTorch checkpoints: a bare state_dict, a dict that contains one, or a Lightning checkpoint.

The weights must be float32, float16 or bfloat16. They may be stored under `model_state_dict`, `state_dict`, `model` or
a similar entry. The key prefixes `model.`, `module.` and `_orig_mod.` are ignored, and so is one attribute of any name
that wraps the whole model.

The architecture comes from the following sources, and an earlier one wins:

1. `--set`.
2. The tensors' shapes, and any stored RoPE tables.
3. A config inside the file.
4. A `config.json` or `config.yaml` beside the file.

Several families have Llama's keys, so a config that transformers wrote decides the family. Without one, Mistral and
SmolLM3 need `--set model_type=...`. A setting that changes the logits is never guessed. If no file states the number of
heads, `rope_theta` or `rms_norm_eps`, an error asks for them.

A pickled SentencePiece processor in the checkpoint, or a tokenizer beside the file, becomes the model's tokenizer.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bridge.architecture import infer_config
from bridge.errors import BridgeError, list_briefly, report_malformed
from bridge.families.table import Config
from bridge.files.pickles import StandIn, fields_of, scalar, walk
from bridge.files.safetensors_files import FLOAT_DTYPES, NOT_WEIGHTS, list_shards, read_safetensors
from bridge.files.torch_files import read_torch
from bridge.optimizers import AdamW, Group, adamw_from_torch, is_muon
from bridge.schedulers import Schedule, schedule_from_scheduler, schedule_from_trainer
from bridge.tensors import Tensors, is_rope_table, tensors_from_hf

ENTRY_NAMES = {
    "model": ("model_state_dict", "state_dict", "model", "model_state", "module", "net", "weights"),
    "optimizer": ("optimizer_state_dict", "optimizer_states", "optimizer", "optimizer_state", "optim", "opt"),
    "scheduler": ("scheduler_state_dict", "lr_schedulers", "scheduler", "lr_scheduler", "scheduler_state"),
}
"""The names under which a checkpoint may hold each of its parts, in order of preference. Exports use the first."""
_COUNTER_NAMES = ("step", "global_step", "iter_num", "iteration", "epoch")
_CLIP_NORM_NAMES = ("clip_grad", "gradient_clip_val", "max_grad_norm", "grad_clip", "gradient_clip")
_MAX_JSON_VALUES = 10_000
_MAX_JSON_DEPTH = 8


@dataclass(frozen=True)
class Layout:
    """The structure of an imported file, kept so that an export can have the same structure.

    Run folders store it as JSON under these field names, except for the arrays in `buffers`.
    """

    keys: list[str]
    """The keys of the state_dict, in their order."""
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    """The RoPE tables of the state_dict, which jaxlm does not use."""
    places: dict[str, str] = field(default_factory=dict)
    """The name of the entry that held each part, such as {"model": "state_dict"}. Empty for a bare state_dict.

    The parts are `model`, `optimizer` and `scheduler`, plus `muon` and `muon_scheduler` if those had their own entries.
    """
    lightning: str | None = None
    """Lightning's version, if Lightning wrote the file."""
    counters: dict[str, int] = field(default_factory=dict)
    """Entries such as `step` and `epoch`."""
    groups: list[Group] = field(default_factory=list)
    """The parameter groups of the optimizers."""
    scheduler: dict[str, Any] | None = None
    """The state_dict of AdamW's scheduler."""
    updates: int = 0
    """The number of optimizer updates at the time of `counters` and `scheduler`."""
    muon_first: bool = False
    """Whether Muon came before AdamW in a list of both."""
    lacks_schedule: bool = False
    """Whether the file had a scheduler whose future learning rates could not be worked out."""

    def keys_alone(self) -> "Layout":
        """Returns the layout without any training state, for a run that takes only the file's weights."""
        places = {part: name for part, name in self.places.items() if part == "model"}
        return Layout(self.keys, self.buffers, places, self.lightning)


@dataclass(frozen=True)
class Checkpoint:
    """The content of a PyTorch checkpoint, in jaxlm's terms."""

    config: dict[str, Any]
    weights: Tensors
    """The weights, under jaxlm's names."""
    layout: Layout
    tokenizer: dict[str, bytes]
    """The files of a tokenizer inside the checkpoint, by file name."""
    clip_norm: float | None
    """The threshold for gradient clipping, if a stored config states it."""
    _state_dict: Tensors
    _optimizers: list[Any]
    _trainer_schedule: Schedule | None = None

    def adamw(self) -> tuple[AdamW, Layout] | None:
        """Returns the optimizer's state, and the layout with its parameter groups added.

        Returns None if there is no optimizer state, and raises if there is one that jaxlm cannot continue.
        """
        muons = [optimizer for optimizer in self._optimizers if is_muon(optimizer)]
        others = [optimizer for optimizer in self._optimizers if not is_muon(optimizer)]
        if len(others) > 1 or len(muons) > len(others):
            raise BridgeError(
                f"The file has {len(self._optimizers)} optimizer(s), of which {len(muons)} are Muon. "
                "jaxlm can continue one AdamW, alone or together with one Muon."
            )
        with report_malformed("optimizer"):
            if not others or not others[0]["state"]:
                return None
            adamw, groups = adamw_from_torch(others[0], self._state_dict, self.config, muons[0] if muons else None)
        return adamw, dataclasses.replace(self.layout, groups=groups, updates=adamw.updates)

    def schedule(self, adamw: AdamW) -> Schedule | None:
        """Returns the learning-rate schedule that `adamw` follows, or None if the checkpoint does not describe it."""
        return schedule_from_scheduler(self.layout.scheduler, adamw.extras) or self._trainer_schedule


def read_checkpoint(path: str | Path, neighbour: object = None, **given: object) -> Checkpoint:
    """Reads a PyTorch, Lightning or safetensors file.

    `neighbour` is the content of a config file beside it, and `given` are config fields that override all others.
    """
    path = Path(path)
    content = dict(read_safetensors(path)) if path.suffix == ".safetensors" else read_torch(path)
    return checkpoint_from(content, neighbour, **given)


def checkpoint_from(content: object, neighbour: object = None, **given: object) -> Checkpoint:
    """Works like `read_checkpoint`, but takes a file's content, with NumPy arrays in place of its tensors."""
    is_plain_object = isinstance(content, StandIn) and not content.items  # such as a pickled nn.Module
    entries = {} if is_plain_object else fields_of(content)
    places = _find_places(entries)
    if "model" in places:
        state_dict = _checked_state_dict(entries[places["model"]])
        rest = {name: value for name, value in entries.items() if name not in places.values()}
    elif _is_state_dict(entries):
        state_dict = _checked_state_dict(entries)
        rest = {}
    else:
        held = list_briefly(map(str, entries)) if entries else f"a {_type_name(content)}"
        raise BridgeError(f"No state_dict was found. The file holds {held}. Save model.state_dict() instead.")
    with report_malformed("config"):
        config = infer_config(state_dict, rest, neighbour, given)

    parts = {part: _as_list(entries[name]) for part, name in places.items()}
    optimizers = parts.get("optimizer", []) + parts.get("muon", [])
    version = rest.get("pytorch-lightning_version")
    counters = {name: scalar(rest.get(name)) for name in _COUNTER_NAMES}
    layout = Layout(
        keys=list(state_dict),
        buffers={key: array for key, array in state_dict.items() if is_rope_table(key)},
        places=places,
        lightning=version if isinstance(version, str) else None,
        counters={name: count for name, count in counters.items() if isinstance(count, int)},
        scheduler=_to_json(_find_adamw_scheduler(parts.get("scheduler", []), optimizers)),
        muon_first=is_muon(_first(optimizers)),
    )
    return Checkpoint(
        config=config,
        weights=tensors_from_hf(state_dict, config),
        layout=layout,
        tokenizer=_find_tokenizer(rest),
        clip_norm=_find_clip_norm([rest, neighbour]),
        _state_dict=state_dict,
        _optimizers=optimizers,
    )


def read_weights(folder: Path) -> Tensors:
    """Reads the weights of a Hugging Face folder: safetensors or else `pytorch_model.bin`, whole or in shards."""
    if any(folder.glob("model*.safetensors*")) or not any(folder.glob("pytorch_model*.bin*")):
        return read_safetensors(folder)
    tensors: dict[str, np.ndarray] = {}
    for file in list_shards(folder, "pytorch_model.bin"):
        try:
            tensors |= _checked_state_dict(read_torch(file))
        except BridgeError as error:
            raise BridgeError(f"{file}: {error}") from error
    return tensors


def list_optimizer_files(folder: Path) -> list[Path]:
    """Lists the optimizer state that the Trainer, accelerate, FSDP or DeepSpeed has saved in a model's folder."""
    return [*folder.glob("optimizer*"), *folder.glob("global_step*")]


def read_trainer_checkpoint(
    folder: Path, state_dict: Tensors, hf_config: Config, trainer_state: Mapping[str, Any], given: Config
) -> Checkpoint:
    """Reads the optimizer and the scheduler that transformers' Trainer or accelerate has saved beside a model.

    The caller has already read the model's `state_dict`, config.json and trainer_state.json.
    """
    files = {}
    for name in ("optimizer.bin", "scheduler.bin", "optimizer.pt", "scheduler.pt"):
        if (folder / name).is_file():
            files[Path(name).stem] = folder / name
    unreadable = [file.name for file in list_optimizer_files(folder) if file != files.get("optimizer")]
    if unreadable:
        raise BridgeError(f"The folder has optimizer state that cannot be read: {list_briefly(unreadable)}.")

    content = {ENTRY_NAMES[part][0]: read_torch(file) for part, file in files.items()}
    content["model_state_dict"] = dict(state_dict)
    content["config"] = hf_config
    if (folder / "training_args.bin").is_file():
        content["args"] = read_torch(folder / "training_args.bin")
    schedule = schedule_from_trainer(content.get("args"), trainer_state)
    return dataclasses.replace(checkpoint_from(content, **given), _trainer_schedule=schedule)


def _checked_state_dict(content: object) -> dict[str, np.ndarray]:
    tensors = {key: value for key, value in fields_of(content).items() if not str(key).endswith(NOT_WEIGHTS)}
    for key, value in tensors.items():
        if not isinstance(key, str) or not isinstance(value, np.ndarray) or value.dtype.name not in FLOAT_DTYPES:
            raise BridgeError(
                f"{key!s:.100} is of type {_type_name(value)}. Weights must be float32, bfloat16 or float16 tensors."
            )
    return tensors


def _type_name(value: object) -> str:
    if isinstance(value, np.ndarray):
        return value.dtype.name
    if isinstance(value, StandIn):
        return value.name
    return type(value).__name__


def _find_places(entries: Mapping[Any, Any]) -> dict[str, str]:
    """Finds the entry that holds each part of a checkpoint, for `Layout.places`."""
    places = {}
    for part, names in ENTRY_NAMES.items():
        is_part = _is_state_dict if part == "model" else _is_optimizer_or_scheduler
        found = [name for name in names if is_part(entries.get(name))]
        if found:
            places[part] = found[0]
    return places | _find_places_with_muon(entries)


def _find_places_with_muon(entries: Mapping[Any, Any]) -> dict[str, str]:
    """Finds optimizers and schedulers by their content if one is Muon, as two optimizers have no customary names."""
    names = [name for name, value in entries.items() if isinstance(name, str) and _is_optimizer_or_scheduler(value)]
    with_muon = [name for name in names if any(map(is_muon, _as_list(entries[name])))]
    if not with_muon:
        return {}
    schedulers = [name for name in names if "param_groups" not in fields_of(_first(entries[name]))]
    other_optimizers = [name for name in names if name != with_muon[0] and name not in schedulers]
    if other_optimizers:
        places = {"optimizer": other_optimizers[0], "muon": with_muon[0]}
    else:
        places = {"optimizer": with_muon[0]}  # one list holds both
    adamw = _find_adamw(_as_list(entries[places["optimizer"]]))
    schedulers.sort(key=lambda name: not _is_scheduler_of(entries[name], adamw))  # AdamW's comes first
    places.update(zip(("scheduler", "muon_scheduler"), schedulers, strict=False))
    return places


def _is_state_dict(value: object) -> bool:
    entries = value.items if isinstance(value, StandIn) else fields_of(value)
    return any(isinstance(entry, np.ndarray) and "." in str(key) for key, entry in entries.items())


def _is_optimizer_or_scheduler(value: object) -> bool:
    fields = fields_of(_first(value))
    return any(key in fields for key in ("param_groups", "last_epoch", "_last_lr"))


def _find_adamw(optimizers: list[Any]) -> object:
    return next((optimizer for optimizer in optimizers if not is_muon(optimizer)), None)


def _find_adamw_scheduler(schedulers: list[Any], optimizers: list[Any]) -> object:
    """Returns the scheduler that drives AdamW, or the first if none clearly does."""
    adamw = _find_adamw(optimizers)
    for scheduler in schedulers:
        if _is_scheduler_of(scheduler, adamw):
            return scheduler
    return _first(schedulers)


def _is_scheduler_of(scheduler: object, optimizer: object) -> bool:
    """Returns whether the scheduler's last learning rates are the optimizer's current ones."""
    last_rates = [scalar(rate) for rate in _as_list(fields_of(scheduler).get("_last_lr"))]
    groups = _as_list(fields_of(optimizer).get("param_groups"))
    return last_rates == [scalar(fields_of(group).get("lr")) for group in groups]


def _as_list(value: object) -> list[Any]:
    """Wraps a single optimizer or scheduler in a list. Lightning already keeps them in lists."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _first(value: object) -> Any:
    return next(iter(_as_list(value)), None)


def _to_json(root: object) -> Any:
    """Returns as much of a value as JSON can hold. Size and depth are limited, because it may contain itself."""
    count = 0

    def convert(value: object, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > _MAX_JSON_VALUES or depth > _MAX_JSON_DEPTH:
            return None
        if isinstance(value, dict):
            kept = [key for key in value if isinstance(key, str) and not isinstance(value[key], StandIn)]
            return {key: convert(value[key], depth + 1) for key in kept}
        if isinstance(value, list | tuple):
            return [convert(inner, depth + 1) for inner in value]
        return value if isinstance(value, str) else scalar(value)

    return convert(root, depth=0)


def _find_tokenizer(entries: Mapping[object, object]) -> dict[str, bytes]:
    files = fields_of(entries.get("tokenizer"))
    if "tokenizer_config.json" in files:  # checkpoint_to_torch stores a tokenizer as its files
        return {name: content for name, content in files.items() if isinstance(content, bytes) and _is_file_name(name)}
    for _, node in walk(entries):
        if isinstance(node, StandIn) and node.name.endswith(".SentencePieceProcessor"):
            model = fields_of(node).get("model_proto", node.state)
            if isinstance(model, bytes) and model:
                return {"tokenizer.model": model}
    return {}


def _is_file_name(name: object) -> bool:
    """Returns whether `name` is a plain file name, which cannot lead out of the folder that it is written to."""
    return isinstance(name, str) and name == Path(name).name and name != ".."


def _find_clip_norm(root: object) -> float | None:
    for _, node in walk(root):
        fields = fields_of(node)
        for name in _CLIP_NORM_NAMES:
            value = scalar(fields.get(name))
            if isinstance(value, int | float):
                return value
    return None
