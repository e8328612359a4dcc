"""Reads what `torch.save` writes, without torch, and without running anything that the file names."""

import collections
import io
import math
import pickle
import struct
import zipfile
from typing import Any

import ml_dtypes
import numpy as np

from bridge.errors import BridgeError

_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


def read_torch(content: Any) -> Any:
    """The plain containers and tensors in a file's bytes or memory map. Tensors become read-only views of it."""
    try:
        with zipfile.ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
            records = {info.filename.partition("/")[2]: _record(content, info) for info in archive.infolist()}
        return _Unpickler(records).load()
    except BridgeError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise BridgeError(f"This is not a whole file from torch.save of PyTorch 1.6 or later ({error}).") from error


def _record(content: Any, info: zipfile.ZipInfo) -> memoryview:
    if info.compress_type != zipfile.ZIP_STORED:
        raise BridgeError("The archive has been compressed, which torch.save does not do. Use the original file.")
    start = info.header_offset + 30 + sum(struct.unpack_from("<HH", content, info.header_offset + 26))
    return memoryview(content)[start : start + info.file_size]


class _Unpickler(pickle.Unpickler):
    def __init__(self, records: dict[str, memoryview]) -> None:
        super().__init__(io.BytesIO(records["data.pkl"]))
        self._records = records

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _tensor(*arguments[:4])  # a new function, as a pickle can set attributes on it
        if module == "torch" and name in _STORAGE_TYPES:
            return name
        raise BridgeError(f"The file holds a {module}.{name}. Save plain tensors, alone or in lists and dicts.")

    def persistent_load(self, reference: Any) -> np.ndarray:
        _, kind, key, *_ = reference
        return np.frombuffer(self._records[f"data/{key}"], _STORAGE_TYPES[kind])


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    if math.prod(shape) == 0:
        return np.empty(shape, storage.dtype)
    # This constructor, unlike as_strided, refuses a view that reaches outside its buffer.
    size = storage.itemsize
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * size, [stride * size for stride in strides]
    )
