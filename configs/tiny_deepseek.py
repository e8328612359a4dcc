"""Trains the preset `tiny` with latent attention and a mixture of experts. It needs no download."""

from dataclasses import replace

from jaxlm.config import Config, ModelConfig, load_config


def config() -> Config:
    model = ModelConfig(
        model_type="deepseek_v3",
        vocab_size=2048,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=3,
        max_position_embeddings=128,
        rms_norm_eps=1e-6,
        q_lora_rank=48,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=24,
        first_k_dense_replace=1,
        moe_intermediate_size=64,
        n_routed_experts=8,
        num_experts_per_tok=2,
    )
    return replace(load_config("tiny"), name="tiny_deepseek", model=model)
