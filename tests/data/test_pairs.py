import csv
import json
import re

import pytest

from jaxlm import UserError
from jaxlm.config import DataConfig, updated
from jaxlm.data.corpus import open_corpus
from jaxlm.data.preview import show_example, take_examples
from jaxlm.data.sources import open_sources
from tests import helpers


def turn(role, content):
    return {"role": role, "content": content}


ASKED, GOOD, BAD = turn("user", "a dog?"), turn("assistant", "the fox"), turn("assistant", "a stone")
PAIR = {"prompt": "a dog?", "chosen": "the fox", "rejected": "a stone"}
SHOWN = [
    f"<|im_start|>user\na dog?<|im_end|>\n<|im_start|>assistant\n⟦{answer}<|im_end|>⟧"
    for answer in ("the fox", "a stone")
]


def open_pairs(file, tokenizer, **settings):
    config = updated(DataConfig(task="preference", seq_len=128), {"train": [str(file)]} | settings)
    return open_corpus(config, open_sources(config, {}), tokenizer, 0, causal=True, packed=True)


def show(file, tokenizer, **settings):
    with open_pairs(file, tokenizer, **settings) as corpus:
        return [show_example(side, tokenizer).partition("\n")[2] for side in take_examples(corpus, 9)]


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASKED], "chosen": "the fox", "rejected": BAD},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "a dog?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {"system": "", "question": "a dog?", "chosen": "the fox", "rejected": "a stone"},
        {"instruction": "a dog?", "input": "", "chosen": "the fox", "rejected": "a stone"},
        {"conversations": [{"from": "human", "value": "a dog?"}], "chosen": {"from": "gpt", "value": "the fox"},
         "rejected": BAD},
    ],
)  # fmt: skip
def test_each_usual_form_gives_the_same_pair_also_in_a_table(chatty, tmp_path, said, record):
    with (tmp_path / "pairs.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([record, [x if isinstance(x, str) else json.dumps(x) for x in record.values()]])
    for file in (helpers.write_records(tmp_path / "pairs.jsonl", [record]), tmp_path / "pairs.csv"):
        assert show(file, chatty[0]) == SHOWN
    assert not re.search(r"WARNING: .*pairs\.(csv|jsonl)", said())


def test_own_keys_are_mapped_and_others_named(chatty, tmp_path, said):
    record = {"q": "a dog?", "rejected": "the fox", "chosen": "a stone", "why": "short"}
    fields = ["q=prompt", "rejected=chosen", "chosen=rejected"]
    assert show(helpers.write_records(tmp_path / "pairs.jsonl", [record]), chatty[0], fields=fields) == SHOWN
    assert "'why'" in said()


def test_answers_that_both_conversations_share_are_only_context(chatty, tmp_path):
    past = [turn("user", "then?"), turn("assistant", "over"), ASKED]
    file = helpers.write_records(tmp_path / "pairs.jsonl", [{"chosen": [*past, GOOD], "rejected": [*past, BAD]}])
    assert [text.partition("over<|im_end|>\n")[2] for text in show(file, chatty[0]) if text.count("⟦") == 1] == SHOWN


def test_texts_are_taken_as_they_are_without_a_template_or_a_prompt_apart(tokenizer, chatty, tmp_path):
    expected = [f"a dog: the⟦ {word}<|endoftext|>⟧" for word in ("stone", "sleeps")]
    explicit = {"prompt": "a dog: the", "chosen": " stone", "rejected": " sleeps"}
    assert show(helpers.write_records(tmp_path / "a.jsonl", [explicit]), tokenizer) == expected
    implicit = {"chosen": "a dog: the stone", "rejected": "a dog: the sleeps"}
    assert show(helpers.write_records(tmp_path / "b.jsonl", [implicit]), chatty[0]) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "bad=rejected"),
        (PAIR | {"rejected": None}, "bad=rejected"),
        ({"query": "q", "chosen": "the a", "rejected": "the b"}, "KEY=prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "KEY=prompt"),
        (PAIR | {"chosen": [ASKED, GOOD]}, "whole"),
        ({"chosen": [ASKED, GOOD], "rejected": [turn("user", "?"), BAD]}, "differ"),
        (PAIR | {"chosen": [turn("judge", "a")]}, "judge"),
        (PAIR | {"chosen": ["a", "b"]}, "list"),
    ],
)
def test_a_bad_record_is_named_with_its_line(chatty, tmp_path, record, message):
    with pytest.raises(UserError, match=rf"pairs\.jsonl, line 2: .*{message}"):
        show(helpers.write_records(tmp_path / "pairs.jsonl", [PAIR, record]), chatty[0])


def test_a_pair_that_teaches_nothing_is_skipped_whole_and_named(chatty, tmp_path, said):
    changes = [{"rejected": "the fox"}, {"chosen": ""}, {"prompt": "dog " * 200}, {}]
    assert show(helpers.write_records(tmp_path / "pairs.jsonl", [PAIR | x for x in changes]), chatty[0]) == SHOWN
    assert re.search("same.*line 1", said())
    assert re.search("supervise.*line 2, 3", said())


def test_a_batch_has_whole_pairs_and_is_as_wide_as_the_longest_side(tokenizer, tmp_path):
    pairs = [{"prompt": f"{n} a", "chosen": " fox", "rejected": " the dog"} for n in range(45)]
    with open_pairs(helpers.write_records(tmp_path / "pairs.jsonl", pairs), tokenizer) as corpus:
        batch = corpus.batch(0, 44, end=corpus.epoch_rows())
    assert batch.tokens.shape == (88, 16)
    texts = [tokenizer.decode(row).replace(tokenizer.spell(0), "") for row in batch.tokens[:86]]
    found = sorted((int(good.split()[0]), good, bad) for good, bad in zip(texts[::2], texts[1::2], strict=True))
    assert len(set(found)) == 43  # two are held out
    assert set(found) < {(n, f"{n} a fox", f"{n} a the dog") for n in range(45)}
    assert not batch.weights[86:].any()


def test_conversations_may_open_with_a_greeting_and_an_answer_may_be_json(chatty, tmp_path):
    hello, money = turn("assistant", "hello"), '{"from": "EUR", "value": "5"}'
    greeted = {"prompt": "a dog?", "chosen": [hello, ASKED, GOOD], "rejected": [hello, ASKED, BAD]}
    shown = show(helpers.write_records(tmp_path / "pairs.jsonl", [greeted, PAIR | {"chosen": money}]), chatty[0])
    assert shown[:2] == [f"<|im_start|>assistant\nhello<|im_end|>\n{side}" for side in SHOWN]
    assert shown[2] == SHOWN[0].replace("the fox", money)


def test_a_plain_pair_with_an_empty_answer_is_skipped(tokenizer, tmp_path, said):
    assert len(show(helpers.write_records(tmp_path / "pairs.jsonl", [PAIR, PAIR | {"chosen": ""}]), tokenizer)) == 2
    assert re.search("skipped.*line 2", said())


def test_last_answers_that_are_alike_or_follow_other_prompts_are_named(chatty, tmp_path, said):
    records = [{"chosen": [ASKED, GOOD, ASKED, GOOD], "rejected": [ASKED, BAD, ASKED, last]} for last in (GOOD, BAD)]
    assert len(show(helpers.write_records(tmp_path / "pairs.jsonl", records), chatty[0], turns="last")) == 2
    assert re.search("skipped.*line 1", said())
    assert re.search("prompts.*line 2", said())
