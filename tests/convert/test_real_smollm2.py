import pytest
import safetensors.numpy
import torch
import transformers
from huggingface_hub import hf_hub_download

import jaxlm
from jaxlm.cli import main
from tests import helpers

pytestmark = pytest.mark.hub


@pytest.mark.slow
def test_logits_and_greedy_text_match_transformers(smollm2):
    model, tokenizer = jaxlm.load(smollm2)
    reference = helpers.load_in_transformers(smollm2, dtype=torch.float32)
    prompt = "Gravity is the force that"
    ids = [tokenizer.encode(prompt)]
    helpers.assert_close(model(ids), helpers.torch_logits(reference, ids))
    expected = reference.generate(torch.tensor(ids), do_sample=False, max_new_tokens=10)[0]
    text = jaxlm.generate(model, tokenizer, prompt, temperature=0, max_new_tokens=10)
    assert prompt + text == tokenizer.decode(expected)


@pytest.mark.slow
def test_import_then_export_keeps_every_bit_and_the_digit_splitting(smollm2, tmp_path):
    assert main(["import", smollm2, str(tmp_path / "run")]) == 0
    out = jaxlm.export(tmp_path / "run", tmp_path / "out")
    original = safetensors.numpy.load_file(hf_hub_download(smollm2, "model.safetensors"))
    helpers.assert_same_bits(safetensors.numpy.load_file(out / "model.safetensors"), original)
    assert transformers.AutoTokenizer.from_pretrained(out)("a\n\n1. item").input_ids[1] == 1116
