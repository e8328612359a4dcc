"""Plans a run's data without a model, and reads it as the trainer would. Each word is one token, whose id it names."""

import contextlib
import dataclasses
import json
from typing import NamedTuple

import tokenizers

from jaxlm.config import Config, updated
from jaxlm.data.corpus import ReadState
from jaxlm.data.policy import RULES
from jaxlm.launch.data import open_stage_data, open_stage_sources
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.tokenizer.base import Tokenizer

FIRST_WORD, SIZE = 3, 12_000


def make_tokenizer():
    names = ["<|endoftext|>", "user", "assistant", *(f"w{number}" for number in range(FIRST_WORD, SIZE))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "user"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<|endoftext|>"])
    turns = "{% for m in messages %}{{ m.role }} {{ m.content }}<|endoftext|>{% endfor %}"
    return Tokenizer(backend, {"chat_template": turns + "{{ 'assistant ' * add_generation_prompt }}"})


WORDS = make_tokenizer()


def words(first, stop):
    return " ".join(f"w{number}" for number in range(first, stop))


def write_words(path, first, stop):
    path.write_text(words(first, stop))
    return str(path)


def chat(number, question=3):
    return {"prompt": words(11_000, 11_000 + question), "completion": f"w{number}"}


class Seen(NamedTuple):
    """The words that are targets in a stage, in their order."""

    trained: list[int]
    scored: list[int]


def read_run(tmp_path, settings, seed=0, rules=RULES):
    """Between stages, the run's bookmarks pass through JSON, as they do in a checkpoint."""
    usual = {"run_dir": tmp_path / "run", "data.seq_len": 16, "train.batch_size": 4, "train.seed": seed}
    resolved = resolve(make_request(updated(Config(), usual | {"data.cache_dir": tmp_path / "cache"}), settings))
    origin = dataclasses.replace(resolved.origin, progress=dataclasses.replace(resolved.progress, data_rules=rules))
    resolved = dataclasses.replace(resolved, pins={}, origin=origin)
    stages = resolved.config.in_each_stage()
    state = ReadState({}, {})
    seen = []
    with contextlib.ExitStack() as stack:
        sources = open_stage_sources(resolved, range(len(stages)))
        for stage, data in zip(stages, open_stage_data(resolved, sources, WORDS, True, stack).values(), strict=True):
            corpus = data.corpus
            stop = min(data.start + data.steps * stage.train.batch_size, data.end)
            corpus.restore_bookmarks(state, data.start)
            is_whole = corpus.holdout.was_sized_for(stage.validation)
            scored = []
            for rows, _ in corpus.validation_sets(stage.validation.max_rows(4, stage.data.seq_len), is_whole).values():
                scored += list_targets(corpus.pack(rows, len(rows)))
            seen.append(Seen(list_targets(corpus.batch(data.start, stop)), scored))
            state = ReadState(*json.loads(json.dumps(corpus.read_state_at(stop))))
    return seen


def list_targets(batch):
    return [word for word in batch.targets[batch.weights > 0].tolist() if word >= FIRST_WORD]
