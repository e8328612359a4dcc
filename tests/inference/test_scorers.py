"""Scores of generated answers: the scorers themselves, in `evaluate`, and during training."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import updated
from jaxlm.data.prompts import Prompt
from jaxlm.inference.answering import Answer
from jaxlm.inference.generation import Completion
from jaxlm.inference.scorers import load_scorers
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.chats import say, turns

SCORER_FILE = """
from pathlib import Path
Path("was_run").touch()

def length(completions, **columns):
    return [len(text) for text in completions]
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def judge(scorer, text, reference=None, prompt="a question"):
    (loaded,) = load_scorers(scorer)
    answer = Answer(Prompt({}, prompt, [1], reference), Completion("", text, [4, 5, 6]))
    return loaded([answer], [], 0, 1)[0]


@pytest.mark.parametrize(
    ("scorer", "answer", "reference", "expected"),
    [
        ("exact_match", " positive\n", "positive", 1),
        ("exact_match", "Positive", "positive", 0),
        ("exact_match", "<think>\nno\n</think>\n\nyes", "yes", 1),
        ("exact_match", "", None, None),
        ("contains", "It is Positive.", "positive", 1),
        ("contains", "<think>positive?</think>negative", "positive", 0),
        ("number", "3 and 4 make $1,200.50.", "So:\n#### 1200.5", 1),
        ("number", "pages 10-12", "12", 1),
        ("number", "-12", "12", 0),
        ("number", "\N{MINUS SIGN}.5", "-0.50", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "none", "0", 0),
        ("number", "1", "no number", None),
        ("valid_json", '{"a": [1]}', None, 1),
        ("valid_json", '{"a": NaN}', None, 0),
        ("valid_json", '{"a": 1} and more', None, 0),
        ("json_match", '{"b":1.0,"a":"\\u00e9"}', '{"a": "é", "b": 1}', 1),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", "[1, 2]", "[2, 1]", 0),
        ("json_match", "{}", "no JSON", None),
    ],
)
def test_built_in_scorers(scorer, answer, reference, expected):
    assert judge(scorer, answer, reference) == expected


@given(st.integers(-(10**12), 10**12), st.integers(0, 99))
def test_a_number_matches_itself_in_any_usual_spelling_and_not_its_neighbour(whole, cents):
    assert judge("number", f"The total is {whole:,}.{cents:02}0.", f"{whole}.{cents:02}") == 1
    assert judge("number", f"The total is {whole + 1:,}.", f"{whole}") == 0


def test_trls_own_reward_functions_work_unchanged():
    from trl import rewards

    assert judge(rewards.think_format_reward, "<think>a</think>b", prompt=turns("why?")) == 1
    assert judge(rewards.think_format_reward, "b", prompt=turns("why?")) == 0
    assert judge(rewards.get_soft_overlong_punishment(4, 2), "b") == -0.5


def test_a_scorer_may_be_async_return_an_array_or_take_only_some_arguments():
    async def later(completions, trainer_state, log_metric):
        log_metric("name", 1)
        return [trainer_state.max_steps]

    assert judge(later, "a") == 1
    assert judge(lambda completions: np.array([0.25]), "a") == 0.25
    assert judge(lambda **_: [float("nan")], "a") is None


@pytest.mark.parametrize("result", [1.0, [], ["1"], [float("inf")]], ids=str)
def test_a_scorer_that_returns_no_scores_is_refused(result):
    def mine(**_):
        return result

    with pytest.raises(UserError, match="mine"):
        judge(mine, "a")


