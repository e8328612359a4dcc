import jax
import numpy as np
import pytest
import torch

import jaxlm
from jaxlm.config import Config, OptimizerConfig, RouterConfig, updated
from jaxlm.data.batch import pack
from jaxlm.models.weights import weights_of
from jaxlm.parallel.mesh import make_mesh
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep
from tests import helpers
from tests.helpers import logged, stored_weights

ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
BIAS = "layers.0.mlp.gate.e_score_correction_bias"


@pytest.mark.slow
def test_a_run_learns_resumes_bit_for_bit_and_exports(config, tmp_path):
    config = updated(helpers.one_layer_deepseek(config), {"router.balance_loss": 0.01, "router.z_loss": 0.001})
    straight = jaxlm.train(config, {"run_dir": str(tmp_path / "straight"), "validation.every": 0})
    jaxlm.train(config, {"train.stop_at": 5})
    run = jaxlm.train(config, {"validation.every": 1, "sample.every": 1})  # neither of which may touch the bias
    helpers.assert_same_bits(stored_weights(run), stored_weights(straight))
    assert stored_weights(run)[BIAS].any()
    assert logged(run, "train/loss")[12] < 0.9 * logged(run, "train/loss")[1]
    assert all(len(logged(run, f"train/{key}")) == 12 for key in ("balance_loss", "z_loss", "load_imbalance"))
    ids = helpers.random_ids(2, 30)
    exported = helpers.load_in_transformers(jaxlm.export(run, tmp_path / "out"))
    helpers.assert_close(jaxlm.load(run)[0](ids), helpers.torch_logits(exported, ids))


@pytest.mark.slow
def test_a_step_moves_the_bias_once_by_the_load_of_real_tokens_and_reports_the_losses_apart(tmp_path):
    reference = helpers.torch_deepseek(**ONE_LAYER)
    reference.save_pretrained(tmp_path)
    spans = [helpers.random_ids(length + 1, seed=length) for length in (20, 3, 11, 7)]
    routed = []
    sums = np.zeros(3)
    reference.model.layers[0].mlp.gate.register_forward_hook(lambda module, inputs, outputs: routed.append(outputs))
    for span in spans:  # one at a time, so that the reference sees no padding
        logits = torch.tensor(helpers.torch_logits(reference, [span[:-1]]))[0]
        router_logits, _, chosen = routed[-1]
        share = torch.bincount(chosen.ravel(), minlength=12) * 12 / chosen.numel()
        scores = router_logits.sigmoid() / router_logits.sigmoid().sum(1, keepdim=True)
        sums += [
            torch.nn.functional.cross_entropy(logits, torch.tensor(span[1:]).long(), reduction="sum"),
            len(logits) * (share * scores.mean(0)).sum(),
            router_logits.logsumexp(1).square().sum(),
        ]
    load = np.bincount(np.concatenate([chosen.ravel() for *_, chosen in routed]), minlength=12)

    model, _ = jaxlm.load(tmp_path)
    mesh = make_mesh(jax.devices()[:2])
    weights = jax.device_get(weights_of(model))
    norms = []
    for losses in ({}, {"balance_loss": 3}, {"balance_loss": 3, "z_loss": 1}):
        router = RouterConfig(bias_rate=0.01, **losses)
        optimizer = OptimizerConfig(weight_decay=5, decay_norms_and_biases=True)
        step = TrainStep(Config(optimizer=optimizer, router=router), DevicePlan(model, mesh, 1))
        state, metrics = step.jitted(step.make_state(weights), pack(spans, 20, 0, False), 0.1)
        norms.append(float(metrics["train/grad_norm"]))
    np.testing.assert_allclose(state.buffers[BIAS] - weights[BIAS], 0.01 * np.sign(load.mean() - load), atol=1e-6)
    np.testing.assert_allclose(
        [metrics[f"train/{key}"] for key in ("loss", "balance_loss", "z_loss")], sums / 41, rtol=1e-4
    )
    assert metrics["train/load_imbalance"] == pytest.approx(load.max() / load.mean())
    assert BIAS not in state.optimizer.mu
    assert norms[0] < norms[1] < norms[2]  # both losses reach the gradient


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "balanced"), [(0.005, True), (0, False)])
def test_a_skewed_router_ends_balanced_by_its_bias(config, tokenizer, tmp_path, rate, balanced):
    sizes = ONE_LAYER | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    skewed = helpers.randomised(helpers.torch_deepseek(**sizes), 0.05)
    skewed.model.layers[0].mlp.gate.e_score_correction_bias[:2] = 0.6
    skewed.save_pretrained(tmp_path / "skewed")
    tokenizer.save(tmp_path / "skewed")
    settings = {"init_from": str(tmp_path / "skewed"), "train.steps": 130, "train.batch_size": 32}
    run = jaxlm.train(config, settings | {"router.bias_rate": rate, "optimizer.lr": 2e-3, "validation.every": 0})
    imbalance = list(logged(run, "train/load_imbalance_max").values())
    assert imbalance[0] == 4
    assert (max(imbalance[-10:]) < 1.5) == balanced
