"""Pre-trains DeepSeek-V3's architecture, at the width and depth of SmolLM2-135M, on Cosmopedia-v2."""

from dataclasses import replace

from jaxlm.config import Config, ModelConfig, OptimizerConfig, ScheduleConfig, TrainConfig, load_config


def config() -> Config:
    return Config(
        model=ModelConfig(
            model_type="deepseek_v3",
            vocab_size=49152,
            hidden_size=576,
            num_hidden_layers=30,
            num_attention_heads=9,
            max_position_embeddings=2048,
            rms_norm_eps=1e-6,
            q_lora_rank=144,
            kv_lora_rank=144,
            qk_nope_head_dim=32,
            qk_rope_head_dim=32,
            v_head_dim=64,
            moe_intermediate_size=1536,
            n_shared_experts=1,
            n_routed_experts=3,
            num_experts_per_tok=2,
        ),
        data=replace(load_config("smollm2_135m").data, seq_len=512),
        train=TrainConfig(steps=60_000, batch_size=8),
        optimizer=OptimizerConfig(lr=3e-4, beta1=0.9, beta2=0.95, weight_decay=0.04),
        schedule=ScheduleConfig(warmup=3000, final_ratio=0.05),
    )
