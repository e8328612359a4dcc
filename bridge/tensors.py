"""Converts tensors between the keys of a PyTorch state_dict and jaxlm's names.

A missing or unexpected tensor is an error. Files put different prefixes on the same key, such as DDP's `module.`, so
keys are compared in a canonical form without those prefixes.
"""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from bridge.configs import family_of
from bridge.errors import BridgeError, list_briefly
from bridge.families.table import Config, Fused, TensorSpec

log = logging.getLogger(__name__)

Tensors = Mapping[str, np.ndarray]

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
_WRAPPERS = ("model", "module", "_orig_mod", "_forward_module", "transformer", "gpt_neox", "language_model")
_SYNONYMS = {"wte": "embed_tokens", "embed_in": "embed_tokens", "embed_out": "lm_head"}
_ROPE_TABLES = (".inv_freq", ".cos_cached", ".sin_cached")


class LazyTensors(Tensors):
    """A mapping that reads or computes a tensor each time it is accessed, and keeps none in memory."""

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
    """Converts a state_dict to jaxlm's names. The keys are checked now, and each shape when its tensor is read."""
    keys = by_canonical_key(tensors)
    _drop_unused_keys(keys, config)
    if config["tie_word_embeddings"] and HEAD in keys:
        head = keys.pop(HEAD)
        embedding = keys.setdefault(EMBEDDING, head)  # a tied model may store only its head
        if not np.array_equal(tensors[head], tensors[embedding]):
            raise BridgeError(f"The config ties {head} to {embedding}, but they differ. Set tie_word_embeddings=false.")

    table = list(family_of(config).table(config))
    expected: dict[str, str] = {}
    for spec in table:
        expected |= {canonical_key(key): key for key in torch_keys(spec, keys)}
    optional = {spec.name for spec in table if is_empty(spec)}
    _require_complete(
        missing=[expected[key] for key in expected.keys() - keys.keys() - optional],
        unexpected=[keys[key] for key in keys.keys() - expected.keys()],
    )
    for spec in table:
        if is_empty(spec) and spec.name in keys:
            _assemble(spec, tensors, keys)  # raises if the stored tensor is not empty too
    return to_names([spec for spec in table if not is_empty(spec)], tensors, keys)


def tensors_to_hf(tensors: Mapping[str, Any], config: Config) -> LazyTensors:
    """Converts tensors under jaxlm's names, which may be dotted or a nested dict, to those of a Hugging Face file.

    Experts are written one by one, because every version of transformers and vLLM reads that form.
    """
    family = family_of(config)
    state_dict = to_keys(list(family.table(config)), _flatten(tensors), stored_keys=())
    loaders = {family.keys_in_files.get(key, key): functools.partial(state_dict.__getitem__, key) for key in state_dict}
    return LazyTensors(loaders)


def canonical_key(key: str) -> str:
    """Removes wrappers' prefixes and old spellings from a key. `module.model.norm.weight` becomes `norm.weight`."""
    key = key.replace("LayerNorm.gamma", "LayerNorm.weight")  # as in early BERT checkpoints
    key = key.replace("LayerNorm.beta", "LayerNorm.bias")
    parts = [part for part in key.split(".") if part not in _WRAPPERS]
    return ".".join(_SYNONYMS.get(part, part) for part in parts)


def by_canonical_key(keys: Collection[str]) -> dict[str, str]:
    """Maps the canonical form of each key to the key itself. A prefix that all keys share, like `net.`, is removed."""
    found = {canonical_key(key): key for key in keys}
    if len(found) < len(keys):
        duplicates = set(keys) - set(found.values())
        raise BridgeError(f"These tensors appear twice, under different prefixes: {list_briefly(duplicates)}.")
    first_parts = {canonical.partition(".")[0] for canonical in found}
    if len(first_parts) == 1 and all(canonical.count(".") > 1 for canonical in found):
        return {canonical.partition(".")[2]: key for canonical, key in found.items()}
    return found


