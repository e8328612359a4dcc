"""Extends a BPE tokenizer with further merges, or trims it to the tokens that a text uses most.

Two kinds of BPE are supported. A byte-level one, as in SmolLM2 and Qwen, merges bytes. One in SentencePiece's style, as
in Llama 2 and Gemma, merges characters and writes a space as `▁`. It has a token such as `<0xE6>` for each byte, to
spell the characters that it lacks, but never merges those.
"""

import collections
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tokenizers

from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer, match_any
from jaxlm.tokenizer.matching import SENTENCEPIECE_BYTE, is_byte_level, is_sentencepiece

Merge = tuple[str, str]
Words = collections.Counter[tuple[str, ...]]
"""How often each word occurs. A word is a sequence of tokens, by their spellings."""

_SENTENCEPIECE_WORD = tokenizers.Regex(r"▁?[\p{L}\p{M}]+")
_FIRST_SYMBOL = 0x10000  # there are a million characters from here on, and none is white space
_MIN_OCCURRENCES = 2
_TEXTS_AT_A_TIME = 32
# Added tokens that stay even if they are not marked as special: runs of white space, and markers such as <think>.
_LAYOUT_OR_MARKER = re.compile(r"[\s▁]+|<(?!.*(unused|reserved)).+>")


def require_bpe(tokenizer: Tokenizer) -> None:
    definition = tokenizer.definition
    model = definition["model"]
    if model["type"] != "BPE":
        kind = f"a {model['type']} tokenizer"
    elif model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        kind = "a BPE that marks where words continue or end"
    elif not is_byte_level(definition) and not is_sentencepiece(definition):
        kind = "a BPE over characters, without ▁ for a space"
    else:
        return
    raise UserError(
        f"The model has {kind}. Only byte-level BPE and SentencePiece's BPE can be extended or trimmed. "
        "To give the model a different tokenizer, use jaxlm train --tokenizer."
    )


def count_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> collections.Counter[int]:
    counts: collections.Counter[int] = collections.Counter()
    for first in range(0, len(texts), _TEXTS_AT_A_TIME):
        for ids in tokenizer.encode_lazily(list(texts[first : first + _TEXTS_AT_A_TIME])):
            counts.update(ids)
    return counts


# Extending


def extend(tokenizer: Tokenizer, texts: Sequence[str], count: int, protected: Sequence[int] = ()) -> Tokenizer:
    """Adds up to `count` tokens, by continuing the training of the BPE on `texts`. The old tokens keep their ids.

    No neighbours in the sequence `protected` are merged, so its text keeps its ids.
    """
    definition = tokenizer.definition
    model = definition["model"]
    vocabulary = tokenizer.vocabulary  # with the added tokens, which would otherwise be renumbered after the new ones
    old_size = len(vocabulary)
    new_ids = itertools.count(tokenizer.vocab_size)
    words = _count_words(tokenizer, texts)
    merges_characters = not is_byte_level(definition)

    if merges_characters:
        for character in _find_missing_characters(texts, vocabulary)[: math.ceil(count / 2)]:
            vocabulary[character] = next(new_ids)
    model["vocab"] = vocabulary
    split_words = _split_into_tokens(words, _build(definition))

    unmergeable = {token["content"] for token in definition["added_tokens"]}
    unmergeable.update(map("".join, itertools.pairwise(map(tokenizer.spell, protected))))
    for left, right in _learn_merges(split_words, 2 * count):  # some will spell a token that exists already
        if len(vocabulary) - old_size == count:
            break
        if left in vocabulary and right in vocabulary and left + right not in unmergeable:
            model["merges"].append([left, right])
            if left + right not in vocabulary:
                vocabulary[left + right] = next(new_ids)
    if merges_characters:
        model["merges"] = _with_every_split(model["merges"], vocabulary, first_new_id=tokenizer.vocab_size)
    return tokenizer.with_backend(_build(definition))


