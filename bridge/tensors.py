"""Tensors between PyTorch's keys and jaxlm's names. Every one is accounted for."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from bridge.configs import family_of
from bridge.errors import BridgeError, some
from bridge.families.table import Config, Entry

log = logging.getLogger(__name__)

Tensors = Mapping[str, np.ndarray]

HEAD = "lm_head.weight"
_WRAPPERS = ("model", "module", "_orig_mod", "_forward_module", "transformer")
_ROPE_TABLES = (".inv_freq", ".cos_cached", ".sin_cached")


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
    """From a state_dict's keys to jaxlm's names. Checks the keys now, and each shape as its tensor is read."""
    keys = by_bare_key(tensors)
    if tables := [keys.pop(name) for name in list(keys) if is_rope_table(name)]:
        log.info("Skipping %d stored RoPE table(s), which follow from the config.", len(tables))
    if unused := [keys.pop(name) for name in list(keys) if name.startswith(family_of(config).unused)]:
        log.info("Skipping what plays no part in the logits: %s.", some(unused))
    head = keys.pop(HEAD, None) if config["tie_word_embeddings"] else None
    if head:
        embedding = keys.setdefault("embed_tokens.weight", head)
        if not np.array_equal(tensors[head], tensors[embedding]):
            raise BridgeError(f"The config ties {head} to {embedding}, but they differ. Set tie_word_embeddings=false.")

    for index in _prediction_layers(keys, config):
        skipped = [keys.pop(name) for name in list(keys) if name.startswith(f"layers.{index}.")]
        log.info("Skipping layer %d (%d tensors), which serves multi-token prediction only.", index, len(skipped))

    table = list(family_of(config).table(config))
    expected = {bare(key): key for entry in table for key in stored_as(entry, keys)}
    empty = {entry.name for entry in table if 0 in entry.shape}  # transformers keeps shared experts of width 0
    missing = [expected[name] for name in expected.keys() - keys - empty]
    _require_same(missing, [keys[name] for name in keys.keys() - expected])
    for entry in table:
        if entry.name in empty & keys.keys():
            _joined(entry, tensors, keys)  # for the check of its shape
    return named([entry for entry in table if entry.name not in empty], tensors, keys)


def tensors_to_hf(tensors: Mapping[str, Any], config: Config) -> LazyTensors:
    """From jaxlm's names, dotted or as a nested tree, to a state_dict's keys.

    Experts are written one by one, which every version of transformers and vLLM reads.
    """
    return keyed(list(family_of(config).table(config)), _flat(tensors), ())


def named(table: list[Entry], tensors: Tensors, keys: Mapping[str, str]) -> LazyTensors:
    return LazyTensors({entry.name: functools.partial(_joined, entry, tensors, keys) for entry in table})


def keyed(table: list[Entry], tensors: Tensors, bare_keys: Collection[str]) -> LazyTensors:
    """Fuses what `bare_keys` has fused."""
    names = {entry.name for entry in table if 0 not in entry.shape}
    _require_same(names - tensors.keys(), tensors.keys() - names)

    @functools.lru_cache(maxsize=3)  # the three stacks of a layer's experts are taken apart together
    def stack(entry: Entry) -> np.ndarray:
        return _shaped(tensors, entry.name, entry.shape)

    def piece(entry: Entry, index: int) -> np.ndarray:
        if entry.name not in names:
            return np.zeros(entry.shape, tensors["norm.weight"].dtype)
        if len(entry.shape) == 3:
            return stack(entry)[index]
        whole = _shaped(tensors, entry.name, entry.shape)
        whole = np.ascontiguousarray(whole.T) if entry.transposed else whole
        return whole if len(entry.keys) == 1 else np.split(whole, len(entry.keys), entry.axis)[index]

    def fused(key: str) -> np.ndarray:
        parts = [entry for entry in table if entry.fused and entry.fused.key == key]
        whole = np.concatenate([_shaped(tensors, x.name, x.shape) for x in parts], _rows(parts[0]))
        return np.ascontiguousarray(whole.T) if parts[0].transposed else whole

    loaders: dict[str, Callable[[], np.ndarray]] = {}
    for _, run in itertools.groupby(
        table, lambda entry: entry.name.rsplit(".", 2)[0] if len(entry.keys) > 1 else entry
    ):
        pieces = [(n, entry, key) for entry in run for n, key in enumerate(stored_as(entry, bare_keys))]
        for n, entry, key in sorted(pieces, key=lambda piece: piece[0]):  # expert by expert, as in a state_dict
            loaders[key] = functools.partial(piece, entry, n) if key in entry.keys else functools.partial(fused, key)
    return LazyTensors(loaders)


def stored_as(entry: Entry, bare_keys: Collection[str]) -> tuple[str, ...]:
    return (entry.fused.key,) if entry.fused and (bare(entry.fused.key) in bare_keys or not entry.keys) else entry.keys


def bare(key: str) -> str:
    key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")  # early BERTs
    return ".".join("embed_tokens" if part == "wte" else part for part in key.split(".") if part not in _WRAPPERS)


def by_bare_key(keys: Collection[str]) -> dict[str, str]:
    """Also sees through one attribute of any name that holds the whole model, such as `net.`."""
    found = {bare(key): key for key in keys}
    if len(found) < len(keys):
        raise BridgeError(f"Tensors appear twice, under different prefixes: {some(set(keys) - {*found.values()})}.")
    if len({name.partition(".")[0] for name in found}) == 1 and all(name.count(".") > 1 for name in found):
        return {name.partition(".")[2]: key for name, key in found.items()}
    return found


def is_rope_table(key: str) -> bool:
    return key.endswith(_ROPE_TABLES)


def _joined(entry: Entry, tensors: Tensors, keys: Mapping[str, str]) -> np.ndarray:
    found, shape = [keys[bare(key)] for key in stored_as(entry, keys)], list(entry.shape)

    def read(key: str, shape: list[int]) -> np.ndarray:
        return _shaped(tensors, key, (*shape[::-1],)).T if entry.transposed else _shaped(tensors, key, (*shape,))

    if entry.fused and stored_as(entry, keys) != entry.keys:
        shape[_rows(entry)] *= entry.fused.parts
        whole = np.split(read(found[0], shape), entry.fused.parts, _rows(entry))[entry.fused.part]
    elif len(shape) == 3:
        whole = np.stack([read(key, shape[1:]) for key in found])
    else:
        shape[entry.axis] //= len(found)
        pieces = [read(key, shape) for key in found]
        whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, entry.axis)
    return np.ascontiguousarray(whole) if entry.transposed else whole


def _rows(entry: Entry) -> int:
    return int(len(entry.shape) == 3)


def _flat(tree: Mapping[Any, Any]) -> Tensors:
    if not isinstance(tree, dict):
        return tree
    flat: dict[str, np.ndarray] = {}
    for name, value in tree.items():
        flat |= {f"{name}.{key}": x for key, x in _flat(value).items()} if isinstance(value, Mapping) else {name: value}
    return flat


def _prediction_layers(names: Iterable[str], config: Config) -> list[int]:
    """DeepSeek stores its multi-token-prediction modules as further layers, each with an `eh_proj`."""
    found = (re.fullmatch(r"layers\.(\d+)\.eh_proj\.weight", name) for name in names)
    return sorted(int(match[1]) for match in found if match and int(match[1]) >= config["num_hidden_layers"])


def _shaped(tensors: Tensors, key: str, shape: tuple[int, ...]) -> np.ndarray:
    array = tensors[key]
    if array.shape != shape:
        raise BridgeError(
            f"{key} has shape {array.shape}, but the config calls for {shape}. Correct the config's sizes."
        )
    return array


def _require_same(missing: Iterable[str], unexpected: Iterable[str]) -> None:
    faults = [f"{label}: {some(keys)}" for label, keys in (("Missing", missing), ("Unexpected", unexpected)) if keys]
    if faults:
        remedy = "set tie_word_embeddings=true" if list(missing) == [HEAD] else "check the config"
        raise BridgeError(f"The tensors don't match the config; {remedy}. {'. '.join(faults)}.")
