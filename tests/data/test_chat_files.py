"""From a file of chats to the examples that are trained on."""

import csv
import json
import re
import shutil

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxlm import UserError
from jaxlm.config import DataConfig, updated
from jaxlm.data.cache import Catalog
from jaxlm.data.corpus import open_corpus
from jaxlm.data.policy import RULES
from jaxlm.data.preview import show_example, take_examples
from jaxlm.data.readers.items import OWN_DATA, Items
from jaxlm.data.sources import open_sources
from jaxlm.data.tasks.chats import ChatConverter, read_record
from jaxlm.tokenizer.messages import Names
from tests import chats, helpers
from tests.chats import END, TIDE, TOOL_CALLS, call, say, turns


@pytest.fixture
def open_chats(chatty, tmp_path):
    def open_them(records, template=TOOL_CALLS, catalog=None, rules=RULES, **settings):
        items = [Items(records)] if isinstance(records, datasets.Dataset) else []
        file = helpers.write_records(tmp_path / "in.jsonl", records) if isinstance(records, list) else records
        config = DataConfig(train=(OWN_DATA if items else str(file),), task="chat", seq_len=512)
        config = updated(config, {"cache_dir": tmp_path / "cache", **settings})
        sources, tokenizer = open_sources(config, {}, items, rules), chatty[0].with_chat_template(template)
        return open_corpus(config, sources, tokenizer, 0, causal=True, packed=True, catalog=catalog)

    return open_them


@pytest.fixture
def read(open_chats):
    """The text of each example, with ⟦ and ⟧ around what is learnt."""

    def read_them(*arguments, **settings):
        with open_chats(*arguments, **settings) as corpus:
            return [show_example(one, corpus.tokenizer).partition("\n")[2] for one in take_examples(corpus, 99)]

    return read_them


@pytest.fixture
def expect(chatty):
    """transformers' text, with these turns marked."""

    def render(messages, *learnt, **variables):
        def up_to(count, ask):
            options = {"chat_template": TOOL_CALLS, "tokenize": False, "add_generation_prompt": ask}
            return chatty[1].apply_chat_template(messages[:count], **options, **variables)

        text = up_to(learnt[-1] + 1, False).rstrip()
        for index in reversed(learnt):
            start, end = len(up_to(index, True)), len(up_to(index + 1, False).rstrip())
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        return text

    return render


