"""Chats as jaxlm 0.1 read them, for the runs that it began. Other tokens would pack into other rows."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.readers.columns import is_bookkeeping, plain
from jaxlm.data.readers.documents import Reading
from jaxlm.data.tasks.chats import Conversations, cut
from jaxlm.data.tasks.examples import EMPTY, Notes
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Masked
from jaxlm.tokenizer.messages import Dialogue, Message
from jaxlm.tokenizer.template import Template


class FirstReleaseConversations(Conversations):
    """That release has accepted every record, so none is checked."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer, _FirstReleaseTemplate(tokenizer), rules=1)
        self.csv_column = "prompt"

    def __call__(self, record: Mapping[str, Any], reading: Reading, notes: Notes) -> list[Masked]:
        fields = {plain(name): value for name, value in record.items()}
        if fields.get("messages") is not None:
            prompt, said = [], _read_messages(fields.pop("messages"), None)
        else:
            prompt = _read_messages(fields.pop("prompt"), "user")
            said = _read_messages(fields.pop("completion"), "assistant")
        unread = {key for key, value in fields.items() if value and not is_bookkeeping(key)}
        unread |= {key for message in said for key in message} - {"role", "content"}
        for key in sorted(unread):
            notes[f"have {key!r:.40}, which this run goes on reading as jaxlm 0.1 did"] = logging.WARNING

        messages = prompt + said
        learnt = [
            n for n, message in enumerate(messages) if message["role"] == "assistant" and n >= max(len(prompt), 1)
        ]
        if not learnt or not any(
            x["role"] == "assistant" and (x["content"].strip() or x.get("tool_calls")) for x in said
        ):
            notes[EMPTY] = logging.WARNING
            return []
        encoded = self._chat.encode(Dialogue(messages, {}), learnt, self._config.seq_len)
        return cut(encoded.sequences, self._config.seq_len, notes, is_cut=len(encoded.turns) < len(learnt))


class _FirstReleaseTemplate(Template):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.has_tags = False
        self.trailer = self.trailer if self.trailer == self.end_of_text else ""

    def fit(self, dialogue: Dialogue) -> Dialogue:
        escape = self.tokenizer.escape_special
        return Dialogue([message | {"content": escape(message["content"])} for message in dialogue.messages], {})


def _read_messages(value: Any, role: str | None) -> list[Message]:
    messages = []
    for message in [{"role": role, "content": value}] if isinstance(value, str | None) else value:
        content = message.get("content") or ""
        content = content if isinstance(content, str) else "".join(part["text"] for part in content)
        given = {key: x for key, x in message.items() if x is not None}
        messages.append(given | {"role": plain(str(message["role"])), "content": content})
    return messages
