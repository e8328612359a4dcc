"""`StoredModel`, a model whose weights have not been read yet, and the changes that can be applied to one.

Every format is opened as a `StoredModel`, and every export starts from one. A change wraps the model's `read`, so it is
applied to one tensor at a time, when that tensor is needed.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

import bridge
import bridge.schedulers
from jaxlm.config import Config, DataConfig, ModelConfig, updated
from jaxlm.config.model import ORIGINAL_CONTEXT, TOKEN_IDS, keep_original_context
from jaxlm.config.values import differences
from jaxlm.errors import UserError
from jaxlm.models.adapters import PROMPT
from jaxlm.runs.folder import RunFolder
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

Tensors = Mapping[str, np.ndarray]
TensorChange = Callable[[str, np.ndarray], np.ndarray]
"""Takes a tensor's name and value, and returns its new value."""

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
VOCABULARY_TENSORS = (EMBEDDING, HEAD, "lm_head.bias")
"""The tensors that have one row for each token."""

WEIGHTS_ONLY_HINT = "\nAdd --weights-only to continue without the optimizer's state."


class TrainingState(NamedTuple):
    """The state of a model's optimizer and scheduler, in the form that the bridge converts."""

    adamw: bridge.AdamW
    layout: bridge.Layout | None
    step: int | None = None
    """A run's position in its schedule. It is None for a PyTorch file, whose position is in `layout.scheduler`."""
    clip_norm: float | None = None
    schedule: bridge.schedulers.Schedule | None = None
    """A PyTorch file's learning-rate schedule, if the file describes it."""


class Lineage(NamedTuple):
    """Where a model comes from, for its model card."""

    sentences: tuple[str, ...] = ()
    """The model's history, in Markdown."""
    base_models: tuple[str, ...] = ()
    """The Hub ids of the models that it was made from."""
    data_sets: tuple[str, ...] = ()
    """The Hub ids of the data sets that it was trained on."""


