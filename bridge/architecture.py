"""Works out a state_dict's config: from what the caller gives, then its shapes, then any config that came with it."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from bridge.configs import FAMILIES, config_from_hf, family_of
from bridge.errors import BridgeError, some
from bridge.families.table import Config, Family, Shapes
from bridge.files.pickles import fields_of, walk
from bridge.tensors import HEAD, Tensors, bare, by_bare_key, is_rope_table, stored_as

log = logging.getLogger(__name__)

_ALIASES = {
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "hidden_size": ("n_embd", "d_model"),
    "max_position_embeddings": ("block_size", "context_length", "max_seq_len"),
    "rms_norm_eps": ("norm_eps", "layer_norm_eps"),
    "rope_theta": ("rope_base",),
    "num_experts_per_tok": ("top_k_experts",),
}
_ALSO_FROM_SCRIPTS = ("llama", "deepseek_v3", "gpt_rope", "latent_moe", "bert")
"""A script may borrow their config for a model that departs from it, so there the tensors have the last word."""
_ALSO_READ = (
    "rope_theta", "rope_scaling", "rope_parameters", "hidden_act", "partial_rotary_factor", "rope_interleaved",
    "scoring_func", "topk_method", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


def infer_config(tensors: Tensors, stored: object, neighbour: object, given: Config) -> dict[str, Any]:
    """`stored` and `neighbour` are searched, at any depth, for a config under Hugging Face's names."""
    keys = by_bare_key(tensors)
    shapes = {name: tensors[key].shape for name, key in keys.items()}
    named = None if "model_type" in given else _find_config_of_transformers(stored, neighbour, shapes)
    if named and named["model_type"] in _ALSO_FROM_SCRIPTS:
        _require_usual_activation(named)
        named = None
    name, family = _family(keys, named or given)

    embedding = keys.get("embed_tokens.weight")
    is_tied = not (embedding and HEAD in keys) or np.array_equal(tensors[embedding], tensors[keys[HEAD]])

    def sizes(known: Config) -> dict[str, Any]:
        try:
            found = family.sizes(shapes, known)
        except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
            raise _unsupported(f"It is nearest to {name}, but a tensor is missing or misshapen: {error}.") from error
        return {"tie_word_embeddings": is_tied} | found

    if named:
        return config_from_hf(named) | {"tie_word_embeddings": is_tied} | dict(given)

    told, beside = _search(stored, family), _search(neighbour, family)
    if any(beside.get(size, value) != value for size, value in sizes(given).items() if size == "hidden_size"):
        log.info("The config beside the file has another hidden_size, so it is not used.")
        beside = {}
    told = beside | told
    activation = told.pop("hidden_act", None)
    if activation not in (None, *family.activations):
        used = family.activations[0]
        log.warning("The config's hidden_act is %.20s, but these keys mean %s, so %s is used.", activation, name, used)

    found = sizes(told | dict(given))
    for size in (size for size in found if told.get(size) not in (None, found[size]) and size not in given):
        log.info("The config's %s is %s, but the tensors make it %s.", size, told[size], found[size])
    values = _from_rope_tables(tensors, keys, needs_theta=not any("rope" in key for key in (*told, *given)))
    values |= told | found | dict(given) | {"model_type": name}
    ropes = {**fields_of(values.get("rope_parameters")), **fields_of(values.get("rope_scaling"))}
    said = {field for field, value in (ropes | values).items() if value is not None}
    said |= given.keys() & {"sliding_window"}  # there, None says that no layer slides
    if unknown := [field for field in family.required if field not in said]:
        asked = " ".join(f"{field}=N" for field in unknown)
        raise BridgeError(
            f"The file does not say its {' or '.join(unknown)}, and a guess could give another model. Put the model's "
            f"config.json beside it, or supply what it was trained with: --set {asked}"
        )
    if assumed := {field: value for field, value in family.assumed.items() if field not in said}:
        listing = " ".join(f"{field}={value}" for field, value in assumed.items())
        log.info("The file does not say, so this is assumed: %s. --set changes it.", listing)
    config = config_from_hf(assumed | values)
    known = {bare(key) for entry in family.table(config) for key in stored_as(entry, keys)} | {HEAD}
    if strange := [
        key for x, key in keys.items() if not (x in known or is_rope_table(x) or x.startswith(family.unused))
    ]:
        raise _unsupported(f"It is nearest to {name}, but these keys did not match: {some(strange)}.")
    return config


