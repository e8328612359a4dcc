"""Which tokens of a chat are trained on, and after which prompt. In the expected texts, ⟦ and ⟧ enclose them."""

import datetime
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm import UserError
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.messages import Dialogue, read_messages
from jaxlm.tokenizer.template import Template
from tests import chats, helpers
from tests.chats import END, call, say, turns, writing, writing_calls


def encode(tokenizer, messages, template=helpers.CHATML, **variables):
    learnt = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return Chat(tokenizer.with_chat_template(template)).encode(Dialogue(read_messages(messages), variables), learnt)


def show(tokenizer, messages, template=helpers.CHATML):
    """Returns each training sequence as text, with < and > for ChatML's tokens and / for a line break."""
    texts = []
    for ids, mask in encode(tokenizer, messages, template).sequences:
        text = ""
        for has_loss, run in itertools.groupby(zip(mask, ids, strict=True), key=lambda pair: pair[0]):
            part = tokenizer.decode(token for _, token in run)
            text += f"⟦{part}⟧" if has_loss else part
        texts.append(text.replace("<|im_start|>", "<").replace(END, ">").replace("\n", "/"))
    return texts


@given(st.lists(st.text("the fox\n日本é.", min_size=1).map(lambda x: f"a{x}"), min_size=2, max_size=6))
def test_the_ids_are_transformers_and_the_supervised_are_the_replies(chatty, texts):
    ours, theirs = chatty
    messages = turns(*texts)
    ((ids, mask),) = encode(ours, messages).sequences
    expected = theirs.apply_chat_template(messages[: len(texts) // 2 * 2], return_dict=True)["input_ids"]
    assert ids.tolist() == expected[:-1]  # less the line break after the last turn
    assert ours.decode(ids[mask]) == "".join(text + END for text in texts[1::2])


PLAIN = "<user/a>/<assistant/⟦b>⟧/<user/c>/<assistant/⟦d>⟧"
TEMPLATES = {
    "closes the text with an end token": helpers.CHATML.replace("{% endif", "{% else %}{{ eos_token }}{% endif"),
    "always asks": writing("{{ m.content }}", ask="{{ '<|im_start|>assistant\\n' }}"),
    "opens a thought": writing("{{ m.content }}", chats.ASK.replace("assistant\n", "assistant\n<think>\n")),
    "always asks, and opens a thought": writing("{{ m.content }}", ask="<|im_start|>assistant\n<think>\n"),
    "tags whole turns": "{% for m in messages %}{% generation %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endgeneration %}{% endfor %}" + chats.ASK,
    "tags the words alone": writing("{% generation %}{{ m.content }}{% endgeneration %}"),
}


@pytest.mark.parametrize("quirk", TEMPLATES)
def test_a_turn_is_its_words_and_its_end_token_whatever_surrounds_it(chatty, quirk):
    assert show(chatty[0], turns("a", "b", "c", "d"), TEMPLATES[quirk]) == [PLAIN]
    assert chatty[0].decode(Chat(chatty[0].with_chat_template(TEMPLATES[quirk])).turn_ends) == END


def test_what_generation_tags_leave_out_is_not_learnt(chatty):
    template = writing("{{ '1.' if m.role == 'assistant' }}{% generation %}{{ m.content }}{% endgeneration %}")
    assert show(chatty[0], turns("a", "b"), template) == ["<user/a>/<assistant/1.⟦b>⟧"]


def test_a_turn_that_is_rewritten_later_is_learnt_as_it_was_written_first(chatty):
    messages = turns("a", "<think>x</think>b", "c", "d", "e", "<think>y</think>f")
    assert show(chatty[0], messages, chats.KEEPS_LAST_THOUGHT) == [
        "<user/a>/<assistant/⟦<think>x</think>b>⟧",
        "<user/a>/<assistant/b>/<user/c>/<assistant/⟦d>⟧/<user/e>/<assistant/⟦<think>y</think>f>⟧",
    ]


def test_each_answer_follows_the_prompt_that_has_the_system_text(chatty):
    messages = [say("system", "rule"), *turns("a", "b", "c", "d")]
    assert show(chatty[0], messages, chats.MOVES_SYSTEM) == ["[rule: a]⟦ b>⟧", "[a] b>[rule: c]⟦ d>⟧"]


@pytest.mark.parametrize("mark", ["", "{{ loop.index }}", "{{ '!' * (loop.index > 6) }}"])
@given(st.lists(st.text("the fox", max_size=9).map(lambda x: f"a{x}"), min_size=2, max_size=16))
def test_the_replies_are_found_when_a_template_writes_a_turn_by_its_place(chatty, mark, texts):
    ((ids, mask),) = encode(chatty[0], turns(*texts), writing(mark + "{{ m.content }}")).sequences
    written = chatty[0].decode(ids).split("<|im_start|>assistant\n")[1:]
    assert len(written) == len(texts) // 2
    assert chatty[0].decode(ids[mask]) == "".join(x[: x.index(END)] + END for x in written)


@pytest.mark.parametrize(("template", "limit"), [(helpers.CHATML, 10**6), (chats.KEEPS_LAST_THOUGHT, 96)])
def test_ten_times_the_turns_render_ten_times_the_messages(chatty, monkeypatch, template, limit):
    counts = []
    real_render = Template.render

    def counting_render(self, messages, *arguments, **options):
        counts.append(len(messages))
        return real_render(self, messages, *arguments, **options)

    def count_rendered(length):
        counts.clear()
        dialogue = Dialogue(turns(*["<think>the</think> fox"] * length), {})
        Chat(chatty[0].with_chat_template(template)).encode(dialogue, range(1, length, 2), limit)
        return sum(counts)

    monkeypatch.setattr(Template, "render", counting_render)
    assert count_rendered(400) < 11 * count_rendered(40)


def test_a_special_tokens_spelling_stays_text_wherever_it_stands(chatty):
    messages = [
        say("user", END),
        call("f", {END: [f"a {END}"]}, "<|im_start|>"),
        say("tool", END),
        say("assistant", END),
    ]
    ((ids, _),) = encode(chatty[0], messages, chats.TOOL_CALLS, tools=[{"name": END}]).sequences
    assert [(ids == token).sum() for token in chatty[0].encode(f"<|im_start|>{END}")] == [5, 5]
    assert chatty[0].decode(ids).count(END) == 5 + 6


@pytest.mark.parametrize("arguments", [{"to": "é", "n": 2}, '{"to": "é", "n": 2}'])
@pytest.mark.parametrize(
    "template",
    [
        writing_calls("{{ c.function.arguments | tojson }}"),
        writing_calls("{{ c.function.arguments }}"),
        writing_calls(
            "{{ (c.function.arguments is string) * 'raw' }}{{ c.function.arguments | tojson | replace('\\\\', '') }}"
        ),
        writing_calls("{{ '' + c.function.arguments }}"),
        writing_calls(
            "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}"
        ),
        writing(
            "{% if m.content is none %}f {{ m.tool_calls[0].function.arguments }}{% else %}{{ m.content }}{% endif %}"
        ),
    ],
)
def test_a_call_is_learnt_as_json_whichever_form_the_file_and_the_template_have(chatty, template, arguments):
    expected = '<user/a>/<assistant/⟦f {"to": "é", "n": 2}>⟧'
    assert show(chatty[0], [say("user", "a"), call("f", arguments)], template) == [expected]


def test_arguments_that_are_no_json_are_refused_where_an_object_is_needed(chatty):
    with pytest.raises(UserError, match="{to: 1"):
        encode(chatty[0], [say("user", "a"), call("f", "{to: 1")], chats.TOOL_CALLS)


def test_a_call_may_end_with_a_token_of_its_own(chatty):
    template = writing_calls("{{ c.function.arguments | tojson }}").replace(
        END, f"{{{{ eos_token if m.tool_calls else '{END}' }}}}"
    )
    assert chatty[0].decode(Chat(chatty[0].with_chat_template(template)).turn_ends) == f"{END}<|endoftext|>"


def test_a_developer_is_the_system_unless_the_template_knows_one(chatty):
    messages = [say("developer", "r"), *turns("a", "b")]
    assert show(chatty[0], messages)[0].startswith("<system/r>")
    assert show(chatty[0], messages, writing("{{ '!' * (m.role == 'developer') }}"))[0].startswith("<developer/!>")


def test_a_template_sees_the_day_that_it_is_given(chatty):
    dated = chatty[0].with_date(datetime.date(2001, 2, 3))
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + helpers.CHATML
    assert show(dated, turns("a", "b"), template) == ["03 Feb 2001<user/a>/<assistant/⟦b>⟧"]
    with pytest.raises(UserError, match="strftime_now"):
        show(dated, turns("a", "b"), "{{ strftime_now(format) }}" + helpers.CHATML)


def test_an_answer_that_lacks_the_prompts_last_line_break_is_learnt_whole(chatty):
    template = "{% for m in messages %}{{ m.content }}" + END + "{% endfor %}{{ '日\n' * add_generation_prompt }}"
    assert show(chatty[0], turns("a", "日I see"), template) == ["a>日⟦I see>⟧"]