def test_a_scorer_gets_prompts_completions_and_columns_in_trls_form_and_its_mean_skips_none(tuned):
    records = [
        {"prompt": "the fox", "completion": "jumps", "level": 1},
        {"messages": turns("a dog", "sleeps"), "level": 4},
        {"prompt": "a stone", "completion": "12", "level": 10},
        {"prompt": "and then", "completion": "the"},
    ]
    seen = {}

    def level(level, **others):
        seen.update(others)
        return level

    result = jaxlm.evaluate(tuned, data=records, score=level, max_new_tokens=6)["data"]["data"]
    assert (result["level"], result["answers"]) == (5, 4)
    assert result["level_stderr"] == pytest.approx(scipy.stats.sem([1, 4, 10]))
    assert seen["prompts"] == ["the fox", turns("a dog"), "a stone", "and then"]
    assert seen["references"] == ["jumps", "sleeps", "12", "the"]
    questions = [turns(text) for text in ("the fox", "a dog", "a stone", "and then")]
    texts = jaxlm.generate(*jaxlm.load(tuned), questions, temperature=0, max_new_tokens=6)
    assert seen["completions"] == [texts[0], [say("assistant", texts[1])], *texts[2:]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"score": "exact"}, "exact_match"),
        ({"score": "missing.py:f"}, r"missing\.py"),
        ({"score": ["contains", "contains"]}, "contains"),
        ({"score": "number"}, "number"),
        ({"score": lambda completions, solution: []}, "solution"),
        ({"score": "contains", "temperature": -1}, "temperature"),
        ({"temperature": 1}, "--score"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_before_the_weights_are_read(tuned, tmp_path, arguments, cause, monkeypatch):
    monkeypatch.delattr("jaxlm.inference.evaluation.instantiate")
    with pytest.raises(UserError, match=cause):
        jaxlm.evaluate(tuned, data=[{"prompt": "a", "completion": "b"}], **arguments)


def test_data_in_memory_scores_as_the_same_data_in_a_file(hf_folder, tmp_path):
    texts = helpers.sentences(5)
    expected = jaxlm.evaluate(hf_folder, data=helpers.write_jsonl(tmp_path / "data.jsonl", texts))
    assert jaxlm.evaluate(hf_folder, data=texts) == expected
    assert (
        jaxlm.evaluate(hf_folder, data=datasets.DatasetDict(data=datasets.Dataset.from_dict({"text": texts})))
        == expected
    )
    with pytest.raises(UserError, match=r"a typo\.txt"):
        jaxlm.evaluate(hf_folder, data=["a typo.txt"])


def test_a_run_on_text_is_evaluated_on_its_holdout_by_default(trained_run):
    loss = jaxlm.evaluate(trained_run)["data"]["holdout"]["loss"]
    assert loss == pytest.approx(helpers.logged(trained_run, "val/holdout/loss")[12], rel=1e-5)


@pytest.fixture(scope="module")
def scored_config(base_config, tuned, tmp_path_factory):
    """Every prompt has the same answer, which the model learns in a few steps."""
    prompts = dict.fromkeys(" ".join(text.split()[:3]) for text in helpers.sentences(130))
    records = [{"prompt": prompt, "completion": {"a": 1}} for prompt in prompts]
    file = helpers.write_records(tmp_path_factory.mktemp("scored") / "chats.jsonl", records)
    data = {"train": [file], "task": "chat", "seq_len": 64}
    validation = {"score": ["json_match"], "every": 10, "at_start": True, "max_new_tokens": 12}
    settings = {"init_from": tuned, "data": data, "validation": validation, "train.steps": 30, "optimizer.lr": 3e-2}
    return updated(base_config, settings | {"checkpoint.best_metric": "val/holdout/json_match"})


@pytest.fixture(scope="module")
def scored_run(scored_config, tmp_path_factory):
    return jaxlm.train(scored_config, {"run_dir": tmp_path_factory.mktemp("scored") / "run"})


def test_validation_logs_a_score_whose_highest_value_is_the_best_checkpoint(scored_run):
    scores = helpers.logged(scored_run, "val/holdout/json_match")
    assert (scores[0], scores[30]) == (0, 1)
    assert RunFolder(scored_run).config().checkpoint.best_mode == "max"
    best = jaxlm.load(scored_run, step="best")
    assert jaxlm.generate(*best, turns("the fox"), temperature=0) == '{"a": 1}'


def test_the_mode_follows_the_metric_on_a_resume(scored_run):
    def mode(**flags):
        settings = {f"checkpoint.{name}": value for name, value in flags.items()}
        return resolve(make_request(None, settings | {"run_dir": scored_run})).config.checkpoint.best_mode

    assert [mode(), mode(best_metric="val/holdout/loss"), mode(best_mode="min")] == ["max", "min", "min"]
    in_a_config = updated(RunFolder(scored_run).config(), {"checkpoint.best_mode": "min"})
    assert resolve(make_request(in_a_config, {"run_dir": scored_run})).config.checkpoint.best_mode == "min"
    by_loss = updated(in_a_config, {"checkpoint.best_metric": None})
    flags = {"run_dir": scored_run, "checkpoint.best_metric": in_a_config.checkpoint.best_metric}
    assert resolve(make_request(by_loss, flags)).config.checkpoint.best_mode == "max"


def test_the_file_for_answers_never_replaces_another_file(scored_run, scored_config, tmp_path):
    training_file = Path(scored_config.data.train[0])
    before = training_file.read_bytes()
    for path in (training_file, tmp_path):
        with pytest.raises(UserError, match=path.name):
            jaxlm.evaluate(scored_run, score="json_match", answers=path)
    assert training_file.read_bytes() == before


def test_a_question_and_an_answer_score_as_a_prompt_and_a_completion(scored_run):
    expected = jaxlm.evaluate(scored_run, data=[{"prompt": "the fox", "completion": "a"}], score="contains")
    assert jaxlm.evaluate(scored_run, data=[{"question": "the fox", "answer": "a"}], score="contains") == expected


def test_a_run_and_its_base_are_compared_on_the_runs_holdout(scored_run, tuned, capsys):
    command = ["evaluate", str(tuned), str(scored_run), "--score", "json_match", "--max-new-tokens", "12"]
    assert main([*command, "--json", "--answers", "answers.jsonl"]) == 0
    results = json.loads(capsys.readouterr().out)
    for model, step in ((tuned, 0), (scored_run, 30)):
        for name in ("loss", "json_match"):
            logged = helpers.logged(scored_run, f"val/holdout/{name}")[step]
            assert results[str(model)]["data"]["holdout"][name] == pytest.approx(logged, rel=1e-3)

    lines = helpers.read_jsonl(Path("answers.jsonl"))
    count = results[str(tuned)]["data"]["holdout"]["answers"]
    expected = [(str(tuned), 0)] * count + [(str(scored_run), 1)] * count
    assert [(line["model"], line["scores"]["json_match"]) for line in lines] == expected
    assert main(command) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "json_match" in line)
    assert row.split()[2:] == ["0.0000", "±", "0.0000", "1.0000", "±", "0.0000"]


