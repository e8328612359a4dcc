"""A chat template runs in a sandbox, in a child process with limits."""

import concurrent.futures

import pytest

from jaxlm import UserError
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.messages import Dialogue
from tests import helpers
from tests.chats import turns


def assert_prompt_is_transformers(chatty, text):
    ours, theirs = chatty
    expected = theirs.apply_chat_template(turns(text), add_generation_prompt=True)["input_ids"]
    assert Chat(ours).prompt(Dialogue(turns(text), {})) == expected


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{{ messages[0].content * 10**10 }}", "memory"),
        ("{{ messages[0].content | center(2 * 10**9) }}", "memory"),
        ("{% for n in range(99999) %}{{ messages[0].content }}{% endfor %}", "characters"),
        # One long operation is harder to stop than a loop, because Python cannot handle a signal during it.
        pytest.param("{{ 9 ** (9 ** 9) > 1 }}", "seconds", marks=pytest.mark.slow),
    ],
)
def test_a_template_beyond_a_limit_is_refused_and_others_still_render(chatty, template, limit):
    with pytest.raises(UserError, match=limit):
        Chat(chatty[0].with_chat_template(template + helpers.CHATML)).prompt(Dialogue(turns("a"), {}))
    assert_prompt_is_transformers(chatty, "a dog")


@pytest.mark.parametrize("expression", ["messages.__class__.__name__", "messages.append(1)"])
def test_a_template_cannot_read_private_attributes_or_change_its_input(chatty, expression):
    with pytest.raises(UserError, match="unsafe"):  # Jinja's word
        Chat(chatty[0].with_chat_template("{{ " + expression + " }}")).prompt(Dialogue(turns("a"), {}))


def test_a_long_conversation_is_within_the_limits(chatty):
    text = "the quick fox " * 200_000
    assert text in Chat(chatty[0]).template.render(turns(text), {}, add_generation_prompt=True).text


def test_each_thread_gets_its_own_text(chatty):
    template = Chat(chatty[0]).template
    texts = [f"number {n}." for n in range(200)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        rendered = list(pool.map(lambda text: template.render(turns(text), {}, add_generation_prompt=True).text, texts))
    assert all(text in one for text, one in zip(texts, rendered, strict=True))
