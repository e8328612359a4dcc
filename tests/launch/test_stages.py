import shutil

import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.config import updated
from jaxlm.launch.prepare import prepare
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged


@pytest.mark.slow
def test_stages_that_change_only_the_cadence_train_like_one(config, trained_run, compiled):
    stages = [{"steps": 5}, {"steps": 4, "settings": {"sample.every": 2}}, {"steps": 3}]
    run = jaxlm.train(config, {"stages": stages, "checkpoint": {"keep": 1, "keep_best": 0, "every": 1}})
    helpers.assert_same_run(run, trained_run)
    assert compiled.count("jit(train_step)") == 1
    assert [sample["step"] for sample in helpers.read_jsonl(run / "samples.jsonl")] == [6, 8, 9]
    assert RunFolder(run).steps() == [5, 9, 12]


@pytest.mark.slow
def test_a_stage_brings_its_own_data_schedule_and_optimizer_and_resumes_anywhere(config, tmp_path):
    texts = helpers.sentences(12, seed=1)
    other = helpers.write_jsonl(tmp_path / "other.jsonl", texts)
    own = {"data.train": str(other), "optimizer.lr": 0.004, "schedule": {"kind": "linear", "warmup": 0}}
    stages = [{"steps": 4}, {"epochs": 2, "settings": own}, {"steps": 2, "reset_optimizer": True}]
    config = updated(config, {"stages": stages})
    straight = RunFolder(jaxlm.train(config, {"run_dir": str(tmp_path / "straight")}))

    total = len(helpers.expected_tokens(texts, straight.tokenizer()))
    first, second, third = (step for step in straight.steps() if straight.progress(step).ends_stage)
    tokens, rates = logged(straight.path, "train/tokens"), logged(straight.path, "train/lr")
    assert 0 < (held_out := helpers.count_held_out(straight.path, newest_file=True)) <= total / 20
    assert (first, third, tokens[second] - tokens[first]) == (4, second + 2, 2 * (total - held_out))
    assert [rates[5], rates[6]] == pytest.approx([0.004, 0.004 - 0.0036 / (second - first)])
    assert [int(helpers.saved(straight, step, "optimizer")["updates"]) for step in (second, third)] == [second, 2]
    assert sorted(straight.progress(third).positions.values())[-1] == (4 + 2) * 8  # the third stage reads on
    assert list(logged(straight.path, "val/holdout-stage2/loss"))[-1] == second
    assert prepare(config, {}, 0, 1).counts["stage2/train"] == {"documents": 12, "tokens": total}

    for stop in (4, 5, second, second + 1):
        jaxlm.train(config, {"train.stop_at": stop})
    other.unlink()  # its stage is over
    helpers.assert_same_run(jaxlm.train(None, {"run_dir": config.run_dir}), straight.path)


@pytest.mark.slow
def test_a_finished_run_takes_a_further_stage_but_the_past_is_fixed(config, trained_run):
    shutil.copytree(trained_run, config.run_dir)
    with pytest.raises(UserError, match="What is over cannot change"):
        jaxlm.train(config, {"stages": [{"steps": 10}, {"steps": 5}]})
    with pytest.raises(UserError, match=r"Stage 2: .*missing\.txt does not exist"):
        jaxlm.train(config, {"stages": [{"steps": 12}, {"steps": 2, "settings": {"data.train": "missing.txt"}}]})
    settings = {"optimizer.lr": 1e-4, "schedule.kind": "constant", "data.seq_len": 16}
    run = jaxlm.train(config, {"stages": [{"steps": 12}, {"steps": 2, "settings": settings}]})
    tokens = logged(run, "train/tokens")
    assert (logged(run, "train/lr")[14], tokens[14] - tokens[13]) == (1e-4, 8 * 16)


@pytest.mark.parametrize(("total", "lengths"), [(None, [5000, 50]), (6000, [5000, 1000]), (5000, [5000]), (20, [20])])
def test_train_steps_is_the_whole_length_of_the_two_stage_preset(tmp_path, total, lengths):
    asked = make_request("smollm2_135m_two_stage", {"run_dir": tmp_path} | ({"train.steps": total} if total else {}))
    config = resolve(asked).config
    assert (config.lengths, config.train.steps) == (lengths, sum(lengths))
    assert [config.in_stage(index).sample.every for index in range(len(lengths))] == [500, 5][: len(lengths)]
