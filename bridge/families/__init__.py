"""The table of model families. Each row describes one family's `config.json` and its tensors in PyTorch."""

from bridge.families.bert import BERT
from bridge.families.deepseek_v3 import DEEPSEEK_V3
from bridge.families.gpt2 import GPT2
from bridge.families.gpt_neox import GPT_NEOX
from bridge.families.gpt_rope import GPT_ROPE
from bridge.families.granite import GRANITE, GRANITE_HYBRID
from bridge.families.latent_moe import LATENT_MOE
from bridge.families.lfm2 import LFM2
from bridge.families.llama import GEMMA3, LLAMA, MISTRAL, OLMO2, QWEN2, QWEN3, SMOLLM3
from bridge.families.qwen3_5 import QWEN3_5

# The order matters. A state_dict without a config is assigned to the first family whose `marker` it contains.
FAMILIES = {
    "qwen3_5_text": QWEN3_5,
    "lfm2": LFM2,
    "granitemoehybrid": GRANITE_HYBRID,
    "gemma3_text": GEMMA3,
    "olmo2": OLMO2,
    "qwen3": QWEN3,
    "qwen2": QWEN2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "gpt2": GPT2,
    "gpt_neox": GPT_NEOX,
    "deepseek_v3": DEEPSEEK_V3,
    "gpt_rope": GPT_ROPE,
    "latent_moe": LATENT_MOE,
    "bert": BERT,
}
