"""`jaxlm vocab`, against transformers, llama.cpp and a plain implementation of BPE's training."""

import collections
import itertools
import json
import shutil

import numpy as np
import peft
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm
from jaxlm.cli import main
from jaxlm.convert.references import open_model
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.tokenizer import resizing
from jaxlm.tokenizer.loading import load_tokenizer
from tests import helpers
from tests.convert.test_gguf import llama_cpp, needs_llama_cpp
from tests.helpers import assert_close, load_in_transformers, torch_logits

KINDS = ["byte-level", "sentencepiece", "sentencepiece.model"]
GREEK_WORDS = "καλή καλό θάλασσα θέλω νερό νερά ήλιος ήλιο και το τα λόγος λόγια other there"
UNSEEN = "Zebras jump;  καλή θάλασσα 12 ☃ the quick\n fox, θαλασσακαλό"


def greek_sentences(count):
    words = GREEK_WORDS.split()
    random = np.random.default_rng(0)
    return [" ".join(random.choice(words, 8, p=np.arange(15, 0, -1) / 120)) + "." for _ in range(count)]


def vocab(model, data, out, *flags):
    assert main(["vocab", str(model), "--data", str(data), "--out", str(out), *map(str, flags)]) == 0
    return out


@pytest.fixture(scope="module")
def greek(tmp_path_factory):
    return helpers.write_jsonl(tmp_path_factory.mktemp("greek") / "greek.jsonl", greek_sentences(200))


@pytest.fixture(scope="module", params=KINDS)
def base(request, tmp_path_factory, tokenizer):
    """A model's folder. The byte-level one is tied, and has a special token after its merges, as Qwen has."""
    folder = tmp_path_factory.mktemp("base")
    if request.param == "byte-level":
        tokenizer.save(folder)
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        theirs.add_special_tokens({"bos_token": "<start>", "eos_token": "<end>"})
        theirs.add_bos_token = True
        theirs.save_pretrained(folder)
    else:
        (folder / "tokenizer.model").write_bytes(helpers.train_llama2_tokenizer())
    if request.param == "sentencepiece":
        transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink()
    ours = load_tokenizer(str(folder))
    ids = {"bos_token_id": ours.bos_id, "eos_token_id": ours.eos_id}
    is_tied = request.param == "byte-level"
    helpers.torch_llama(vocab_size=ours.vocab_size + 3, tie_word_embeddings=is_tied, **ids).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def extended(base, greek, tmp_path_factory):
    return vocab(base, greek, tmp_path_factory.mktemp("extended") / "out", "--add", 40)


@pytest.fixture(scope="module")
def trimmed(base, corpus_file, tmp_path_factory):
    return vocab(base, corpus_file, tmp_path_factory.mktemp("trimmed") / "out", "--keep", 300)


def test_each_new_merge_is_a_commonest_pair_after_the_merges_before_it(tokenizer):
    texts = greek_sentences(50)
    old_merges = tokenizer.definition["model"]["merges"]
    merges = resizing.extend(tokenizer, texts, 30).definition["model"]["merges"]
    assert merges[: len(old_merges)] == old_merges
    assert len(merges) == len(old_merges) + 30

    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [list(word) for text in texts for word, _ in splitter.pre_tokenize_str(text)]
    for rank, (left, right) in enumerate(merges):
        counts = collections.Counter(pair for word in words for pair in itertools.pairwise(word))
        if rank >= len(old_merges):
            assert counts[left, right] == max(counts.values())
        for word in words:
            for index in range(len(word)):
                if word[index : index + 2] == [left, right]:
                    word[index : index + 2] = [left + right]


def test_added_tokens_are_merges_that_shorten_the_text_and_start_from_their_pieces(base, extended):
    old = load_tokenizer(str(base))
    new = load_tokenizer(str(extended))
    assert new.extends(old)
    assert new.vocab_size == old.vocab_size + 40
    assert not any(map(new.is_added, range(old.vocab_size, new.vocab_size)))
    text = greek_sentences(300)[-1]
    assert len(new.encode(text)) < len(old.encode(text)) / 2

    before = load_in_transformers(base)
    after = load_in_transformers(extended)
    ids = [old.encode(UNSEEN)[:40]]
    assert_close(torch_logits(after, ids)[..., : old.vocab_size], torch_logits(before, ids)[..., : old.vocab_size])
    token = max(new.encode(" θάλασσα καλή"))
    pieces = old.split_word(new.spell(token))
    assert len(pieces) > 1
    for table in ("get_input_embeddings", "get_output_embeddings"):
        expected = getattr(before, table)().weight[pieces].mean(0).detach().numpy()
        assert_close(getattr(after, table)().weight[token].detach().numpy(), expected)


