import functools

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxlm
from jaxlm.config import OptimizerConfig, updated
from jaxlm.data.corpus import Corpus
from jaxlm.data.sources import open_sources
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.weights import fresh_weights, roles_of, weights_of
from jaxlm.optimizers.builtin import make_optimizer
from jaxlm.optimizers.update import apply_gradients
from tests import helpers


def torch_schedule(optimizer, warmup, steps, final):
    schedulers = torch.optim.lr_scheduler
    rise = schedulers.LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)
    return schedulers.SequentialLR(
        optimizer, [rise, schedulers.CosineAnnealingLR(optimizer, steps - warmup, final)], [warmup]
    )


def test_twenty_steps_match_a_plain_pytorch_loop(config, tokenizer, tmp_path):
    source = helpers.randomised(helpers.torch_llama(tie_word_embeddings=True, mlp_bias=True, rms_norm_eps=1e-5), 0.02)
    source.save_pretrained(tmp_path / "start")
    tokenizer.save(tmp_path / "start")
    settings = {"init_from": str(tmp_path / "start"), "train.steps": 20, "train.micro_batch_size": 2}
    settings["log.layer_norms"] = True
    run = jaxlm.train(config, settings | {"optimizer.lr": 1e-3, "optimizer.weight_decay": 0.5})

    model = helpers.load_in_transformers(tmp_path / "start")
    matrices = [param for param in model.parameters() if param.ndim == 2]
    vectors = [param for param in model.parameters() if param.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    scheduler = torch_schedule(optimizer, 4, 20, 1e-4)
    expected = {"train/loss": [], "train/grad_norm": [], "train/lr": [], "grad_norm/layers.1": []}
    expected["weight_norm/embed_tokens"] = []
    with Corpus(config.data, open_sources(config.data, {}), tokenizer, config.train.seed) as corpus:
        for step in range(20):
            batch = corpus.batch(8 * step, 8 * step + 8)
            loss = cross_entropy(model, batch)
            loss.backward()
            expected["train/loss"].append(loss.item())
            layer = torch.cat([param.grad.ravel() for param in model.model.layers[1].parameters()])
            expected["grad_norm/layers.1"].append(layer.norm().item())
            expected["train/grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            expected["train/lr"].append(scheduler.get_last_lr()[0])
            optimizer.step()
            expected["weight_norm/embed_tokens"].append(model.model.embed_tokens.weight.norm().item())
            scheduler.step()
            optimizer.zero_grad()
        spans = corpus.validation_sets(None)["holdout"].rows
        validation_loss = cross_entropy(model, corpus.pack(spans, len(spans))).item()

    assert max(expected["train/grad_norm"]) > 1  # so clipping took part
    for key, values in expected.items():
        np.testing.assert_allclose(list(helpers.logged(run, key).values()), values, rtol=1e-4)
    assert helpers.logged(run, "val/holdout/loss")[20] == pytest.approx(validation_loss, rel=1e-4)


def cross_entropy(model, batch):
    targets = torch.tensor(np.where(batch.weights, batch.targets, -100)).long()
    logits = model(torch.tensor(batch.tokens).long()).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.slow
def test_muon_matches_torch_and_takes_only_the_matrices_inside_layers(base_config, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.float)  # torch would orthogonalise in 16 bits
    model = Decoder(updated(helpers.small_deepseek(base_config).model, {"tie_word_embeddings": False}), Execution())
    muon = make_optimizer(OptimizerConfig(kind="muon", weight_decay=0.3), roles_of(model))(0.01)
    params = first = fresh_weights(model, 0.1, 0, weights_of(model, nnx.Param))
    moments = muon.init(params)
    matrices = {name for name in params if "proj" in name}
    assert params.keys() - moments.nu.keys() == matrices
    assert {"embed_tokens.weight", "lm_head.weight", "layers.1.mlp.gate.weight", "norm.weight"} <= moments.nu.keys()
    assert params["layers.1.mlp.experts.up_proj.weight"].ndim == 3

    def pieces(array):  # to torch, each expert is a matrix of its own
        return [torch.tensor(np.array(x)) for x in (array if array.ndim == 3 else [array])]

    theirs = {name: pieces(array) for name, array in params.items()}
    rest = [(theirs[name][0], 0.3 * (params[name].ndim > 1)) for name in moments.nu]
    optimizers = [
        torch.optim.Muon([x for name in matrices for x in theirs[name]], 0.01, 0.3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": [x], "weight_decay": decay} for x, decay in rest], 0.01, (0.9, 0.95)),
    ]
    update = jax.jit(functools.partial(apply_gradients, muon))
    chance = np.random.default_rng(0)
    for _ in range(4):
        gradients = {name: chance.standard_normal(array.shape, np.float32) for name, array in params.items()}
        params, moments = update(params, moments, gradients, 0.0)
        for name, tensors in theirs.items():
            for tensor, gradient in zip(tensors, pieces(gradients[name]), strict=True):
                tensor.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    for name, tensors in theirs.items():
        start = np.asarray(first[name])
        helpers.assert_close(params[name] - start, np.stack(tensors).reshape(start.shape) - start)
