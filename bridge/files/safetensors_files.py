"""A model's safetensors files, whole or in shards."""

import functools
import itertools
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
import safetensors

from bridge.errors import BridgeError
from bridge.tensors import LazyTensors, Tensors

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
NOT_WEIGHTS = (".position_ids", ".attn.bias", ".attn.masked_bias")
"""Older BERTs store a table that only counts from 0."""
_ENTRY_BYTES = 160  # what a header needs for one tensor, besides its key


def read_safetensors(path: Path) -> LazyTensors:
    """Opens a file or a model's folder. Checks every header and length now. A tensor is read when it is asked for."""
    loaders = {}
    for file in [path] if path.is_file() else shards(path, _SINGLE):
        try:
            with safetensors.safe_open(file, framework="np") as opened:
                dtypes = {
                    key: opened.get_slice(key).get_dtype()
                    for key in opened.offset_keys()
                    if not key.endswith(NOT_WEIGHTS)
                }
        except FileNotFoundError:
            raise BridgeError(f"{file} is missing. Download or copy the model again.") from None
        except (OSError, safetensors.SafetensorError) as error:
            raise BridgeError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from error
        for key, dtype in dtypes.items():
            if dtype not in _FLOATS.values():
                raise BridgeError(
                    f"{key} in {file} is of type {dtype}, as quantised weights are. "
                    "Use a float32, bfloat16 or float16 copy of the model."
                )
            loaders[key] = functools.partial(_read, file, key)
    return LazyTensors(loaders)


def write_safetensors(tensors: Tensors, folder: Path, shard_bytes: int = 2 * 10**9) -> None:
    """Writes one file or, beyond `shard_bytes`, numbered shards and their index. Holds one tensor at a time."""
    number = filled = total = 0

    def shard_of(item: tuple[str, np.ndarray]) -> int:
        nonlocal number, filled, total
        if filled and filled + item[1].nbytes > shard_bytes:
            number, filled = number + 1, 0
        filled, total = filled + item[1].nbytes, total + item[1].nbytes
        return number

    room = 8 * (sum(len(json.dumps(key)) + _ENTRY_BYTES for key in tensors) // 8 + 8)
    groups = itertools.groupby(tensors.items(), shard_of)
    written = [_write(folder / f"{index}.shard", items, room) for index, items in groups]

    count = len(written)
    names = [_SINGLE] if count == 1 else [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)]
    for index, name in enumerate(names):
        (folder / f"{index}.shard").rename(folder / name)
    if count > 1:
        weight_map = {key: name for name, keys in zip(names, written, strict=True) for key in keys}
        (folder / _INDEX).write_text(
            json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
        )


def shards(folder: Path, name: str) -> list[Path]:
    """The file of that name, or else those that its index lists."""
    index = folder / f"{name}.index.json"
    if (folder / name).exists():
        return [folder / name]
    if not index.exists():
        raise BridgeError(f"{folder} has neither {name} nor {index.name}. Download or copy the model again.")
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / Path(name).name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BridgeError(f"{index} is damaged ({error!r}). Download or copy it again.") from error


def _write(file: Path, items: Iterator[tuple[str, np.ndarray]], room: int) -> list[str]:
    """The library wants all tensors at once. This leaves room for the header, which the format lets spaces fill."""
    header: dict[str, Any] = {}
    with file.open("wb") as stream:
        start = stream.seek(8 + room)
        for key, array in items:
            if array.dtype.name not in _FLOATS:
                raise BridgeError(f"{key} is of type {array.dtype}. Weights are float32, bfloat16 or float16.")
            offsets = [stream.tell() - start, stream.tell() - start + array.nbytes]
            header[key] = {"dtype": _FLOATS[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        stream.seek(0)
        text = json.dumps({"__metadata__": {"format": "pt"}} | header, separators=(",", ":"))
        stream.write(struct.pack("<Q", room) + text.encode().ljust(room))
    return list(header)


def _read(file: Path, key: str) -> np.ndarray:
    with safetensors.safe_open(file, framework="np") as opened:
        return opened.get_tensor(key)
