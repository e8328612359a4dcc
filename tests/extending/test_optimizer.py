import re

import numpy as np
import optax
import pytest

import jaxlm
from examples.own_optimizer import lion, matrices
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import updated
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged, stored_weights


def adamw(lr):
    return optax.inject_hyperparams(optax.adamw, static_args="mask")(lr, 0.9, 0.95, weight_decay=0.01, mask=matrices)


@pytest.mark.slow
def test_optaxs_adamw_gets_the_schedule_and_clipping_of_the_built_in_one_and_resumes(config, trained_run, tmp_path):
    config = updated(config, {"checkpoint.every": 6})
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"}, optimizer=adamw)
    assert max(logged(unbroken, "train/grad_norm").values()) > 1
    assert logged(unbroken, "train/loss") == pytest.approx(logged(trained_run, "train/loss"), rel=1e-5)
    with pytest.raises(UserError, match="optimizer"):
        jaxlm.export(unbroken, tmp_path / "out.pt", format="torch")
    helpers.copy_at_step(unbroken, 6, config.run_dir)
    helpers.assert_same_run(jaxlm.train(config, optimizer=adamw), unbroken)


def every_kind_of_state(lr):
    """Gives some weights each to optimizers with unusual state, so that one compiled step tries them all."""
    optimizers = {
        "factored": optax.adafactor(lr, min_dim_size_to_factor=8),
        "random key": optax.noisy_sgd(lr, key=0),
        "copy of the weights and infinity": optax.chain(
            optax.contrib.prodigy(lr), optax.contrib.reduce_on_plateau(patience=20)
        ),
        "partitioned": optax.contrib.muon(lr),
    }
    chosen = {
        "embed_tokens.weight": "factored",
        "layers.0.self_attn.q_proj.weight": "random key",
        "layers.0.mlp.up_proj.weight": "copy of the weights and infinity",
        "layers.0.mlp.down_proj.weight": "partitioned",
        "norm.weight": "partitioned",
    }

    def label(params):
        assert chosen.keys() <= params.keys()
        return {name: chosen.get(name, "plain") for name in params}

    return optax.partition(optimizers | {"plain": optax.sgd(lr)}, label)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd, lambda lr: optax.MultiSteps(optax.sgd(lr, 0.9), 2), every_kind_of_state],
    ids=["no state", "wrapped", "every kind of state"],
)
def test_any_state_is_sharded_saved_and_resumed(config, tmp_path, optimizer):
    settings = {"model.num_hidden_layers": 1, "train.steps": 5, "parallel": {"device_count": 2, "fsdp": 2}}
    config = updated(config, settings | {"checkpoint.every": 3})
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"}, optimizer=optimizer)
    helpers.copy_at_step(unbroken, 3, config.run_dir)
    helpers.assert_same_run(jaxlm.train(config, optimizer=optimizer), unbroken)


@pytest.mark.slow
def test_a_resume_says_what_to_pass_and_guards_against_other_code(config, capsys):
    config = updated(config, {"model.num_hidden_layers": 1})
    code = {"optimizer": lambda lr: optax.sgd(lr, 0.9), "data": helpers.sentences(200)}
    with pytest.raises(UserError, match=r"optimizer\.beta1"):
        jaxlm.train(config, {"optimizer.beta1": 0.5}, **code)
    run = jaxlm.train(config, {"train.stop_at": 1}, **code)
    before = helpers.snapshot(run)
    for flags in ([], ["--allow-changes"], ["--fresh"]):
        assert main(["train", "--run-dir", str(run), *flags]) == 2
        message = capsys.readouterr().err
        assert re.search(r"optimizer=.*test_a_resume.*<lambda>", message)
        assert re.search(r"data=.*list", message)
    with pytest.raises(UserError, match="optimizer="):
        jaxlm.train(None, {"branch_from": run, "run_dir": run.with_name("branch")}, data=code["data"])
    with pytest.raises(UserError, match=r"(?s)optimizer=.*lion"):
        jaxlm.train(None, {"run_dir": run}, **code | {"optimizer": lion})
    with pytest.raises(UserError, match="optimizer"):  # the function has the same name, but its state differs
        jaxlm.train(None, {"run_dir": run}, **code | {"optimizer": lambda lr: lion(lr)})
    assert helpers.snapshot(run) == before
    jaxlm.train(None, {"run_dir": run, "train.stop_at": 2}, **code | {"optimizer": lion}, allow_changes=True)
    assert "zero" in capsys.readouterr().err  # it says how the new optimizer's state starts
    assert RunFolder(run).steps()[-1] == 2


@pytest.mark.parametrize(
    ("optimizer", "message"), [(optax.sgd(0.1), "optimizer=.*function"), (lambda lr: lr, "return")]
)
def test_a_wrong_optimizer_is_refused(config, optimizer, message):
    with pytest.raises(UserError, match=message):
        jaxlm.train(config, optimizer=optimizer)


@pytest.mark.slow
def test_frozen_weights_stay_and_cost_no_optimizer_state(config, hf_folder, tmp_path):
    settings = {"init_from": hf_folder, "train.freeze": ["embed_tokens.*", "layers.0.*"], "train.steps": 2}
    run = jaxlm.train(config, settings)
    before = stored_weights(hf_folder)
    after = stored_weights(jaxlm.export(run, tmp_path / "out"))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith(("layers.1.", "norm.", "lm_head."))}
    assert changed == helpers.saved(RunFolder(run), 2, "optimizer")["mu"].keys()
    with pytest.raises(UserError, match=r"train\.freeze"):
        jaxlm.train(config, settings | {"train.freeze": [], "train.steps": 3})
    with pytest.raises(UserError, match="--weights-only"):
        jaxlm.export(run, tmp_path / "out.pt", format="torch")


@pytest.mark.slow
def test_stages_freeze_and_thaw_routers_too_and_resume_anywhere(config, tmp_path):
    stages = [{"steps": 2}, {"steps": 2, "settings": {"train.freeze": ["layers.0.*"]}}, {"steps": 2}]
    config = updated(helpers.one_layer_deepseek(config), {"stages": stages, "optimizer.kind": "muon"})
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"})
    at = {step: stored_weights(unbroken, step) for step in (2, 4, 6)}
    for name in at[2]:
        assert np.array_equal(at[2][name], at[4][name]) == name.startswith("layers.0."), name
        assert not np.array_equal(at[4][name], at[6][name]), name
    assert [helpers.saved(RunFolder(unbroken), step, "optimizer")["updates"] for step in at] == [2, 4, 2]
    for step in (2, 3, 4):
        jaxlm.train(config, {"train.stop_at": step})
    helpers.assert_same_run(jaxlm.train(config), unbroken)


@pytest.mark.parametrize(
    ("pattern", "message"), [("model.embed_tokens", r"model\.embed_tokens.*embed_tokens\.weight"), ("*", "freeze")]
)
def test_a_pattern_that_freezes_nothing_or_all_is_refused(config, pattern, message):
    with pytest.raises(UserError, match=message):
        jaxlm.train(config, {"train.freeze": [pattern]})
