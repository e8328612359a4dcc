"""A SentencePiece model. SentencePiece itself gives the ids; a `tokenizer.json` made from it serves transformers."""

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
from jaxlm.tokenizer.base import Tokenizer

MODEL_FILE = "tokenizer.model"
SOURCE_KEY = "converted_from"
"""In tokenizer_config.json, says that the tokenizer.json beside it is a copy and the model file the original."""

_SPACE = "▁"
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, settings: Mapping[str, object]) -> None:
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        proto = sentencepiece_model_pb2.ModelProto.FromString(model)
        special = [piece.piece for piece in proto.pieces if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN)]
        self._special = re.compile("({})".format("|".join(map(re.escape, sorted(special, key=len, reverse=True)))))

        backend = _convert(proto)
        backend.add_special_tokens(special)
        ids = {
            "bos": processor.bos_id(),
            "eos": processor.eos_id(),
            "unk": processor.unk_id(),
            "pad": processor.pad_id(),
        }
        named = {f"{role}_token": processor.id_to_piece(index) for role, index in ids.items() if index >= 0}
        if with_bos := bool(settings.get("add_bos_token")) and "bos_token" in named:
            start = named["bos_token"]
            template = tokenizers.processors.TemplateProcessing(
                single=[start, "$A"], special_tokens=[(start, ids["bos"])]
            )
            backend.post_processor = template
        super().__init__(backend, named | {key: value for key, value in settings.items() if value is not None})
        self._settings |= {SOURCE_KEY: MODEL_FILE, "add_bos_token": with_bos}
        self.fingerprint = hashlib.sha256(model + repr((self.eos_id, with_bos)).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        ids = list(self.opening)
        for index, part in enumerate(self._special.split(text)):
            ids += [self._processor.piece_to_id(part)] if index % 2 else self._processor.encode(part)
        return ids

    def encode_lazily(self, texts: list[str]) -> Iterator[list[int]]:
        return iter(self._processor.encode(texts, num_threads=-1))

    def save(self, folder: Path) -> None:
        super().save(folder)
        (folder / MODEL_FILE).write_bytes(self._model)


def _convert(proto: Any) -> tokenizers.Tokenizer:
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.UNIGRAM, trainer.BPE) or trainer.treat_whitespace_as_suffix:
        raise UserError("Only SentencePiece's unigram and BPE models, with spaces as prefixes, are supported.")
    unknown = next(index for index, piece in enumerate(proto.pieces) if piece.type == _Piece.UNKNOWN)
    scores = {piece.piece: piece.score for piece in proto.pieces}
    model: Any
    if trainer.model_type == trainer.UNIGRAM:
        model = tokenizers.models.Unigram(list(scores.items()), unknown, trainer.byte_fallback)
    else:
        # SentencePiece joins any two neighbours that spell a piece, the best-scoring piece first.
        best_first = sorted((p.piece for p in proto.pieces if p.type == _Piece.NORMAL), key=lambda text: -scores[text])
        splits = ((text[:cut], text[cut:]) for text in best_first for cut in range(1, len(text)))
        model = tokenizers.models.BPE(
            {text: index for index, text in enumerate(scores)},
            [(left, right) for left, right in splits if left in scores and right in scores],
            unk_token=proto.pieces[unknown].piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=any(piece.type == _Piece.USER_DEFINED for piece in proto.pieces),
        )

    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.precompiled_charsmap and spec.name in ("nfkc", "nmt_nfkc", "nfkc_cf", "nmt_nfkc_cf"):
        steps.append(normalizers.NFC())  # tokenizers' reading of the table leaves longer sequences uncomposed
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    steps += [normalizers.Prepend(" ")] * spec.add_dummy_prefix + [normalizers.Replace(" ", _SPACE)]
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(steps)
    if symbols := sorted((p.piece for p in proto.pieces if p.type == _Piece.USER_DEFINED), key=len, reverse=True):
        whole = tokenizers.Regex("|".join(map(re.escape, symbols)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(whole, "isolated")
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(undo + [decoders.Strip(" ", left=1)] * spec.add_dummy_prefix)
    return backend