def _count_words(tokenizer: Tokenizer, texts: Sequence[str]) -> collections.Counter[str]:
    """Counts the stretches of text within which tokens may be merged, as the vocabulary would spell them."""
    definition = tokenizer.definition
    backend = _build(definition)
    has_bytes = is_byte_level(definition)
    splitter = backend.pre_tokenizer
    if not has_bytes:  # SentencePiece does not split the text, but its training keeps words, digits and signs apart
        splitter = tokenizers.pre_tokenizers.Split(_SENTENCEPIECE_WORD, "removed", invert=True)

    # Added tokens, such as Pythia's runs of spaces, are taken out of a text before anything is merged.
    added = re.compile(match_any(token["content"] for token in definition["added_tokens"]) or "(?!)")
    words: collections.Counter[str] = collections.Counter()
    for text in itertools.chain.from_iterable(map(added.split, texts)):
        if backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        if not has_bytes:
            text = text.replace(" ", "▁")
        words.update(word for word, _ in splitter.pre_tokenize_str(text))
    return words


def _find_missing_characters(texts: Sequence[str], vocabulary: Collection[str]) -> list[str]:
    """Returns the characters that recur and have no token. The commonest comes first."""
    counts = collections.Counter(itertools.chain.from_iterable(texts))
    recurring = [character for character, count in counts.most_common() if count >= _MIN_OCCURRENCES]
    # The model knows white space as ▁, or by its byte.
    return [character for character in recurring if character not in vocabulary and not character.isspace()]


def _split_into_tokens(words: collections.Counter[str], backend: tokenizers.Tokenizer) -> Words:
    """A token that stands for an unknown character, or for one of its bytes, ends a word."""
    model = backend.model

    def is_fallback(spelling: str) -> bool:
        return spelling == model.unk_token or SENTENCEPIECE_BYTE.fullmatch(spelling) is not None

    split: Words = collections.Counter()
    for word, count in words.items():
        for are_fallbacks, spellings in itertools.groupby((token.value for token in model.tokenize(word)), is_fallback):
            if not are_fallbacks:
                split[tuple(spellings)] += count
    return split


def _learn_merges(words: Words, count: int) -> list[Merge]:
    """Runs the BPE trainer of `tokenizers`, which starts from characters, with one character for each old token."""
    words = collections.Counter({word: repeats for word, repeats in words.items() if len(word) > 1})
    spellings = sorted({spelling for word in words for spelling in word})
    symbols = {spelling: chr(_FIRST_SYMBOL + index) for index, spelling in enumerate(spellings)}

    def in_symbols() -> Iterator[str]:
        for word, repeats in words.items():
            yield ("".join(map(symbols.__getitem__, word)) + " ") * repeats

    def spell(text: str) -> str:
        return "".join(spellings[ord(symbol) - _FIRST_SYMBOL] for symbol in text)

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    size = len(symbols) + count
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, min_frequency=_MIN_OCCURRENCES, show_progress=False)
    learner.train_from_iterator(in_symbols(), trainer)
    return [(spell(left), spell(right)) for left, right in json.loads(learner.to_str())["model"]["merges"]]


def _with_every_split(merges: list[list[str]], vocabulary: dict[str, int], first_new_id: int) -> list[list[str]]:
    """Adds a merge for each further way in which a new token is part of a token, or is made of two.

    SentencePiece and llama.cpp join any two neighbours that spell a token, and `tokenizers` only those that are listed.
    A further merge gets the priority of its token's first one, as it has in llama.cpp.
    """
    listed = {tuple(merge) for merge in merges}
    completed = set()
    result = []
    for merge in merges:
        result.append(merge)
        token = "".join(merge)
        if token in completed:
            continue
        completed.add(token)
        for cut in range(1, len(token)):
            pair = (token[:cut], token[cut:])
            ids = [vocabulary.get(spelling, -1) for spelling in (*pair, token)]
            if min(ids) >= 0 and max(ids) >= first_new_id and pair not in listed:
                result.append(list(pair))
    return result


# Trimming


