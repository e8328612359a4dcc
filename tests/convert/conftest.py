import pytest

import jaxlm
from tests import helpers


@pytest.fixture(scope="session")
def batches(corpus_file, tokenizer):
    """Thirty batches for PyTorch. The middle ten are those with which jaxlm starts, so it can take over for them."""
    indices = (*range(10, 20), *range(10), *range(20, 30))
    with helpers.open_corpus(tokenizer, train=[corpus_file], seq_len=32) as corpus:
        return [corpus.batch(8 * index, 8 * index + 8) for index in indices]


@pytest.fixture
def imported_run_settings(corpus_file, hf_folder, tmp_path):
    """The settings that continue the run imported to `tmp_path / "run"` up to step 20."""
    return {
        "run_dir": str(tmp_path / "run"),
        "data": {"train": [str(corpus_file)], "seq_len": 32, "tokenizer": str(hf_folder)},
        "train.stop_at": 20,
        "log.every": 1,
        "sample.every": 0,
        "parallel.device_count": 1,
        "router.bias_rate": 0,
    }


@pytest.fixture
def continue_in_jaxlm(imported_run_settings):
    """Returns a function that trains the imported run, and returns the losses."""

    def train(settings=None):
        run = jaxlm.train(None, imported_run_settings | (settings or {}))
        return list(helpers.logged(run, "train/loss").values())

    return train
