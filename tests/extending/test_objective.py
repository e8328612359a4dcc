import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxlm
from examples.own_loss import focal
from jaxlm import UserError
from jaxlm.config import updated
from jaxlm.data.batch import pack
from jaxlm.models.decoder import Decoder
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged


def cross_entropy(model, batch):
    return jaxlm.LossSums(-(batch.weights * jaxlm.token_logprobs(model, batch)).sum(), batch.weights.sum())


def first_batch(config, run):
    with helpers.open_corpus(RunFolder(run).tokenizer(), train=list(config.data.train), seq_len=32) as corpus:
        return corpus.batch(0, 8)


def test_token_logprobs_and_their_gradient_match_torch(hf_folder):
    ids = helpers.random_ids(2, 21)
    theirs = helpers.load_in_transformers(hf_folder)
    logits = theirs(torch.tensor(ids[:, :-1]).long()).logits
    expected = logits.log_softmax(-1).gather(2, torch.tensor(ids[:, 1:, None]).long())[..., 0]
    expected.sin().sum().backward()

    model, _ = jaxlm.load(hf_folder)
    batch = pack(list(ids), 20, 0, False)
    helpers.assert_close(jaxlm.token_logprobs(model, batch), expected.detach(), 1e-5)
    found = jax.jit(jax.grad(lambda model: jnp.sin(jaxlm.token_logprobs(model, batch)).sum()))(model)
    helpers.assert_close(found.lm_head.weight[...], theirs.lm_head.weight.grad)
    helpers.assert_close(found.embed_tokens.weight[...], theirs.model.embed_tokens.weight.grad)


def test_an_own_loss_matches_torch_when_accumulated_and_sharded(config, one_layer_llama):
    devices = {"parallel": {"device_count": 2, "fsdp": 2}, "train.micro_batch_size": 2}
    run = jaxlm.train(config, devices | {"init_from": one_layer_llama, "train.steps": 1}, objective=focal)
    batch = first_batch(config, run)
    theirs = helpers.load_in_transformers(one_layer_llama)
    logits = theirs(torch.tensor(batch.tokens).long()).logits
    weights = torch.tensor(batch.weights)
    nats = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(batch.targets).long(), reduction="none")
    loss = ((1 - (-nats).exp()) ** 2 * nats * weights).sum() / weights.sum()
    loss.backward()
    expected = {
        "loss": loss.item(),
        "cross_entropy": ((nats * weights).sum() / weights.sum()).item(),
        "grad_norm": torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1).item(),
    }
    assert {name: logged(run, f"train/{name}")[1] for name in expected} == pytest.approx(expected, rel=1e-5)
    scores = {name: logged(run, f"val/holdout/{name}")[1] for name in ("loss", "objective", "cross_entropy")}
    assert scores["objective"] < scores["loss"] == pytest.approx(scores["cross_entropy"])


@pytest.mark.slow
def test_experts_are_balanced_under_an_own_loss_at_the_cost_of_one_forward_pass(config, tmp_path, monkeypatch):
    config = updated(helpers.one_layer_deepseek(config), {"train.steps": 3, "router.balance_loss": 0.1})
    built_in = jaxlm.train(config, {"run_dir": tmp_path / "built-in"})
    passes = []

    def count_pass(*arguments, real=Decoder.hidden, **options):
        passes.append(1)
        return real(*arguments, **options)

    monkeypatch.setattr(Decoder, "hidden", count_pass)
    run = jaxlm.train(config, objective=cross_entropy)
    assert len(passes) == 2  # one for the step, and one for validation
    for key in ("train/loss", "train/balance_loss", "train/load_imbalance", "train/grad_norm"):
        assert logged(run, key) == pytest.approx(logged(built_in, key), rel=1e-4)
    bias = "layers.0.mlp.gate.e_score_correction_bias"
    assert helpers.stored_weights(run)[bias].any()