ASKED = [say("system", "rule"), *turns("how\n\nmany", "8")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
FORMS = {
    "messages": {"Messages": ASKED, "id": 7},
    "as JSON": {"messages": json.dumps(ASKED)},
    "parts": {"messages": [m | {"content": [{"type": "text", "text": x} for x in m["content"]]} for m in ASKED]},
    "developer": {"messages": [say("developer", "rule"), *ASKED[1:]]},
    "ShareGPT": {
        "conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"], "weight": None} for m in ASKED]
    },
    "Alpaca": {"system": "rule", "instruction": "how", "input": "many", "output": "8"},
    "Alpaca with no input": {"system": "rule", "instruction": "how\n\nmany", "input": "", "output": 8},
    "Dolly": {"system_prompt": "rule", "instruction": "how", "context": "many", "response": "8", "category": "qa"},
    "prompt": {"prompt": ASKED[:2], "completion": ASKED[2:]},
    "prompt as JSON": {"prompt": json.dumps(ASKED[:2]), "completion": json.dumps(ASKED[2:])},
    "pandas' null": {"system": "rule", "instruction": "how\n\nmany", "input": float("nan"), "output": "8"},
    "passages": {"system": "rule", "instruction": "how", "context": ["many"], "output": "8"},
    "a repeated prompt": {"prompt": "how\n\nmany", "messages": ASKED},
    "refusal": {"messages": [*ASKED[:2], say("assistant", None, refusal="8")]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_record_gives_the_same_example(read, expect, said, form):
    assert read([FORMS[form]]) == [expect(ASKED, 2)]
    assert not re.search(r"WARNING: .*in\.jsonl", said())


def test_own_keys_and_roles_are_mapped(read, expect, tmp_path):
    record = {
        "log": [{"who": who, "said": m["content"]} for who, m in zip(("system", "Me", "bot"), ASKED, strict=True)]
    }
    names = {"fields": ["log=messages", "who=role", "said=content"], "roles": ["me=user", "bot=assistant"]}
    assert read([record], **names) == [expect(ASKED, 2)]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Report"], ["Rule", "Q", "A"], [m["content"] for m in ASKED]])
    assert read(tmp_path / "a.csv", fields=["rule=system", "q=prompt", "a=completion"]) == [expect(ASKED, 2)]


CALLING = [say("user", "when"), call("tide", {"harbour": "north"}), say("tool", '{"at": 6}'), say("assistant", "six")]
FUNCTION = {"name": "tide", "arguments": '{"harbour":"north"}'}
CALL_FORMS = {
    "OpenAI": {
        "tools": [TIDE],
        "parallel_tool_calls": False,
        "messages": [
            CALLING[0],
            say("assistant", None, tool_calls=[{"id": "c1", "type": "function", "function": FUNCTION}]),
            say("tool", {"at": 6}, tool_call_id="c1"),
            CALLING[3],
        ],
    },
    "its older form": {
        "functions": [TIDE["function"]],
        "messages": [
            CALLING[0],
            {"role": "assistant", "function_call": FUNCTION},
            say("function", '{"at": 6}', name="tide"),
            CALLING[3],
        ],
    },
    "ShareGPT": {
        "tools": json.dumps([TIDE["function"]]),
        "conversations": [
            {"from": speaker, "value": value}
            for speaker, value in {
                "human": "when",
                "function_call": json.dumps(FUNCTION),
                "observation": '{"at": 6}',
                "gpt": "six",
            }.items()
        ],
    },
}


@pytest.mark.parametrize("form", CALL_FORMS)
def test_tools_and_their_calls_reach_the_template(read, expect, said, form):
    assert read([CALL_FORMS[form]]) == [expect(CALLING, 1, 3, tools=[TIDE])]
    assert not re.search(r"WARNING: .*in\.jsonl", said())


@pytest.mark.parametrize("kind", ["parquet", "data set"])
def test_a_table_lends_no_call_the_arguments_of_another(read, expect, tmp_path, kind):
    each = [[say("user", "a"), call("tide", {"harbour": "north"})], [say("user", "b"), call("wake", {"hour": 5})]]
    table = pyarrow.Table.from_pylist([{"messages": messages} for messages in each])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    source = tmp_path / "a.parquet" if kind == "parquet" else datasets.Dataset(table)
    assert read(source) == [expect(messages, 1) for messages in each]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", None])
def test_reasoning_is_learnt_under_any_of_its_names(read, expect, key):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "b"}]
    answer = say("assistant", "b", **{key: "hm"}) if key else say("assistant", parts)
    expected = expect([say("user", "a"), say("assistant", "b", reasoning_content="hm")], 1)
    assert read([{"messages": [say("user", "a"), answer]}]) == [expected]


def test_what_stands_beside_the_records_or_beside_a_function_is_read(read, expect, tmp_path):
    beside = say("assistant", None, tool_calls=[{"function": {"name": "tide"}, "arguments": {"harbour": "north"}}])
    (tmp_path / "a.json").write_text(json.dumps({"system": "rule", "data": [{"messages": [CALLING[0], beside]}]}))
    assert read(tmp_path / "a.json") == [expect([ASKED[0], *CALLING[:2]], 2)]


def test_a_template_that_takes_only_parts_is_given_parts(read, expect):
    assert read([{"messages": ASKED}], chats.writing("{{ m.content[0].text }}")) == [expect(ASKED, 2)]


def test_weights_and_the_setting_choose_the_turns(read, expect):
    messages = turns("a", "b", "c", "d", "e", "f")
    weighted = [m | {"weight": int(m["content"] != "d")} if m["role"] == "assistant" else m for m in messages]
    assert read([{"messages": weighted}]) == [expect(messages, 1, 5)]
    assert read([{"messages": messages}], turns="last") == [expect(messages, 5)]
    assert read([{"history": [["a", "b"], ["c", "d"]], "instruction": "e", "output": "f"}]) == [
        expect(messages, 1, 3, 5)
    ]


