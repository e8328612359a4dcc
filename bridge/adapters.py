"""LoRA and soft prompts, to and from PEFT's config and tensors.

A soft prompt is `prompt.weight`. LoRA is each matrix's `lora_A` and `lora_B`, any tensors of the model that it replaces
whole, and `rows` to put at `ids` in `embed_tokens` or `lm_head`. DoRA adds a `magnitude`: the norms that the updated
matrix is scaled to, along the axis on which it has a length of 1. In a tied model the head follows the embedding,
unless the adapter has something for `lm_head`.
"""

import logging
import math
import re
from typing import Any

import numpy as np

from bridge.configs import family_of
from bridge.errors import BridgeError, some
from bridge.families.table import Config, Entry
from bridge.tensors import HEAD, Tensors, bare, stored_as

log = logging.getLogger(__name__)

PROMPT = "prompt.weight"
_EMBEDDING = "embed_tokens.weight"
_PREFIX = "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"
_EMBEDDING_MODULES = ("embed_tokens", "word_embeddings", "wte")
_LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_UNSUPPORTED = (
    "layer_replication", "alora_invocation_tokens", "lora_bias", "target_parameters", "use_qalora", "use_bdlora",
    "arrow_config", "kasa_config",
)  # fmt: skip
# Those that are read, those that the tensors show, and those that matter only to training.
_UNDERSTOOD = (
    "peft_type", "r", "lora_alpha", "use_rslora", "init_lora_weights", "trainable_token_indices", "ensure_weight_tying",
    "task_type", "base_model_name_or_path", "revision", "target_modules", "exclude_modules", "modules_to_save", "bias",
    "layers_to_transform", "layers_pattern", "modules_to_tie", "peft_version", "inference_mode", "auto_mapping",
    "lora_dropout", "megatron_core", "megatron_config", "qalora_group_size", "runtime_config", "eva_config",
    "loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config", "rank_pattern", "alpha_pattern",
    "fan_in_fan_out", "use_dora", "target_modules_to_tie",
)  # fmt: skip


def adapter_to_peft(weights: Tensors, scale: float, config: Config, base: str | None) -> tuple[dict[str, Any], Tensors]:
    """`scale` multiplies the product of `lora_A` and `lora_B`."""
    if family_of(config).architecture is None:
        raise BridgeError(f"PEFT adapts transformers' models, and none computes {config['model_type']}.")
    causal = family_of(config).causal
    peft: dict[str, Any] = {"base_model_name_or_path": base, "inference_mode": True}
    if PROMPT in weights:
        length, width = weights[PROMPT].shape
        peft |= {"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM" if causal else "FEATURE_EXTRACTION"}
        peft |= {"num_virtual_tokens": length, "token_dim": width, "num_transformer_submodules": 1}
        return peft, {"prompt_embeddings": weights[PROMPT]}

    if any(name.endswith(".magnitude") or (name.endswith(".lora_A") and "layers." not in name) for name in weights):
        raise BridgeError("DoRA, and LoRA outside the layers, are read from PEFT but not written. Use its own folder.")
    entries, is_tied = _entries(config), config["tie_word_embeddings"]
    if is_tied and _EMBEDDING in weights and not causal:
        raise BridgeError("PEFT would leave BERT's head as it was, and not tied to the trained embedding.")
    weights = {**weights, HEAD: weights[_EMBEDDING]} if is_tied and _EMBEDDING in weights else weights
    tensors, whole, indices = {}, set(), {}
    updates: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for name, array in weights.items():
        module, _, part = name.rpartition(".")
        entry = entries.get(name) or entries[f"{module}.weight"]
        theirs = _name_module(entry)
        if part == "lora_A":
            updates.setdefault(theirs, []).append((array, _widen(weights[f"{module}.lora_B"], entry)))
        elif part == "rows" and len(array):
            tensors[f"{theirs}.{_ROWS}"], indices[theirs] = array, weights[f"{module}.ids"].tolist()
        elif part in ("weight", "bias"):
            if not entry.keys:
                raise BridgeError(f"PEFT cannot hold {module} whole, as it is only a part of {theirs} there.")
            tensors[f"{theirs}.{part}"] = np.ascontiguousarray(array.T) if entry.transposed else array
            whole.add(theirs)
    for theirs, pairs in updates.items():  # those of one fused projection add up to one update, of a higher rank
        tensors[f"{theirs}.lora_A.weight"] = np.concatenate([a for a, _ in pairs])
        tensors[f"{theirs}.lora_B.weight"] = np.concatenate([b for _, b in pairs], axis=1)
    ranks = {theirs: len(tensors[f"{theirs}.lora_A.weight"]) for theirs in updates}
    rank = min(ranks.values())
    peft |= {"peft_type": "LORA", "task_type": "CAUSAL_LM" if causal else None, "r": rank, "lora_alpha": scale * rank}
    peft["target_modules"] = sorted(updates)
    if others := {theirs: own for theirs, own in ranks.items() if own != rank}:
        peft |= {"rank_pattern": others, "alpha_pattern": {theirs: scale * own for theirs, own in others.items()}}
    peft |= {"fan_in_fan_out": True} if any(entry.transposed for entry in entries.values()) else {}
    peft |= {"modules_to_save": sorted(whole)} if whole else {}
    peft |= {"trainable_token_indices": indices} if indices else {}
    peft |= {"ensure_weight_tying": True} if is_tied and _EMBEDDING in weights else {}
    return peft, {_PREFIX + key: array for key, array in tensors.items()}


