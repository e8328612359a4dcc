"""The layers that jaxlm's models are built from, for use in your own models. docs/extending.md shows how."""

from jaxlm.models.attention import GroupedQueryAttention, attend
from jaxlm.models.decoder import Decoder
from jaxlm.models.layers import Embedding, GatedMLP, LayerNorm, Linear, RMSNorm
from jaxlm.models.mixers import AttentionInputs, MixerCost
from jaxlm.models.recurrent import CausalConv, recur
from jaxlm.models.weights import parameter

__all__ = [
    "AttentionInputs",
    "CausalConv",
    "Decoder",
    "Embedding",
    "GatedMLP",
    "GroupedQueryAttention",
    "LayerNorm",
    "Linear",
    "MixerCost",
    "RMSNorm",
    "attend",
    "parameter",
    "recur",
]