def trim(tokenizer: Tokenizer, texts: Sequence[str], size: int, needed: Collection[int]) -> Tokenizer:
    """Keeps `size` tokens, in their old order.

    The bytes, the special tokens and `needed` always stay. Then come the tokens that `texts` use most, and if there is
    still room, those that the BPE learnt first. A token stays together with all that it is merged from, so a word
    whose tokens have all stayed is split as it was before.
    """
    if size >= tokenizer.vocab_size:
        raise UserError(f"--keep {size} would remove nothing: the tokenizer has {tokenizer.vocab_size:,} tokens.")
    definition = tokenizer.definition
    vocabulary = tokenizer.vocabulary
    ranks = {(left, right): rank for rank, (left, right) in enumerate(definition["model"]["merges"])}

    def with_parts(token: int) -> set[int]:
        spelling = tokenizer.spell(token)
        parts = _list_parts(spelling, ranks)
        if spelling not in parts:  # merges do not lead to it, as they do not to most added tokens
            return {token}
        return {vocabulary[part] for part in parts if part in vocabulary}

    kept = set().union(*map(with_parts, {*_list_essential_tokens(tokenizer), *needed}))
    if len(kept) > size:
        raise UserError(
            f"--keep {size} is too few. The bytes, the special tokens and those of the chat template are {len(kept)}."
        )
    most_used = [token for token, _ in count_tokens(tokenizer, texts).most_common()]
    by_merge = [vocabulary[left + right] for left, right in ranks]
    for token in itertools.chain(most_used, by_merge, sorted(vocabulary.values())):
        if len(kept) == size:
            break
        missing = with_parts(token) - kept
        if len(kept) + len(missing) <= size:
            kept |= missing
    _keep_only(definition, {old: new for new, old in enumerate(sorted(kept))}, vocabulary)
    return tokenizer.with_backend(_build(definition))


def _list_essential_tokens(tokenizer: Tokenizer) -> Iterator[int]:
    """Yields the special tokens, and those that any text can be spelled with.

    SentencePiece has a byte token for an ASCII character too, but never produces it, so the model has not learnt that.
    """
    definition = tokenizer.definition
    model = definition["model"]
    alphabet = re.compile(rf"{SENTENCEPIECE_BYTE.pattern}|[▁\x00-\x7f]" if model["byte_fallback"] else ".", re.DOTALL)
    named = {model["unk_token"], *tokenizer.named_tokens.values()}
    for spelling, token in tokenizer.vocabulary.items():
        is_marker = tokenizer.is_added(token) and _LAYOUT_OR_MARKER.fullmatch(spelling)
        if tokenizer.is_special(token) or is_marker or spelling in named or alphabet.fullmatch(spelling):
            yield token
    for special in _list_processor_entries(definition["post_processor"]):
        yield from (item for item in special if isinstance(item, int))


def _list_parts(spelling: str, ranks: dict[Merge, int]) -> set[str]:
    """Returns every token that appears on the way as BPE merges a spelling, starting from its characters."""
    pieces = list(spelling)
    parts = set(pieces)
    while True:
        candidates = [(ranks[pair], index) for index, pair in enumerate(itertools.pairwise(pieces)) if pair in ranks]
        if not candidates:
            return parts
        _, index = min(candidates)
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
        parts.add(pieces[index])


def _keep_only(definition: dict[str, Any], new_ids: dict[int, int], old_vocabulary: dict[str, int]) -> None:
    """Removes the other tokens from a tokenizer.json, and renumbers these."""
    model = definition["model"]
    kept = {spelling: new_ids[token] for spelling, token in old_vocabulary.items() if token in new_ids}
    model["vocab"] = kept
    model["merges"] = [pair for pair in model["merges"] if kept.keys() >= {*pair, "".join(pair)}]
    definition["added_tokens"] = [
        token | {"id": new_ids[token["id"]]} for token in definition["added_tokens"] if token["id"] in new_ids
    ]
    for special in _list_processor_entries(definition["post_processor"]):
        special[:] = [new_ids[item] if isinstance(item, int) else item for item in special]


def _list_processor_entries(processor: dict[str, Any] | None) -> Iterator[list[Any]]:
    """Yields the lists in which a post-processor has the ids that it puts around a text."""
    if processor is None:
        return
    for inner in processor.get("processors", ()):
        yield from _list_processor_entries(inner)
    yield from (special["ids"] for special in processor.get("special_tokens", {}).values())
    yield from (processor[role] for role in ("cls", "sep") if role in processor)


def _build(definition: dict[str, Any]) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(json.dumps(definition))
