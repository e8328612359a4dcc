"""Converts LoRA and soft prompts to and from PEFT's config and tensors.

In jaxlm, an adapter is a flat dict with some of these tensors:

- `prompt.weight` is a soft prompt.
- `MODULE.lora_A` and `MODULE.lora_B` are the low-rank update of a matrix.
- `MODULE.magnitude` holds DoRA's norms, to which the updated matrix is rescaled. Its shape is (outputs, 1) for a linear
  layer and (1, width) for an embedding, and the norms are taken along the axis of length 1.
- `MODULE.weight` and `MODULE.bias` replace a tensor of the model entirely.
- `MODULE.rows` and `MODULE.ids` replace single rows of `embed_tokens` or `lm_head`.

A tied model's head follows the adapted embedding, unless the adapter has any tensor for `lm_head`.
"""

import logging
import math
import re
from typing import Any

import numpy as np

from bridge.configs import family_of
from bridge.errors import BridgeError, list_briefly
from bridge.families.table import Config, TensorSpec
from bridge.tensors import EMBEDDING, HEAD, Tensors, canonical_key, torch_keys

log = logging.getLogger(__name__)

PROMPT = "prompt.weight"
_PEFT_PREFIX = "base_model.model."
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_EMBEDDING_MODULES = ("embed_tokens", "word_embeddings", "wte", "embed_in")
# PEFT stores a whole tensor directly under its module, or under one of these wrappers.
_WRAPPERS = ("", "modules_to_save.", "base_layer.", "token_adapter.base_layer.", "original_module.")
# The values of init_lora_weights that leave the base model's weights unchanged.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_UNSUPPORTED_OPTIONS = (
    "layer_replication", "alora_invocation_tokens", "lora_bias", "target_parameters", "use_qalora", "use_bdlora",
    "arrow_config", "kasa_config",
)  # fmt: skip
# Each of these options is read here, is evident from the tensors, or matters only during training.
_KNOWN_OPTIONS = (
    "peft_type", "r", "lora_alpha", "use_rslora", "init_lora_weights", "trainable_token_indices", "ensure_weight_tying",
    "task_type", "base_model_name_or_path", "revision", "target_modules", "exclude_modules", "modules_to_save", "bias",
    "layers_to_transform", "layers_pattern", "modules_to_tie", "peft_version", "inference_mode", "auto_mapping",
    "lora_dropout", "megatron_core", "megatron_config", "qalora_group_size", "runtime_config", "eva_config",
    "loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config", "rank_pattern", "alpha_pattern",
    "fan_in_fan_out", "use_dora", "target_modules_to_tie",
)  # fmt: skip
_MAX_TOKEN_ID = 2**22


# To PEFT


def adapter_to_peft(weights: Tensors, scale: float, config: Config, base: str | None) -> tuple[dict[str, Any], Tensors]:
    """Returns PEFT's adapter_config.json and tensors for an adapter.

    `scale` multiplies LoRA's update `lora_B @ lora_A`, and `base` is the name by which PEFT finds the base model.
    """
    family = family_of(config)
    if family.architecture is None:
        raise BridgeError(f"PEFT needs a transformers model, and transformers has no class for {config['model_type']}.")
    if PROMPT in weights:
        options, tensors = _prompt_to_peft(weights[PROMPT], family.causal)
    else:
        options, tensors = _lora_to_peft(weights, scale, config)
    return {"base_model_name_or_path": base, "inference_mode": True, **options}, tensors


def _prompt_to_peft(prompt: np.ndarray, causal: bool) -> tuple[dict[str, Any], Tensors]:
    length, width = prompt.shape
    options = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM" if causal else "FEATURE_EXTRACTION",
        "num_virtual_tokens": length,
        "token_dim": width,
        "num_transformer_submodules": 1,
    }
    return options, {"prompt_embeddings": prompt}


