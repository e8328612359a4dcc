"""`jaxlm generate --input`, against transformers answering one record at a time."""

import datetime
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import transformers

from jaxlm.cli import main
from jaxlm.inference import answer_file, answering, decoding
from tests import helpers
from tests.chats import say, turns

PROMPTS = ["the fox", "a lazy dog sleeps under the stone", "naïve 日本語", "and then", "12, the river"]
GREEDY = ["--temperature", "0", "--max-new-tokens", "6"]
SAMPLED = ["--temperature", "1", "--max-new-tokens", "6"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "_MAX_CPU_SLOTS", 2)  # so that a few records refill the slots
    monkeypatch.setattr(answering, "_QUEUE_LENGTH", 8)


@pytest.fixture(scope="module")
def theirs(tuned):
    """Returns transformers' greedy answer to messages, or its continuation of a text."""
    model = helpers.load_in_transformers(tuned)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)

    def answer(prompt):
        ends = [0]
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            ends.append(tokenizer.convert_tokens_to_ids("<|im_end|>"))
        ids = torch.tensor([tokenizer.encode(prompt)])
        mask = torch.ones_like(ids)
        new = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=6, eos_token_id=ends)
        return tokenizer.decode([token for token in new[0, ids.shape[1] :].tolist() if token not in ends])

    return answer


def generate(model, file, *flags, output="out.jsonl"):
    return main(["generate", str(model), "--input", str(file), "--output", output, *flags])


def answers_of(model, file, *flags):
    assert generate(model, file, "--fresh", *flags) == 0
    return [line["answer"] for line in read("out.jsonl")]


def read(name):
    with open(name, encoding="utf-8") as stream:  # noqa: PTH123
        return [json.loads(line) for line in stream]


def test_each_kind_of_record_is_answered_in_order_without_seeing_its_reference(tuned, theirs, tmp_path):
    sharegpt = [{"from": "human", "value": "a dog"}, {"from": "gpt", "value": "secret"}]
    cases = [
        ({"id": 7, "messages": turns("the", "fox", "and then", "secret")}, turns("the", "fox", "and then")),
        ({"messages": turns("a stone")}, turns("a stone")),
        ({"conversations": sharegpt, "system": "12"}, [say("system", "12"), say("user", "a dog")]),
        ({"instruction": "jumps", "input": "over", "output": "secret"}, turns("jumps\n\nover")),
        ({"prompt": "the river", "completion": {"label": "secret"}}, turns("the river")),
        ({"prompt": turns("under"), "chosen": "secret", "rejected": "other"}, turns("under")),
        ({"chosen": turns("lazy", "secret"), "rejected": turns("lazy", "other")}, turns("lazy")),
        ({"prompt": "brown"}, turns("brown")),
        ({"ticket_id": "T-1", "complaint": "quick"}, turns("quick")),
    ]
    file = helpers.write_records(tmp_path / "in.jsonl", [record for record, _ in cases])
    assert generate(tuned, file, *GREEDY) == 0
    assert read("out.jsonl") == [record | {"answer": theirs(messages)} for record, messages in cases]


def test_a_file_as_people_save_it_gives_the_answers_of_a_clean_one(tuned, theirs, tmp_path):
    quoted = [f'"{prompt}"' for prompt in PROMPTS]
    files = {
        "clean.txt": "\n".join(PROMPTS).encode(),
        "notepad.txt": (" \r\n\r\n".join(PROMPTS) + "\r\n").encode("utf-16"),
        "excel.csv": ("Tickets;\r\nID;Prompt\r\n" + "".join(f"1;{text}\r\n" for text in quoted)).encode("utf-8-sig"),
        "column.csv": "\n".join(["question", *quoted]).encode(),
        "array.json": json.dumps(PROMPTS, indent=2).encode(),
    }
    expected = [theirs(turns(prompt)) for prompt in PROMPTS]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert answers_of(tuned, name, *GREEDY) == expected, name


def test_a_text_is_continued_as_it_is_under_the_task_text_and_can_get_a_system_message(tuned, theirs, tmp_path):
    (tmp_path / "in.txt").write_text("the fox\n")
    assert answers_of(tuned, "in.txt", *GREEDY, "--task", "text") == [theirs("the fox")]
    with_system = theirs([say("system", "12"), say("user", "the fox")])
    assert answers_of(tuned, "in.txt", *GREEDY, "--system", "12") == [with_system]


def test_every_column_survives_as_valid_json(tuned, theirs):
    record = {"question": "a fox", "answer": "mine", "day": datetime.date(2020, 1, 2), "rating": float("nan")}
    pyarrow.parquet.write_table(pa.Table.from_pylist([record]), "in.parquet")
    assert generate(tuned, "in.parquet", *GREEDY) == 0
    columns = {"question": "a fox", "original_answer": "mine", "day": "2020-01-02", "rating": None}
    assert read("out.jsonl") == [columns | {"answer": theirs(turns("a fox"))}]


