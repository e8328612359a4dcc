"""Tensors between Hugging Face's keys and jaxlm's names. Every one is accounted for."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from bridge.configs import family_of
from bridge.errors import BridgeError
from bridge.table import Config, Entry, entries

log = logging.getLogger(__name__)

Tensors = Mapping[str, np.ndarray]

_WRAPPERS = ("model", "module", "_orig_mod")


class LazyTensors(Tensors):
    """Tensors that are read or computed when asked for, and not kept."""

    def __init__(self, loaders: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._loaders = loaders

    def __getitem__(self, key: str) -> np.ndarray:
        return self._loaders[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


def tensors_from_hf(tensors: Tensors, config: Config) -> LazyTensors:
    """Checks the keys now, and each shape as its tensor is read."""
    keys = {_bare(key): key for key in tensors}
    if len(keys) < len(tensors):
        raise BridgeError(f"Tensors appear twice, under different prefixes: {_some(set(tensors) - {*keys.values()})}.")
    if tables := [keys.pop(name) for name in list(keys) if name.endswith("rotary_emb.inv_freq")]:
        log.info("Skipping %d stored table(s) of RoPE frequencies, which follow from the config.", len(tables))
    if config["tie_word_embeddings"] and (head := keys.pop("lm_head.weight", None)):
        embedding = keys.setdefault("embed_tokens.weight", head)
        if not np.array_equal(tensors[head], tensors[embedding]):
            raise BridgeError(f"The config ties {head} to {embedding}, but they differ. Set tie_word_embeddings=false.")

    for index in _prediction_layers(keys, config):
        skipped = [keys.pop(name) for name in list(keys) if name.startswith(f"layers.{index}.")]
        log.warning("Skipping layer %d (%d tensors), which serves multi-token prediction only.", index, len(skipped))

    def stored_as(entry: Entry) -> tuple[str, ...]:
        return (entry.fused.key,) if entry.fused and _bare(entry.fused.key) in keys else entry.keys

    def load(entry: Entry) -> np.ndarray:
        found = [keys[_bare(key)] for key in stored_as(entry)]
        if entry.fused is None:
            return _shaped(tensors, found[0], entry.shape)
        if stored_as(entry) == entry.keys:
            return np.stack([_shaped(tensors, key, entry.shape[1:]) for key in found])
        (experts, rows, columns), (_, part, parts) = entry.shape, entry.fused
        return _shaped(tensors, found[0], (experts, parts * rows, columns))[:, part * rows : (part + 1) * rows]

    table = list(entries(family_of(config), config))
    expected = {_bare(key): key for entry in table for key in stored_as(entry)}
    empty = {entry.name for entry in table if 0 in entry.shape}  # transformers keeps shared experts of width 0
    missing = [expected[name] for name in expected.keys() - keys - empty]
    _require_same(missing, [keys[name] for name in keys.keys() - expected])
    for entry in table:
        if entry.name in empty & keys.keys():
            load(entry)  # for the check of its shape
    return LazyTensors({entry.name: functools.partial(load, entry) for entry in table if entry.name not in empty})


def tensors_to_hf(tensors: Tensors, config: Config) -> LazyTensors:
    """Experts are written one by one, which every version of transformers and vLLM reads."""
    table = list(entries(family_of(config), config))
    names = {entry.name for entry in table if 0 not in entry.shape}
    _require_same(names - tensors.keys(), tensors.keys() - names)

    @functools.lru_cache(maxsize=1)  # the experts of one stack follow each other
    def whole(entry: Entry) -> np.ndarray:
        if entry.name in names:
            return _shaped(tensors, entry.name, entry.shape)
        return np.zeros(entry.shape, tensors["norm.weight"].dtype)

    def load(entry: Entry, index: int) -> np.ndarray:
        return whole(entry)[index] if entry.fused else whole(entry)

    return LazyTensors({key: functools.partial(load, entry, n) for entry in table for n, key in enumerate(entry.keys)})


def _prediction_layers(names: Iterable[str], config: Config) -> list[int]:
    """DeepSeek stores its multi-token-prediction modules as further layers, each with an `eh_proj`."""
    found = (re.fullmatch(r"layers\.(\d+)\.eh_proj\.weight", name) for name in names)
    return sorted(int(match[1]) for match in found if match and int(match[1]) >= config["num_hidden_layers"])


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _shaped(tensors: Tensors, key: str, shape: tuple[int, ...]) -> np.ndarray:
    array = tensors[key]
    if array.shape != shape:
        raise BridgeError(
            f"{key} has shape {array.shape}, but the config calls for {shape}. Correct the config's sizes."
        )
    return array


def _require_same(missing: Iterable[str], unexpected: Iterable[str]) -> None:
    faults = [f"{label}: {_some(keys)}" for label, keys in (("Missing", missing), ("Unexpected", unexpected)) if keys]
    if faults:
        remedy = "set tie_word_embeddings=true" if list(missing) == ["lm_head.weight"] else "check the config"
        raise BridgeError(f"The tensors don't match the config; {remedy}. {'. '.join(faults)}.")


def _some(keys: Iterable[str]) -> str:
    ordered = sorted(keys)
    return ", ".join(ordered[:6]) + (f" and {len(ordered) - 6} more" if len(ordered) > 6 else "")
