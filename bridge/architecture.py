"""Works out the model config of a bare state_dict.

In order of precedence, a field comes from the caller, from the tensors' shapes, from a config stored in the file, and
from a config file beside it. The exception is a config that transformers wrote, which is normally used as it is.
"""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from bridge.configs import config_from_hf, family_of, text_config
from bridge.errors import BridgeError, list_briefly
from bridge.families import FAMILIES
from bridge.families.table import Config, Family, Shapes
from bridge.files.pickles import fields_of, scalar, walk
from bridge.tensors import EMBEDDING, HEAD, Tensors, by_canonical_key, canonical_key, is_rope_table, torch_keys

log = logging.getLogger(__name__)

# What training scripts often call these fields.
_ALIASES = {
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "hidden_size": ("n_embd", "d_model"),
    "max_position_embeddings": ("block_size", "context_length", "max_seq_len"),
    "rms_norm_eps": ("norm_eps", "layer_norm_eps"),
    "rope_theta": ("rope_base",),
    "num_experts_per_tok": ("top_k_experts",),
}
# The fields that are read from a script's config in addition to the family's own.
_SHARED_FIELDS = (
    "rope_theta", "rope_scaling", "rope_parameters", "hidden_act", "partial_rotary_factor", "rope_interleaved",
    "scoring_func", "topk_method", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


def infer_config(tensors: Tensors, stored: object, neighbour: object, given: Config) -> dict[str, Any]:
    """Returns the model config of a state_dict, or raises if a field that affects the logits is unknown.

    Args:
        tensors: The state_dict.
        stored: The rest of the file's content. It is searched at any depth for config fields.
        neighbour: The content of any config files beside the file, which is searched in the same way.
        given: The fields that the caller sets.
    """
    keys = by_canonical_key(tensors)
    shapes = {canonical: tensors[key].shape for canonical, key in keys.items()}
    tying = {"tie_word_embeddings": _is_tied(tensors, keys)}

    hf = None if "model_type" in given else _find_transformers_config(stored, neighbour, shapes)
    if hf:
        if not family_of(hf).config_is_borrowed:
            return config_from_hf(hf) | tying | dict(given)
        _require_supported_activation(hf)

    model_type = given["model_type"] if "model_type" in given else _detect_model_type(keys)
    family = family_of({"model_type": model_type})
    stated = _collect_stated_fields(model_type, shapes, stored, neighbour, given)
    sizes = tying | _infer_sizes(model_type, shapes, {**stated, **given})
    for name, value in sizes.items():
        if name not in given and stated.get(name) not in (None, value):
            log.info("The config's %s is %s, but the tensors imply %s, which is used.", name, stated[name], value)

    needs_theta = not any("rope" in name for name in (*stated, *given))
    from_rope_tables = _read_rope_tables(tensors, keys, needs_theta)
    fields = {**from_rope_tables, **stated, **sizes, **given, "model_type": model_type}
    config = config_from_hf(_fill_in_unknown_fields(fields, family, given))
    _require_only_known_keys(keys, config)
    return config


def _is_tied(tensors: Tensors, keys: Mapping[str, str]) -> bool:
    if EMBEDDING in keys and HEAD in keys:
        return np.array_equal(tensors[keys[EMBEDDING]], tensors[keys[HEAD]])
    return True


def _find_transformers_config(stored: object, neighbour: object, shapes: Shapes) -> dict[str, Any] | None:
    """Finds a config that transformers wrote for a model of this width, and refuses it if its family is unknown.

    The keys alone can mislead, because many architectures have Llama's keys but compute something else.
    """
    matrices_outside_layers = [shape for key, shape in shapes.items() if len(shape) == 2 and not _is_in_layer(key)]
    widths = {shape[-1] for shape in matrices_outside_layers}
    for _, node in (*walk(stored), *walk(neighbour)):
        fields = fields_of(node)
        is_from_transformers = "architectures" in fields or "transformers_version" in fields
        fields = text_config(fields)
        model_type = fields.get("model_type")
        if not (is_from_transformers and isinstance(model_type, str) and model_type):
            continue
        width = scalar(fields.get("hidden_size", fields.get("n_embd")))
        if width is None or width in widths:
            family_of({"model_type": model_type[:100]})  # raises for an unknown family
            return {str(name): value for name, value in fields.items()}
    return None


def _is_in_layer(key: str) -> bool:
    return re.search(r"\.\d+\.", key) is not None


def _require_supported_activation(hf: Config) -> None:
    """Refuses another `hidden_act`. transformers would follow it, though a script that borrowed the config may not."""
    family = family_of(hf)
    activation = hf.get("hidden_act")
    if activation not in (None, *family.activations):
        supported = family.activations[0]
        raise BridgeError(
            f"The config's hidden_act is {activation!s:.20}, but only {supported} is supported. If the model ignores "
            f"that field and uses {supported}, add --set model_type={hf['model_type']}"
        )


def _detect_model_type(keys: Mapping[str, str]) -> str:
    def has_key(suffix: str | None) -> bool:
        return suffix is not None and any(key.endswith(suffix) for key in keys)

    for model_type, family in FAMILIES.items():
        if has_key(family.marker) and not has_key(family.excluding_marker):
            return model_type
    unmatched = [key for canonical, key in keys.items() if canonical not in (EMBEDDING, HEAD, "norm.weight")]
    raise _unsupported_layout(f"These keys did not match: {list_briefly(unmatched, limit=12)}.")


def _infer_sizes(model_type: str, shapes: Shapes, known: Config) -> dict[str, Any]:
    try:
        return FAMILIES[model_type].infer_sizes(shapes, known)
    except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
        detail = f"The closest family is {model_type}, but a tensor is missing or has the wrong shape: {error}."
        raise _unsupported_layout(detail) from error


def _unsupported_layout(detail: str) -> BridgeError:
    known = "".join(f"\n  {name}: {family.description}" for name, family in FAMILIES.items())
    return BridgeError(f"The layout of these weights is not supported. {detail}\nThe known layouts:{known}")


def _collect_stated_fields(
    model_type: str, shapes: Shapes, stored: object, neighbour: object, given: Config
) -> dict[str, Any]:
    """Merges the fields of the config in the file with those of the config beside it."""
    family = FAMILIES[model_type]
    beside = _search_for_config(neighbour, family)
    width = _infer_sizes(model_type, shapes, given)["hidden_size"]
    if beside.get("hidden_size", width) != width:
        log.info("The config beside the file is ignored, because its hidden_size does not match the tensors.")
        beside = {}
    stated = beside | _search_for_config(stored, family)
    activation = stated.pop("hidden_act", None)
    if activation not in (None, *family.activations):
        log.warning(
            "The config's hidden_act is %.20s, but the keys are those of a %s model, so %s is used.",
            activation,
            model_type,
            family.activations[0],
        )
    return stated


def _search_for_config(root: object, family: Family) -> dict[str, Any]:
    """Returns the config fields of whichever dict or object under `root` has the most of them."""
    candidates = (_read_fields(fields_of(node), family) for _, node in walk(root))
    return max(candidates, key=len, default={})


def _read_fields(entries: Mapping[Any, Any], family: Family) -> dict[str, Any]:
    fields = {}
    for name in (*family.defaults, *_SHARED_FIELDS):
        spellings = [spelling for spelling in (name, *_ALIASES.get(name, ())) if spelling in entries]
        value = _parse_field(name, entries[spellings[0]], family) if spellings else None
        if value is not None:
            fields[name] = value
    return fields


def _parse_field(name: str, value: object, family: Family) -> Any:
    """Converts a stored value to its field's type, or returns None if it cannot. Values from YAML arrive as text."""
    if isinstance(value, dict) and name in ("rope_scaling", "rope_parameters"):
        return {key: scalar(inner) for key, inner in value.items() if isinstance(key, str)}
    if isinstance(value, list) and name == "eos_token_id":
        return [scalar(token) for token in value]
    value = scalar(value)
    is_numeric_field = name in (*family.defaults, "rope_theta") and name != "position_embedding_type"
    if is_numeric_field and isinstance(value, str):
        return None
    return value


def _fill_in_unknown_fields(fields: dict[str, Any], family: Family, given: Config) -> dict[str, Any]:
    """Adds the family's assumed values for the fields that nothing states. Raises if a required field is unknown."""
    nested_rope = fields_of(fields.get("rope_parameters")) | fields_of(fields.get("rope_scaling"))
    known = {name for name, value in (nested_rope | fields).items() if value is not None}
    if "sliding_window" in given:  # the caller may pass None to say that no layer has a window
        known.add("sliding_window")

    unknown = [name for name in family.required if name not in known]
    if unknown:
        flags = " ".join(f"{name}=N" for name in unknown)
        raise BridgeError(
            f"The file does not state its {' or '.join(unknown)}, and a wrong guess would give a different model. "
            f"Put the model's config.json beside it, or give the values that it was trained with: --set {flags}"
        )
    assumed = {name: value for name, value in family.assumed.items() if name not in known}
    if assumed:
        listing = " ".join(f"{name}={value}" for name, value in assumed.items())
        log.info("These values are assumed, as the file does not state them: %s. Use --set to change them.", listing)
    return assumed | fields


def _require_only_known_keys(keys: Mapping[str, str], config: Config) -> None:
    family = family_of(config)
    known = {HEAD}
    for spec in family.table(config):
        known.update(canonical_key(key) for key in torch_keys(spec, keys))
    unused = (*family.ignored_prefixes, *family.left_out_parts)
    unmatched = [
        key
        for canonical, key in keys.items()
        if not (canonical in known or is_rope_table(canonical) or canonical.startswith(unused))
    ]
    if unmatched:
        raise _unsupported_layout(
            f"The closest family is {config['model_type']}, but these keys did not match: {list_briefly(unmatched)}."
        )


def _read_rope_tables(tensors: Tensors, keys: Mapping[str, str], needs_theta: bool) -> dict[str, Any]:
    """Recovers the context length and RoPE's base from the buffers that some models keep in their state_dict."""
    tables = {canonical.rpartition(".")[2]: tensors[key] for canonical, key in keys.items() if is_rope_table(canonical)}
    fields: dict[str, Any] = {}
    cos = tables.get("cos_cached")
    if cos is not None and cos.size and cos.ndim > 1:
        fields["max_position_embeddings"] = cos.size // cos.shape[-1]
    frequencies = tables.get("inv_freq")
    if needs_theta and frequencies is not None and frequencies.size > 1:
        fields["rope_theta"] = _recover_theta(frequencies.ravel())
    return fields


def _recover_theta(frequencies: np.ndarray) -> float:
    """Returns the base with the fewest significant digits that gives these frequencies at their stored precision."""
    exponents = -np.arange(frequencies.size) / frequencies.size
    stored = frequencies.astype(np.float64)
    limits = ml_dtypes.finfo(frequencies.dtype)
    middle = frequencies.size // 2
    estimate = stored[middle] ** (1 / exponents[middle]) if 0 < stored[middle] < 1 else math.nan
    if math.isfinite(estimate):
        for digits in range(1, 9):
            theta = float(f"{estimate:.{digits}g}")
            if np.allclose(theta**exponents, stored, rtol=max(float(limits.eps), 1e-5), atol=float(limits.tiny)):
                return theta
    raise BridgeError(
        "The stored RoPE frequencies are not those of unscaled RoPE with any base. Give rope_theta and rope_type "
        "with --set."
    )
