"""With another tokenizer, a model's rows follow their tokens."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import jaxlm
from jaxlm import UserError
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from jaxlm.tokenizer.loading import load_tokenizer, train_bpe
from tests import helpers

TEXT = "the quick fox, 12 naïve 日本語"
TABLES = ("embed_tokens.weight", "lm_head.weight")


@pytest.fixture
def backwards(tokenizer, tmp_path):
    """The test tokenizer, with id n as 319 - n."""
    tokenizer.save(folder := tmp_path / "backwards")
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] = {text: 319 - token for text, token in definition["model"]["vocab"].items()}
    definition["added_tokens"][0]["id"] = 319
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return str(folder)


@pytest.fixture
def retrained(tmp_path):
    """It shares some of the test tokenizer's merges, under other ids, and has its own."""
    train_bpe([*helpers.sentences(30, seed=5), *["the zebra dogfox"] * 60], 330).save(tmp_path / "retrained")
    return str(tmp_path / "retrained")


def start_of(config, base, tokenizer, **settings):
    return resolve(make_request(config, {"init_from": base, "data.tokenizer": tokenizer} | settings)).origin.models[0]


def test_an_export_with_the_same_tokens_under_other_ids_is_the_same_model(hf_folder, backwards, tokenizer, tmp_path):
    out = jaxlm.export(hf_folder, tmp_path / "out", tokenizer=backwards)
    ids, theirs = transformers.AutoTokenizer.from_pretrained(out).encode(TEXT), helpers.load_in_transformers(out)
    expected = helpers.torch_logits(helpers.torch_llama(), [tokenizer.encode(TEXT)])
    assert ids != tokenizer.encode(TEXT)
    helpers.assert_close(helpers.torch_logits(theirs, [ids])[..., ::-1], expected)
    assert theirs.generation_config.eos_token_id == theirs.config.bos_token_id == 319


def test_a_new_token_starts_from_the_mean_of_its_old_pieces(config, hf_folder, retrained):
    before, after = helpers.stored_weights(hf_folder), start_of(config, hf_folder, retrained).read()
    old, new = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (hf_folder, retrained))
    assert [len(new.encode(word)) for word in (" zebra", " dogfox")] == [1, 1]
    assert [len(old.encode(word)) > 1 for word in (" zebra", " dogfox")] == [True, True]
    for name in TABLES:
        for word in (" zebra", " dogfox", " the", "<|endoftext|>"):
            helpers.assert_close(after[name][new.encode(word)][0], before[name][old.encode(word)].mean(0), 1e-6)


@pytest.mark.parametrize("to_sentencepiece", [True, False])
def test_tokens_are_matched_by_their_text_across_kinds_of_tokenizer(config, tokenizer, tmp_path, to_sentencepiece):
    (tmp_path / "pieces").mkdir()
    (tmp_path / "pieces/tokenizer.model").write_bytes(helpers.train_llama2_tokenizer())
    tokenizer.save(tmp_path / "bytes")
    old, new = (tmp_path / name for name in ("bytes", "pieces")[:: 1 if to_sentencepiece else -1])
    helpers.torch_llama().save_pretrained(old)
    before, after = helpers.stored_weights(old), start_of(config, old, str(new)).read()
    as_pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "pieces/tokenizer.model")).piece_to_id
    as_bytes = tokenizers.Tokenizer.from_file(str(tmp_path / "bytes/tokenizer.json")).token_to_id
    for spellings in [("▁the", "Ġthe"), ("e", "e"), ("<0x0A>", "Ċ"), ("<0xFE>", "þ"), ("</s>", "<|endoftext|>")]:
        source, target = (as_bytes(spellings[1]), as_pieces(spellings[0]))[:: 1 if to_sentencepiece else -1]
        for name in TABLES:
            np.testing.assert_array_equal(after[name][target], before[name][source])


def test_what_would_leave_a_token_untrained_is_refused(config, hf_folder, retrained, tmp_path):
    with pytest.raises(UserError, match=r"never trained on: .*train --init-from"):
        jaxlm.export(hf_folder, tmp_path / "out", tokenizer=retrained)
    with pytest.raises(UserError, match="a soft prompt cannot train their rows"):
        start_of(config, hf_folder, retrained, **{"adapter.kind": "prompt"})


def test_a_file_between_two_tokenizers_is_refused(hf_folder, backwards, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    torch.save(helpers.torch_llama().state_dict(), folder / "last.pt")
    with pytest.raises(UserError, match="does not say which it was trained with"):
        jaxlm.load(folder / "last.pt", tokenizer=backwards)


def test_an_optimizers_state_is_not_kept_for_other_ids(trained_run, tmp_path):
    RunFolder(trained_run).tokenizer().save(folder := tmp_path / "swapped")
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(UserError, match="--weights-only"):
        jaxlm.export(trained_run, tmp_path / "out.pt", format="torch", tokenizer=str(folder))


@pytest.mark.slow
def test_lora_trains_the_new_tokens_alone_and_starts_again_alike(config, hf_folder, retrained, tokenizer, tmp_path):
    settings = {"init_from": hf_folder, "data.tokenizer": retrained, "adapter.kind": "lora", "train.steps": 2}
    start = dict(start_of(config, hf_folder, retrained).read())
    jaxlm.train(config, settings | {"train.stop_at": 1})
    trained = helpers.stored_weights(run := jaxlm.train(config, settings))
    new = sorted(n for text, n in load_tokenizer(retrained).vocabulary.items() if text not in tokenizer.vocabulary)
    assert np.flatnonzero((trained["lm_head.weight"] != start["lm_head.weight"]).any(1)).tolist() == new
    with pytest.raises(UserError, match="another tokenizer than its base"):
        jaxlm.export(run, tmp_path / "peft", format="peft")
    with pytest.raises(UserError, match="trained with another tokenizer"):
        jaxlm.load(hf_folder, adapter=run)
    helpers.assert_same_bits(helpers.stored_weights(jaxlm.train(None, {"run_dir": run}, fresh=True)), trained)
