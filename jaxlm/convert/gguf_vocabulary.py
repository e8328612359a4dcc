"""Writes a tokenizer into a GGUF file.

llama.cpp implements each kind of tokenizer itself, so a tokenizer is refused unless llama.cpp gives the same ids.

- Byte-level BPE works if it splits text as GPT-2, SmolLM, Llama 3, Qwen, OLMo 2 or Mistral's Tekken does. jaxlm's `bpe`
  splits as GPT-2 does. llama.cpp does not apply the NFC normalizer of Qwen and Pythia. With Tekken, it splits words
  at combining marks, so scripts such as Devanagari get other ids.
- SentencePiece works if it is a BPE like Llama 2's or Gemma's.
- llama.cpp stops at up to six end tokens, so a model with more is refused.
"""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGUFWriter, TokenType
from sentencepiece import sentencepiece_model_pb2

from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import QWEN_SPLIT
from jaxlm.tokenizer.sentencepiece import MODEL_FILE

log = logging.getLogger(__name__)

Json = dict[str, Any]
"""A tokenizer.json, or a part of one."""
Tokens = dict[int, tuple[str, int]]
"""The text and the `TokenType` of each id."""

# llama.cpp stops at the token of each of these keys, although the last three are meant for fill-in-the-middle.
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_UNKNOWN = "<unk>"
_UNUSED_SCORE = -1e9

# Steps of a tokenizer.json's pre-tokenizer or normalizer.
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

