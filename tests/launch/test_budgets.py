import itertools
import re
import types
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import Config, load_config, updated
from jaxlm.launch.length import spend
from jaxlm.runs.folder import RunFolder
from tests import helpers


@pytest.fixture
def step_takes(monkeypatch):
    """Sets the clock that the timed steps see."""

    def step_takes(seconds):
        clock = itertools.count(0, seconds)
        monkeypatch.setattr("jaxlm.launch.timing.time", types.SimpleNamespace(perf_counter=clock.__next__))

    return step_takes


def length_of(run):
    return RunFolder(Path(run)).config().lengths


@hypothesis.given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4), st.data())
def test_a_budget_ends_at_the_first_step_that_uses_it_up(stages, data):
    costs = [cost for steps, cost in stages for _ in range(steps)]
    budget, done = data.draw(st.integers(1, 300)), data.draw(st.integers(0, len(costs)))
    totals = itertools.accumulate((costs + costs[-1:] * 300)[done:])
    config = updated(Config(), {"stages": [{"steps": steps} for steps, _ in stages]})
    expected = done + 1 + next(index for index, total in enumerate(totals) if total >= budget)
    assert spend(config, budget, [cost for _, cost in stages], done) == expected


def test_tokens_win_over_the_configs_steps_and_the_schedule_lies_over_them(config, trained_run):
    jaxlm.train(updated(config, {"train.steps": 999}), {"train.tokens": "3e3", "train.stop_at": 5})
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": config.run_dir}), trained_run)
    assert length_of(jaxlm.train(None, {"run_dir": config.run_dir, "train.tokens": 14 * 256})) == [14]
    assert length_of(jaxlm.train(None, {"run_dir": config.run_dir, "train.steps": 15})) == [15]
    assert RunFolder(Path(config.run_dir)).config().train.tokens is None


@pytest.mark.slow
def test_a_budget_of_tokens_holds_when_the_batch_changes_and_across_stages(config, tmp_path):
    jaxlm.train(config, {"train.tokens": 12 * 256, "train.stop_at": 4})
    jaxlm.train(None, {"run_dir": config.run_dir, "train": {"batch_size": 16, "stop_at": 6}}, allow_changes=True)
    assert helpers.logged(jaxlm.train(None, {"run_dir": config.run_dir}), "train/samples")[8] * 32 == 12 * 256
    assert length_of(config.run_dir) == [8]
    stages = [{"steps": 4}, {"steps": 99, "settings": {"train.batch_size": 16}}]
    run = jaxlm.train(updated(config, {"stages": stages}), {"run_dir": tmp_path / "staged", "train.tokens": 2 * 256})
    assert length_of(run) == [2]
    assert length_of(jaxlm.train(None, {"run_dir": run, "train.tokens": 8 * 256})) == [4, 2]


@pytest.mark.slow
def test_minutes_become_steps_once_and_timing_leaves_no_trace(config, trained_run, step_takes):
    step_takes(5)
    config = updated(config, {"train": {"steps": 999, "minutes": 1}})
    helpers.train_and_die(config, {}, step=2)
    step_takes(1)
    jaxlm.train(config, {"train.stop_at": 5})
    helpers.assert_same_run(jaxlm.train(config), trained_run)
    assert length_of(jaxlm.train(None, {"run_dir": config.run_dir, "train.minutes": 1.5})) == [18]


@pytest.mark.slow
def test_minutes_are_spent_over_the_stages(config, step_takes):
    step_takes(10)
    stages = [{"steps": 2}, {"steps": 9, "settings": {"optimizer.kind": "muon"}}, {"steps": 9}]
    config = updated(config, {"stages": stages, "train.minutes": 1})
    jaxlm.train(config, {"train.stop_at": 3})
    step_takes(1)
    assert length_of(jaxlm.train(config)) == length_of(jaxlm.train(None, {"run_dir": config.run_dir})) == [2, 4]


def test_two_lengths_are_refused(config):
    with pytest.raises(UserError, match=r"--train\.tokens and --train\.steps both"):
        jaxlm.train(config, {"train": {"steps": 3, "tokens": 9}})
    with pytest.raises(UserError, match=r"train\.tokens and train\.minutes both"):
        jaxlm.train(updated(config, {"train": {"minutes": 3, "tokens": 9}}))


def test_a_dry_run_gives_tokens_passes_and_hours(config_file, trained_run, base_config, step_takes, capsys):
    step_takes(1.8)
    assert main(["train", "--config", config_file, "--train.tokens", "2.56e5", "--dry-run", "--time-steps", "2"]) == 0
    said, parameters = capsys.readouterr().out, sum(x.size for x in helpers.stored_weights(trained_run).values())
    assert f"256,000, which is {256000 / parameters:.3g} for each parameter" in said
    assert "0.5 hours" in said
    tokens = len(helpers.tokens_of(base_config.data.train[0], RunFolder(trained_run).tokenizer()))
    assert float(re.search(r"passes +(\S+)", said)[1]) == pytest.approx(256000 / (0.95 * tokens), rel=0.03)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_raised_budget_counts_each_past_step_at_its_own_size(config):
    jaxlm.train(config, {"train.tokens": 8 * 256, "train.stop_at": 4})
    run = jaxlm.train(None, {"run_dir": config.run_dir, "train.batch_size": 16}, allow_changes=True)
    assert length_of(run) == [6]
    assert length_of(jaxlm.train(None, {"run_dir": run, "train.tokens": 12 * 256})) == [8]


@pytest.mark.slow
def test_padding_counts_in_the_spent_part_of_a_budget_as_in_the_rest(config, tokenizer, tmp_path):
    helpers.chat_tokenizer(tokenizer, tmp_path / "chat")
    chats = helpers.write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 200)
    data = {"task": "chat", "train": [chats], "tokenizer": tmp_path / "chat", "pack": False}
    jaxlm.train(config, {"data": data, "model.vocab_size": 322, "train": {"tokens": 6 * 256, "stop_at": 4}})
    assert length_of(jaxlm.train(None, {"run_dir": config.run_dir, "train.batch_size": 16}, allow_changes=True)) == [5]


@pytest.mark.slow
def test_further_minutes_are_spent_at_the_present_cost_of_a_step(config, step_takes):
    step_takes(10)
    run = jaxlm.train(updated(config, {"stages": [{"steps": 4}, {"steps": 1}], "train.minutes": 1}))
    step_takes(30)
    assert length_of(jaxlm.train(None, {"run_dir": run, "train.minutes": 2})) == [4, 4]


@pytest.mark.slow
def test_steps_that_sample_are_timed_at_their_share(config, trained_run, monkeypatch):
    now = [0]

    def sample(model, prompts, **options):
        now[0] += 40
        return [[5]] * len(prompts)

    monkeypatch.setattr("jaxlm.objectives.distillation.generate_ids", sample)
    monkeypatch.setattr("jaxlm.launch.timing.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    objective = {"kind": "distill", "teacher": trained_run, "on_policy": 0.25}
    run = jaxlm.train(config, {"init_from": trained_run, "objective": objective, "train.minutes": 0.99})
    assert length_of(run) == [6]


@pytest.mark.parametrize("length", ["tokens", "epochs", "minutes"])
def test_a_files_length_takes_the_place_of_its_bases(tmp_path, length):
    (tmp_path / "a.yaml").write_text(f"base: tiny\ntrain.{length}: 5")
    (tmp_path / "b.yaml").write_text("base: a.yaml\ntrain: {steps: 3}")
    assert load_config(tmp_path / "b.yaml").train == updated(load_config("tiny"), {"train.steps": 3}).train
