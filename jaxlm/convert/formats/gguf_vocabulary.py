"""A tokenizer in GGUF's terms. llama.cpp has its own code for each kind, so only those that it matches are written."""

import json
import tempfile
from pathlib import Path
from typing import Any

import gguf
from sentencepiece import sentencepiece_model_pb2

from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.sentencepiece import MODEL_FILE

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UNKNOWN = "<unk>"
_PREFIX = {"type": "Prepend", "prepend": "▁"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PRE_TOKENIZERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": [
        {"type": "Split", "pattern": {"Regex": _LLAMA3_PATTERN}, "behavior": "Isolated", "invert": False},
        _BYTES | {"use_regex": False},
    ],
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: ModelConfig) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save(folder)
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        if (folder / MODEL_FILE).exists():
            tokens = _sentencepiece(writer, (folder / MODEL_FILE).read_bytes(), config.vocab_size)
        elif definition["model"].get("byte_fallback") and definition["model"]["type"] == "BPE":
            tokens = _converted_sentencepiece(writer, definition, config.vocab_size) | _list_added(definition)
        else:
            tokens = _byte_level(writer, definition) | _list_added(definition)
    rows = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(config.vocab_size)]
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(False)
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_bos_token_id(next(x for x in (*tokenizer.opening, tokenizer.bos_id, tokenizer.end_id) if x is not None))
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    others = [index for index in config.eos_token_id if index != tokenizer.end_id]
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(index)
    if settings.get("chat_template"):
        writer.add_chat_template(settings["chat_template"])


def _byte_level(writer: gguf.GGUFWriter, definition: dict[str, Any]) -> dict[int, tuple[str, int]]:
    model, first = definition["model"], definition["pre_tokenizer"] or {}
    steps = [
        {key: x for key, x in step.items() if key != "trim_offsets"} for step in first.get("pretokenizers", [first])
    ]
    name = next((name for name, known in _PRE_TOKENIZERS.items() if known == steps), None)
    plain_bpe = model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    if not (name and plain_bpe and model["ignore_merges"] == (name == "llama-bpe") and not definition["normalizer"]):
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
