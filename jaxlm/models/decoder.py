"""The decoder-only transformer: an embedding, a stack of layers and an output head.

Every causal model family uses this one class. Its entry in `config/families.py` says which token mixer, MLP and
norms its layers have.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.config.families import LayerSpec
from jaxlm.errors import UserError
from jaxlm.models.attention import GroupedQueryAttention, attention_cost
from jaxlm.models.base import Hidden, LanguageModel
from jaxlm.models.execution import Execution, Workload
from jaxlm.models.families.deepseek import LatentAttention
from jaxlm.models.families.latent_moe import SimpleLatentAttention, SimpleRouter
from jaxlm.models.families.lfm2 import ShortConv
from jaxlm.models.families.qwen3_5 import GatedAttention, GatedDeltaNet
from jaxlm.models.layers import NORMS, Embedding, GatedGeluMLP, GatedMLP, GeluMLP, Linear, dropout, fold_in
from jaxlm.models.mixers import AttentionInputs, LayerCache, Mixer, MixerCost
from jaxlm.models.moe import MixtureOfExperts, Router, Routing
from jaxlm.models.remat import run_layer, save_for_backward
from jaxlm.models.rope import make_rotation
from jaxlm.models.scan import LayerIndex, run_layers


class _NormNames(NamedTuple):
    """Hugging Face's name for the norm at each place in a layer, or None where the layer has no norm."""

    before_attention: str | None = None
    after_attention: str | None = None
    before_mlp: str | None = None
    after_mlp: str | None = None


# The place of `post_attention_layernorm` differs between families.
_NORM_NAMES = {
    "pre": _NormNames(before_attention="input_layernorm", before_mlp="post_attention_layernorm"),
    "post": _NormNames(after_attention="post_attention_layernorm", after_mlp="post_feedforward_layernorm"),
    "both": _NormNames(
        before_attention="input_layernorm",
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    ),
}
# Each kind of token mixer, with Hugging Face's name for it in a layer.
_MIXERS: dict[str, tuple[str, Callable[[ModelConfig], Mixer]]] = {
    "grouped": ("self_attn", GroupedQueryAttention),
    "gated": ("self_attn", GatedAttention),
    "latent": ("self_attn", LatentAttention),
    "simple_latent": ("self_attn", SimpleLatentAttention),
    "delta_net": ("linear_attn", GatedDeltaNet),
    "short_conv": ("conv", ShortConv),
}
_MLPS: dict[str, Callable[[ModelConfig], Callable[..., Any]]] = {
    "swiglu": lambda config: GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias),
    "gelu": lambda config: GeluMLP(config.hidden_size, config.intermediate_size),
    "geglu": lambda config: GatedGeluMLP(config.hidden_size, config.intermediate_size),
    "tanh_gelu": lambda config: GeluMLP(config.hidden_size, config.intermediate_size, approximate=True),
    "experts": lambda config: MixtureOfExperts(config, Router(config)),
    "simple_experts": lambda config: MixtureOfExperts(config, SimpleRouter(config), config.n_shared_experts),
}


