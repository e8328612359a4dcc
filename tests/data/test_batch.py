import numpy as np

from jaxlm.data.batch import pack


def test_a_packed_batch_worked_by_hand():
    batch = pack([np.array([0, 5, 6, 0, 7, 0]), np.array([8, 9, 0]), np.array([])], 5, eos_id=0, mask_documents=True)
    assert batch.tokens.tolist() == [[0, 5, 6, 0, 7], [8, 9, 0, 0, 0], [0] * 5]
    assert batch.targets.tolist() == [[5, 6, 0, 7, 0], [9, 0, 0, 0, 0], [0] * 5]
    assert batch.weights.tolist() == [[1] * 5, [1, 1, 0, 0, 0], [0] * 5]  # an end token is a target, padding is not
    assert batch.positions[0].tolist() == [0, 0, 1, 2, 0]
    assert batch.segment_ids[0].tolist() == [0, 1, 1, 1, 2]
