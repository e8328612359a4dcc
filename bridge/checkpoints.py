"""Reads whole PyTorch checkpoints: bare state_dicts, dicts that hold one, and Lightning's.

The weights are float32, float16 or bfloat16, perhaps under `model_state_dict`, `state_dict`, `model` or the like. The
prefixes `model.`, `module.` and `_orig_mod.`, and one attribute of any name around the whole model, are seen through.

The architecture comes from `--set`, then from the tensors' shapes and stored RoPE tables, then from a config in the
file, and then from a `config.json` or `config.yaml` beside it. A config that transformers wrote decides the family,
since several have Llama's keys; without one, Mistral and SmolLM3 need `--set model_type=...`. A pickled SentencePiece
processor, or a tokenizer beside the file, becomes the tokenizer.

A setting that changes the logits is never guessed. If no file states the count of heads, `rope_theta` or
`rms_norm_eps`, the refusal asks for them.

The weights in a Hugging Face folder, in either of its two formats.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bridge.architecture import infer_config, scalar, setting
from bridge.errors import BridgeError, some
from bridge.files.pickles import StandIn, fields_of, walk
from bridge.files.safetensors_files import NOT_WEIGHTS, read_safetensors, shards
from bridge.files.torch_files import read_torch
from bridge.optimizers import AdamW, Group, adamw_from_torch, is_muon
from bridge.tensors import Tensors, is_rope_table, tensors_from_hf

PLACES = {
    "model": ("model_state_dict", "state_dict", "model", "model_state", "module", "net", "weights"),
    "optimizer": ("optimizer_state_dict", "optimizer_states", "optimizer", "optimizer_state", "optim", "opt"),
    "scheduler": ("scheduler_state_dict", "lr_schedulers", "scheduler", "lr_scheduler", "scheduler_state"),
}
_COUNTERS = ("step", "global_step", "iter_num", "iteration")
_CLIPPING = ("clip_grad", "gradient_clip_val", "max_grad_norm", "grad_clip", "gradient_clip")
_FLOATS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Layout:
    """How a file was laid out, so that the model can go back in the same form. But for `buffers`, it is plain JSON."""

    keys: list[str]
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    """RoPE tables, which jaxlm does not use."""
    places: dict[str, str] = field(default_factory=dict)
    """The entries that held the model, the optimizer and the scheduler. Empty for a bare state_dict."""
    lightning: str | None = None
    """Its version, if it wrote the file."""
    counters: dict[str, int] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    scheduler: dict[str, Any] | None = None
    updates: int = 0
    """Where the optimizer stood when the counters and the scheduler were as they are here."""
    muon_first: bool = False
    """In a list of Muon and AdamW. If they were not in one, `places` has the entry of `muon`."""
    lacks_schedule: bool = False
    """Whether the file had a scheduler whose further rates could not be told from it."""

    def keys_alone(self) -> "Layout":
        """For a run that takes the file's weights, and begins anew."""
        places = {role: name for role, name in self.places.items() if role == "model"}
        return Layout(self.keys, self.buffers, places, self.lightning)


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    weights: Tensors
    """By jaxlm's names."""
    layout: Layout
    tokenizer: dict[str, bytes]
    """The files of a tokenizer that the checkpoint holds, by name."""
    clip_norm: float | None
    """If a stored config names one."""
    _tensors: Tensors
    _optimizers: list[Any]

    def adamw(self) -> tuple[AdamW, Layout] | None:
        """The optimizer, and the layout with its groups. Raises if there is one, and it cannot be converted."""
        muons, others = ([x for x in self._optimizers if is_muon(x) == side] for side in (True, False))
        if len(others) > 1 or len(muons) > len(others):
            raise BridgeError(
                f"The file has {len(self._optimizers)} optimizer(s), of which {len(muons)} are Muon. "
                "jaxlm continues one AdamW, alone or beside one Muon."
            )
        with _malformed("optimizer"):
            if not others or not others[0]["state"]:
                return None
            adamw, groups = adamw_from_torch(others[0], self._tensors, self.config, *muons)
        return adamw, dataclasses.replace(self.layout, groups=groups, updates=adamw.updates)


def read_checkpoint(path: str | Path, neighbour: object = None, **given: object) -> Checkpoint:
    """Opens a PyTorch or Lightning file. `neighbour` is a config from beside it, and `given` are config fields."""
    content = dict(read_safetensors(Path(path))) if Path(path).suffix == ".safetensors" else read_torch(path)
    return checkpoint_from(content, neighbour, **given)


def checkpoint_from(content: object, neighbour: object = None, **given: object) -> Checkpoint:
    """The same, from what such a file holds, with NumPy arrays for its tensors."""
    entries = {} if isinstance(content, StandIn) and not content.items else fields_of(content)
    places = {role: name for role, names in PLACES.items() for name in names[::-1] if _is(role, entries.get(name))}
    places |= _place_muon(entries)
    if "model" not in places and not _is("model", entries):
        held = some(map(str, entries)) if entries else f"a {getattr(content, 'name', type(content).__name__)}"
        raise BridgeError(f"No state_dict was found. The file holds {held}. Save model.state_dict().")
    tensors = state_dict(entries[places["model"]] if "model" in places else entries)
    rest = {name: value for name, value in entries.items() if name not in places.values()} if "model" in places else {}
    with _malformed("config"):
        config = infer_config(tensors, rest, neighbour, given)
    version = rest.get("pytorch-lightning_version")
    counters = {name: scalar(rest.get(name)) for name in (*_COUNTERS, "epoch")}
    optimizers = [x for role in ("optimizer", "muon") for x in _as_list(entries.get(places.get(role)))]
    layout = Layout(
        keys=list(tensors),
        buffers={key: array for key, array in tensors.items() if is_rope_table(key)},
        places=places,
        lightning=version if isinstance(version, str) else None,
        counters={name: count for name, count in counters.items() if isinstance(count, int)},
        scheduler=_plain(_choose_scheduler(entries.get(places.get("scheduler")), optimizers), [10_000]),
        muon_first=is_muon(_only(optimizers)),
    )
    weights, clip_norm = tensors_from_hf(tensors, config), setting([rest, neighbour], _CLIPPING)
    return Checkpoint(config, weights, layout, _tokenizer(rest), clip_norm, tensors, optimizers)