def test_sampling_defaults_come_from_the_model(tuned, theirs, tmp_path):
    model = shutil.copytree(tuned, tmp_path / "model")
    (model / "generation_config.json").write_text('{"max_new_tokens": 6}')
    (tmp_path / "in.txt").write_text("the fox\n")
    assert answers_of(model, "in.txt") == [theirs(turns("the fox"))]
    (model / "generation_config.json").write_text('{"max_new_tokens": 6, "do_sample": true}')
    assert answers_of(model, "in.txt") == answers_of(tuned, "in.txt", *SAMPLED) != [theirs(turns("the fox"))]


def test_a_classifier_answers_with_the_whole_word_of_its_label(tuned, tokenizer, tmp_path):
    model = helpers.load_in_transformers(tuned)
    for number in range(500):  # finds a text after which the model begins a word
        text = f"the {number}"
        start = tokenizer.decode([int(model(torch.tensor([tokenizer.encode(text)])).logits[0, -1].argmax())])
        if start.startswith(" ") and start[1:].isalpha():
            break
    word = f"{start.strip()}-ish"
    helpers.write_records(tmp_path / "in.jsonl", [{"text": text, "label": 0}])
    assert answers_of(tuned, "in.jsonl", "--task", "classification", "--labels", f"0={word}", "1=?") == [word]


def test_a_sample_does_not_depend_on_the_other_records_but_each_copy_gets_its_own(tuned, tmp_path):
    (tmp_path / "many.txt").write_text("\n".join([*PROMPTS, *PROMPTS]))
    (tmp_path / "one.txt").write_text(PROMPTS[3])
    many = answers_of(tuned, "many.txt", *SAMPLED)
    assert answers_of(tuned, "one.txt", *SAMPLED) == [many[3]]
    assert len(set(many)) == 10


def test_an_output_that_was_cut_anywhere_is_continued_to_the_same_bytes(tuned, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS * 2))
    assert generate(tuned, "in.txt", *SAMPLED) == 0
    output = tmp_path / "out.jsonl"
    whole = output.read_bytes()
    line_end = whole.index(b"\n", len(whole) // 2)
    answered = []
    real = answer_file.format_answer
    monkeypatch.setattr(answer_file, "format_answer", lambda answer: answered.append(answer) or real(answer))
    for size in (0, 5, line_end - 3, line_end, line_end + 1, len(whole)):
        output.write_bytes(whole[:size])
        answered.clear()
        assert generate(tuned, "in.txt", *SAMPLED) == 0
        assert output.read_bytes() == whole
        assert len(answered) == 10 - whole[:size].count(b"\n")


def test_answers_of_another_model_input_or_sampling_are_neither_continued_nor_replaced(tuned, tmp_path):
    other = shutil.copytree(tuned, tmp_path / "other")
    helpers.randomised(helpers.torch_llama(vocab_size=322, num_hidden_layers=1), std=0.1).save_pretrained(other)
    (tmp_path / "in.txt").write_text("the fox\na dog\n")
    (tmp_path / "changed.txt").write_text("the fox\na stone\n")
    (tmp_path / "notes.jsonl").write_text("not answers")
    assert generate(tuned, "in.txt", *GREEDY) == 0
    before = helpers.snapshot(tmp_path)

    assert generate(other, "in.txt", *GREEDY) == 2
    assert generate(tuned, "changed.txt", *GREEDY) == 2
    assert generate(tuned, "in.txt", *SAMPLED) == 2
    assert generate(tuned, "in.txt", *GREEDY, "--system", "12") == 2
    assert generate(tuned, "in.txt", *GREEDY, output="notes.jsonl") == 2
    assert generate(tuned, "in.txt", *GREEDY, "--fresh", output="in.txt") == 2
    assert generate(tuned, "in.txt", *GREEDY, output="out.csv") == 2
    assert helpers.snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "record", [{"prompt": "the " * 100}, {"prompt": " "}, {"a": "x", "b": "y"}, {"completion": "a"}, [1]], ids=str
)
def test_a_bad_record_is_refused_by_its_line_before_any_answer(tuned, tmp_path, capsys, record):
    helpers.write_records(tmp_path / "in.jsonl", [{"prompt": "the fox"}, record])
    assert generate(tuned, "in.jsonl", *GREEDY) == 2
    assert "line 2" in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


def test_a_csv_without_a_header_is_refused_so_that_its_first_prompt_is_not_lost(tuned, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("the fox\na dog\n")
    assert generate(tuned, "in.csv", *GREEDY) == 2
    assert "the fox" in capsys.readouterr().err


def test_piped_lines_are_one_conversation_only_on_request(tuned, theirs, monkeypatch, capsys):
    def chat(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("a\nthe\n"))
        assert main(["generate", str(tuned), "--chat", "--json", *GREEDY, *flags]) == 0
        return [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]

    first = theirs(turns("a"))
    assert chat() == [first, theirs(turns("the"))]
    assert chat("--one-conversation") == [first, theirs(turns("a", first, "the"))]
