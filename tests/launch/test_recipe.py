import dataclasses

import numpy as np
import optax
import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.config import load_config, updated
from jaxlm.config.loading import presets
from jaxlm.launch.recipe import choose_fast_settings
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from tests import helpers


def settle(config, **overrides):
    return resolve(make_request(config, {"recipe": "fast"} | overrides)).config


def test_flags_win_over_the_recipe_and_it_wins_over_the_config(config):
    plain, flagged = settle(config), settle(config, optimizer={"lr": 0.123})
    assert (plain.optimizer.kind, plain.schedule.kind, plain.model) == ("muon", "wsd", config.model)
    assert flagged.optimizer == dataclasses.replace(
        plain.optimizer, lr=0.123, weight_decay=flagged.optimizer.weight_decay
    )


@pytest.mark.parametrize("steps", [1, 1000, 10**7])
def test_it_gives_valid_settings_for_every_preset_and_lower_rates_to_larger_runs(steps):
    for name in presets():
        config = updated(load_config(name), {"train.steps": steps})
        lr = updated(config, choose_fast_settings(config)).optimizer.lr
        for larger in ({"train.steps": 100 * steps}, {"model.hidden_size": 2 * config.model.hidden_size}):
            assert choose_fast_settings(updated(config, larger))["optimizer.lr"] < lr


@pytest.mark.parametrize(("name", "size"), [("smollm2_135m", 134_515_008), ("smollm2_360m", 361_821_120)])
def test_the_weights_remember_a_fifth_of_a_run_of_20_tokens_a_parameter(name, size):
    """That is Power Lines' best, and within a factor of two of the tuned Muon runs of Marin."""
    preset = load_config(name)
    assert preset.train.steps * preset.step_tokens / size == pytest.approx(20, rel=0.05)
    fast = updated(preset, choose_fast_settings(preset)).optimizer
    for optimizer, lr in ((preset.optimizer, preset.optimizer.lr), (fast, fast.lr * fast.muon_lr_ratio)):
        assert 1 / (lr * optimizer.weight_decay * preset.train.steps) == pytest.approx(0.22, rel=0.05)


@pytest.mark.parametrize(("tokens", "devices", "rows"), [(10**6, 1, 64), (10**9, 1, 2048), (10**6, 3, 48), (100, 8, 8)])
def test_the_batch_grows_with_the_budget_and_divides_among_the_devices(config, tokens, devices, rows):
    budget = {"train.tokens": tokens, "parallel.device_count": devices}
    train = settle(config, **budget).train
    assert (train.batch_size, train.steps) == (rows, -(-tokens // (32 * rows)))
    assert settle(config, **budget, **{"train.batch_size": 24}).train.batch_size == 24
    assert settle(config, **{"train.steps": tokens}).train.batch_size == config.train.batch_size


def test_it_refuses_trained_weights_and_another_optimizer(config, trained_run):
    for start in ({"init_from": trained_run}, {"branch_from": trained_run}):
        with pytest.raises(UserError, match="from scratch"):
            settle(config, **start)
    assert settle(config, init_from=trained_run, from_scratch=True).optimizer.kind == "muon"
    with pytest.raises(UserError, match="both choose the optimizer"):
        jaxlm.train(config, {"recipe": "fast"}, optimizer=optax.sgd)


@pytest.mark.slow
def test_a_run_keeps_its_settings_when_it_is_resumed_extended_or_started_again(config, tmp_path):
    asked = {"recipe": "fast", "train.epochs": 0.75, "optimizer.weight_decay": 0.3}
    whole = jaxlm.train(config, asked | {"run_dir": tmp_path / "whole"})
    stored = RunFolder(whole).config()
    assert stored.optimizer.lr == choose_fast_settings(stored)["optimizer.lr"] != settle(config).optimizer.lr
    jaxlm.train(config, asked | {"train.stop_at": 3})
    helpers.assert_same_run(jaxlm.train(config, asked), whole)
    longer = {"recipe": "fast", "train.steps": stored.train.steps + 9}
    assert RunFolder(jaxlm.train(config, longer)).config().optimizer == stored.optimizer
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": whole}, fresh=True), tmp_path / "whole.old-1")


@pytest.mark.slow
def test_the_first_weights_of_a_mixture_of_experts(config):
    settings = {"recipe": "fast", "train.steps": 1, "train.freeze": ["*layers.*", "embed*"]}
    weights = helpers.stored_weights(jaxlm.train(helpers.small_deepseek(config), settings))
    outputs = {name for name in weights if "o_proj" in name or "down_proj" in name}
    assert {name for name, x in weights.items() if x.ndim > 1 and not np.any(x)} == outputs


def test_a_start_at_other_sizes_chooses_anew_and_a_runs_config_repeats_it(config):
    flag, larger = {"optimizer.weight_decay": 0.3}, {"model.hidden_size": 64, "train.steps": 900}
    helpers.train_and_die(config, flag | {"recipe": "fast"}, step=1)
    corrected = resolve(make_request(None, larger | {"run_dir": config.run_dir})).config
    assert corrected.optimizer == settle(config, **flag, **larger).optimizer
    copied = resolve(make_request(f"{config.run_dir}/config.json", {"run_dir": "other"})).config
    assert copied.optimizer == settle(config, **flag).optimizer