def adapter_from_peft(peft: Config, tensors: Tensors, config: Config) -> tuple[dict[str, np.ndarray], float]:
    """The weights by jaxlm's names, and LoRA's scale."""
    if peft.get("peft_type") == "PROMPT_TUNING" and list(tensors) == ["prompt_embeddings"]:
        return {PROMPT: tensors["prompt_embeddings"]}, 1.0
    if peft.get("peft_type") != "LORA":
        raise BridgeError(
            f"The adapter is {peft.get('peft_type')} of {some(tensors)}. Plain LORA and PROMPT_TUNING are read."
        )
    _check_options(peft)
    tensors = _keep_targets(peft, tensors, config)
    entries, scale = _entries(config), _read_scale(peft, "")[1] or 1.0
    keys = {bare(key.removeprefix(_PREFIX)): key for key in tensors}
    unread = dict(keys)

    def take(*names: str) -> np.ndarray | None:
        """The first that is there. PEFT may store a tensor again under its other names."""
        found = [name for name in map(bare, names) if name in keys]
        for name in found:
            unread.pop(name, None)
        return tensors[keys[found[0]]] if found else None

    weights: dict[str, np.ndarray | None] = {}
    for name, entry in entries.items():
        (module, _, part), theirs = name.rpartition("."), _name_module(entry)
        wrappers = ("", "modules_to_save.", "base_layer.", "token_adapter.base_layer.", "original_module.")
        whole = take(*(f"{theirs}.{wrapper}{part}" for wrapper in wrappers))
        weights[name] = None if whole is None else _narrow(whole.T if entry.transposed else whole, entry)
        if name in (_EMBEDDING, HEAD):
            weights[f"{module}.rows"] = rows = take(f"{theirs}.{_ROWS}")
            weights[f"{module}.ids"] = None if rows is None else _read_ids(peft, theirs, len(rows))
        if len(entry.shape) != 2:
            continue
        a, b = (take(f"{theirs}.lora_{side}.weight") for side in "AB")
        by_id, by_channel = (take(f"{theirs}.lora_embedding_{side}") for side in "AB")
        is_embedding = by_id is not None and by_channel is not None
        if by_id is not None and by_channel is not None:  # PEFT updates an embedding as a transposed matrix
            a, b = by_channel.T, by_id.T
        if a is None and b is None:
            continue
        (rank, own_scale), (outputs, inputs) = _read_scale(peft, theirs), entry.shape
        outputs *= 1 if entry.keys or not entry.fused else entry.fused.parts
        if name in (_EMBEDDING, HEAD) and whole is not None:  # the vocabulary may have grown
            outputs = len(whole)
        if a is None or b is None or (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
            raise BridgeError(f"The adapter's {theirs} does not fit this model's {outputs} x {inputs}, at rank {rank}.")
        b = b if own_scale == scale else b.astype(np.float32) * np.float32(own_scale / scale)
        weights[f"{module}.lora_A"], weights[f"{module}.lora_B"] = a, _narrow(b, entry)
        if peft.get("use_dora"):
            norms = take(f"{theirs}.lora_magnitude_vector", f"{theirs}.lora_magnitude_vector.weight")
            if norms is None or norms.shape != (inputs if is_embedding else outputs,):
                raise BridgeError(f"The adapter sets use_dora, but has no magnitudes that fit its {theirs}.")
            weights[f"{module}.magnitude"] = norms[None] if is_embedding else _narrow(norms[:, None], entry)
    found = {name: array for name, array in weights.items() if array is not None}
    if unread:
        raise BridgeError(f"The adapter has tensors that this model has no place for: {some(unread.values())}.")
    if not any(name.endswith("lora_A") for name in found):
        raise BridgeError("The adapter has no LoRA for any module that its target_modules name.")
    return _settle_tying(found, peft, config) if config["tie_word_embeddings"] else found, scale


def _check_options(peft: Config) -> None:
    if used := [option for option in _UNSUPPORTED if peft.get(option)]:
        raise BridgeError(f"The adapter uses {used[0]}, which is not supported. Merge it with PEFT first.")
    start = peft.get("init_lora_weights", True)
    if str(start).lower() not in _LEAVE_THE_BASE:
        raise BridgeError(
            f"The adapter has init_lora_weights {start!s:.40}, so it adds to a base that PEFT has changed. Save "
            "it with path_initial_model_for_weight_conversion, which makes it plain LoRA, or merge it with PEFT first."
        )
    if unknown := [option for option, value in peft.items() if value and option not in _UNDERSTOOD]:
        raise BridgeError(
            f"The adapter's config sets {some(unknown)}, which is not known here and may change the model. Merge it "
            "with PEFT first or, if that matters only to training, remove it from adapter_config.json."
        )


def _keep_targets(peft: Config, tensors: Tensors, config: Config) -> Tensors:
    """As in PEFT, a module that was taken out of the config after training stays as the base has it."""
    modules = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    last = config["num_hidden_layers"] - 1
    in_last_layer = {re.sub(r"\.\d+\.", f".{last}.", module, count=1) for module in modules}
    in_model = {bare(_name_module(entry)) for entry in _entries(config).values()}
    untrained = [module for module in in_last_layer - modules if bare(module) in in_model]
    try:
        skipped = {module for module in modules if not _is_target(peft, module)}
        missing = [module for module in untrained if _is_target(peft, module)]
    except (re.error, TypeError) as error:
        raise BridgeError(f"The adapter's target_modules or exclude_modules are not usable ({error}).") from error
    if missing:
        raise BridgeError(
            f"The adapter has no weights for its target {some(missing)}, so it was made for a model of fewer layers. "
            "Give it that model, or list its layers as layers_to_transform in adapter_config.json."
        )
    if peft.get("ensure_weight_tying") and config["tie_word_embeddings"]:  # the two are adapted if either is named
        tied = {module for module in modules if module.rpartition(".")[2] in (*_EMBEDDING_MODULES, "lm_head")}
        skipped -= tied if tied - skipped else set()
    if skipped:
        log.info("The adapter's config leaves out %s, so those are skipped, as in PEFT.", some(skipped))
    prefixes = tuple(f"{module}." for module in skipped)
    return {key: tensors[key] for key in tensors if not key.removeprefix(_PREFIX).startswith(prefixes)}


def _is_target(peft: Config, module: str) -> bool:
    """By PEFT's rules: a text is a regular expression, and a list has the ends of names."""

    def matches(names: Any) -> bool:
        if isinstance(names, str):
            return names.lower() == "all-linear" or re.fullmatch(names, module) is not None
        return any(f".{module}".endswith(f".{name}") for name in names or ())

    targets, layers = peft.get("target_modules") or "all-linear", peft.get("layers_to_transform")
    if matches(peft.get("exclude_modules")) or not matches(targets):
        return False
    if layers in (None, []) or (isinstance(targets, list) and module in targets):
        return True
    layer = re.search(r"\.(\d+)\.", module)
    return layer is not None and int(layer[1]) in np.ravel(layers)


def _read_scale(peft: Config, module: str) -> tuple[int, float]:
    """A module's rank, and what multiplies its update."""

    def look_up(patterns: str, usual: Any) -> Any:
        own = (
            x for key, x in (peft.get(patterns) or {}).items() if module and re.fullmatch(rf"(.*\.)?({key})", module)
        )
        return next(own, usual)

    try:
        rank, alpha = look_up("rank_pattern", peft.get("r", 8)), look_up("alpha_pattern", peft.get("lora_alpha", 8))
        return rank, alpha / (math.sqrt(rank) if peft.get("use_rslora") else rank)
    except (re.error, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise BridgeError(f"The adapter's r, lora_alpha or their patterns are not usable ({error}).") from error


def _name_module(entry: Entry) -> str:
    return stored_as(entry, ())[0].rpartition(".")[0]


def _narrow(array: np.ndarray, entry: Entry) -> np.ndarray:
    """From the rows of a fused projection to those of this part."""
    return array if entry.keys or not entry.fused else np.array_split(array, entry.fused.parts)[entry.fused.part]


def _widen(array: np.ndarray, entry: Entry) -> np.ndarray:
    """The other way, with zeros for the other parts."""
    if entry.keys or not entry.fused:
        return array
    return np.concatenate([array * (part == entry.fused.part) for part in range(entry.fused.parts)], dtype=array.dtype)


def _read_ids(peft: Config, module: str, count: int) -> np.ndarray:
    ids = peft.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((listed for name, listed in ids.items() if module.endswith(name)), None)
    if not isinstance(ids, list) or len(ids) != count or not all(type(x) is int and 0 <= x < 2**22 for x in ids):
        raise BridgeError(f"The adapter has {count} rows for {module}, and its trainable_token_indices do not match.")
    return np.array(ids, np.int32)


def _settle_tying(weights: dict[str, np.ndarray], peft: Config, config: Config) -> dict[str, np.ndarray]:
    """PEFT unties an embedding that it trains whole, unless it is told not to."""
    trained = [name.rpartition(".")[2] for name in peft.get("modules_to_save") or ()]
    if "embed_tokens.lora_A" in weights or "lm_head.lora_A" in weights:
        return _untie_for_lora(weights, config)
    if _EMBEDDING not in weights:
        return weights
    if HEAD in weights:
        is_same = np.array_equal(weights[HEAD], weights[_EMBEDDING]) and "lm_head.rows" not in weights
        return {name: x for name, x in weights.items() if name != HEAD} if is_same else weights
    if peft.get("ensure_weight_tying") or set(trained).isdisjoint(_EMBEDDING_MODULES):
        return weights
    if not family_of(config).causal:
        raise BridgeError("The adapter trains BERT's embedding apart from its head. Merge it with PEFT first.")
    return _with_own_head(weights, config)


def _untie_for_lora(weights: dict[str, np.ndarray], config: Config) -> dict[str, np.ndarray]:
    """LoRA updates each of the two apart. The frozen matrix that PEFT saves under it is that of both."""
    if not family_of(config).causal or "embed_tokens.rows" in weights or "lm_head.rows" in weights:
        raise BridgeError(
            "The adapter has LoRA on a tied embedding or head, in BERT or together with trainable_token_indices, "
            "which is not supported. Merge it with PEFT first."
        )
    frozen = weights.get(_EMBEDDING if "embed_tokens.lora_A" in weights else HEAD)
    shared = {} if frozen is None else {_EMBEDDING: frozen, HEAD: frozen}
    return _with_own_head(shared | weights, config)


def _with_own_head(weights: dict[str, np.ndarray], config: Config) -> dict[str, np.ndarray]:
    """An empty list of the head's rows changes none, but keeps the head from following the embedding."""
    no_rows = {"lm_head.rows": np.empty((0, config["hidden_size"]), np.float32), "lm_head.ids": np.empty(0, np.int32)}
    return no_rows | weights


def _entries(config: Config) -> dict[str, Entry]:
    """The model's tensors that are one key or a part of one, with a causal model's head whether or not it is tied."""
    family = family_of(config)
    table = family.table({**config, "tie_word_embeddings": False} if family.causal else config)
    return {entry.name: entry for entry in table if len(entry.keys) <= 1 and len(entry.shape) < 3}
