import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxlm
from tests import helpers

MASK = (np.arange(14) < np.array([14, 5, 9])[:, None]).astype(int)  # rows of 14, 5 and 9 tokens


def assert_same_logits(ours, theirs):
    ids = np.random.default_rng(0).integers(theirs.config.vocab_size, size=MASK.shape) * MASK
    with torch.no_grad():
        expected = theirs(torch.tensor(ids), torch.tensor(MASK)).logits.numpy()
    helpers.assert_close(ours(ids, MASK), expected)


def rewrite_as_the_first_berts_were_saved(file):
    tensors = {}
    for key, tensor in safetensors.torch.load_file(file).items():
        tensors[key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = tensor
    tensors["bert.pooler.dense.bias"] = torch.ones(24)
    tensors["bert.embeddings.position_ids"] = torch.arange(48)[None]
    safetensors.torch.save_file(tensors, file)


def test_logits_of_padded_rows_match_transformers_after_import_and_export(tmp_path):
    theirs = helpers.bert_folder(tmp_path / "in")
    rewrite_as_the_first_berts_were_saved(tmp_path / "in" / "model.safetensors")
    ours, _ = jaxlm.load(tmp_path / "in")
    assert_same_logits(ours, theirs)

    out = jaxlm.export(tmp_path / "in", tmp_path / "out")
    assert_same_logits(ours, transformers.AutoModelForMaskedLM.from_pretrained(out))
    assert transformers.AutoTokenizer.from_pretrained(out).mask_token_id == 4


def test_generation_and_rows_beyond_the_position_table_are_refused(tmp_path):
    helpers.bert_folder(tmp_path)
    model, tokenizer = jaxlm.load(tmp_path)
    with pytest.raises(jaxlm.UserError, match="BERT"):
        jaxlm.generate(model, tokenizer, "the")
    with pytest.raises(jaxlm.UserError, match=r"49.*48"):
        model([[1] * 49])


@pytest.mark.slow
@pytest.mark.hub
def test_the_released_bert_matches_transformers():
    name = "google-bert/bert-base-uncased"
    try:
        ours, _ = jaxlm.load(name)
    except jaxlm.hub.Unreachable as error:
        pytest.skip(str(error))
    assert_same_logits(ours, transformers.AutoModelForMaskedLM.from_pretrained(name))
