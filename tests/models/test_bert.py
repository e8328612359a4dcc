import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxlm
from tests import helpers

MASK = (np.arange(14) < np.array([14, 5, 9])[:, None]).astype(int)


def assert_same_logits(ours, theirs, vocab):
    ids = np.random.default_rng(0).integers(vocab, size=MASK.shape) * MASK
    with torch.no_grad():
        helpers.assert_close(ours(ids, MASK), theirs(torch.tensor(ids), torch.tensor(MASK)).logits.numpy())


def test_logits_match_transformers_with_padding_in_both_directions(tmp_path):
    theirs = helpers.bert_folder(tmp_path / "in")
    tensors = safetensors.torch.load_file(file := tmp_path / "in" / "model.safetensors")
    old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for key, x in tensors.items()}
    old |= {"bert.pooler.dense.bias": torch.ones(24), "bert.embeddings.position_ids": torch.arange(48)[None]}
    safetensors.torch.save_file(old, file)  # as the first BERTs were saved
    ours, _ = jaxlm.load(tmp_path / "in")
    assert_same_logits(ours, theirs, 40)
    out = jaxlm.export(tmp_path / "in", tmp_path / "out")
    assert_same_logits(ours, transformers.AutoModelForMaskedLM.from_pretrained(out), 40)
    assert transformers.AutoTokenizer.from_pretrained(out).mask_token_id == 4
    with pytest.raises(jaxlm.UserError, match="cannot continue a text"):
        jaxlm.generate(*jaxlm.load(out), "the")


@pytest.mark.slow
@pytest.mark.hub
def test_real_bert_matches_transformers():
    name = "google-bert/bert-base-uncased"
    try:
        ours, _ = jaxlm.load(name)
    except jaxlm.hub.Unreachable as error:
        pytest.skip(str(error))
    assert_same_logits(ours, transformers.AutoModelForMaskedLM.from_pretrained(name), 30522)
