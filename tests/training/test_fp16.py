"""fp16 with its loss scale, which a CPU emulates with the same roundings and overflows."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm import UserError
from jaxlm.config import Config, updated
from jaxlm.data.batch import Batch
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.weights import fresh_weights
from jaxlm.parallel.mesh import make_mesh
from jaxlm.training import loss_scale
from jaxlm.training.loss_scale import LossScale, next_scale
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep
from tests import helpers
from tests.helpers import logged

BATCH = Batch(helpers.random_ids(4, 24), helpers.random_ids(4, 24, seed=1), np.ones((4, 24), np.float32))


@pytest.fixture(scope="module")
def take_step(base_config):
    model = Decoder(updated(base_config.model, {"num_hidden_layers": 1}), Execution("float16"))
    step = TrainStep(Config(), DevicePlan(model, make_mesh(jax.devices()[:1]), 2))

    def take_step(scale, batch=BATCH):
        weights = fresh_weights(model, 0.1, 0, step.shapes.weights)
        return step.jitted(step.make_state(weights, None, (scale, 7)), batch, np.float32(1e-2))

    return take_step


def test_a_step_that_overflows_is_repeated_at_a_smaller_scale(take_step):
    state, metrics = take_step(2**24)
    used = float(metrics["train/loss_scale"])
    assert metrics["finite"]
    assert 1 <= used < 2**24
    assert tuple(state.loss_scale) == (used, 0)

    direct, _ = take_step(used)
    helpers.assert_same_bits(state.params, direct.params)
    assert tuple(direct.loss_scale) == (used, 8)
    assert take_step(2 * used)[1]["train/loss_scale"] == used


def test_the_scale_keeps_gradients_that_would_round_to_zero(take_step):
    """Adam's first moment is a tenth of the gradient of the mean, which the weights' size does not change."""
    faint = BATCH._replace(weights=BATCH.weights * 2.0**-20)
    name = "layers.0.mlp.up_proj.weight"
    expected = take_step(2**4)[0].optimizer.mu[name]
    helpers.assert_close(take_step(2**24, faint)[0].optimizer.mu[name], expected, 0.05)
    assert np.abs(take_step(1, faint)[0].optimizer.mu[name] - expected).max() > 0.1 * np.abs(expected).max()


def test_a_loss_that_is_not_finite_leaves_the_scale_alone(take_step):
    state, metrics = take_step(2**8, BATCH._replace(weights=BATCH.weights * np.inf))
    assert not metrics["finite"]
    assert tuple(state.loss_scale) == (2**8, 7)


@given(steady=st.integers(0, 499), exponent=st.integers(-12, 24))
def test_the_scale_doubles_after_500_steady_steps(steady, exponent):
    value = np.float32(2.0**exponent)
    after = next_scale(LossScale(value, np.int32(steady)), jnp.asarray(value), jnp.asarray(True))
    assert tuple(after) == ((min(2 * value, 2**24), 0) if steady == 499 else (value, steady + 1))


@pytest.mark.slow
def test_overflows_are_no_divergence_and_the_scale_survives_resumes_and_stages(config, monkeypatch, tmp_path):
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 2)
    stages = [{"steps": 13}, {"steps": 11, "settings": {"train.batch_size": 4}}]
    settings = {"train": {"precision": "fp16", "max_skipped_steps": 0, "steps": 24}, "stages": stages}
    config = updated(config, settings | {"parallel": {"device_count": 2, "fsdp": 2}, "model.num_hidden_layers": 1})
    unbroken = jaxlm.train(config, {"run_dir": str(tmp_path / "unbroken")})
    scales = list(logged(unbroken, "train/loss_scale").values())
    assert scales[:5] == [256, 256, 512, 512, 1024]
    assert scales[13] > 256
    assert max(scales) < 256 * 2**10  # so some doublings overflowed
    assert set(logged(unbroken, "train/skipped_steps").values()) == {0}

    for step in (3, 13, 18):
        jaxlm.train(config, {"train.stop_at": step})
    run = jaxlm.train(config)
    helpers.assert_same_run(run, unbroken)
    assert list(logged(run, "train/loss_scale").values()) == scales


@pytest.mark.slow
def test_a_run_moves_into_fp16_and_out_again(config, trained_run):
    jaxlm.train(config, {"train.stop_at": 4})
    jaxlm.train(config, {"train.stop_at": 8, "train.precision": "fp16"})
    run = jaxlm.train(config, {"train.precision": "fp32"})
    assert list(logged(run, "train/loss_scale")) == [5, 6, 7, 8]
    assert logged(run, "train/loss") == pytest.approx(logged(trained_run, "train/loss"), rel=2**-10)
    assert json.loads((run / "checkpoints/12/progress/progress.json").read_text())["loss_scale"] is None


@pytest.mark.slow
@pytest.mark.parametrize("job", ["dpo with lora", "distillation into a prompt", "muon"])
def test_other_jobs_follow_fp32(config, tokenizer, tmp_path, job):
    for name, std in (("start", 0.05), ("teacher", 0.2)):
        helpers.chat_tokenizer(tokenizer, tmp_path / name)
        helpers.randomised(helpers.torch_llama(vocab_size=322, num_hidden_layers=1), std).save_pretrained(
            tmp_path / name
        )
    pairs = [{"prompt": text[:7], "chosen": "a fox", "rejected": "the stone"} for text in helpers.sentences(60)]
    preferences = {"task": "preference", "seq_len": 64, "train": [helpers.write_records(tmp_path / "a.jsonl", pairs)]}
    settings = {
        "dpo with lora": {"objective.kind": "dpo", "data": preferences, "adapter.kind": "lora"},
        "distillation into a prompt": {
            "objective": {"kind": "distill", "teacher": tmp_path / "teacher"},
            "adapter": {"kind": "prompt", "length": 3},
        },
        "muon": {"optimizer.kind": "muon"},
    }[job]
    config = updated(config, settings | {"init_from": tmp_path / "start", "train.steps": 3, "optimizer.lr": 1e-3})
    narrow = jaxlm.train(config, {"train.precision": "fp16", "run_dir": tmp_path / "fp16"})
    wide = jaxlm.train(config, {"train.precision": "fp32", "run_dir": tmp_path / "fp32"})
    for key in ("train/loss", "train/grad_norm"):
        assert logged(narrow, key) == pytest.approx(logged(wide, key), rel=0.01)


@pytest.fixture
def overflowing(tokenizer, tmp_path):
    """A model with activations beyond fp16's largest number."""
    model = helpers.torch_llama(num_hidden_layers=1)
    for projection in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        projection.weight.data *= 1000
    model.save_pretrained(tmp_path / "model")
    tokenizer.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
def test_activations_that_overflow_end_training_with_the_remedy(config, overflowing):
    with pytest.raises(UserError, match=r"--train\.precision fp32"):
        jaxlm.train(config, {"init_from": overflowing, "train.precision": "fp16", "train.max_skipped_steps": 1})


@pytest.mark.slow
def test_activations_that_overflow_give_an_error_and_no_wrong_text_or_score(overflowing, corpus_file):
    with pytest.raises(UserError, match="fp16"):
        jaxlm.generate(*jaxlm.load(overflowing, precision="fp16"), "the")
    with pytest.raises(UserError, match="fp16"):
        jaxlm.evaluate(overflowing, data=str(corpus_file), limit=2, precision="fp16")
    (scores,) = jaxlm.evaluate(overflowing, data=str(corpus_file), limit=2)["data"].values()
    assert np.isfinite(scores["loss"])