class Adapter(NamedTuple):
    """LoRA or a soft prompt, with the settings that were stored beside it."""

    weights: Tensors
    """The adapter's tensors, under the names that `bridge.adapters` lists."""
    scale: float = 1.0
    """The factor on LoRA's updates."""
    find_base: Callable[[], str | None] = lambda: None
    """Returns the folder or `ID@COMMIT` from which transformers would load exactly the adapter's base model."""
    tokenizer: Tokenizer | None = None
    data: DataConfig | None = None
    """The data settings that the adapter was trained with, if they are known."""
    chat_template: str | None = None
    end_ids: tuple[int, ...] = ()
    """The end tokens in the generation_config.json of a PEFT folder."""
    config: ModelConfig | None = None
    """If the adapter comes from a run, the config of the model that it was trained on."""
    changes: tuple[str, ...] = ()
    """What that run changed in its base model. See `StoredModel.changes`."""


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    tokenizer: Tokenizer | None
    read: Callable[[], Tensors]
    """Returns the weights under jaxlm's names, in their stored dtypes. No weight is downloaded or read before then."""
    read_training_state: Callable[[], TrainingState | None] = lambda: None
    layout: bridge.Layout | None = None
    """The structure of the PyTorch file that the model came from, which an export to PyTorch repeats."""
    generation_config: dict[str, Any] = field(default_factory=dict)
    lineage: Lineage = Lineage()  # noqa: RUF009 - it is a tuple
    data: DataConfig | None = None
    """The data settings of the run that the model comes from."""
    adapter: Adapter | None = None
    """`read` returns the weights with LoRA merged in. A soft prompt is only here."""
    pinned: str | None = None
    """`ID@COMMIT`, if the Hub holds exactly these weights, so that a run need not store a copy."""
    path: str | None = None
    """The absolute path of the Hugging Face folder that was opened, or `ID@COMMIT` for a Hub model that was resized."""
    step: int | None = None
    """The step of the checkpoint, if the model comes from a run."""
    run_folder: RunFolder | None = None
    """The folder of that run, or a downloaded copy of it."""
    own_model: str | None = None
    """The name of the user's code that computes the model, if it is not one of the built-in families."""
    changes: tuple[str, ...] = ()
    """Why the model's outputs differ from those of the model that was opened: config fields, or `tokenizer`."""
    new_tokens: tuple[int, ...] = ()
    """The ids of the tokens that another tokenizer or `jaxlm vocab` has added. Their rows have never been trained."""
    is_tokenizer_guessed: bool = False
    """Whether the tokenizer was merely found beside the model's file."""

    @property
    def prompt(self) -> np.ndarray | None:
        return self.adapter.weights.get(PROMPT) if self.adapter else None

    @property
    def context(self) -> int:
        """The most tokens that the model can read, besides its soft prompt."""
        return self.config.max_position_embeddings - (0 if self.prompt is None else len(self.prompt))

    @property
    def prompt_task(self) -> Literal["text", "chat"]:
        """`text` for a run that was last trained on running text, which continues a prompt. Other models answer it."""
        if self.run_folder and self.step is not None and self.run_folder.progress(self.step).before_first_step:
            return "chat"  # an imported run has only the default data settings
        return "text" if self.data and self.data.task in ("text", "raw_prompt") else "chat"

    @property
    def hub_id(self) -> str | None:
        """The Hub id that the model was downloaded from."""
        is_from_run = self.step is not None  # a run's lineage names its base, which is a different model
        if is_from_run or not self.lineage.base_models:
            return None
        return self.lineage.base_models[0]

    def map_weights(self, change: TensorChange) -> "StoredModel":
        """Returns a model whose tensors pass through `change` as they are read."""
        return dataclasses.replace(self, read=lambda: map_tensors(self.read(), change))

    def require_tokenizer(self, ref: object) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{ref} holds no tokenizer. Name one with --tokenizer.")
        return self.tokenizer

    def require_built_in(self, ref: object, remedy: str) -> None:
        if self.own_model:
            raise UserError(f"{ref} is computed by code of its own ({self.own_model}), which is not stored. {remedy}")

    def warn_if_untrained(self, destination: str) -> None:
        """Only a Hugging Face folder records which tokens are new."""
        if self.new_tokens:
            log.warning(
                "The model has %d tokens that it has not learnt yet, which %s does not record. To teach it those, "
                "train from the original folder with --init-from.",
                len(self.new_tokens),
                destination,
            )

    def require_no_prompt(self, ref: object) -> None:
        if self.prompt is not None:
            raise UserError(
                f"{ref} is a soft prompt. Start from its base model, and give the prompt as --adapter.init-prompt."
            )


# Tensors and errors


def map_tensors(tensors: Tensors, change: TensorChange) -> Tensors:
    def load(name: str) -> np.ndarray:
        return change(name, tensors[name])

    return bridge.LazyTensors({name: functools.partial(load, name) for name in tensors})


def loaders_of(tensors: Tensors) -> dict[str, Callable[[], np.ndarray]]:
    """Returns a function for each tensor that reads it."""
    return {name: functools.partial(tensors.__getitem__, name) for name in tensors}


@contextlib.contextmanager
def translate_errors(ref: object, remedy: str = "") -> Iterator[None]:
    """Turns the bridge's errors into `UserError`s that name the model."""
    try:
        yield
    except bridge.BridgeError as error:
        raise UserError(f"{ref}: {error}{remedy}") from error


def translate_read_errors(tensors: Tensors, ref: object) -> Tensors:
    """Applies `translate_errors` to lazy tensors, whose faults show only when they are read."""

    def load(name: str) -> np.ndarray:
        with translate_errors(ref):
            return tensors[name]

    return bridge.LazyTensors({name: functools.partial(load, name) for name in tensors})


# Configs


def override_config(config: ModelConfig, overrides: Mapping[str, object]) -> ModelConfig:
    """Changes a trained model's config. If the context grows, RoPE scaling starts from the context that it had."""
    changed = updated(config, overrides, "model.")
    if ORIGINAL_CONTEXT.removeprefix("model.") not in overrides:
        changed = keep_original_context(config, changed)
    changed.check()
    return changed


def list_changes(before: ModelConfig, after: ModelConfig) -> tuple[str, ...]:
    """Lists the fields in which two configs differ, if they make the same weights give different logits."""
    harmless = {*TOKEN_IDS, "initializer_range", "dropout", "embd_pdrop"}
    if before.reads("rope_theta"):  # with RoPE, no weight depends on the length of the context
        harmless.add("max_position_embeddings")
    if before.layers == after.layers:
        harmless |= {"layer_types", "no_rope_layers"}

    changes = []
    for name in differences(_with_implied_fields(before), _with_implied_fields(after)):
        is_read = before.reads(name) or after.reads(name)
        if is_read and name not in harmless:
            changes.append(name)
    return tuple(changes)


