"""A tokenizer trained on the spot."""

from collections.abc import Iterable

import tokenizers

from jaxlm.errors import UserError
from jaxlm.tokenizer.base import END_OF_TEXT, Tokenizer

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def train_bpe(texts: Iterable[str], vocab_size: int, as_qwen: bool = False) -> Tokenizer:
    """A byte-level BPE of at most `vocab_size` tokens. It gives any text back unchanged or, as Qwen's, in NFC."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise UserError(
            f"model.vocab_size {vocab_size} is too small to train a tokenizer, which needs a token for each of the "
            "256 bytes and one to end a text. Use 257 or more."
        )
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if as_qwen:
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
        as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
        backend.normalizer = tokenizers.normalizers.NFC()
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    """Whether transformers' `Qwen2Tokenizer`, which keeps only the vocabulary and the merges, gives the same ids."""
    definition = tokenizer.definition
    steps = (definition["pre_tokenizer"] or {}).get("pretokenizers", [])
    has_split = [step.get("pattern") for step in steps] == [{"Regex": QWEN_SPLIT}, None]
    normalizer = definition["normalizer"] or {}
    return has_split and normalizer.get("normalizers", [normalizer]) == [{"type": "NFC"}]