def torch_keys(spec: TensorSpec, stored_keys: Collection[str]) -> tuple[str, ...]:
    """Returns the keys that hold a tensor. It is fused if it always is, or if the canonical `stored_keys` say so."""
    if spec.fused and (not spec.keys or canonical_key(spec.fused.key) in stored_keys):
        return (spec.fused.key,)
    return spec.keys


def is_rope_table(key: str) -> bool:
    return key.endswith(_ROPE_TABLES)


def is_empty(spec: TensorSpec) -> bool:
    """Returns whether a tensor has no elements. transformers keeps shared experts of width 0, but jaxlm does not."""
    return 0 in spec.shape


def to_names(table: list[TensorSpec], tensors: Tensors, keys: Mapping[str, str]) -> LazyTensors:
    """Assembles the tensors of `table` from PyTorch's. `keys` maps canonical keys to the keys of `tensors`."""
    return LazyTensors({spec.name: functools.partial(_assemble, spec, tensors, keys) for spec in table})


def to_keys(table: list[TensorSpec], tensors: Tensors, stored_keys: Collection[str]) -> LazyTensors:
    """Splits or fuses the tensors of `table` into PyTorch's. What is fused in the canonical `stored_keys` stays so."""
    names = {spec.name for spec in table if not is_empty(spec)}
    _require_complete(missing=names - tensors.keys(), unexpected=tensors.keys() - names)

    @functools.lru_cache(maxsize=3)  # each expert's gate_proj, up_proj and down_proj come from the same three stacks
    def read_expert_stack(spec: TensorSpec) -> np.ndarray:
        return _read_checked(tensors, spec.name, spec.shape)

    def read_piece(spec: TensorSpec, index: int) -> np.ndarray:
        if is_empty(spec):
            return np.zeros(spec.shape, tensors["norm.weight"].dtype)
        if spec.is_stack:
            return read_expert_stack(spec)[index]
        array = _read_checked(tensors, spec.name, spec.shape)
        if spec.transposed:
            array = np.ascontiguousarray(array.T)
        if len(spec.keys) == 1:
            return array
        return np.split(array, len(spec.keys), spec.axis)[index]

    def read_fused(fused: Fused) -> np.ndarray:
        parts = [spec for spec in table if spec.fused and spec.fused.key == fused.key]
        arrays = [_read_checked(tensors, part.name, part.shape) for part in parts]
        whole = fused.join(arrays, _output_axis(parts[0]))
        return np.ascontiguousarray(whole.T) if parts[0].transposed else whole

    loaders: dict[str, Callable[[], np.ndarray]] = {}
    for index, spec, key in _in_state_dict_order(table, stored_keys):
        if spec.fused and key == spec.fused.key:
            loaders[key] = functools.partial(read_fused, spec.fused)
        else:
            loaders[key] = functools.partial(read_piece, spec, index)
    return LazyTensors(loaders)


def _in_state_dict_order(
    table: list[TensorSpec], stored_keys: Collection[str]
) -> Iterator[tuple[int, TensorSpec, str]]:
    """Yields each PyTorch key, preceded by its index among its tensor's keys and by that tensor.

    The table lists experts by projection, but a state_dict has all projections of expert 0, then of expert 1 and so on.
    """

    def group_of(spec: TensorSpec) -> str:
        """Returns the module of the experts, such as `layers.1.mlp.experts`. Any other tensor is its own group."""
        return spec.name.rsplit(".", 2)[0] if len(spec.keys) > 1 else spec.name

    for _, specs in itertools.groupby(table, group_of):
        pieces = []
        for spec in specs:
            pieces += [(index, spec, key) for index, key in enumerate(torch_keys(spec, stored_keys))]
        yield from sorted(pieces, key=lambda piece: piece[0])