@pytest.mark.slow
def test_validation_takes_a_function_and_records_in_memory_and_a_resume_needs_both_again(scored_config):
    records = [{"prompt": "the fox", "completion": "a", "level": level} for level in (1, 2, 6)]

    def level(level, trainer_state, **_):
        return [value + trainer_state.global_step for value in level]

    settings = {"run_dir": "run", "validation.score": [level], "checkpoint.best_metric": "val/validation/level"}
    run = jaxlm.train(scored_config, settings | {"train.stop_at": 1}, validation=records)
    with pytest.raises(UserError, match="level"):
        jaxlm.train(None, {"run_dir": run}, validation=records)
    with pytest.raises(UserError, match="validation="):
        jaxlm.train(None, settings)
    jaxlm.train(None, settings | {"train.stop_at": 2}, validation=records)
    assert helpers.logged(run, "val/validation/level") == {0: 3, 1: 4, 2: 5}


def test_a_scorers_file_is_run_only_if_the_user_names_it(scored_run, tmp_path):
    (tmp_path / "mine.py").write_text(SCORER_FILE)
    run = shutil.copytree(scored_run, tmp_path / "run")
    stored = json.loads((run / "config.json").read_text())
    stored["validation"]["score"] = ["mine.py:length"]
    (run / "config.json").write_text(json.dumps(stored))

    for config, flags in [(None, {"run_dir": run}), (run / "config.json", {"run_dir": "new"})]:
        for fresh in (False, True):
            with pytest.raises(UserError, match=r"mine\.py:length"):
                resolve(make_request(config, flags, fresh=fresh))
    jaxlm.evaluate(run)
    assert not (tmp_path / "was_run").exists()

    named = resolve(make_request(None, {"run_dir": run, "validation.score": ["mine.py:length"]}))
    assert named.scorers["mine.py:length"].function(["abc"]) == [3]