def _find_config_of_transformers(stored: object, neighbour: object, shapes: Shapes) -> dict[str, Any] | None:
    """One that names an architecture which the keys alone might not tell. Many have Llama's, and compute otherwise."""
    widths = {shape[-1] for key, shape in shapes.items() if len(shape) == 2 and not re.search(r"\.\d+\.", key)}
    for entries in (fields_of(node) for root in (stored, neighbour) for _, node in walk(root)):
        kind, width = entries.get("model_type"), scalar(entries.get("hidden_size", entries.get("n_embd")))
        if not (isinstance(kind, str) and kind and entries.keys() & {"architectures", "transformers_version"}):
            continue
        if width is None or width in widths:
            family_of({"model_type": kind[:100]})
            return {str(key): value for key, value in entries.items()}
    return None


def _require_usual_activation(config: Config) -> None:
    """transformers follows its config's `hidden_act`. A script that borrows the config may not."""
    family, activation = family_of(config), config.get("hidden_act")
    if activation not in (None, *family.activations):
        raise BridgeError(
            f"The config's hidden_act is {activation!s:.20}, and only {family.activations[0]} is supported. If the "
            f"model computes that whatever its config says, add --set model_type={config['model_type']}"
        )


def _family(keys: Mapping[str, str], given: Config) -> tuple[str, Family]:
    if "model_type" in given:
        return given["model_type"], family_of(given)
    for name, family in FAMILIES.items():
        has_marker = any(key.endswith(family.marker) for key in keys)
        if has_marker and not any(family.lacks and key.endswith(family.lacks) for key in keys):
            return name, family
    usual = (HEAD, "embed_tokens.weight", "norm.weight")
    raise _unsupported(f"These keys did not match: {some([key for x, key in keys.items() if x not in usual], 12)}.")


def _unsupported(detail: str) -> BridgeError:
    known = "".join(f"\n  {name}: {family.description}" for name, family in FAMILIES.items())
    return BridgeError(f"The layout of these weights is not supported. {detail}\nThe known layouts:{known}")


def _search(root: object, family: Family) -> dict[str, Any]:
    """The usable fields of whichever dict or object in `root` has the most of them."""
    best: dict[str, Any] = {}
    for _, node in walk(root):
        entries = fields_of(node)
        spelled = {name: (name, *_ALIASES.get(name, ())) for name in (*family.defaults, *_ALSO_READ)}
        found = {name: entries[key] for name, keys in spelled.items() for key in keys[::-1] if key in entries}
        converted = {name: _usable(name, raw, family) for name, raw in found.items()}
        usable = {name: value for name, value in converted.items() if value is not None}
        best = max(best, usable, key=len)
    return best


def _usable(name: str, value: object, family: Family) -> Any:
    """The value as its field's type, since a YAML file's are all text. None if it has no such reading."""
    if isinstance(value, dict) and name in ("rope_scaling", "rope_parameters"):
        return {key: scalar(x) for key, x in value.items() if isinstance(key, str)}
    if isinstance(value, list) and name == "eos_token_id":
        return [scalar(x) for x in value]
    value = scalar(value)
    return None if isinstance(value, str) and name in (*family.defaults, "rope_theta") else value


def scalar(value: object) -> Any:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return value
    return value if isinstance(value, int | float) and abs(value) < 2**62 else None


def setting(root: object, names: Iterable[str]) -> Any:
    """The first number under one of these names, anywhere in `root`."""
    values = (scalar(fields_of(node).get(name)) for _, node in walk(root) for name in names)
    return next((value for value in values if isinstance(value, int | float)), None)


def _from_rope_tables(tensors: Tensors, keys: Mapping[str, str], needs_theta: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    tables = {name.rpartition(".")[2]: tensors[key] for name, key in keys.items() if is_rope_table(name)}
    cos = tables.get("cos_cached")
    if cos is not None and cos.size and cos.ndim > 1:
        found["max_position_embeddings"] = cos.size // cos.shape[-1]
    frequencies = tables.get("inv_freq")
    if needs_theta and frequencies is not None and frequencies.size > 1:
        found["rope_theta"] = _theta(frequencies.ravel())
    return found


def _theta(frequencies: np.ndarray) -> float:
    """The roundest base that gives these frequencies, to the precision at which they are stored."""
    exponents, stored = -np.arange(frequencies.size) / frequencies.size, frequencies.astype(np.float64)
    limits = ml_dtypes.finfo(frequencies.dtype)
    middle = frequencies.size // 2
    estimate = stored[middle] ** (1 / exponents[middle]) if 0 < stored[middle] < 1 else math.nan
    if math.isfinite(estimate):
        for theta in (float(f"{estimate:.{digits}g}") for digits in range(1, 9)):
            if np.allclose(theta**exponents, stored, rtol=max(float(limits.eps), 1e-5), atol=float(limits.tiny)):
                return theta
    raise BridgeError(
        "The stored RoPE frequencies follow from no plain base. Supply rope_theta and rope_type with --set."
    )