def _drop_unused_keys(keys: dict[str, str], config: Config) -> None:
    """Removes the entries of `keys` whose tensors do not affect the logits, and logs them."""

    def drop(canonical_keys: list[str]) -> None:
        for key in canonical_keys:
            del keys[key]

    rope_tables = [key for key in keys if is_rope_table(key)]
    if rope_tables:
        log.info("Skipping %d stored RoPE table(s), which jaxlm computes from the config.", len(rope_tables))
        drop(rope_tables)
    ignored = [key for key in keys if key.startswith(family_of(config).ignored_prefixes)]
    if ignored:
        log.info("Skipping tensors that do not affect the logits: %s.", list_briefly(keys[key] for key in ignored))
        drop(ignored)
    for prefix, description in family_of(config).left_out_parts.items():
        part = [key for key in keys if key.startswith(prefix)]
        if part:
            log.info("Leaving out %s (%d tensors). Only the text model is used and exported.", description, len(part))
            drop(part)
    for index in _multi_token_prediction_layers(keys, config):
        layer = [key for key in keys if key.startswith(f"layers.{index}.")]
        log.info("Skipping layer %d (%d tensors), which is used only for multi-token prediction.", index, len(layer))
        drop(layer)


def _multi_token_prediction_layers(keys: Collection[str], config: Config) -> list[int]:
    """Finds DeepSeek's multi-token-prediction modules. They are stored as extra layers, each with an `eh_proj`."""
    matches = (re.fullmatch(r"layers\.(\d+)\.eh_proj\.weight", key) for key in keys)
    indices = [int(match[1]) for match in matches if match]
    return sorted(index for index in indices if index >= config["num_hidden_layers"])


def _assemble(spec: TensorSpec, tensors: Tensors, keys: Mapping[str, str]) -> np.ndarray:
    """Builds one of jaxlm's tensors by slicing, stacking or concatenating PyTorch's."""

    def read(key: str, shape: list[int]) -> np.ndarray:
        stored_key = keys[canonical_key(key)]
        if spec.transposed:
            return _read_checked(tensors, stored_key, tuple(reversed(shape))).T
        return _read_checked(tensors, stored_key, tuple(shape))

    shape = list(spec.shape)
    if spec.fused and torch_keys(spec, keys) != spec.keys:
        axis = _output_axis(spec)
        shape[axis] *= spec.fused.parts
        array = spec.fused.cut(read(spec.fused.key, shape), axis)
    elif spec.is_stack:
        array = np.stack([read(key, shape[1:]) for key in spec.keys])
    elif len(spec.keys) == 1:
        array = read(spec.keys[0], shape)
    else:
        shape[spec.axis] //= len(spec.keys)
        array = np.concatenate([read(key, shape) for key in spec.keys], spec.axis)
    return np.ascontiguousarray(array) if spec.transposed else array


def _output_axis(spec: TensorSpec) -> int:
    """Returns the axis along which a tensor is fused. In a stack of experts, axis 0 counts the experts."""
    return 1 if spec.is_stack else 0


def _flatten(tree: Mapping[Any, Any]) -> Tensors:
    """Turns nested dicts into dotted names. Any other mapping is returned as it is, so lazy tensors stay unread."""
    if not isinstance(tree, dict):
        return tree
    flat: dict[str, np.ndarray] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": array for inner, array in _flatten(value).items()}
        else:
            flat[name] = value
    return flat


def _read_checked(tensors: Tensors, key: str, shape: tuple[int, ...]) -> np.ndarray:
    array = tensors[key]
    if array.shape != shape:
        raise BridgeError(
            f"{key} has shape {array.shape}, but the config calls for {shape}. Correct the config's sizes."
        )
    return array


def _require_complete(missing: Collection[str], unexpected: Collection[str]) -> None:
    if not missing and not unexpected:
        return
    message = "The tensors don't match the config."
    if missing:
        message += f" Missing: {list_briefly(missing)}."
    if unexpected:
        message += f" Unexpected: {list_briefly(unexpected)}."
    remedy = "Set tie_word_embeddings=true." if list(missing) == [HEAD] else "Check the config."
    raise BridgeError(f"{message} {remedy}")