class DecoderLayer(nnx.Module):
    """One transformer block: a token mixer, such as attention, and an MLP, each added to the residual stream."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        spec = config.layer(index)
        self.mixer_name, make_mixer = _MIXERS[spec.mixer]
        setattr(self, self.mixer_name, make_mixer(config))
        self.mlp = _MLPS[spec.mlp](config)
        self.norm_names = _NORM_NAMES[config.family.norms]
        for name in self.norm_names:
            if name is not None:
                setattr(self, name, NORMS[config.family.norm](config.hidden_size, config.rms_norm_eps))
        self.dropout_rate = config.dropout
        self.is_parallel = config.if_read("use_parallel_residual", False)
        self.residual_multiplier = config.if_read("residual_multiplier", 1)

    @property
    def mixer(self) -> Mixer:
        if self.mixer_name != "self_attn" and hasattr(self, "self_attn"):
            raise UserError(
                f"A layer has both {self.mixer_name} and self_attn, and would never call self_attn. "
                f"Assign your module to layer.{self.mixer_name} instead."
            )
        return getattr(self, self.mixer_name)

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache
    ) -> tuple[Float[Array, "batch time embed"], LayerCache, Routing | None]:
        norms = self.norm_names
        layer_input = x
        with jax.named_scope("attention"):
            normed = self._norm(norms.before_attention, x, inputs)
            update, cache = self.mixer(normed, inputs, cache)
            update = dropout(update, self.dropout_rate, fold_in(inputs.dropout_keys, 0))
            update = self._norm(norms.after_attention, update, inputs)
            x = save_for_backward(self._add(x, update))
        with jax.named_scope("mlp"):
            normed = self._norm(norms.before_mlp, layer_input if self.is_parallel else x, inputs)
            routing = None
            if isinstance(self.mlp, MixtureOfExperts):
                update, routing = self.mlp(normed, inputs.execution.experts)
            else:
                update = self.mlp(normed)
            update = dropout(update, self.dropout_rate, fold_in(inputs.dropout_keys, 1))
            update = self._norm(norms.after_mlp, update, inputs)
            x = self._add(x, update)
        return x, cache, routing

    def _add(
        self, x: Float[Array, "batch time embed"], update: Float[Array, "batch time embed"]
    ) -> Float[Array, "batch time embed"]:
        if self.residual_multiplier != 1:
            update = update.astype(jnp.float32) * self.residual_multiplier  # 16 bits would round the multiplier
        return x + update.astype(x.dtype)

    def _norm(
        self, name: str | None, x: Float[Array, "batch time embed"], inputs: AttentionInputs
    ) -> Float[Array, "batch time embed"]:
        if name is None:
            return x
        normed = getattr(self, name)(x)
        # On a CPU or in a scan, recomputing the norm in the backward pass costs less than saving it.
        if inputs.execution.on_cpu or inputs.execution.scan_layers:
            return normed
        return save_for_backward(normed)


class Decoder(LanguageModel):
    """A causal language model of the config's family. You may replace any of its modules with your own.

    A new `Decoder` holds only the shapes of its weights. Training or loading fills in the values.
    """

    def __init__(self, config: ModelConfig, execution: Execution | None = None) -> None:
        super().__init__(config, execution)
        family = config.family
        width = config.hidden_size
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.layers = nnx.List([DecoderLayer(config, index) for index in range(config.num_hidden_layers)])
        self.norm = NORMS[family.norm](width, config.rms_norm_eps) if family.final_norm else None
        if config.tie_word_embeddings:
            self.lm_head = None
        else:
            self.lm_head = Linear(width, config.vocab_size, bias="head" in family.biases, role="head")
        if family.learned_positions:
            self.embed_positions = Embedding(config.max_position_embeddings, width, role="table")
        if family.scaled_init:  # as in GPT-2, the projections into the residual stream start smaller
            for path, module in nnx.iter_modules(self.layers):
                if isinstance(module, Linear) and path[-1] in ("o_proj", "down_proj"):
                    module.weight.set_metadata(std_factor=(2 * config.num_hidden_layers) ** -0.5)

    def hidden(
        self,
        x: Float[Array, "batch time embed"],
        positions: Int[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        cache: list[LayerCache] | None = None,
        dropout_keys: Key[Array, " batch"] | None = None,
        branch_ids: Int[Array, "batch time"] | None = None,
        lengths: Int[Array, " batch"] | None = None,
    ) -> Hidden:
        config = self.config
        if positions is None:
            positions = jnp.arange(x.shape[1])[None]
        if config.family.learned_positions:
            x = (x + self.embed_positions(positions)).astype(x.dtype)
        x = dropout(x, config.embedding_dropout, fold_in(dropout_keys, config.num_hidden_layers))
        rope_kinds = sorted({spec.rope for spec in config.layers})
        rotations = {kind: make_rotation(config, positions, kind) for kind in rope_kinds}

        def call_layer(layer: DecoderLayer, spec: LayerSpec, index: LayerIndex, x: Array) -> tuple[Array, tuple]:
            inputs = AttentionInputs(
                positions=positions,
                segment_ids=segment_ids,
                rotate=rotations[spec.rope],
                dropout_keys=fold_in(dropout_keys, index),
                execution=self.execution,
                window=spec.window,
                scale=spec.scale,
                branch_ids=branch_ids,
                lengths=lengths,
            )
            layer_cache = cache[index] if cache else None
            x, layer_cache, routing = run_layer(self.execution, index, layer, x, inputs, layer_cache)
            return x, (layer_cache, routing)

        scan = self.execution.scan_layers and not cache  # in decoding, a loop's copies of the weights would dominate
        x, outputs = run_layers(call_layer, self.layers, config.layers, x, scan)
        if self.norm is not None:
            x = _apply_norm(self.norm, x)
        if config.reads("logits_scaling"):  # dividing the head's input divides the logits, in the fused losses too
            x /= config.logits_scaling
        new_cache = [layer_cache for layer_cache, _ in outputs]
        routings = {index: routing for index, (_, routing) in enumerate(outputs) if routing is not None}
        return Hidden(x, new_cache, routings)

    def mixer_costs(self, workload: Workload) -> list[MixerCost]:
        """A mixer that has no method `cost` is taken to be attention, with the config's sizes and the run's kernel."""
        costs = []
        for index, layer in enumerate(self.layers):
            mixer: Any = getattr(layer, "mixer", None)  # the user may have replaced the whole layer
            if hasattr(mixer, "cost"):
                costs.append(mixer.cost(workload.time, self.execution.dtype))
            else:
                costs.append(attention_cost(self.config, index, self.execution, workload))
        return costs


@jax.jit  # see `runs_layer_by_layer`
def _apply_norm(
    norm: Callable[[Array], Array], x: Float[Array, "batch time embed"]
) -> Float[Array, "batch time embed"]:
    return norm(x)
