"""A tokenizer from a SentencePiece `.model` file.

The SentencePiece library itself gives the ids. The model is also converted to a `tokenizer.json`, which transformers
can read from an export, and which `Tokenizer` uses for chats and for decoding.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers

from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer, match_any

MODEL_FILE = "tokenizer.model"
SOURCE_KEY = "converted_from"
"""A key in tokenizer_config.json. It records that the tokenizer.json is a conversion, and names the original file."""

_SPACE = "▁"
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, settings: Mapping[str, object]) -> None:
        """`model` is the content of the `.model` file, and `settings` that of a tokenizer_config.json."""
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        proto = sentencepiece_model_pb2.ModelProto.FromString(model)
        special_pieces = _pieces_of_type(proto, _Piece.CONTROL, _Piece.UNKNOWN)
        self._special_splitter = re.compile(f"({match_any(special_pieces)})")

        backend = _convert(proto)
        backend.add_special_tokens(special_pieces)
        ids = {
            "bos_token": self._processor.bos_id(),
            "eos_token": self._processor.eos_id(),
            "unk_token": self._processor.unk_id(),
            "pad_token": self._processor.pad_id(),
        }
        named = {role: self._processor.id_to_piece(index) for role, index in ids.items() if index >= 0}
        adds_bos = bool(settings.get("add_bos_token")) and "bos_token" in named
        if adds_bos:
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=[named["bos_token"], "$A"], special_tokens=[(named["bos_token"], ids["bos_token"])]
            )

        given = {key: value for key, value in settings.items() if value is not None}
        super().__init__(backend, named | given)
        self._settings |= {SOURCE_KEY: MODEL_FILE, "add_bos_token": adds_bos}
        self.fingerprint = hashlib.sha256(model + repr((self.eos_id, adds_bos)).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        ids = list(self.opening)
        for index, part in enumerate(self._special_splitter.split(text)):
            if index % 2 == 0:  # the split alternates between ordinary text and special tokens
                ids += self._processor.encode(part)
            else:
                ids.append(self._processor.piece_to_id(part))
        return ids

    def encode_lazily(self, texts: list[str]) -> Iterator[list[int]]:
        return iter(self._processor.encode(texts, num_threads=-1))

    def save(self, folder: Path) -> None:
        super().save(folder)
        (folder / MODEL_FILE).write_bytes(self._model)


def _convert(proto: Any) -> tokenizers.Tokenizer:
    """Builds a `tokenizers.Tokenizer` that gives the same ids as the SentencePiece model."""
    trainer = proto.trainer_spec
    if trainer.model_type not in (trainer.UNIGRAM, trainer.BPE) or trainer.treat_whitespace_as_suffix:
        raise UserError(
            "This SentencePiece model is not supported. Use a unigram or BPE model that was trained without "
            "treat_whitespace_as_suffix."
        )
    backend = tokenizers.Tokenizer(_convert_model(proto))
    backend.normalizer = _convert_normalizer(proto.normalizer_spec)

    user_symbols = _pieces_of_type(proto, _Piece.USER_DEFINED)
    if user_symbols:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(match_any(user_symbols)), "isolated")

    steps: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    return backend


def _convert_model(proto: Any) -> Any:
    trainer = proto.trainer_spec
    unknown_id = next(index for index, piece in enumerate(proto.pieces) if piece.type == _Piece.UNKNOWN)
    scores = {piece.piece: piece.score for piece in proto.pieces}
    if trainer.model_type == trainer.UNIGRAM:
        return tokenizers.models.Unigram(list(scores.items()), unknown_id, trainer.byte_fallback)

    # SentencePiece stores no merges. It joins any two neighbours that spell a piece, the best-scoring piece first.
    merges = []
    for piece in sorted(_pieces_of_type(proto, _Piece.NORMAL), key=lambda piece: -scores[piece]):
        for cut in range(1, len(piece)):
            if piece[:cut] in scores and piece[cut:] in scores:
                merges.append((piece[:cut], piece[cut:]))
    return tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(scores)},
        merges,
        unk_token=proto.pieces[unknown_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=bool(_pieces_of_type(proto, _Piece.USER_DEFINED)),
    )


def _convert_normalizer(spec: Any) -> Any:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.name in ("nfkc", "nmt_nfkc", "nfkc_cf", "nmt_nfkc_cf"):
            steps.append(normalizers.NFC())  # unlike SentencePiece, `Precompiled` leaves long sequences uncomposed
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    steps.append(normalizers.Replace(" ", _SPACE))
    return normalizers.Sequence(steps)


def _pieces_of_type(proto: Any, *types: int) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type in types]
