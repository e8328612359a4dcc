"""A tokenizer defined by a `tokenizer.json`.

That file is the truth. transformers' model-specific classes rebuild parts of it, and can then give other ids.
"""

import copy
import datetime
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxlm.errors import UserError
from jaxlm.files import json_bytes

END_OF_TEXT = "<|endoftext|>"

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "sep", "cls", "mask")}
_SHIELD = "\ufffe"  # no character, so no text holds it
_KEPT_SETTINGS = ("chat_template", "model_max_length", "padding_side")


class Tokenizer:
    """Text to ids and back.

    Attributes:
        vocab_size: One more than the largest id.
        bos_id, eos_id, pad_id: None where the tokenizer has no such token.
        opening: The ids that `encode` puts before every text: a start token, or nothing.
        fingerprint: Equal for two tokenizers only if they turn documents into the same ids.
        today: The date that the chat template sees. None: the clock's.
        dropped: The spellings of the tokens that `cut_to` has removed.
    """

    today: datetime.date | None = None
    dropped: frozenset[str] = frozenset()

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, object]) -> None:
        """`settings` is a `tokenizer_config.json`, of which nothing that could change the ids is kept."""
        backend.no_padding()
        backend.no_truncation()
        definition = backend.to_str()
        self._backend = backend
        self._plain = tokenizers.Tokenizer.from_str(_without_special_spellings(definition))

        self._added = backend.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in self._added.items() if token.special}
        self._spellings = re.compile("|".join(map(re.escape, sorted(self._special_ids, key=len)[::-1])) or "(?!)")

        vocabulary = backend.get_vocab()
        named: dict[str, Any] = {role: settings.get(role) or _BERT_TOKENS.get(role) for role in ROLES}
        named = {role: token["content"] if isinstance(token, dict) else token for role, token in named.items()}
        if named["eos_token"] not in vocabulary:
            named["eos_token"] = next((token for token in _USUAL_END_TOKENS if token in vocabulary), None)
        self._settings = {role: token for role, token in named.items() if token in vocabulary}
        self._settings |= {key: settings[key] for key in _KEPT_SETTINGS if settings.get(key) is not None}

        self.vocab_size = max(vocabulary.values(), default=0) + 1
        self.bos_id, self.eos_id, self.pad_id = (vocabulary.get(named[f"{x}_token"]) for x in ("bos", "eos", "pad"))
        probe = backend.encode("a")
        self.opening = probe.ids[: len(list(itertools.takewhile(bool, probe.special_tokens_mask)))]
        self.fingerprint = hashlib.sha256(f"{self.eos_id} {definition}".encode()).hexdigest()

    @property
    def end_id(self) -> int:
        """`eos_id`, for work that cannot do without one."""
        if self.eos_id is None:
            raise UserError(
                "The tokenizer has no end-of-text token to put between documents. "
                'Name one as "eos_token" in a tokenizer_config.json beside it.'
            )
        return self.eos_id

    @property
    def dtype(self) -> str:
        """The narrowest type for its ids."""
        return "uint16" if self.vocab_size <= 2**16 else "uint32"

    @property
    def named_tokens(self) -> dict[str, str]:
        return {role: self._settings[role] for role in ROLES if role in self._settings}

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. `tool_use` serves conversations with tools, and `default` all others."""
        return name_templates(self._settings.get("chat_template"))

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id by its spelling, added tokens included."""
        return self._backend.get_vocab()

    @property
    def definition(self) -> dict[str, Any]:
        """What its tokenizer.json holds."""
        return json.loads(self._backend.to_str())

    def extends(self, other: "Tokenizer") -> bool:
        """Whether it has each of the other's tokens, under the same id."""
        return self.vocabulary.items() >= other.vocabulary.items()

    def cut_to(self, rows: int) -> "Tokenizer":
        """Without the tokens beyond an embedding of `rows`, if all are added tokens that nothing needs. Else itself.

        Gemma 3's small models have no row for `<image_soft_token>`, and many adapters bring a padding token.
        """
        beyond = range(rows, self.vocab_size)
        if not beyond or not all(map(self.is_added, beyond)):
            return self
        dropped = frozenset(map(self.spell, beyond))
        named = {token for role, token in self.named_tokens.items() if role != "pad_token"}
        templates = "".join(self.chat_templates.values())
        if any(token in named or token in templates for token in dropped) or max(self.opening, default=0) >= rows:
            return self
        definition = self.definition
        definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < rows]
        model = definition["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {text: token for text, token in model["vocab"].items() if token < rows}
        else:
            model["vocab"] = model["vocab"][:rows]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if dropped.isdisjoint((*pair, "".join(pair)))]
        cut = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), self._settings)
        cut.dropped = dropped
        return cut

    def with_chat_template(self, template: str) -> "Tokenizer":
        changed = copy.copy(self)
        changed._settings = self._settings | {"chat_template": template}
        return changed

    def with_date(self, today: datetime.date) -> "Tokenizer":
        changed = copy.copy(self)
        changed.today = today
        return changed

    def special_id(self, role: str) -> int:
        if (token := self._backend.token_to_id(self._settings.get(f"{role}_token", _SHIELD))) is None:
            raise UserError(f"The tokenizer has no {role} token. Name it as {role}_token in its tokenizer_config.json.")
        return token

    def is_added(self, token: int) -> bool:
        return token in self._added

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def split_word(self, spelling: str) -> list[int]:
        """The ids of a part of a text, spelled as the vocabulary spells it. Nothing is normalised or added."""
        return [token.id for token in self._plain.model.tokenize(spelling)]

    def spell(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def find_token(self, spelling: str) -> int | None:
        """The token that the vocabulary has under this spelling, or else the one that it is encoded as."""
        token, (ids,) = self._backend.token_to_id(spelling), self.encode_plain([spelling])
        return ids[0] if token is None and len(ids) == 1 else token

    def escape_special(self, text: str) -> str:
        """For a user's text in a template: `mark_special` will leave its special tokens' spellings as text."""
        return self._spellings.sub(lambda found: found[0][0] + _SHIELD + found[0][1:], text)

    def mark_special(self, text: str) -> str:
        return self._spellings.sub(lambda found: _mark(self._special_ids[found[0]]), text).replace(_SHIELD, "")

    def encode_marked(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of what `mark_special` gave, with nothing added, and where in that text each ends."""
        encoding = self._plain.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, as transformers gives them: a special token's spelling stands for that token."""
        return self._backend.encode(text).ids

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, on all cores, with nothing added: a special token's spelling stays text."""
        return list(self.encode_lazily(texts))

    def encode_lazily(self, texts: list[str]) -> Iterator[list[int]]:
        """As `encode_plain`, one list at a time: a million Python integers at once take 40 MB of fresh memory."""
        return (encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False))

    def decode(self, ids: Iterable[int]) -> str:
        """The text, special tokens included. Ids beyond the vocabulary give nothing."""
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def decode_after(self, before: list[int], ids: list[int]) -> str:
        """As they read after those, because some tokenizers drop the space at the start of a text."""
        start, whole = self.decode(before[-8:]), self.decode(before[-8:] + ids)
        return whole[len(start) :] if whole.startswith(start) else self.decode(ids)

    def save(self, folder: Path) -> None:
        """Writes the files that both jaxlm and transformers' `AutoTokenizer` read."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # the one class that follows tokenizer.json to the letter
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._settings,
        }
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._backend.to_str(pretty=True).encode())
        (folder / "tokenizer_config.json").write_bytes(json_bytes(settings))
        template = settings.get("chat_template")
        if isinstance(template, str):
            (folder / "chat_template.jinja").write_bytes(template.encode())


def _mark(token: int) -> str:
    return f"\0\uffff{token}\uffff"


def _without_special_spellings(definition: str) -> str:
    """The same tokenizer, with its special tokens renamed to what no text holds.

    The library's own switch for this is not enough: a unigram model still finds them in its vocabulary.
    """
    parsed = json.loads(definition)
    model = parsed["model"]
    renamed = {token["content"]: _mark(token["id"]) for token in parsed["added_tokens"] if token["special"]}
    for token in parsed["added_tokens"]:
        token["content"] = renamed.get(token["content"], token["content"])
        token["normalized"] &= not token["special"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed.get(text, text): index for text, index in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed.get(text, text), score] for text, score in model["vocab"]]
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if renamed.keys().isdisjoint((*pair, "".join(pair)))]
    return json.dumps(parsed)


def name_templates(setting: Any) -> dict[str, str]:
    """From any form that `chat_template` has in tokenizer_config.json."""
    if isinstance(setting, list):
        return {entry["name"]: entry["template"] for entry in setting}
    if isinstance(setting, dict):
        return setting
    return {"default": setting} if setting else {}