def _lora_to_peft(weights: Tensors, scale: float, config: Config) -> tuple[dict[str, Any], Tensors]:
    has_dora = any(name.endswith(".magnitude") for name in weights)
    has_lora_outside_layers = any(name.endswith(".lora_A") and "layers." not in name for name in weights)
    if has_dora or has_lora_outside_layers:
        raise BridgeError(
            "DoRA, and LoRA outside the layers, can be read from PEFT but not written. Use the original PEFT folder."
        )
    causal = family_of(config).causal
    trains_tied_embedding = config["tie_word_embeddings"] and EMBEDDING in weights
    if trains_tied_embedding:
        if not causal:
            raise BridgeError(
                "The adapter trains BERT's tied embedding, but PEFT would not update the head to match. "
                "Export the merged model instead."
            )
        weights = {**weights, HEAD: weights[EMBEDDING]}

    specs = _adaptable_tensors(config)
    tensors = {}
    saved_modules = set()
    token_ids = {}
    updates: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for name, array in weights.items():
        module, _, part = name.rpartition(".")
        spec = specs.get(name) or specs[f"{module}.weight"]
        peft_module = _peft_module(spec)
        if part == "lora_A":
            lora_b = _pad_to_fused(weights[f"{module}.lora_B"], spec)
            updates.setdefault(peft_module, []).append((array, lora_b))
        elif part == "rows" and len(array):
            tensors[f"{peft_module}.{_TOKEN_ROWS}"] = array
            token_ids[peft_module] = weights[f"{module}.ids"].tolist()
        elif part in ("weight", "bias"):
            if not spec.keys:
                raise BridgeError(f"PEFT cannot save {module} alone, because it is only a part of {peft_module} there.")
            tensors[f"{peft_module}.{part}"] = np.ascontiguousarray(array.T) if spec.transposed else array
            saved_modules.add(peft_module)

    # The updates of a fused projection's parts are concatenated into one update of a higher rank.
    ranks = {}
    for peft_module, pairs in updates.items():
        lora_a = np.concatenate([a for a, _ in pairs])
        tensors[f"{peft_module}.lora_A.weight"] = lora_a
        tensors[f"{peft_module}.lora_B.weight"] = np.concatenate([b for _, b in pairs], axis=1)
        ranks[peft_module] = len(lora_a)

    options = {"peft_type": "LORA", "task_type": "CAUSAL_LM" if causal else None, **_rank_options(ranks, scale)}
    if any(spec.transposed for spec in specs.values()):
        options["fan_in_fan_out"] = True
    if saved_modules:
        options["modules_to_save"] = sorted(saved_modules)
    if token_ids:
        options["trainable_token_indices"] = token_ids
    if trains_tied_embedding:
        options["ensure_weight_tying"] = True
    return options, {_PEFT_PREFIX + key: array for key, array in tensors.items()}


def _rank_options(ranks: dict[str, int], scale: float) -> dict[str, Any]:
    """Returns the options that give each module its rank. PEFT scales by alpha / rank, so alpha follows the rank."""
    lowest = min(ranks.values())
    options = {"r": lowest, "lora_alpha": scale * lowest, "target_modules": sorted(ranks)}
    higher = {module: rank for module, rank in ranks.items() if rank != lowest}
    if higher:
        options["rank_pattern"] = higher
        options["alpha_pattern"] = {module: scale * rank for module, rank in higher.items()}
    return options


