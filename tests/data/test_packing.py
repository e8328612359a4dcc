"""Packing of pairs and labelled texts. tests/objectives compares the loss of packed pairs with TRL's."""

import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm.config import updated
from jaxlm.data.batch import MAX_BRANCHES, Batch
from jaxlm.data.packing import GroupPacker, Layout, Packer
from jaxlm.launch.devices import plan_devices
from jaxlm.models.building import build_model
from jaxlm.runs.progress import Progress
from tests import helpers
from tests.helpers import logged

WIDTH = 24
IDS = st.lists(st.integers(1, 3), min_size=1, max_size=12)
PAIRS = st.lists(st.tuples(IDS, IDS, IDS), max_size=9)


def in_padded_rows(pairs):
    """Returns a batch of ten pairs, of which the last are empty."""
    tokens, targets = np.zeros((2, 20, WIDTH), np.int32)
    weights = np.zeros((20, WIDTH), np.float32)
    for number, (prompt, *answers) in enumerate(pairs):
        for row, answer in enumerate(answers, start=2 * number):
            ids = prompt + answer
            tokens[row, : len(ids) - 1] = ids[:-1]
            targets[row, : len(ids) - 1] = ids[1:]
            weights[row, len(prompt) - 1 : len(ids) - 1] = 1
    return Batch(tokens, targets, weights)


def read_pairs(batch):
    """Reads each pair back from the tokens that its answers may attend to."""
    for row, segment_ids in enumerate(batch.segment_ids):
        for segment_id in range(1, segment_ids.max() + 1):
            sides = []
            for branch_id in (1, 2):
                visible = (segment_ids == segment_id) & np.isin(batch.branch_ids[row], [0, branch_id])
                assert batch.positions[row, visible].tolist() == list(range(visible.sum()))
                is_answer = batch.weights[row, visible] > 0
                prompt = batch.tokens[row, visible][: is_answer.argmax() + 1]
                sides.append((prompt.tolist(), batch.targets[row, visible][is_answer].tolist()))
            (prompt, chosen), (other_prompt, rejected) = sides
            assert prompt == other_prompt
            yield prompt, chosen, rejected


@given(pairs=PAIRS, devices=st.integers(1, 3), rows=st.integers(1, 4), window=st.none() | st.integers(1, 40))
def test_every_pair_is_packed_once_with_its_prompt_once_if_it_fits_the_window(pairs, devices, rows, window):
    packer = Packer(2, devices, 2 * WIDTH, (Layout(rows, 16), Layout(1, 32)), window)
    packed = packer.pack(in_padded_rows(pairs))
    assert sorted(pair for batch in packer.micro_batches(packed) for pair in read_pairs(batch)) == sorted(pairs)

    tokens = 0
    for prompt, chosen, rejected in pairs:
        if_shared = len(prompt) - 1 + len(chosen) + len(rejected)
        tokens += if_shared if if_shared <= (window or if_shared) else if_shared + len(prompt) - 1
    assert (packed.segment_ids > 0).sum() == tokens

    is_used = packed.segment_ids.any((1, 2)).reshape(devices, -1)  # the step stops after the last one in use
    assert (np.diff(is_used.astype(int)) <= 0).all()
    assert np.ptp(is_used.sum(1)) <= 1


@given(
    groups=st.lists(st.tuples(IDS, st.lists(IDS | st.just([]), min_size=10, max_size=10)), min_size=1, max_size=4),
    devices=st.integers(1, 3),
    width=st.integers(WIDTH, 150),
    window=st.none() | st.integers(1, 40),
)
def test_every_sampled_answer_is_packed_once_and_sees_its_prompt_alone(groups, devices, width, window):
    """An empty answer stands for one that teaches nothing."""
    answers = [(prompt, answer) for prompt, group in groups for answer in group]
    ids = np.zeros((len(answers), WIDTH + 1), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    for row, (prompt, answer) in enumerate(answers):
        ids[row, : len(prompt + answer)] = prompt + answer
        weights[row, len(prompt) : len(prompt + answer)] = 1
    packer = GroupPacker(10, devices, width, (Layout(2, width),), window)

    found = []
    for batch in packer.micro_batches(packer.pack(Batch(ids[:, :-1], ids[:, 1:], weights[:, 1:]))):
        assert batch.branch_ids.max() <= MAX_BRANCHES
        for row, segment_ids in enumerate(batch.segment_ids):
            for segment_id in range(1, segment_ids.max() + 1):
                in_segment = segment_ids == segment_id
                branches = batch.branch_ids[row, in_segment].max()
                assert branches == 1 or in_segment.sum() <= (window or width)
                for branch_id in range(1, branches + 1):
                    visible = in_segment & np.isin(batch.branch_ids[row], [0, branch_id])
                    assert batch.positions[row, visible].tolist() == list(range(visible.sum()))
                    is_answer = batch.weights[row, visible] > 0
                    prompt = batch.tokens[row, visible][: is_answer.argmax() + 1]
                    found.append((prompt.tolist(), batch.targets[row, visible][is_answer].tolist()))
    assert sorted(found) == sorted((prompt, answer) for prompt, answer in answers if answer)


def test_a_few_very_long_records_do_not_widen_the_rows_of_the_others():
    lengths = np.array([100] * 990 + [4000] * 10)
    packer = Packer(2, 1, 4096, (Layout(1, 4096),), overhead=48).tuned(lengths, 4, 2048, compile_cost=2000)
    narrow, wide = packer.layouts
    assert 400 <= narrow.rows * narrow.width <= 512
    assert wide.width >= 4000


@pytest.mark.parametrize("part", [lambda x: x.cumsum(1), nnx.Conv(32, 32, 2, padding="CAUSAL", rngs=nnx.Rngs(0))])
def test_a_model_with_a_part_that_could_mix_up_records_is_not_packed(config, part):
    def build(model_config):
        model = jaxlm.nn.Decoder(model_config)
        model.layers[0].mlp = part
        return model

    config = updated(config, {"data": {"task": "classification", "labels": ["the", "fox"]}})
    assert plan_devices(config, Progress()).packer
    assert not plan_devices(config, Progress(), build_model(config.model, own=build)).packer


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_packed_labelled_texts_give_the_losses_and_accuracies_of_padded_ones(config, one_layer_llama, tmp_path, family):
    start = one_layer_llama
    if family == "bert":
        start = tmp_path / "bert"
        helpers.bert_folder(start)
    records = [{"text": text[:40], "label": int("fox" in text[:40])} for text in helpers.sentences(200)]
    file = helpers.write_records(tmp_path / "texts.jsonl", records)
    data = {"train": [file], "task": "classification", "labels": ["0=the", "1=fox"], "seq_len": 48}
    config = updated(config, {"init_from": start, "data": data, "train.steps": 4, "optimizer.lr": 1e-3})
    packed = jaxlm.train(config, {"parallel.device_count": 2})
    padded = jaxlm.train(config, {"run_dir": tmp_path / "padded", "data.pack": False})
    assert "packed" in (packed / "train.log").read_text().partition("8 texts")[2]
    for name in ("train/loss", "train/grad_norm", "train/accuracy", "val/holdout/loss", "val/holdout/accuracy"):
        assert logged(packed, name) == pytest.approx(logged(padded, name), rel=1e-4)
    scores = [jaxlm.evaluate(run, data=[file])["data"]["texts"] for run in (packed, padded)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