def state_dict(content: object) -> dict[str, np.ndarray]:
    tensors = {key: x for key, x in fields_of(content).items() if not str(key).endswith(NOT_WEIGHTS)}
    for key, value in tensors.items():
        if not isinstance(key, str) or not isinstance(value, np.ndarray) or value.dtype.name not in _FLOATS:
            kind = getattr(value, "dtype", None) or getattr(value, "name", type(value).__name__)
            raise BridgeError(f"{key!s:.100} is of type {kind}. Weights must be float32, bfloat16 or float16 tensors.")
    return tensors


def _is(role: str, value: object) -> bool:
    if role != "model":
        return any(key in fields_of(_only(value)) for key in ("param_groups", "last_epoch", "_last_lr"))
    entries = value.items if isinstance(value, StandIn) else fields_of(value)
    return any(isinstance(x, np.ndarray) and "." in str(key) for key, x in entries.items())


def _place_muon(entries: Mapping[Any, Any]) -> dict[str, str]:
    """There are no usual names for the entries of two optimizers, so with Muon they are known by what they hold."""
    found = {name: value for name, value in entries.items() if isinstance(name, str) and _is("optimizer", value)}
    with_muon = next((name for name, value in found.items() if any(map(is_muon, _as_list(value)))), None)
    if with_muon is None:
        return {}
    places = {"optimizer": with_muon}
    schedulers = [name for name, value in found.items() if "param_groups" not in fields_of(_only(value))]
    if others := [name for name in found if name not in (with_muon, *schedulers)]:
        places = {"optimizer": others[0], "muon": with_muon}
    adamw = [x for x in _as_list(entries[places["optimizer"]]) if not is_muon(x)]
    schedulers.sort(key=lambda name: not _drives(entries[name], adamw))
    return places | dict(zip(("scheduler", "muon_scheduler"), schedulers, strict=False))


def _choose_scheduler(stored: object, optimizers: list[Any]) -> object:
    """AdamW's, if there are several."""
    adamw = [x for x in optimizers if not is_muon(x)]
    return next((x for x in _as_list(stored) if _drives(x, adamw)), _only(stored))


def _drives(scheduler: object, optimizers: list[Any]) -> bool:
    groups = _as_list(fields_of(_only(optimizers)).get("param_groups"))
    rates = _as_list(fields_of(scheduler).get("_last_lr"))
    return [*map(scalar, rates)] == [scalar(fields_of(group).get("lr")) for group in groups]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _only(value: object) -> Any:
    """Lightning keeps optimizers and schedulers in lists."""
    return next(iter(value), None) if isinstance(value, list) else value


def _plain(value: object, budget: list[int], depth: int = 0) -> Any:
    """As much of a value as JSON can hold. It may refer to itself, so the walk has a budget."""
    budget[0] -= 1
    if budget[0] < 0 or depth > 8:
        return None
    if isinstance(value, dict):
        kept = ((key, x) for key, x in value.items() if isinstance(key, str) and not isinstance(x, StandIn))
        return {key: _plain(x, budget, depth + 1) for key, x in kept}
    if isinstance(value, list | tuple):
        return [_plain(x, budget, depth + 1) for x in value]
    return value if isinstance(value, str) else scalar(value)


def _tokenizer(entries: Mapping[object, object]) -> dict[str, bytes]:
    files = fields_of(entries.get("tokenizer"))
    if "tokenizer_config.json" in files:  # as checkpoint_to_torch writes it
        return {name: x for name, x in files.items() if isinstance(x, bytes) and name == Path(str(name)).name != ".."}
    for _, node in walk(entries):
        if isinstance(node, StandIn) and node.name.endswith(".SentencePieceProcessor"):
            model = fields_of(node).get("model_proto", node.state)
            if isinstance(model, bytes) and model:
                return {"tokenizer.model": model}
    return {}


@contextlib.contextmanager
def _malformed(part: str) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise BridgeError(
            f"The file's {part} is not of the usual form ({type(error).__name__}: {error!s:.200})."
        ) from error


def read_weights(folder: Path) -> Tensors:
    """From safetensors or else `pytorch_model.bin`, whole or in shards."""
    if any(folder.glob("model*.safetensors*")) or not any(folder.glob("pytorch_model*.bin*")):
        return read_safetensors(folder)
    tensors: dict[str, np.ndarray] = {}
    for file in shards(folder, "pytorch_model.bin"):
        try:
            tensors |= state_dict(read_torch(file))
        except BridgeError as error:
            raise BridgeError(f"{file}: {error}") from error
    return tensors