class Distil:
    def __init__(self, teacher):
        self.frozen_models = {"teacher": teacher}

    def __call__(self, model, batch, teacher):
        theirs, ours = (jax.nn.log_softmax(one.logits(batch)) for one in (teacher, model))
        divergence = (jnp.exp(theirs) * (theirs - ours)).sum(-1)
        return jaxlm.LossSums((batch.weights * divergence).sum(), batch.weights.sum())


@pytest.mark.slow
def test_a_frozen_model_matches_torch_and_stays_with_the_run(config, one_layer_llama, hf_folder, tmp_path):
    """The student has LoRA, so its base is frozen too. The tests of DPO and distillation train all weights."""
    teacher = shutil.copytree(hf_folder, tmp_path / "teacher")
    mirror = f"file://{tmp_path}/mirror"
    parallel = {"device_count": 2, "fsdp": 2, "fsdp_gather": "layer"}
    settings = {"init_from": one_layer_llama, "adapter.kind": "lora", "train.steps": 3, "parallel": parallel}
    config = updated(config, settings)
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"}, objective=Distil(teacher))
    jaxlm.train(config, {"train.stop_at": 1, "checkpoint.mirror": mirror}, objective=Distil(teacher))
    shutil.rmtree(teacher)
    moved = {"run_dir": tmp_path / "elsewhere", "checkpoint.mirror": mirror}
    with pytest.raises(UserError, match="frozen_models"):
        jaxlm.train(None, moved, objective=Distil(hf_folder))
    run = jaxlm.train(None, moved, objective=Distil(teacher))
    helpers.assert_same_bits(helpers.stored_weights(run), helpers.stored_weights(unbroken))

    batch = first_batch(config, run)
    theirs, ours = (
        torch.tensor(helpers.torch_logits(helpers.load_in_transformers(folder), batch.tokens)).log_softmax(-1)
        for folder in (hf_folder, one_layer_llama)
    )
    divergence = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)
    assert logged(run, "train/loss")[1] == pytest.approx(np.average(divergence, weights=batch.weights), rel=1e-5)


class Reinforce:
    """Trains on the model's own next tokens, and rewards the even ids."""

    def rollout(self, run, batch):
        logits = run.model(batch.tokens[:, :4])
        drawn = jax.random.categorical(jax.random.key(run.step), logits)
        return jaxlm.Batch(batch.tokens[:, :4], drawn, np.ones(drawn.shape), extras={"reward": drawn % 2 == 0})

    def __call__(self, model, batch):
        reward = batch.extras["reward"]
        loss = -((reward - 0.5) * jaxlm.token_logprobs(model, batch)).sum()
        return jaxlm.LossSums(loss, reward.size, {"reward": reward.sum()})


@pytest.mark.slow
def test_a_rollout_trains_on_the_models_own_samples_of_another_length(config):
    settings = {"model.num_hidden_layers": 1, "train": {"steps": 40, "micro_batch_size": 4}, "validation.every": 0}
    settings["checkpoint.every"] = 36
    run = jaxlm.train(config, settings, objective=Reinforce())
    rewards = list(logged(run, "train/reward").values())
    assert np.mean(rewards[:5]) < 0.65 < 0.8 < np.mean(rewards[-5:])
    helpers.copy_at_step(run, 36, run.with_name("resumed"))
    resumed = jaxlm.train(config, settings | {"run_dir": run.with_name("resumed")}, objective=Reinforce())
    helpers.assert_same_run(resumed, run)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("focal", "objective="),
        (lambda model, batch: batch.weights.sum(), "LossSums"),
        (lambda model, batch: jaxlm.LossSums(batch.weights, 1), r"\[8, 32\]"),
        (lambda model, batch: jaxlm.LossSums(0, 1, {"lr": 0}), r"\blr\b"),
    ],
)
def test_a_wrong_objective_is_refused_before_anything_is_written(config, objective, message):
    with pytest.raises(UserError, match=message):
        jaxlm.train(config, objective=objective)
    assert not Path(config.run_dir).exists()
