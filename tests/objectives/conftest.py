import pytest

from jaxlm.config import updated
from tests import family_models, helpers


@pytest.fixture(scope="session")
def other(tokenizer, tmp_path_factory):
    """A model of another family and size, with the same vocabulary."""
    folder = tmp_path_factory.mktemp("other")
    helpers.chat_tokenizer(tokenizer, folder)
    sizes = {"vocab_size": 322, "hidden_size": 36, "num_hidden_layers": 2}
    layer_types = [family_models.SLIDING, family_models.FULL]
    family_models.build("gemma3_text", **sizes, layer_types=layer_types).save_pretrained(folder)
    return folder


@pytest.fixture
def one_step(config, tuned):
    """A config for one sharded, accumulated step. With beta1 at 0, AdamW's first moment is then the gradient."""
    settings = {"init_from": tuned, "optimizer": {"clip_norm": 0, "beta1": 0}, "data.seq_len": 64}
    settings |= {"train": {"steps": 1, "batch_size": 4, "micro_batch_size": 1}, "validation.at_start": True}
    return updated(config, settings | {"parallel": {"device_count": 2, "fsdp": 2}})
