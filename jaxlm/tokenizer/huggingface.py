"""A tokenizer defined by a `tokenizer.json`.

That file is the truth. transformers' model-specific classes rebuild parts of it, and can then give other ids.
"""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxlm.errors import UserError
from jaxlm.files import json_bytes
from jaxlm.tokenizer.base import Tokenizer

END_OF_TEXT = "<|endoftext|>"

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_KEPT_SETTINGS = ("chat_template", "model_max_length", "padding_side")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
        """`settings` is a `tokenizer_config.json`, of which nothing that could change the ids is kept."""
        backend.no_padding()
        backend.no_truncation()
        definition = backend.to_str()
        self._backend = backend
        self._plain = tokenizers.Tokenizer.from_str(definition)
        self._plain.encode_special_tokens = True

        vocabulary = backend.get_vocab()
        named: dict[str, Any] = {role: settings.get(role) for role in _ROLES}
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

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text).ids

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # the one class that follows tokenizer.json to the letter
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._settings,
        }
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._backend.to_str(pretty=True).encode())
        (folder / "tokenizer_config.json").write_bytes(json_bytes(settings))
        if isinstance(template := settings.get("chat_template"), str):
            (folder / "chat_template.jinja").write_bytes(template.encode())


def train_bpe(texts: Iterable[str], vocab_size: int) -> HuggingFaceTokenizer:
    """A byte-level BPE of at most `vocab_size` tokens that gives any text back unchanged."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise UserError(
            f"model.vocab_size {vocab_size} is too small to train a tokenizer, which needs a token for each of the "
            "256 bytes and one to end a text. Use 257 or more."
        )
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return HuggingFaceTokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})
