import argparse
import collections
import contextlib
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bridge
from bridge.files.pickles import read_pickle
from tests import torch_models


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def with_pickle(content, change):
    """Returns a `torch.save` file whose pickle has been passed through `change`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return buffer.getvalue()


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
DATA = st.recursive(
    SCALARS, lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(SCALARS, x), max_leaves=20
)


@given(DATA, st.integers(0, 5))
def test_plain_data_reads_as_pickle_reads_it(value, protocol):
    assert read_pickle(pickle.dumps(value, protocol), lambda call: call, None) == value


@pytest.mark.parametrize("protocol", [2, 5])
def test_views_dtypes_and_scalars_read_as_torch_has_them(protocol):
    base = torch.arange(60.0).reshape(3, 4, 5)
    tensors = [base, base.permute(2, 0, 1)[1:, :, ::2], base[1, 2, 3], base[:0], base[0, 0].expand(7, 5)]
    tensors += [base.half(), base.bfloat16(), base.long(), base > 9, base.to(torch.uint16), torch.nn.Parameter(base)]
    content = {"tensors": tensors, "rate": np.float64(0.25), "raw": b"\xff\0", "dict": collections.OrderedDict(a=1)}
    found = bridge.read_torch(saved(content, pickle_protocol=protocol))
    for array, tensor in zip(found.pop("tensors"), tensors, strict=True):
        assert f"torch.{array.dtype.name}" == str(tensor.dtype)
        np.testing.assert_array_equal(array.astype(float), tensor.detach().double().numpy(), strict=True)
    assert found == {"rate": 0.25, "raw": b"\xff\0", "dict": {"a": 1}}


def test_nothing_in_a_file_is_run_and_objects_become_stand_ins(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    content = saved({"trap": Trap(), "args": argparse.Namespace(n_head=4)})
    found = bridge.read_torch(with_pickle(content, lambda raw: raw.replace(b"argparse", b"longgone")))
    assert (found["args"].name, found["args"].state) == ("longgone.Namespace", {"n_head": 4})
    assert found["trap"].arguments == (str(tmp_path / "sprung"),)
    assert not (tmp_path / "sprung").exists()
    torch.load(io.BytesIO(content), weights_only=False)
    assert (tmp_path / "sprung").exists()  # so the trap works


class View:
    def __init__(self, *geometry):
        self.geometry = geometry

    def __reduce__(self):
        function, (storage, *_) = torch.zeros(6).__reduce_ex__(2)
        return function, (storage, *self.geometry, False, {})


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ((1, (6,), (1,)), "7 values.* 6"),
        ((0, (2, 3), (4, 1)), "needs 7 values"),
        ((0, (2,), (2**61,)), "needs"),
        ((5, (6,), (-1,)), "negative"),
        ((-1, (1,), (1,)), "negative"),
        ((0, (2, 3), (1,)), "1 strides"),
        ((0, (1,) * 9, (1,) * 9), "9 axes"),
        ((0, (2**20, 2**20), (0, 0)), "16 times"),
    ],
)
def test_a_view_must_lie_inside_its_storage(geometry, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.read_torch(saved(View(*geometry)))


def test_hostile_structures_are_refused_or_harmless():
    def read(structure):
        return bridge.read_torch(with_pickle(saved(0), lambda _: structure))

    with pytest.raises(bridge.BridgeError, match="nested"):
        read(b"})" + b"\x85" * 200_000 + b"Ns.")  # as a key, whose hash would overflow the stack
    assert len(read(b"})" + b"q\0h\0\x86" * 90 + b"Ns.")) == 1  # a key of 2**90 parts
    assert read(b"Nr\xff\xff\xff\x7f.") is None  # a memo of two billion entries
    with pytest.raises(bridge.BridgeError, match=r"torch\.save"):
        read(b"\x8e" + (2**60).to_bytes(8, "little"))


def test_a_flipped_bit_in_a_tensor_and_an_lfs_pointer_are_noticed(tmp_path):
    content = bytearray(saved(torch.ones(5000)))
    content[10_000] ^= 1
    (tmp_path / "a.pt").write_bytes(content)
    with pytest.raises(bridge.BridgeError, match="Bad CRC"):
        bridge.read_torch(tmp_path / "a.pt")
    (tmp_path / "a.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(bridge.BridgeError, match="git lfs pull"):
        bridge.read_torch(tmp_path / "a.pt")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_give_a_result_or_a_bridge_error(tmp_path):
    """Set `JAXLM_FUZZ=100000` for a thorough run."""
    model = torch_models.Gpt()
    del model.blocks[1]
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    model(torch.tensor([[1]])).sum().backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    whole = saved({name: part.state_dict() for name, part in parts.items()} | {"args": argparse.Namespace(n_head=3)})
    chance = random.Random(0)
    outcomes = collections.Counter()

    def mutated(raw):
        raw = bytearray(raw)
        for _ in range(chance.choice([1, 1, 1, 2, 8])):
            at, other = (chance.randrange(len(raw)) for _ in range(2))
            kinds = [chance.randbytes(1), bytes([raw[at] ^ 1]), b"", raw[other : other + chance.randint(1, 12)]]
            raw[at : at + 1] = chance.choice(kinds)
        return bytes(raw)

    for trial in range(int(os.environ.get("JAXLM_FUZZ", "600"))):
        content = with_pickle(whole, mutated) if trial % 4 else whole[:-4000] + mutated(whole[-4000:])
        outcomes["tried"] += 1
        with contextlib.suppress(bridge.BridgeError):
            checkpoint = bridge.checkpoint_from(bridge.read_torch(content))
            adamw, layout = checkpoint.adamw() or (None, checkpoint.layout)
            bridge.checkpoint_to_torch(checkpoint.config, checkpoint.weights, adamw, layout=layout)
            outcomes["read"] += 1
    assert 0.02 < outcomes["read"] / outcomes["tried"] < 0.9
