"""The settings that a fine-tune takes from its model and its data."""

import shutil
from pathlib import Path

import pytest
import transformers

import jaxlm
from jaxlm.cli import main
from jaxlm.config import Config, updated
from jaxlm.launch.prepare import prepare
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.chats import turns

QUESTIONS = [f"{number} {' '.join(text.split()[:2])}" for number, text in enumerate(helpers.sentences(400))]
CHATS = [{"prompt": question, "completion": "river"} for question in QUESTIONS]
PAIRS = [{"prompt": question, "chosen": "river", "rejected": "stone"} for question in QUESTIONS]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def choose(tuned):
    def choose(records, config=None, **flags):
        file = helpers.write_records(Path("tickets.jsonl"), records)
        flags = {name.replace("__", "."): value for name, value in flags.items()}
        job = {"init_from": tuned, "data.train": file, "parallel.device_count": 1}
        return resolve(make_request(config, job | flags)).config

    return choose


def test_the_records_decide_the_task_and_the_objective(choose):
    texts = [{"text": question} for question in QUESTIONS]
    chosen = [choose(records) for records in (CHATS, [{"messages": turns("a", "b")}], PAIRS, texts)]
    assert [(config.data.task, config.objective.kind) for config in chosen] == [
        ("chat", "cross_entropy"),
        ("chat", "cross_entropy"),
        ("preference", "dpo"),
        ("text", "cross_entropy"),
    ]
    assert [config.train.epochs for config in chosen] == [3, 3, 3, 1]


def test_questions_with_answers_and_ids_with_labels_are_recognised_and_a_text_with_a_label_is_refused(choose):
    data = choose([{"question": "the fox", "answer": "river"}]).data
    assert (data.task, data.fields) == ("chat", ("question=prompt", "answer=completion"))
    assert choose([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}]).data.task == "tokenized"
    assert choose([{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]).data.task == "text"
    with pytest.raises(jaxlm.UserError, match=r"--data\.labels"):
        choose([{"text": "the fox", "label": 1}])


def test_a_model_without_a_template_trains_on_a_text_column_beside_the_chats(choose, hf_folder):
    records = [{"instruction": "the fox", "output": "river", "text": "the fox river"}]
    assert choose(records).data.task == "chat"
    assert choose(records, init_from=hf_folder).data.task == "text"


def test_the_rate_is_higher_for_lora_and_lower_for_dpo_and_for_a_wide_model(choose):
    full = choose(CHATS).optimizer.lr
    assert choose(CHATS, adapter__kind="lora").optimizer.lr >= 3 * full
    assert 4e-5 / 3 <= choose(PAIRS).optimizer.lr < full  # the best in the sweeps were 1.2e-5 and 4e-5
    assert choose(CHATS, model__hidden_size=2304).optimizer.lr == pytest.approx(full / 4, rel=0.05)


def test_a_row_holds_the_longest_record_wherever_it_is_and_stays_within_the_context(choose, tuned):
    long_chat = turns("the fox " * 400, "a dog " * 300)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    length = len(tokenizer.encode(tokenizer.apply_chat_template(long_chat, tokenize=False)))
    records = [*CHATS, *CHATS, {"messages": long_chat}, *CHATS]
    assert length - 2 <= choose(records, model__max_position_embeddings=8192).data.seq_len < length + 128
    assert choose(records).data.seq_len == 64


def test_prepare_keeps_a_long_answer_whole_as_training_does(tuned, tokenizer, tmp_path):
    answer = "a dog " * 500
    file = helpers.write_records(tmp_path / "long.jsonl", [{"prompt": "the fox", "completion": answer}])
    job = {"init_from": tuned, "data.train": file, "model.max_position_embeddings": 8192}
    counts, _ = prepare(None, job, shard=0, shards=1, show=1)
    assert counts["train"]["supervised"] == len(tokenizer.encode(answer)) + 1 > 1024


@pytest.mark.parametrize(
    ("answer", "scorers"), [({"a": 1}, ("json_match",)), ("river", ("exact_match",)), ("the fox " * 3, ())], ids=str
)
def test_answers_that_are_right_or_wrong_are_scored(choose, answer, scorers):
    assert choose([{"prompt": "a", "completion": answer}]).validation.score == scorers


def test_flags_win_and_a_config_keeps_all_but_its_default_task(choose):
    config = choose(CHATS, optimizer__lr=3e-4, train__steps=7, train__batch_size=3, data__seq_len=40, name="mine")
    assert (config.optimizer.lr, config.train.steps, config.train.epochs) == (3e-4, 7, None)
    assert (config.train.batch_size, config.data.seq_len, config.name) == (3, 40, "mine")

    own = updated(Config(), {"train.steps": 9})
    config = choose(CHATS, own)
    assert config.data.task == "chat"
    assert (config.train, config.optimizer, config.schedule) == (own.train, own.optimizer, own.schedule)


@pytest.mark.slow
def test_the_shortest_command_learns_in_enough_steps_shows_before_and_after_and_resumes(tuned, tmp_path, capsys):
    file = helpers.write_records(tmp_path / "tickets.jsonl", CHATS)
    job = ["train", "--init-from", str(tuned), "--data.train", str(file), "--parallel.device-count", "1"]
    command = [*job, "--lr", "2e-2"]  # a model with random weights has more to learn than a pretrained one
    assert main([*command, "--train.stop-at", "20"]) == 0
    run = tmp_path / "runs" / "tickets"
    first_config = RunFolder(run).config()
    assert 100 <= first_config.train.steps <= 400
    assert "--data.task" in capsys.readouterr().err

    assert main(command) == 0
    assert RunFolder(run).config() == first_config
    scores = helpers.logged(run, "val/holdout/exact_match")
    assert (scores[0], scores[first_config.train.steps]) == (0, 1)
    first, *_, last = helpers.read_jsonl(run / "samples.jsonl")
    assert (first["step"], last["prompt"], last["text"]) == (0, first["prompt"], "river")
    assert first["prompt"] in QUESTIONS
    summary = " ".join((run / "summary.txt").read_text().split())
    assert "exact_match 0.0000 ± 0.0000 1.0000 ± 0.0000" in summary
    assert summary.endswith("river")
    assert jaxlm.compare([run])[0]["val/holdout/exact_match/best"] == 1

    copy = shutil.copytree(run, tmp_path / "copy")
    flags = {"init_from": tuned, "data.train": file, "run_dir": copy, "adapter.kind": "lora"}
    again = resolve(make_request(None, flags, fresh=True)).config
    assert again.optimizer.lr != first_config.optimizer.lr

    texts = helpers.write_jsonl(tmp_path / "texts.jsonl", QUESTIONS)
    branch = {"branch_from": run, "run_dir": "branch", "data.train": texts, "data.task": "text", "train.steps": 999}
    assert resolve(make_request(None, branch)).config.validation.score == ()
