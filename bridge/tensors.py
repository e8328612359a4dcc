"""Tensors between Hugging Face's keys and jaxlm's names. Every one is accounted for."""

import functools
import logging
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

    table = list(entries(family_of(config), config))
    expected = {_bare(key): key for entry in table for key in entry.keys}
    _require_same([expected[name] for name in expected.keys() - keys], [keys[name] for name in keys.keys() - expected])

    def load(entry: Entry) -> np.ndarray:
        return _shaped(tensors, keys[_bare(entry.keys[0])], entry.shape)

    return LazyTensors({entry.name: functools.partial(load, entry) for entry in table})


def tensors_to_hf(tensors: Tensors, config: Config) -> LazyTensors:
    table = list(entries(family_of(config), config))
    names = {entry.name for entry in table}
    _require_same(names - tensors.keys(), tensors.keys() - names)
    return LazyTensors({entry.keys[0]: functools.partial(_shaped, tensors, entry.name, entry.shape) for entry in table})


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
