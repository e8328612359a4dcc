"""A model's safetensors files, whole or in shards."""

import functools
import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
import safetensors
import safetensors.numpy

from bridge.errors import BridgeError
from bridge.tensors import LazyTensors, Tensors

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16")


def read_safetensors(folder: Path) -> LazyTensors:
    """Checks every file's header and length now. A tensor is read when it is asked for."""
    loaders = {}
    for file in _files(folder):
        try:
            with safetensors.safe_open(file, framework="np") as opened:
                dtypes = {key: opened.get_slice(key).get_dtype() for key in opened.offset_keys()}
        except FileNotFoundError:
            raise BridgeError(f"{file} is missing. Download or copy the model again.") from None
        except (OSError, safetensors.SafetensorError) as error:
            raise BridgeError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from error
        for key, dtype in dtypes.items():
            if dtype not in _FLOATS:
                raise BridgeError(
                    f"{key} in {file} is of type {dtype}, as quantised weights are. "
                    "Use a float32, bfloat16 or float16 copy of the model."
                )
            loaders[key] = functools.partial(_read, file, key)
    return LazyTensors(loaders)


def write_safetensors(tensors: Tensors, folder: Path, shard_bytes: int = 2 * 10**9) -> None:
    """Writes one file or, beyond `shard_bytes`, numbered shards and their index. Holds one shard at a time."""
    shards: list[list[str]] = []
    shard: dict[str, np.ndarray] = {}
    filled = total = 0

    def flush() -> None:
        file = folder / f"{len(shards)}.shard"
        safetensors.numpy.save_file(shard, file, metadata={"format": "pt"})
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
        shards.append(list(shard))
        shard.clear()

    for key, array in tensors.items():
        if shard and filled + array.nbytes > shard_bytes:
            flush()
            filled = 0
        shard[key] = np.ascontiguousarray(array)  # safetensors writes a view's memory as it lies, scrambled
        filled, total = filled + array.nbytes, total + array.nbytes
    flush()

    count = len(shards)
    names = [_SINGLE] if count == 1 else [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)]
    for number, name in enumerate(names):
        (folder / f"{number}.shard").rename(folder / name)
    if count > 1:
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        (folder / _INDEX).write_text(
            json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
        )


def _files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise BridgeError(f"{folder} has neither {_SINGLE} nor {_INDEX}. Save the model with safetensors weights.")
    try:
        names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        return [folder / Path(name).name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BridgeError(f"{folder / _INDEX} is damaged ({error!r}). Download or copy it again.") from error


def _read(file: Path, key: str) -> np.ndarray:
    with safetensors.safe_open(file, framework="np") as opened:
        return opened.get_tensor(key)
