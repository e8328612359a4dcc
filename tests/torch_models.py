"""PyTorch references for the two families that transformers has no class for, and a plain PyTorch training loop."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from jaxlm.cli import main
from tests import helpers

VOCAB = 320
WIDTH = 24
HEADS = 3


def module(**parts):
    holder = nn.Module()
    for name, part in parts.items():
        if type(part) is torch.Tensor:
            holder.register_buffer(name, part)
        else:
            setattr(holder, name, part)
    return holder


def by_head(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def attend(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def rotations(time, frequencies):
    """Returns RoPE's rotation for each position and frequency, as a complex number."""
    return torch.polar(torch.ones(1), torch.outer(torch.arange(time).float(), frequencies))


class Gpt(nn.Module):
    def __init__(self, theta=300.0):
        super().__init__()
        size = WIDTH // HEADS
        self.tok_embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(
            module(
                multiheaded_attn=module(
                    c_attn=nn.Linear(WIDTH, 3 * WIDTH),
                    c_proj=nn.Linear(WIDTH, WIDTH),
                    rope=module(inv_freq=theta ** -(torch.arange(0, size, 2) / size)),
                ),
                ffn=module(ffn=nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))),
                layernorm1=nn.LayerNorm(WIDTH),
                layernorm2=nn.LayerNorm(WIDTH),
            )
            for _ in range(2)
        )
        self.lm_head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.tok_embedding(ids)
        for block in self.blocks:
            attention = block.multiheaded_attn
            q, k, v = map(by_head, attention.c_attn(x).chunk(3, -1))
            q, k = (torch.complex(*y.chunk(2, -1)) * rotations(ids.shape[1], attention.rope.inv_freq) for y in (q, k))
            q, k = (torch.cat([y.real, y.imag], -1) for y in (q, k))
            x = x + block.layernorm1(attention.c_proj(attend(q, k, v)))
            x = x + block.layernorm2(block.ffn.ffn(x))
        return self.lm_head(x)


class LatentMoe(nn.Module):
    def __init__(self):
        super().__init__()

        def linears(**sizes):
            return module(**{name: nn.Linear(*size, bias=False) for name, size in sizes.items()})

        def experts(count):
            return nn.ModuleList(
                linears(gate_proj=(WIDTH, 20), up_proj=(WIDTH, 20), down_proj=(20, WIDTH)) for _ in range(count)
            )

        half = WIDTH // 2
        sizes = {"kv_proj_D": (WIDTH, 10), "q_proj_D": (WIDTH, 6), "k_proj_U": (10, half), "v_proj_U": (10, WIDTH)}
        sizes |= {"q_proj_U": (6, half), "rope_k": (WIDTH, half), "rope_q": (6, half), "o_proj": (WIDTH, WIDTH)}
        self.embed_tokens = nn.Embedding(VOCAB, WIDTH)
        moe = module(
            routing_bias=nn.Parameter(torch.zeros(3)),
            shared_experts=experts(2),
            routed_experts=experts(3),
            routing_fn=nn.Linear(WIDTH, 3, bias=False),
        )
        layer = module(
            self_attn=linears(**sizes),
            input_layernorm=nn.RMSNorm(WIDTH, 1e-5),
            mlp=module(moe=moe),
            post_attention_layernorm=nn.RMSNorm(WIDTH, 1e-5),
        )
        self.layers = nn.ModuleList([layer])
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids):
        rotation = rotations(ids.shape[1], 1e4 ** -(torch.arange(0, WIDTH // 2, 2) / (WIDTH // 2)))

        def head(content, rotary):
            rotated = torch.view_as_real(torch.view_as_complex(rotary.unflatten(-1, (-1, 2))) * rotation).flatten(2)
            return torch.cat([by_head(content), by_head(rotated)], -1)

        def outputs(experts, y):
            return torch.stack([e.down_proj(functional.silu(e.gate_proj(y)) * e.up_proj(y)) for e in experts], -1)

        x = self.embed_tokens(ids)
        for layer in self.layers:
            attention = layer.self_attn
            y = layer.input_layernorm(x)
            kv = attention.kv_proj_D(y)
            q = attention.q_proj_D(y)
            queries = head(attention.q_proj_U(q), attention.rope_q(q))
            keys = head(attention.k_proj_U(kv), attention.rope_k(y))
            x = x + attention.o_proj(attend(queries, keys, by_head(attention.v_proj_U(kv))))

            moe = layer.mlp.moe
            y = layer.post_attention_layernorm(x)
            scores = torch.sigmoid(moe.routing_fn(y) + moe.routing_bias)
            top, chosen = scores.topk(2)
            weights = torch.zeros_like(scores).scatter(-1, chosen, top / top.sum(-1, keepdim=True))
            x = (
                x
                + outputs(moe.shared_experts, y).mean(-1)
                + (outputs(moe.routed_experts, y) * weights[:, :, None]).sum(-1)
            )
        return self.lm_head(self.norm(x))


def llama():
    return helpers.torch_llama(tie_word_embeddings=True, rms_norm_eps=1e-5, rope_theta=1e4)


def deepseek():
    """Its first layer is dense, and its second has experts."""
    return helpers.torch_deepseek(
        num_hidden_layers=2, rms_norm_eps=1e-6, rope_theta=1e4, experts_implementation="eager"
    )


FAMILIES = {
    "llama": (llama, {"num_attention_heads": 6, "rope_theta": 1e4, "rms_norm_eps": 1e-5}),
    "gpt_rope": (Gpt, {}),
    "latent_moe": (LatentMoe, {"num_attention_heads": HEADS, "num_experts_per_tok": 2}),
    "deepseek_v3": (
        deepseek,
        {"num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
        | {"rope_theta": 1e4, "rms_norm_eps": 1e-6},
    ),
}
"""For each family, a function that builds the model, and the settings that its bare state_dict does not reveal."""

_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": None}
JAXLM_CONFIGS = {
    "gpt_rope": {
        **_SIZES,
        "model_type": "gpt_rope",
        "intermediate_size": 40,
        "tie_word_embeddings": False,
        "dropout": 0.2,
    },
    "latent_moe": {
        **_SIZES,
        "model_type": "latent_moe",
        "num_hidden_layers": 1,
        "kv_lora_rank": 10,
        "q_lora_rank": 6,
        "moe_intermediate_size": 20,
        "n_routed_experts": 3,
        "n_shared_experts": 2,
    },
}
"""The fields that give a jaxlm model the shapes of `Gpt` or of `LatentMoe`."""


def build(family, std=0.2):
    model = FAMILIES[family][0]()
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name and name.endswith("weight") else 0, std)
    return model


def logits(model, ids):
    output = model(torch.tensor(np.asarray(ids)).long())
    return getattr(output, "logits", output)


def loss(model, batch):
    targets = torch.tensor(batch.targets).long().ravel()
    token_losses = functional.cross_entropy(logits(model, batch.tokens).flatten(0, 1), targets, reduction="none")
    return token_losses @ torch.tensor(batch.weights).ravel() / batch.weights.sum()


def import_run(source, family, *flags):
    """Runs `jaxlm import` into a folder `run` beside the source, and returns the exit status."""
    settings = [f"{name}={value}" for name, value in FAMILIES[family][1].items()]
    if settings:
        flags = (*flags, "--set", *settings)
    return main(["import", str(source), str(source.parent / "run"), *flags])


def train(model, optimizer, scheduler, batches):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        value = loss(model, batch)
        value.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(value.item())
    return losses
