"""Reads and writes a model's safetensors, as one file or as shards with an index."""

import contextlib
import functools
import json
from pathlib import Path

import huggingface_hub
import ml_dtypes  # noqa: F401 - registers bfloat16 with NumPy
import numpy as np
import safetensors
import safetensors.numpy

from bridge.errors import BridgeError
from bridge.tensors import LazyTensors, Tensors

FLOAT_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
"""The dtypes that weights may have, by their names in NumPy and in safetensors."""
NOT_WEIGHTS = (".position_ids", ".attn.bias", ".attn.masked_bias", ".attention.bias", ".attention.masked_bias")
"""Suffixes of constant buffers that are skipped: the position ids and attention masks that older files hold."""
SHARD_BYTES = 2 * 10**9


def read_safetensors(path: Path) -> LazyTensors:
    """Opens a safetensors file or a model's folder. Headers and lengths are checked now, and tensors read on access."""
    files = [path] if path.is_file() else list_shards(path, "model.safetensors")
    loaders = {}
    for file in files:
        for key, dtype in _read_dtypes(file).items():
            if dtype not in FLOAT_DTYPES.values():
                raise BridgeError(
                    f"{key} in {file} has the dtype {dtype}, so the weights are probably quantised. "
                    "Use a float32, bfloat16 or float16 copy of the model."
                )
            loaders[key] = functools.partial(_read_tensor, file, key)
    return LazyTensors(loaders)


def write_safetensors(tensors: Tensors, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Writes `model.safetensors` or, if the tensors exceed `shard_bytes`, numbered shards and their index.

    Only one shard is in memory at a time. To allow that, lazy tensors are read twice: first for their sizes.
    """
    split = huggingface_hub.split_state_dict_into_shards_factory(
        {key: tensors[key].nbytes for key in tensors},
        get_storage_size=lambda size: size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for name, keys in split.filename_to_tensors.items():
        write_safetensors_file({key: tensors[key] for key in keys}, folder / name)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_safetensors_file(tensors: Tensors, file: Path) -> None:
    """Writes all the tensors to one file. A failed write, as on a full disk, raises `OSError`."""
    arrays = {}
    for key, array in tensors.items():
        if array.dtype.name not in FLOAT_DTYPES:
            raise BridgeError(f"{key} has the dtype {array.dtype}. Weights must be float32, bfloat16 or float16.")
        arrays[key] = np.asarray(array, order="C")  # save_file ignores strides, and would scramble a transposed view
    # save_file makes a file that only its owner can read. Give it the permissions of an ordinary new file instead.
    file.touch()
    mode = file.stat().st_mode
    try:
        safetensors.numpy.save_file(arrays, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    with contextlib.suppress(OSError):  # some mounted file systems have no permissions to set
        file.chmod(mode)


def list_shards(folder: Path, name: str) -> list[Path]:
    """Returns the file called `name` if it exists, and otherwise the shards that its index lists."""
    if (folder / name).exists():
        return [folder / name]
    index = folder / f"{name}.index.json"
    if not index.exists():
        raise BridgeError(f"{folder} has neither {name} nor {index.name}. Download or copy the model again.")
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / Path(shard).name for shard in sorted(shards)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BridgeError(f"{index} is damaged ({error!r}). Download or copy it again.") from error


def _read_dtypes(file: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(file, framework="np") as opened:
            keys = [key for key in opened.offset_keys() if not key.endswith(NOT_WEIGHTS)]
            return {key: opened.get_slice(key).get_dtype() for key in keys}
    except FileNotFoundError:
        raise BridgeError(f"{file} is missing. Download or copy the model again.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise BridgeError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from error


def _read_tensor(file: Path, key: str) -> np.ndarray:
    with safetensors.safe_open(file, framework="np") as opened:
        return opened.get_tensor(key)