def _with_implied_fields(config: ModelConfig) -> ModelConfig:
    """Fills in the fields whose default follows from others, so that stating such a default is not a difference."""
    original_context = config.original_context if config.rope_type in ("llama3", "yarn") else None
    return dataclasses.replace(
        config,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
        rope_original_max_position_embeddings=original_context,
    )


def with_schedule(config: Config, schedule: bridge.schedulers.Schedule) -> Config:
    """Returns a config that follows the schedule of a PyTorch scheduler."""
    settings = {"optimizer.lr": schedule.peak, "train.steps": schedule.steps, "schedule": schedule.settings}
    return updated(config, settings)


# Changes to the weights


def grow_vocabulary(model: StoredModel, size: int) -> StoredModel:
    """Adds rows until there are `size`. Each is the mean of the old rows, which barely changes the predictions."""
    added = size - model.config.vocab_size
    if added <= 0:
        return model

    def pad(name: str, array: np.ndarray) -> np.ndarray:
        if name not in VOCABULARY_TENSORS:
            return array
        mean = array.mean(axis=0, dtype=np.float32, keepdims=True).astype(array.dtype)
        return np.concatenate([array, mean.repeat(added, axis=0)])

    config = dataclasses.replace(model.config, vocab_size=size)
    return dataclasses.replace(model.map_weights(pad), config=config, pinned=None, path=model.path or model.pinned)


def untie_head(model: StoredModel) -> StoredModel:
    """Returns an equivalent model whose head is a copy of its embedding."""
    if not model.config.tie_word_embeddings:
        return model

    def read() -> Tensors:
        loaders = loaders_of(model.read())
        loaders[HEAD] = loaders[EMBEDDING]
        return bridge.LazyTensors(loaders)

    config = dataclasses.replace(model.config, tie_word_embeddings=False)
    return dataclasses.replace(model, config=config, read=read, pinned=None)


def with_attention_bias(model: StoredModel) -> StoredModel:
    """Returns an equivalent model with `attention_bias`. The biases that it lacked are zero."""
    config = model.config
    q_width = config.num_attention_heads * config.head_size
    kv_width = config.kv_heads * config.head_size
    widths = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width, "o_proj": config.hidden_size}

    def read() -> Tensors:
        weights = model.read()
        dtype = weights["norm.weight"].dtype
        loaders = loaders_of(weights)
        for index in range(config.num_hidden_layers):
            for projection, width in widths.items():
                zeros = functools.partial(np.zeros, width, dtype)
                loaders.setdefault(f"layers.{index}.self_attn.{projection}.bias", zeros)
        return bridge.LazyTensors(loaders)

    return dataclasses.replace(model, config=dataclasses.replace(config, attention_bias=True), read=read, pinned=None)


def interleave_rope(model: StoredModel) -> StoredModel:
    """Returns an equivalent DeepSeek whose RoPE rotates adjacent channels together, instead of two halves.

    For example, rotary channels in the order x0 x1 y0 y1 are put in the order x0 y0 x1 y1.
    """
    config = model.config
    if config.rope_interleave:
        return model
    rotary = config.qk_rope_head_dim
    # The rotary channels are the last rows of each query head, and the rows that follow the key-value latent.
    block_sizes = {
        "q_proj": config.head_size,
        "q_b_proj": config.head_size,
        "kv_a_proj_with_mqa": config.kv_lora_rank + rotary,
    }

    def reorder(name: str, array: np.ndarray) -> np.ndarray:
        module = name.split(".")[-2]
        if module not in block_sizes:
            return array
        order = np.arange(len(array)).reshape(-1, block_sizes[module])
        halves = order[:, -rotary:].reshape(-1, 2, rotary // 2)
        order[:, -rotary:] = halves.mT.reshape(-1, rotary)
        return array[order.ravel()]

    return dataclasses.replace(model.map_weights(reorder), config=dataclasses.replace(config, rope_interleave=True))