SKIPS_SYSTEM = helpers.CHATML.replace("in messages", "in messages if m.role != 'system'")
STRIPS_THOUGHTS = chats.writing("{{ m.content.split('</think>')[-1] }}")
FIRST_CALL_ONLY = TOOL_CALLS.replace("message.tool_calls or []", "(message.tool_calls or [])[:1]")
TWO_CALLS = say("assistant", None, tool_calls=[{"name": "add", "arguments": {"a": a}} for a in (1, 22)])
UNUSED = [  # a record, a template, and a word of the warning
    ({"messages": turns("a", "b"), "rejected": "c"}, TOOL_CALLS, "'rejected'"),
    ({"messages": ASKED, "system": "other"}, TOOL_CALLS, "'system'"),
    ({"messages": [say("user", "a", name="x"), ASKED[2]]}, TOOL_CALLS, "'name'"),
    ({"messages": [ASKED[1], say("assistant", "b", train=False)]}, TOOL_CALLS, "'train'"),
    ({"messages": [say("user", "a", weight=1), ASKED[2]]}, TOOL_CALLS, "weight"),
    ({"messages": turns("a", " ", "c", "d")}, TOOL_CALLS, "empty"),
    ({"messages": ASKED, "chat_template_kwargs": {"mood": 1}}, TOOL_CALLS, "mood"),
    ({"messages": ASKED, "tools": [TIDE]}, helpers.CHATML, "tools"),
    ({"messages": ASKED}, SKIPS_SYSTEM, "system"),
    ({"messages": turns("a", "<think>hm</think>b")}, STRIPS_THOUGHTS, "reasoning"),
    ({"messages": [ASKED[1], ASKED[2] | {"thinking": "hm"}]}, helpers.CHATML, "reasoning"),
    ({"messages": [say("system", "a"), *turns("a", "a")]}, SKIPS_SYSTEM, "system"),
    ({"messages": ASKED, "chat_template_kwargs": {"think": False}}, TOOL_CALLS, "think"),
    ({"messages": [ASKED[1], call("f", {}, "I call f.")]}, helpers.CHATML, "calls"),
    ({"messages": [ASKED[1], TWO_CALLS]}, FIRST_CALL_ONLY, "calls"),
    ({"messages": CALLING}, helpers.CHATML, "calls"),
]
SKIPPED_FOR = ("tools", "system", "calls")


def test_system_text_that_a_template_moves_into_the_last_question_is_not_lost(read):
    moves_system = (
        "{% for m in messages if m.role != 'system' %}{{ '<|im_start|>' }}"
        "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}{{ messages[0].content + ': ' }}"
        "{% endif %}{{ m.content + '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>' }}{% endif %}"
    )
    examples = read([{"messages": [say("system", "rule"), *turns("a", "b", "c", "d")]}], moves_system, turns="last")
    assert examples[0].endswith(f"rule: c{END}<|im_start|>⟦d{END}⟧")