def test_kept_tokens_have_their_old_logits_and_every_stored_id_follows(base, trimmed):
    old = load_tokenizer(str(base))
    new = load_tokenizer(str(trimmed))
    old_ids = np.array([old.vocabulary[new.spell(token)] for token in range(300)])
    ids = np.array([new.encode(UNSEEN)[:40]])
    after = load_in_transformers(trimmed)
    assert_close(torch_logits(after, ids), torch_logits(load_in_transformers(base), old_ids[ids])[..., old_ids])
    assert old_ids[after.config.eos_token_id] == old_ids[after.generation_config.eos_token_id] == old.eos_id
    assert old_ids[new.opening].tolist() == old.opening


def test_the_commonest_words_of_the_text_are_split_as_before(base, trimmed):
    old = load_tokenizer(str(base))
    new = load_tokenizer(str(trimmed))
    counts = collections.Counter(token for text in helpers.sentences(400) for token in old.encode(text))
    for token, _ in counts.most_common(8):
        assert new.split_word(old.spell(token)) == [new.vocabulary[old.spell(token)]] or old.is_special(token)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁\ufffe\uffff"), max_size=20))
def test_any_text_can_still_be_written(extended, trimmed, text):
    for folder in (extended, trimmed):
        tokenizer = load_tokenizer(str(folder))
        (ids,) = tokenizer.encode_plain([f"a{text}"])
        assert tokenizer.decode(ids) == f"a{text}"


@needs_llama_cpp
def test_jaxlm_transformers_and_llama_cpp_give_the_same_ids(extended, trimmed, tmp_path):
    text = " ".join([UNSEEN, *greek_sentences(5), *helpers.sentences(5), "otherthere thereother"])
    for number, folder in enumerate((extended, trimmed)):
        expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
        assert load_tokenizer(str(folder)).encode(text) == expected
        file = jaxlm.export(folder, tmp_path / f"{number}.gguf")
        assert json.loads(llama_cpp("tokenize", "-m", file, "-p", text, "--ids")) == expected


def test_the_ids_in_a_generation_config_follow_their_tokens(hf_folder, corpus_file, tokenizer, tmp_path, capsys):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    counts = resizing.count_tokens(tokenizer, helpers.sentences(400))
    rare, gone = sorted(range(300, 320), key=counts.__getitem__)[:2]
    lists = {"suppress_tokens": [gone, rare], "bad_words_ids": [[5, gone], [5, rare]], "sequence_bias": [[[rare], 2.0]]}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, rare], "top_k": 300} | lists))
    out = vocab(folder, corpus_file, tmp_path / "out", "--keep", 270)
    moved = load_tokenizer(str(out)).vocabulary[tokenizer.spell(rare)]
    expected = {"suppress_tokens": [moved], "bad_words_ids": [[5, moved]], "sequence_bias": [[[moved], 2.0]]}
    written = json.loads((out / "generation_config.json").read_text())
    assert written.items() >= ({"eos_token_id": [0, moved], "top_k": 300} | expected).items()

    rows = {line.split()[0]: line.split()[-2:] for line in capsys.readouterr().out.splitlines()}
    assert rows["Parameters"] == [f"{load_in_transformers(one).num_parameters():,}" for one in (folder, out)]
    assert rows["Tokens"][0] == f"{counts.total() / len(''.join(helpers.sentences(400)).encode()):.3f}"


def test_trimming_keeps_what_the_chat_template_writes_and_reads_chats(chatty, tmp_path):
    chats = [{"messages": [{"role": "user", "content": "12"}, {"role": "assistant", "content": "12"}]}] * 3
    tokenizer = resizing.extend(chatty[0], ["assistant\nassistant\n"], 8)
    tokenizer.save(tmp_path / "in")
    helpers.torch_llama(vocab_size=tokenizer.vocab_size).save_pretrained(tmp_path / "in")
    out = vocab(
        tmp_path / "in", helpers.write_records(tmp_path / "chats.jsonl", chats), tmp_path / "out", "--keep", 290
    )

    def spell_prompt(folder):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        ids = theirs.apply_chat_template(chats[0]["messages"][:1], add_generation_prompt=True, return_dict=False)
        return theirs.convert_ids_to_tokens(ids)

    assert "assistant" in spell_prompt(out)
    assert spell_prompt(out) == spell_prompt(tmp_path / "in")