def _pad_to_fused(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Puts a tensor's rows within those of the fused projection that it is part of, with zeros for the others."""
    if spec.keys or not spec.fused:
        return array
    parts = [np.zeros_like(array)] * spec.fused.parts
    parts[spec.fused.part] = array
    return spec.fused.join(parts)


# From PEFT


def adapter_from_peft(peft: Config, tensors: Tensors, config: Config) -> tuple[dict[str, np.ndarray], float]:
    """Converts PEFT's adapter_config.json and tensors. Returns the weights under jaxlm's names, and LoRA's scale."""
    if peft.get("peft_type") == "PROMPT_TUNING" and list(tensors) == ["prompt_embeddings"]:
        return {PROMPT: tensors["prompt_embeddings"]}, 1.0
    if peft.get("peft_type") != "LORA":
        raise BridgeError(
            f"The adapter is of type {peft.get('peft_type')}, with the tensors {list_briefly(tensors)}. Only "
            "plain LORA and PROMPT_TUNING are supported."
        )
    _check_options(peft)
    stored = _PeftTensors(_keep_targeted_modules(peft, _drop_left_out_parts(tensors, config), config))
    _, scale = _rank_and_scale(peft)
    if scale == 0:  # alpha_pattern may still give single modules a scale, which is stored relative to this one
        scale = 1.0

    weights: dict[str, np.ndarray] = {}
    for spec in _adaptable_tensors(config).values():
        replacement = _take_whole_tensor(stored, spec)
        if replacement is not None:
            weights[spec.name] = replacement
        if spec.name in (EMBEDDING, HEAD):
            weights |= _take_token_rows(stored, spec, peft)
            if replacement is not None:  # the vocabulary may have grown
                spec = spec._replace(shape=(len(replacement), spec.shape[1]))
        if len(spec.shape) == 2:
            weights |= _take_lora(stored, spec, peft, scale)

    if stored.unread:
        raise BridgeError(f"The adapter has tensors that this model has no place for: {list_briefly(stored.unread)}.")
    if not any(name.endswith("lora_A") for name in weights):
        raise BridgeError("The adapter has no LoRA weights for any of the modules that its target_modules name.")
    if config["tie_word_embeddings"]:
        weights = _resolve_tying(weights, peft, config)
    return weights, scale


class _PeftTensors:
    """An adapter's tensors, looked up whatever their prefixes, with a record of those that have not been read."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._keys = {canonical_key(key.removeprefix(_PEFT_PREFIX)): key for key in tensors}
        self.unread = set(self._keys.values())

    def take(self, *candidates: str) -> np.ndarray | None:
        """Returns the first candidate that exists. All count as read, since PEFT may store a tensor several times."""
        found = [self._keys[key] for key in map(canonical_key, candidates) if key in self._keys]
        self.unread.difference_update(found)
        return self._tensors[found[0]] if found else None

    def name_of(self, module: str) -> str:
        """Returns a module's name with the prefixes that it has in this adapter, whose config may refer to it so."""
        prefix = f"{canonical_key(module)}."
        for canonical, key in self._keys.items():
            if canonical.startswith(prefix):
                return key.removeprefix(_PEFT_PREFIX).removesuffix(f".{canonical.removeprefix(prefix)}")
        return module


def _take_whole_tensor(stored: _PeftTensors, spec: TensorSpec) -> np.ndarray | None:
    part = spec.name.rpartition(".")[2]
    array = stored.take(*(f"{_peft_module(spec)}.{wrapper}{part}" for wrapper in _WRAPPERS))
    if array is None:
        return None
    return _slice_from_fused(array.T if spec.transposed else array, spec)


def _take_token_rows(stored: _PeftTensors, spec: TensorSpec, peft: Config) -> dict[str, np.ndarray]:
    peft_module = _peft_module(spec)
    rows = stored.take(f"{peft_module}.{_TOKEN_ROWS}")
    if rows is None:
        return {}
    ids = peft.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((listed for name, listed in ids.items() if stored.name_of(peft_module).endswith(name)), None)
    is_valid = isinstance(ids, list) and len(ids) == len(rows) and all(map(_is_token_id, ids))
    if not is_valid:
        raise BridgeError(
            f"The adapter has {len(rows)} rows for {peft_module}, but its trainable_token_indices do not match them."
        )
    module = spec.name.rpartition(".")[0]
    return {f"{module}.rows": rows, f"{module}.ids": np.array(ids, np.int32)}


def _is_token_id(value: object) -> bool:
    return type(value) is int and 0 <= value < _MAX_TOKEN_ID


def _take_lora(stored: _PeftTensors, spec: TensorSpec, peft: Config, shared_scale: float) -> dict[str, np.ndarray]:
    """Returns one matrix's LoRA weights, if it has any. A scale of its own is folded into `lora_B`."""
    peft_module = _peft_module(spec)
    lora_a = stored.take(f"{peft_module}.lora_A.weight")
    lora_b = stored.take(f"{peft_module}.lora_B.weight")
    embedding_a = stored.take(f"{peft_module}.lora_embedding_A")
    embedding_b = stored.take(f"{peft_module}.lora_embedding_B")
    is_embedding = False
    if embedding_a is not None and embedding_b is not None:  # PEFT adapts an embedding as a transposed matrix
        is_embedding = True
        lora_a = embedding_b.T
        lora_b = embedding_a.T
    if lora_a is None and lora_b is None:
        return {}

    rank, scale = _rank_and_scale(peft, stored.name_of(peft_module))
    outputs, inputs = spec.shape
    if spec.fused and not spec.keys:
        outputs *= spec.fused.parts
    if lora_a is None or lora_b is None or lora_a.shape != (rank, inputs) or lora_b.shape != (outputs, rank):
        raise BridgeError(
            f"The adapter's {peft_module} does not fit this model's matrix of {outputs} x {inputs} at rank {rank}."
        )
    if scale != shared_scale:
        lora_b = lora_b.astype(np.float32) * np.float32(scale / shared_scale)
    module = spec.name.rpartition(".")[0]
    weights = {f"{module}.lora_A": lora_a, f"{module}.lora_B": _slice_from_fused(lora_b, spec)}

    if peft.get("use_dora"):
        norms = stored.take(f"{peft_module}.lora_magnitude_vector", f"{peft_module}.lora_magnitude_vector.weight")
        norm_count = inputs if is_embedding else outputs
        if norms is None or norms.shape != (norm_count,):
            raise BridgeError(f"The adapter sets use_dora, but has no magnitudes that fit its {peft_module}.")
        weights[f"{module}.magnitude"] = norms[None] if is_embedding else _slice_from_fused(norms[:, None], spec)
    return weights


def _slice_from_fused(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Returns a tensor's own rows from those of the fused projection that it is part of."""
    if spec.keys or not spec.fused:
        return array
    return spec.fused.cut(array)


def _check_options(peft: Config) -> None:
    for option in _UNSUPPORTED_OPTIONS:
        if peft.get(option):
            raise BridgeError(f"The adapter uses {option}, which is not supported. Merge it with PEFT first.")
    init = peft.get("init_lora_weights", True)
    if str(init).lower() not in _PLAIN_INITS:
        raise BridgeError(
            f"The adapter has init_lora_weights {init!s:.40}, so it applies to base weights that PEFT has changed. "
            "Merge it with PEFT first, or save it as plain LoRA with path_initial_model_for_weight_conversion."
        )
    unknown = [option for option, value in peft.items() if value and option not in _KNOWN_OPTIONS]
    if unknown:
        raise BridgeError(
            f"The adapter's config sets {list_briefly(unknown)}, which jaxlm does not know and which may change the "
            "model. Merge it with PEFT first. If the option affects only training, you can instead remove it from "
            "adapter_config.json."
        )


def _drop_left_out_parts(tensors: Tensors, config: Config) -> Tensors:
    """An adapter that was trained on a multimodal release may have tensors for its vision encoder."""
    for prefix, description in family_of(config).left_out_parts.items():
        part = {key for key in tensors if canonical_key(key.removeprefix(_PEFT_PREFIX)).startswith(prefix)}
        if part:
            log.info("Leaving out the adapter's %d tensors for %s.", len(part), description)
            tensors = {key: tensors[key] for key in tensors if key not in part}
    return tensors


def _keep_targeted_modules(peft: Config, tensors: Tensors, config: Config) -> Tensors:
    """Drops the tensors of modules that were removed from the config's targets after training, as PEFT does."""
    adapted = {key.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    _require_all_layers(peft, adapted, config)
    skipped = {module for module in adapted if not _is_target(peft, module)}
    if peft.get("ensure_weight_tying") and config["tie_word_embeddings"]:
        tied = {module for module in adapted if module.rpartition(".")[2] in (*_EMBEDDING_MODULES, "lm_head")}
        if not tied <= skipped:  # targeting either the embedding or the head adapts both
            skipped -= tied
    if skipped:
        log.info("The adapter's config does not target %s, so those are skipped, as in PEFT.", list_briefly(skipped))
    prefixes = tuple(f"{module}." for module in skipped)
    return {key: tensors[key] for key in tensors if not key.removeprefix(_PEFT_PREFIX).startswith(prefixes)}


def _require_all_layers(peft: Config, adapted: set[str], config: Config) -> None:
    """Refuses an adapter that targets a module of this model's last layer but has weights only for earlier layers."""
    last = config["num_hidden_layers"] - 1
    in_last_layer = {re.sub(r"\.\d+\.", f".{last}.", module, count=1) for module in adapted}
    in_model = {canonical_key(_peft_module(spec)) for spec in _adaptable_tensors(config).values()}
    missing = [
        module for module in in_last_layer - adapted if canonical_key(module) in in_model and _is_target(peft, module)
    ]
    if missing:
        raise BridgeError(
            f"The adapter has no weights for its target {list_briefly(missing)}, so it was made for a model with fewer "
            "layers. Use it with that model, or list its layers as layers_to_transform in adapter_config.json."
        )


def _is_target(peft: Config, module: str) -> bool:
    """Returns whether PEFT would adapt this module, given its `target_modules` and the options that narrow them."""
    targets = peft.get("target_modules") or "all-linear"
    if _matches(peft.get("exclude_modules"), module) or not _matches(targets, module):
        return False
    layers = peft.get("layers_to_transform")
    is_named_in_full = isinstance(targets, list) and module in targets
    if layers in (None, []) or is_named_in_full:
        return True
    layer = re.search(r"\.(\d+)\.", module)
    return layer is not None and int(layer[1]) in np.ravel(layers)


def _matches(patterns: Any, module: str) -> bool:
    """Applies PEFT's rule: a string is a regular expression for the whole name, and a list holds name suffixes."""
    try:
        if isinstance(patterns, str):
            return patterns.lower() == "all-linear" or re.fullmatch(patterns, module) is not None
        return any(f".{module}".endswith(f".{suffix}") for suffix in patterns or ())
    except (re.error, TypeError) as error:
        raise BridgeError(f"The adapter's target_modules or exclude_modules are not valid ({error}).") from error


def _rank_and_scale(peft: Config, module: str | None = None) -> tuple[int, float]:
    """Returns a module's rank and the factor on its update. Without a module, it returns the adapter's defaults."""

    def look_up(option: str, default: Any) -> Any:
        for pattern, value in (peft.get(option) or {}).items():
            if module and re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return default

    try:
        rank = look_up("rank_pattern", peft.get("r", 8))
        alpha = look_up("alpha_pattern", peft.get("lora_alpha", 8))
        divisor = math.sqrt(rank) if peft.get("use_rslora") else rank
        return rank, alpha / divisor
    except (re.error, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise BridgeError(f"The adapter's r, lora_alpha or their patterns are not valid ({error}).") from error


def _resolve_tying(weights: dict[str, np.ndarray], peft: Config, config: Config) -> dict[str, np.ndarray]:
    """Makes a tied model's head follow the adapted embedding exactly when it does so in PEFT."""
    if "embed_tokens.lora_A" in weights or "lm_head.lora_A" in weights:
        return _untie_for_lora(weights, config)
    if EMBEDDING not in weights:
        return weights
    if HEAD in weights:
        if np.array_equal(weights[HEAD], weights[EMBEDDING]) and "lm_head.rows" not in weights:
            return {name: array for name, array in weights.items() if name != HEAD}
        return weights
    # PEFT unties an embedding in modules_to_save from the head, unless ensure_weight_tying is set.
    saved_modules = {name.rpartition(".")[2] for name in peft.get("modules_to_save") or ()}
    if peft.get("ensure_weight_tying") or saved_modules.isdisjoint(_EMBEDDING_MODULES):
        return weights
    if not family_of(config).causal:
        raise BridgeError("The adapter trains BERT's embedding separately from its head. Merge it with PEFT first.")
    return _with_untied_head(weights, config)


def _untie_for_lora(weights: dict[str, np.ndarray], config: Config) -> dict[str, np.ndarray]:
    """Unties the embedding and the head, which LoRA updates separately."""
    if not family_of(config).causal or "embed_tokens.rows" in weights or "lm_head.rows" in weights:
        raise BridgeError(
            "The adapter has LoRA on a tied embedding or head. That is not supported for BERT, or together with "
            "trainable_token_indices. Merge it with PEFT first."
        )
    # PEFT may save the frozen matrix under the adapted module. Being tied, it is the base of both modules.
    frozen = weights.get(EMBEDDING if "embed_tokens.lora_A" in weights else HEAD)
    if frozen is not None:
        weights = {EMBEDDING: frozen, HEAD: frozen, **weights}
    return _with_untied_head(weights, config)


def _with_untied_head(weights: dict[str, np.ndarray], config: Config) -> dict[str, np.ndarray]:
    """Adds an empty set of rows for the head. It changes no value, but stops the head from following the embedding."""
    no_rows = {"lm_head.rows": np.empty((0, config["hidden_size"]), np.float32), "lm_head.ids": np.empty(0, np.int32)}
    return no_rows | weights


# Both directions


def _adaptable_tensors(config: Config) -> dict[str, TensorSpec]:
    """Returns the model's tensors by name, without the experts. A causal model's head is included even if tied."""
    family = family_of(config)
    if family.causal:
        config = {**config, "tie_word_embeddings": False}
    return {spec.name: spec for spec in family.table(config) if len(spec.keys) <= 1 and not spec.is_stack}


def _peft_module(spec: TensorSpec) -> str:
    """Returns the name of the PyTorch module that holds a tensor."""
    return torch_keys(spec, stored_keys=())[0].rpartition(".")[0]