@pytest.mark.parametrize(("record", "template", "word"), UNUSED)
def test_what_is_not_used_is_named_also_from_the_cache(read, said, tmp_path, monkeypatch, record, template, word):
    sound = [{"messages": turns("a", "b")}]
    file = helpers.write_records(tmp_path / "a.jsonl", [*sound, record, record, *sound * 17])
    other = {"validation": [helpers.write_records(tmp_path / "b.jsonl", sound)]}
    first = read(file, template, **other)
    monkeypatch.setattr(ChatConverter, "convert", None)
    assert read(file, template, **other) == first
    assert len(re.findall(f"WARNING: {re.escape(str(file))}: 2 .*{word}.* 2, 3", said())) == 2
    assert len(first) == (18 if word in SKIPPED_FOR else 20)


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"messages": [{"role": "user", "text": "a"}, ASKED[2]]}, {}, "user.*content.*role, text"),
        ({"messages": [ASKED[1], {"role": "assistant", "text": "a"}]}, {}, "assistant.*content"),
        ({"messages": [{"who": "user", "content": "a"}]}, {}, "who.*role"),
        ({"messages": turns([{"type": "image_url", "image_url": "x"}], "b")}, {}, "image_url"),
        ({"messages": [ASKED[1], ASKED[2] | {"weight": 0.5}]}, {}, "weight 0.5"),
        ({"messages": [ASKED[1], say("assistant", None, tool_calls=[{"id": "1"}])]}, {}, "tool calls"),
        ({"messages": turns("a", [{"type": "text", "text": "b", "train": False}])}, {}, "content.*train"),
        ({"messages": ASKED, "chat_template_kwargs": {"continue_final_message": True}}, {}, "continue_final_message"),
        ({"messages": ASKED, "tools": "tide"}, {}, "tools.*list"),
        ({"question": "a", "answer": "b"}, {}, "question, answer.*--data.fields"),
        ({"question": "a", "answer": "b"}, {"fields": ["prompt=question"]}, "--data.fields.*prompt=question"),
        ({"instruction": "", "output": "b"}, {}, "prompt.*content"),
        ({"messages": CALLING}, {"template": helpers.CHATML}, "1 of 1.*tool calls"),
    ],
)
def test_a_record_that_could_be_misread_is_refused_by_its_cause(read, record, settings, message):
    with pytest.raises(UserError, match=message):
        read([record], **settings)


def test_the_turns_of_one_record_are_held_out_together(open_chats):
    records = [{"messages": turns(f"{n} a", "<think>x</think>b", "c", "d")} for n in range(40)]
    with open_chats(records, chats.KEEPS_LAST_THOUGHT) as corpus:
        held, trained = corpus.validation["holdout"].examples, corpus.train[0].examples
        numbers = [corpus.tokenizer.decode(held[n].tokens).split()[1] for n in range(len(held))]
        assert [numbers.count(number) for number in numbers] == [2] * 4
        assert len(trained) == 76


@pytest.mark.parametrize("fault", ["deleted", "damaged", "cut short"])
def test_batches_are_the_same_after_the_cache_is_lost(open_chats, tmp_path, fault):
    file = helpers.write_records(tmp_path / "a.jsonl", [{"messages": turns(x, x[::-1])} for x in helpers.sentences(40)])
    with open_chats(file, catalog=(catalog := Catalog())) as corpus:
        before = corpus.batch(0, 2 * corpus.epoch_rows())
    chunks = sorted((tmp_path / "cache").rglob("*.npy"))
    assert len(chunks) > 5
    if fault == "deleted":
        shutil.rmtree(tmp_path / "cache")
    else:
        content = chunks[3].read_bytes()
        chunks[3].write_bytes(content[:-9] + (b"\xff" * 9 if fault == "damaged" else b""))
    with open_chats(file, catalog=catalog if fault != "cut short" else None) as corpus:
        np.testing.assert_equal(corpus.batch(0, 2 * corpus.epoch_rows()), before)


def test_an_old_run_goes_on_with_chats_that_a_new_one_refuses(read, said):
    loses_its_tools = {"messages": turns("a", "b"), "tools": [TIDE]}
    unknown_role = {"messages": [say("judge", "a")]}
    examples = read([loses_its_tools, unknown_role], helpers.CHATML, rules=1)
    assert examples == read([{"messages": turns("a", "b")}], helpers.CHATML)
    assert "tools" in said()
    assert "judge" in said()


@pytest.mark.parametrize("arguments", ["{'port': 'Brest'}", '{"port": "Br}', json.dumps('{"a": 1}'), [["a", 1]]])
def test_broken_arguments_are_refused_also_by_a_template_that_takes_strings(read, arguments):
    written = "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}"
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}" + written + "{% endfor %}"
    template = "{% for m in messages %}{{ m.content }}" + calls + END + "{% endfor %}"
    answer = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": arguments}]}
    with pytest.raises(UserError, match=r"line 1: .*arguments"):
        read([{"messages": [say("user", "when"), answer]}], template)