def test_extending_leaves_the_chat_templates_own_words_alone(chatty, tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text}] for text in greek_sentences(9)]
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    chatty[0].save(tmp_path / "in")
    helpers.torch_llama(vocab_size=chatty[0].vocab_size).save_pretrained(tmp_path / "in")
    extended = transformers.AutoTokenizer.from_pretrained(vocab(tmp_path / "in", file, tmp_path / "out", "--add", 60))
    chat = [{"role": "user", "content": "1"}]
    options = {"add_generation_prompt": True, "return_dict": False}
    assert extended.apply_chat_template(chat, **options) == chatty[1].apply_chat_template(chat, **options)


def test_trimming_keeps_ascii_markers_and_runs_of_spaces_that_the_text_lacks(base):
    old = load_tokenizer(str(base))
    backend = tokenizers.Tokenizer.from_str(json.dumps(old.definition))
    backend.add_tokens(["<think>", "    ", "<unused7>"])
    old = old.with_backend(backend)
    new = resizing.trim(old, ["καλή"], 300, needed=())
    expected = {"<think>", "    ", *(spelling for spelling in old.vocabulary if len(spelling) == 1 and spelling < "~")}
    assert new.vocabulary.keys() >= expected
    assert "<unused7>" not in new.vocabulary


@pytest.mark.parametrize("settings", [{"adapter.kind": "prompt"}, {"train.freeze": ["embed_tokens.*"]}], ids=str)
def test_a_run_that_could_not_learn_the_new_tokens_is_refused(hf_folder, greek, config, tmp_path, settings):
    folder = vocab(hf_folder, greek, tmp_path / "extended", "--add", 5)
    with pytest.raises(jaxlm.UserError, match="has not learnt"):
        jaxlm.train(config, {"init_from": folder} | settings)


def test_a_new_vocabulary_gets_a_higher_rate_than_a_few_new_tokens(hf_folder, greek, tmp_path):
    def rate(added):
        folder = vocab(hf_folder, greek, tmp_path / str(added), "--add", added)
        request = make_request(None, {"init_from": folder, "data.train": [greek], "run_dir": tmp_path / "run"})
        return resolve(request).config.optimizer.lr

    assert (rate(5), rate(64)) == (2e-5, 6e-4)


def test_other_kinds_of_tokenizer_are_refused_by_name(hf_folder, greek, tmp_path, capsys):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram([("<|endoftext|>", 0), ("a", -1)], 0))
    unigram.save(str(folder / "tokenizer.json"))
    helpers.bert_folder(tmp_path / "bert")
    for model, name in ((folder, "Unigram"), (tmp_path / "bert", "WordPiece")):
        assert main(["vocab", str(model), "--data", str(greek), "--add", "5", "--out", str(tmp_path / "out")]) == 2
        assert name in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_tokens_stay_marked_as_untrained_through_further_changes(hf_folder, greek, tmp_path):
    once = vocab(hf_folder, greek, tmp_path / "once", "--add", 10)
    twice = vocab(jaxlm.export(once, tmp_path / "copy"), greek, tmp_path / "twice", "--add", 10)
    assert open_model(twice).new_tokens == tuple(range(320, 340))
    assert main(["merge", str(twice), str(twice), "--out", str(tmp_path / "merged")]) == 0
    assert open_model(tmp_path / "merged").new_tokens == tuple(range(320, 340))
    smaller = open_model(vocab(twice, greek, tmp_path / "smaller", "--keep", 280))
    untrained = smaller.tokenizer.vocabulary.keys() - load_tokenizer(str(hf_folder)).vocabulary.keys()
    assert {smaller.tokenizer.spell(token) for token in smaller.new_tokens} == untrained != set()


@pytest.mark.slow
def test_lora_trains_the_new_rows_and_no_others(extended, greek, config, tmp_path):
    settings = {"init_from": extended, "adapter.kind": "lora", "data.train": [greek], "train.steps": 4}
    run = jaxlm.train(config, settings)
    before = open_model(extended)
    for table in {"embed_tokens.weight", "lm_head.weight"} & before.read().keys():
        has_changed = (open_model(run).read()[table] != before.read()[table]).any(axis=1)
        assert set(np.flatnonzero(has_changed)) <= set(before.new_tokens)
        assert has_changed.sum() > 15

    adapted = peft.PeftModel.from_pretrained(
        load_in_transformers(extended), jaxlm.export(run, tmp_path / "peft", format="peft")
    )
    ids = [before.tokenizer.encode(greek_sentences(1)[0])]
    assert_close(jaxlm.load(run)[0](ids), torch_logits(adapted.eval(), ids))
    assert open_model(jaxlm.export(run, tmp_path / "merged")).new_tokens == ()
    assert open_model(tmp_path / "peft").new_tokens == ()
