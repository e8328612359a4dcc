"""The layers that jaxlm's models are built from, for use in your own models. docs/extending.md shows how."""

from jaxlm.models.attention import AttentionInputs, GroupedQueryAttention, attend
from jaxlm.models.decoder import Decoder
from jaxlm.models.layers import Embedding, GatedMLP, LayerNorm, Linear, RMSNorm
from jaxlm.models.weights import parameter

__all__ = [
    "AttentionInputs",
    "Decoder",
    "Embedding",
    "GatedMLP",
    "GroupedQueryAttention",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "attend",
    "parameter",
]