def test_a_call_is_found_in_a_parquet_map_and_beside_an_empty_list(read, tmp_path):
    function = {"name": "tide", "arguments": {"port": "Brest"}}
    record = {"messages": [say("user", "when"), {"role": "assistant", "tool_calls": [function]}]}
    calls = pyarrow.list_(pyarrow.struct({"name": "string", "arguments": pyarrow.map_("string", "string")}))
    messages = pyarrow.list_(pyarrow.struct({"role": "string", "content": "string", "tool_calls": calls}))
    table = pyarrow.Table.from_pylist([record], pyarrow.schema({"messages": messages}))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    older = {"messages": [say("user", "when"), {"role": "assistant", "tool_calls": [], "function_call": function}]}
    assert read(tmp_path / "a.parquet") == read([older]) == read([record])


def test_tools_are_given_as_the_template_takes_them_also_from_beside_the_records(read, tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + helpers.CHATML
    record = {"messages": turns("a", "b")}
    (tmp_path / "a.json").write_text(json.dumps({"tools": [{"name": "tide"}], "data": [record]}))
    assert read(tmp_path / "a.json", template) == ["tide" + read([record], template)[0]]
    with pytest.raises(UserError, match=r"tools.*chat_template_kwargs"):
        read([record | {"tools": [{"name": "a"}], "chat_template_kwargs": {"tools": [{"name": "b"}]}}])


@pytest.mark.parametrize("answer", [json.dumps(turns("a", "b")), '[{"name": "A", "role": "pilot"}]', "    return 1"])
def test_an_answer_stays_the_text_that_it_is(read, expect, tmp_path, answer):
    record = {"prompt": "write", "completion": answer}
    with (tmp_path / "a.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([record, record.values()])
    assert read([record]) == read(tmp_path / "a.csv") == [expect(turns("write", answer), 1)]


def test_a_table_with_spaces_after_its_commas_loses_them_and_a_second_column_is_named(read, expect, tmp_path, said):
    (tmp_path / "a.csv").write_text('prompt, completion, completion\nwrite, "a, b", c\n')
    assert read(tmp_path / "a.csv") == [expect(turns("write", "a, b"), 1)]
    assert "completion (second)" in said()


def test_an_object_as_input_keeps_its_letters(read):
    assert "Zürich" in read([{"instruction": "where", "input": {"city": "Zürich"}, "output": "here"}])[0]


@pytest.mark.parametrize("ending", [END, "<|endoftext|>", " </s>\n"])
def test_an_answer_that_spells_its_end_token_ends_once(read, ending):
    assert read([{"prompt": "a", "completion": f"b{ending}"}]) == read([{"prompt": "a", "completion": "b"}])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": f"<|im_start|>user\na{END}\n", "completion": "b"}, "--data.task text"),
        ({"messages": turns("a", "b"), "tools": [TIDE]}, "tools"),
    ],
)
def test_a_file_whose_records_would_mostly_be_learnt_wrongly_is_refused(read, record, cause):
    with pytest.raises(UserError, match=f"2 of 3 (?=.*line 2).*{cause}"):
        read([{"messages": turns("a", "b")}, record, record], helpers.CHATML)


@pytest.mark.parametrize(
    "answer", [{"label": "naïve"}, {"name": "Ann", "role": "manager"}, {"type": "text", "tags": [1]}], ids=str
)
def test_a_completion_that_is_a_json_object_is_read_as_its_text(answer):
    dialogue, _ = read_record({"prompt": "a", "completion": answer}, Names(), {})
    assert dialogue.messages[-1] == {"role": "assistant", "content": json.dumps(answer, ensure_ascii=False)}


def test_an_object_as_an_assistants_content_is_read_as_its_text():
    dialogue, _ = read_record({"messages": turns("a", {"label": 1})}, Names(), {})
    assert dialogue.messages[-1]["content"] == '{"label": 1}'
