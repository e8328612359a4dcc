"""A tokenizer in GGUF's terms. llama.cpp has its own code for each kind, so only those that it matches are written.

Those are byte-level BPE split as in GPT-2 (which jaxlm's `bpe` is), SmolLM, Llama 3, Qwen, OLMo 2 or Mistral's Tekken,
and a SentencePiece BPE like Llama 2's or Gemma's. llama.cpp does not apply Qwen's NFC normalizer.
It stops at up to six end tokens, and a model with more is refused.
"""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import gguf
from sentencepiece import sentencepiece_model_pb2

from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import QWEN_SPLIT
from jaxlm.tokenizer.sentencepiece import MODEL_FILE

log = logging.getLogger(__name__)

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_LLAMA3_PATTERN = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# llama.cpp ends a text at the token of each of these keys. The last three are named for filling in code.
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_UNKNOWN = "<unk>"
_PREFIX = {"type": "Prepend", "prepend": "▁"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split_by(pattern: str) -> list[dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


# The steps of each, and whether it takes a word that is a token whole, before any merge.
_PRE_TOKENIZERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([_BYTES], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTES], False),
    "llama-bpe": (_split_by(_LLAMA3_PATTERN), True),
    "dbrx": (_split_by(_LLAMA3_PATTERN), False),
    "qwen2": (_split_by(QWEN_SPLIT), False),
    "tekken": (_split_by(_TEKKEN_PATTERN), True),
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: ModelConfig) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save(folder)
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        if (folder / MODEL_FILE).exists():
            tokens = _with_spaces(_sentencepiece(writer, (folder / MODEL_FILE).read_bytes(), config.vocab_size))
        elif definition["model"].get("byte_fallback") and definition["model"]["type"] == "BPE":
            tokens = _converted_sentencepiece(writer, definition, config.vocab_size)
            tokens = _with_spaces(tokens | _list_added(definition))
        else:
            tokens = _byte_level(writer, definition) | _list_added(definition)
    rows = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(config.vocab_size)]
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(False)
    _add_end_tokens(writer, list(dict.fromkeys((tokenizer.end_id, *config.eos_token_id))))
    writer.add_bos_token_id(next(x for x in (*tokenizer.opening, tokenizer.bos_id, tokenizer.end_id) if x is not None))
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    if settings.get("chat_template"):
        writer.add_chat_template(settings["chat_template"])