_LLAMA3_PATTERN = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN3_5_PATTERN = QWEN_SPLIT.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class PreTokenizer(NamedTuple):
    steps: list[Json]
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary becomes that token directly, without any merges."""


def _split_by(pattern: str) -> list[Json]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTE_LEVEL | {"use_regex": False}]


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer([_BYTE_LEVEL]),
    "smollm": PreTokenizer([{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL]),
    "llama-bpe": PreTokenizer(_split_by(_LLAMA3_PATTERN), ignore_merges=True),
    "dbrx": PreTokenizer(_split_by(_LLAMA3_PATTERN)),
    "qwen2": PreTokenizer(_split_by(QWEN_SPLIT)),
    "qwen35": PreTokenizer(_split_by(_QWEN3_5_PATTERN)),
    "tekken": PreTokenizer(_split_by(_TEKKEN_PATTERN), ignore_merges=True),
}
"""The ways in which llama.cpp can split text for byte-level BPE, by its names for them."""


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, config: ModelConfig) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tokenizer.save(folder)
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        tokens = _add_tokenizer_model(writer, folder, config.vocab_size)
    rows = [tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(config.vocab_size)]
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(False)
    _add_end_tokens(writer, list(dict.fromkeys((tokenizer.end_id, *config.eos_token_id))))
    start_ids = (*tokenizer.opening, tokenizer.bos_id, tokenizer.end_id)
    writer.add_bos_token_id(next(token for token in start_ids if token is not None))
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    if settings.get("chat_template"):
        writer.add_chat_template(settings["chat_template"])


def _add_tokenizer_model(writer: GGUFWriter, folder: Path, vocab_size: int) -> Tokens:
    """Writes the kind of the tokenizer in `folder`, with its merges or scores. Returns its tokens."""
    if (folder / MODEL_FILE).exists():
        return _with_real_spaces(_add_sentencepiece(writer, (folder / MODEL_FILE).read_bytes(), vocab_size))
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    if definition["model"]["type"] == "BPE" and definition["model"].get("byte_fallback"):
        tokens = _add_converted_sentencepiece(writer, definition, vocab_size)
        return _with_real_spaces(tokens | _added_tokens(definition))
    return _add_byte_level_bpe(writer, definition) | _added_tokens(definition)


def _add_end_tokens(writer: GGUFWriter, end_ids: list[int]) -> None:
    if len(end_ids) > len(_END_KEYS):
        raise UserError(
            f"The model has {len(end_ids)} end tokens, but llama.cpp stops at {len(_END_KEYS)} at most. Choose among "
            f"{end_ids} with --set eos_token_id=..."
        )
    for key, token in zip(_END_KEYS, end_ids, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    writer.add_array("tokenizer.ggml.eos_token_ids", end_ids)  # Ollama's own engine reads this instead


def _added_tokens(definition: Json) -> Tokens:
    tokens: Tokens = {}
    for token in definition["added_tokens"]:
        if definition["model"].get("byte_fallback") and token["content"] == _UNKNOWN:
            kind = TokenType.UNKNOWN
        elif token["special"]:
            kind = TokenType.CONTROL
        else:
            kind = TokenType.USER_DEFINED
        tokens[token["id"]] = (token["content"], kind)
    return tokens


def _list_steps(stage: Json | None, key: str) -> list[Json]:
    """Returns the steps of a normalizer or pre-tokenizer, which may be absent, one step, or a list under `key`."""
    if not stage:
        return []
    return stage.get(key, [stage])


# Byte-level BPE


def _add_byte_level_bpe(writer: GGUFWriter, definition: Json) -> Tokens:
    model = definition["model"]
    steps = [_standardise(step) for step in _list_steps(definition["pre_tokenizer"], "pretokenizers")]
    own = PreTokenizer(steps, model.get("ignore_merges", False))
    name = next((name for name, known in PRE_TOKENIZERS.items() if known == own), None)
    normalizers = _list_steps(definition["normalizer"], "normalizers")
    if name and normalizers == [{"type": "NFC"}]:
        log.info("llama.cpp does not apply this tokenizer's normalizer, so give it text in Unicode's form NFC.")
        normalizers = []
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if name is None or model["type"] != "BPE" or has_affixes or normalizers:
        raise UserError(
            f"llama.cpp would give other ids than this {model['type']} tokenizer, which has the pre-tokenizer {steps} "
            f"and the normalizer {definition['normalizer']!s:.200}. The known kinds: {', '.join(PRE_TOKENIZERS)}, and "
            "SentencePiece's BPE, as in Llama 2. Use --format hf."
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    return {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}


def _standardise(step: Json) -> Json:
    """Removes differences between pre-tokenizer steps that do not affect the ids."""
    step = {key: value for key, value in step.items() if key != "trim_offsets"}
    if step.get("behavior") == "Removed" and step["invert"]:
        # The known patterns match every character, so keeping only the matches is the same as isolating them.
        step |= {"behavior": "Isolated", "invert": False}
    return step


# SentencePiece


def _add_sentencepiece(writer: GGUFWriter, content: bytes, vocab_size: int) -> Tokens:
    proto = sentencepiece_model_pb2.ModelProto.FromString(content)
    trainer = proto.trainer_spec
    normalizer = proto.normalizer_spec
    is_normalised = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback or is_normalised:
        raise UserError(
            "llama.cpp would give other ids than this SentencePiece model. It supports only BPE with byte fallback and "
            "no normalisation, as in Llama 2. Use --format hf."
        )
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(normalizer.add_dummy_prefix)
    writer.add_unk_token_id(trainer.unk_id)
    padding = [_UNUSED_SCORE] * (vocab_size - len(proto.pieces))
    writer.add_token_scores([piece.score for piece in proto.pieces] + padding)
    # GGUF numbers the types of tokens as SentencePiece does.
    return {index: (piece.piece, piece.type) for index, piece in enumerate(proto.pieces)}


def _add_converted_sentencepiece(writer: GGUFWriter, definition: Json, vocab_size: int) -> Tokens:
    """Writes a tokenizer.json that was converted from SentencePiece. The order of its merges replaces the scores."""
    vocabulary = definition["model"]["vocab"]
    merges = {tuple(pair): rank for rank, pair in enumerate(definition["model"]["merges"])}
    ranks = {left + right: rank for (left, right), rank in reversed(merges.items())}  # a token's earliest merge wins
    steps = _list_space_steps(definition)
    is_like_llama2 = steps in ([_PREPEND_SPACE, _REPLACE_SPACES], [_REPLACE_SPACES]) and "<0xFF>" in vocabulary
    if not is_like_llama2 or not all(_has_every_merge(token, vocabulary, merges) for token in ranks):
        raise UserError(
            "llama.cpp would give other ids than this BPE with byte fallback. It supports only those that were "
            "converted from SentencePiece with no normalisation, as Llama 2's was. Use --format hf."
        )
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(_PREPEND_SPACE in steps)
    if _UNKNOWN in vocabulary:
        writer.add_unk_token_id(vocabulary[_UNKNOWN])
    scores = {index: -float(ranks.get(text, len(merges))) for text, index in vocabulary.items()}
    writer.add_token_scores([scores.get(index, _UNUSED_SCORE) for index in range(vocab_size)])
    byte_tokens = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    return {index: (text, byte_tokens.get(text, TokenType.NORMAL)) for text, index in vocabulary.items()}


def _list_space_steps(definition: Json) -> list[Json]:
    """Lists what happens to text before the merges. A `Metaspace` is expressed as the equivalent normalizers."""
    normalizers = _list_steps(definition["normalizer"], "normalizers")
    if normalizers == [_PREPEND_SPACE | {"prepend": " "}, _REPLACE_SPACES]:  # the second step makes that space a ▁
        normalizers = [_PREPEND_SPACE, _REPLACE_SPACES]
    pre_tokenizer = definition["pre_tokenizer"]
    if not pre_tokenizer:
        return normalizers
    is_metaspace = pre_tokenizer["type"] == "Metaspace" and pre_tokenizer["replacement"] == "▁"
    if is_metaspace and not pre_tokenizer["split"] and not normalizers:
        if pre_tokenizer["prepend_scheme"] == "never":
            return [_REPLACE_SPACES]
        return [_PREPEND_SPACE, _REPLACE_SPACES]
    if _REPLACE_SPACES in normalizers and pre_tokenizer.get("pattern") == {"String": " "}:
        return normalizers  # Gemma splits at spaces, but its normalizer has already replaced them all
    return [*normalizers, pre_tokenizer]


def _has_every_merge(token: str, vocabulary: Json, merges: dict[tuple[str, ...], int]) -> bool:
    """Returns whether any two tokens that spell `token` can be merged into it, as they can in SentencePiece."""
    for cut in range(1, len(token)):
        left = token[:cut]
        right = token[cut:]
        if left in vocabulary and right in vocabulary and (left, right) not in merges:
            return False
    return True


def _with_real_spaces(tokens: Tokens) -> Tokens:
    """Replaces ▁ in user-defined tokens, such as Gemma's indentation, which llama.cpp matches and prints literally."""
    replaced = {}
    for index, (text, kind) in tokens.items():
        if kind == TokenType.USER_DEFINED:
            text = text.replace("▁", " ")
        replaced[index] = (text, kind)
    return replaced
