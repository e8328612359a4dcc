"""A model as it lies on disk, wherever it came from, and the changes that can be made on the way."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import bridge
from jaxlm.config import DataConfig, ModelConfig, updated
from jaxlm.config.model import ORIGINAL_CONTEXT, TOKEN_IDS, keep_original_context
from jaxlm.config.values import differences
from jaxlm.errors import UserError
from jaxlm.models.adapters import PROMPT
from jaxlm.tokenizer.base import Tokenizer

Tensors = Mapping[str, np.ndarray]

WITHOUT_OPTIMIZER = "\nAdd --weights-only to go on without the optimizer's state."


class Training(NamedTuple):
    """Where training stood, in PyTorch's terms."""

    adamw: bridge.AdamW
    layout: bridge.Layout | None
    step: int | None = None
    """The schedule's position. None: wherever the layout's scheduler stands."""
    clip_norm: float | None = None
    schedule: dict[str, Any] | None = None
    """The settings of its schedule, by dotted name, if the files beside it state them."""


class Lineage(NamedTuple):
    """Where a model comes from, for its card."""

    sentences: tuple[str, ...] = ()
    """In Markdown."""
    base_models: tuple[str, ...] = ()
    data_sets: tuple[str, ...] = ()
    """By their ids on the Hub."""


class Adapter(NamedTuple):
    weights: Mapping[str, np.ndarray]
    """As `bridge.adapter_to_peft` takes them."""
    scale: float = 1.0
    """Of LoRA's updates."""
    base: Callable[[], str | None] = lambda: None
    """Gives the folder, or ID@COMMIT, at which transformers finds its very model."""
    tokenizer: Tokenizer | None = None
    data: DataConfig | None = None
    """What it was trained with, if that is known."""
    chat_template: str | None = None
    end_ids: tuple[int, ...] = ()
    """From the files beside it."""
    config: ModelConfig | None = None
    changes: tuple[str, ...] = ()
    """If it comes from a run, the model that it was trained on, and that model's `changes`."""


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    tokenizer: Tokenizer | None
    read: Callable[[], Tensors]
    """Gives the weights by jaxlm's names, in their stored dtypes. Nothing is downloaded or read before."""
    training: Callable[[], Training | None] = lambda: None
    layout: bridge.Layout | None = None
    generation_config: dict[str, Any] = field(default_factory=dict)
    lineage: Lineage = Lineage()  # noqa: RUF009 - it is a tuple
    data: DataConfig | None = None
    """If it comes from a run, that run's."""
    adapter: Adapter | None = None
    """`read` includes LoRA, but not a prompt."""
    pinned: str | None = None
    """ID@COMMIT, if the Hub has just these weights."""
    path: str | None = None
    """The absolute path of the Hugging Face folder that it was opened from, or ID@COMMIT once it is not `pinned`."""
    step: int | None = None
    """The checkpoint of the run that it was opened from."""
    own_model: str | None = None
    """If the user's own code computes it, that code's name."""
    changes: tuple[str, ...] = ()
    """What makes it compute otherwise than the model that was opened: fields of the config, and `tokenizer`."""
    new_tokens: tuple[int, ...] = ()
    """The ids that another tokenizer has brought. Their rows have never been trained."""
    is_tokenizer_guessed: bool = False
    """Whether its tokenizer was only found beside its file."""

    @property
    def prompt(self) -> np.ndarray | None:
        return self.adapter.weights.get(PROMPT) if self.adapter else None

    @property
    def hub_id(self) -> str | None:
        """Where it was downloaded from. A run's lineage names its base, which is another model."""
        return next(iter(self.lineage.base_models), None) if self.step is None else None

    def require_tokenizer(self, ref: object) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{ref} holds no tokenizer. Name one with --tokenizer.")
        return self.tokenizer

    def require_built_in(self, ref: object, remedy: str) -> None:
        if self.own_model:
            raise UserError(f"{ref} is computed by code of its own ({self.own_model}), which is not stored. {remedy}")

    def require_no_prompt(self, ref: object) -> None:
        if self.prompt is not None:
            raise UserError(f"{ref} is a soft prompt. Start from its base model, and give it as --adapter.init-prompt.")


@contextlib.contextmanager
def translate_errors(ref: object, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except bridge.BridgeError as error:
        raise UserError(f"{ref}: {error}{remedy}") from error


def override_config(config: ModelConfig, overrides: Mapping[str, object]) -> ModelConfig:
    """For a model that has been trained with `config`. Under a longer context, RoPE stretches the one that it had."""
    changed = updated(config, overrides, "model.")
    if ORIGINAL_CONTEXT.removeprefix("model.") not in overrides:
        changed = keep_original_context(config, changed)
    changed.check()
    return changed


def list_changes(before: ModelConfig, after: ModelConfig) -> tuple[str, ...]:
    """The fields by which the same weights give other logits."""

    def spell_out(config: ModelConfig) -> ModelConfig:
        original = config.original_context if config.rope_type in ("llama3", "yarn") else None
        return dataclasses.replace(
            config,
            num_key_value_heads=config.kv_heads,
            head_dim=config.head_size,
            rope_original_max_position_embeddings=original,
        )

    idle = {*TOKEN_IDS, "initializer_range", "dropout", "embd_pdrop"}
    if before.reads("rope_theta"):  # no weight has that length
        idle.add("max_position_embeddings")
    if before.layers == after.layers:
        idle |= {"layer_types", "no_rope_layers"}
    names = differences(spell_out(before), spell_out(after))
    return tuple(name for name in names if name not in idle and (before.reads(name) or after.reads(name)))


def guard_tensors(tensors: Tensors, ref: object) -> Tensors:
    """The same tensors, with a fault that shows only on reading one reported as the user's to fix."""
    return bridge.LazyTensors({name: translate_errors(ref)(lambda name=name: tensors[name]) for name in tensors})


BY_TOKEN = ("embed_tokens.weight", "lm_head.weight", "lm_head.bias")


def grow_vocabulary(model: StoredModel, size: int) -> StoredModel:
    """New rows are the mean of the old, which barely moves the model's predictions."""
    more = size - model.config.vocab_size
    if more <= 0:
        return model

    def pad(tensors: Tensors, name: str) -> np.ndarray:
        array = tensors[name]
        if name not in BY_TOKEN:
            return array
        mean = array.mean(0, dtype=np.float32, keepdims=True).astype(array.dtype)
        return np.concatenate([array, mean.repeat(more, 0)])

    def read() -> Tensors:
        tensors = model.read()
        return bridge.LazyTensors({name: functools.partial(pad, tensors, name) for name in tensors})

    config = dataclasses.replace(model.config, vocab_size=size)
    return dataclasses.replace(model, config=config, read=read, pinned=None, path=model.path or model.pinned)


def untie_head(model: StoredModel) -> StoredModel:
    """The same model, with a head that is a copy of its embedding."""
    if not model.config.tie_word_embeddings:
        return model

    def read() -> Tensors:
        tensors = model.read()
        sources = {name: name for name in tensors} | {"lm_head.weight": "embed_tokens.weight"}
        return bridge.LazyTensors({name: functools.partial(tensors.__getitem__, x) for name, x in sources.items()})

    config = dataclasses.replace(model.config, tie_word_embeddings=False)
    return dataclasses.replace(model, config=config, read=read, pinned=None)
