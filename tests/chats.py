"""Conversations, and templates with the habits of those in real use."""

from pathlib import Path

from tests.helpers import CHATML

END = "<|im_end|>"
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TOOL_CALLS = (Path(__file__).parents[1] / "examples/tool_calls.jinja").read_text()
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"harbour": {"type": "string"}}}}


def writing(content, ask=ASK):
    """ChatML, with another way to write a message `m`."""
    return CHATML.replace("{{ m.content }}", content).replace(ASK, ask)


def writing_calls(arguments):
    calls = f"{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}} {arguments}{{% endfor %}}"
    return writing("{{ m.content }}" + calls)


KEEPS_LAST_THOUGHT = writing("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{{ (messages[0].content + ': ') * loop.last }}{{ m.content }}]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def turns(*texts):
    return [say(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]


def call(name, arguments, content=None):
    return say(
        "assistant", content, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]
    )