def _add_end_tokens(writer: gguf.GGUFWriter, ends: list[int]) -> None:
    if len(ends) > len(_END_KEYS):
        raise UserError(
            f"The model has {len(ends)} end tokens, and llama.cpp stops at {len(_END_KEYS)} at most. Choose among "
            f"{ends} with --set eos_token_id=..."
        )
    for key, token in zip(_END_KEYS, ends, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    writer.add_array("tokenizer.ggml.eos_token_ids", ends)  # Ollama's own code reads these, and not the keys above


def _with_spaces(tokens: dict[int, tuple[str, int]]) -> dict[int, tuple[str, int]]:
    """llama.cpp finds and prints a user-defined token as it is spelled, and Gemma's indentation is such tokens."""
    return {
        index: (text.replace("▁", " ") if kind == gguf.TokenType.USER_DEFINED else text, kind)
        for index, (text, kind) in tokens.items()
    }


def _byte_level(writer: gguf.GGUFWriter, definition: dict[str, Any]) -> dict[int, tuple[str, int]]:
    model, first = definition["model"], definition["pre_tokenizer"] or {}
    steps = [
        {key: x for key, x in step.items() if key != "trim_offsets"} for step in first.get("pretokenizers", [first])
    ]
    for step in steps:  # these patterns match every character, so keeping the matches is the same as isolating them
        step |= (
            {"behavior": "Isolated", "invert": False} if step.get("behavior") == "Removed" and step["invert"] else {}
        )
    name = next((name for name, known in _PRE_TOKENIZERS.items() if known == (steps, model["ignore_merges"])), None)
    normalizer = definition["normalizer"] or {}
    normalizers = normalizer.get("normalizers", [normalizer] if normalizer else [])
    if name == "qwen2" and normalizers == [{"type": "NFC"}]:
        log.info("llama.cpp does not compose accents as this tokenizer does, so give it text in Unicode's form NFC.")
        normalizers = []
    plain_bpe = model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    if not name or not plain_bpe or normalizers:
        raise UserError(
            f"llama.cpp would give other ids than this {model['type']} tokenizer, with the pre-tokenizer {steps} and "
            f"the normalizer {definition['normalizer']!s:.200}. The known kinds: {', '.join(_PRE_TOKENIZERS)}, and "
            "SentencePiece's BPE, as in Llama 2."
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    return {index: (text, gguf.TokenType.NORMAL) for text, index in model["vocab"].items()}


def _list_added(definition: dict[str, Any]) -> dict[int, tuple[str, int]]:
    def classify(token: dict[str, Any]) -> int:
        if definition["model"].get("byte_fallback") and token["content"] == _UNKNOWN:
            return gguf.TokenType.UNKNOWN
        return gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED

    return {token["id"]: (token["content"], classify(token)) for token in definition["added_tokens"]}


def _converted_sentencepiece(
    writer: gguf.GGUFWriter, definition: dict[str, Any], vocab_size: int
) -> dict[int, tuple[str, int]]:
    """Llama 2's kind as a tokenizer.json. That has lost the pieces' scores, but its merges are in their order."""
    model, normalizer, first = definition["model"], definition["normalizer"] or {}, definition["pre_tokenizer"]
    steps = [step for step in normalizer.get("normalizers", [normalizer]) if step]
    if first and first["type"] == "Metaspace" and not (steps or first["split"]) and first["replacement"] == "▁":
        steps, first = [_PREFIX] * (first["prepend_scheme"] != "never") + [_SPACES], None
    if first and _SPACES in steps and first.get("pattern") == {"String": " "}:  # Gemma splits at spaces that are gone
        first = None
    vocabulary, merges = model["vocab"], {tuple(pair): rank for rank, pair in enumerate(model["merges"])}
    ranks = {left + right: rank for (left, right), rank in reversed(merges.items())}
    splits = ((text[:cut], text[cut:]) for text in ranks for cut in range(1, len(text)))
    joins_all = all(pair in merges for pair in splits if pair[0] in vocabulary and pair[1] in vocabulary)
    if first or steps not in ([_PREFIX, _SPACES], [_SPACES]) or not joins_all or "<0xFF>" not in vocabulary:
        raise UserError(
            "llama.cpp would give other ids than this BPE with byte fallback. It matches those that were converted "
            "from SentencePiece with no normalisation, as Llama 2's was."
        )
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(_PREFIX in steps)
    if _UNKNOWN in vocabulary:
        writer.add_unk_token_id(vocabulary[_UNKNOWN])
    scores = {index: -float(ranks.get(text, len(merges))) for text, index in vocabulary.items()}
    writer.add_token_scores([scores.get(index, -1e9) for index in range(vocab_size)])
    kinds = {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    return {index: (text, kinds.get(text, gguf.TokenType.NORMAL)) for text, index in vocabulary.items()}


def _sentencepiece(writer: gguf.GGUFWriter, content: bytes, vocab_size: int) -> dict[int, tuple[str, int]]:
    proto = sentencepiece_model_pb2.ModelProto.FromString(content)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if (
        trainer.model_type != trainer.BPE
        or not trainer.byte_fallback
        or spec.precompiled_charsmap
        or spec.remove_extra_whitespaces
    ):
        raise UserError(
            "llama.cpp would give other ids than this SentencePiece model. It matches BPE with byte fallback and no "
            "normalisation, as in Llama 2."
        )
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(spec.add_dummy_prefix)
    writer.add_unk_token_id(trainer.unk_id)
    writer.add_token_scores([piece.score for piece in proto.pieces] + [-1e9] * (vocab_size - len(proto.pieces)))
    return {index: (piece.piece, piece.type) for index, piece in enumerate(proto.pieces)}  # the types share numbers
