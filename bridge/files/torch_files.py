"""Reads what `torch.save` writes, without torch, and without running anything that the file names.

- The format is the zip of PyTorch 1.6 and later, little-endian. Every record's CRC is checked.
- A tensor lies inside its storage, with at most 8 axes and no negative stride.
- All tensors, as views, may take 16 times the file's size, and 256 MB.
- The rest may take 256 MB and 20 million operations, nested 100 deep. An object becomes a record of its attributes.
"""

import io
import math
import mmap
import struct
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bridge.errors import BridgeError
from bridge.files.pickles import StandIn, read_pickle

MAX_STRUCTURE_BYTES = 2**28
MAX_AXES = 8
MAX_EXPANSION, _FREE_BYTES = 16, 2**28  # views may repeat their storage, but not without bound

_DTYPES = {
    "torch.FloatStorage": np.float32,
    "torch.DoubleStorage": np.float64,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
    "torch.uint16": np.uint16,
    "torch.uint32": np.uint32,
}


def read_torch(source: object) -> Any:
    """What a file holds, from its path, bytes or memory map. Given a path, it checks every record's CRC too.

    Tensors become read-only NumPy views of the file. Objects of any class become inert `StandIn`s.
    """
    try:
        if isinstance(source, str | Path):
            return _Archive(_mapped(Path(source))).read()
        return _Archive(source).read()
    except BridgeError:
        raise
    except OSError as error:
        raise BridgeError(f"The file cannot be read: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, struct.error, *_MALFORMED) as error:
        raise BridgeError(
            f"This is not a whole file from torch.save of PyTorch 1.6 or later ({error!s:.200})."
        ) from error


_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, EOFError, RuntimeError)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise BridgeError("This is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if info.CRC and info.compress_type == zipfile.ZIP_STORED:  # torch can be told to leave them out
                    with archive.open(info) as record:
                        while record.read(2**22):
                            pass
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _Archive:
    def __init__(self, content: Any) -> None:
        with zipfile.ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
            self._records = {info.filename.partition("/")[2]: _record(content, info) for info in archive.infolist()}
        self._room = MAX_EXPANSION * len(content) + _FREE_BYTES

    def read(self) -> Any:
        if self._records.get("byteorder", b"little") != b"little":
            raise BridgeError("The file is big-endian. Load and save it with torch on this kind of machine.")
        structure = self._records["data.pkl"]
        if len(structure) > MAX_STRUCTURE_BYTES:
            raise BridgeError(f"The file has more than {MAX_STRUCTURE_BYTES >> 20} MB besides its tensors.")
        return read_pickle(bytes(structure), self._build, lambda reference: StandIn("storage", reference[1:3]))

    def _build(self, call: StandIn) -> Any:
        match call.name.removeprefix("torch._utils."), call.arguments:
            case "_rebuild_tensor_v2", (StandIn(arguments=(StandIn() as kind, _)), *_) if kind.name in _DTYPES:
                return self._tensor(_DTYPES[kind.name], *call.arguments[:4], *call.arguments[6:7])
            case "_rebuild_tensor_v3", (_, _, _, _, _, _, StandIn() as kind, *flags) if kind.name in _DTYPES:
                return self._tensor(_DTYPES[kind.name], *call.arguments[:4], *flags)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (tensor, *_):
                return tensor
            case "collections.OrderedDict", ():
                return {}
            case "collections.defaultdict", _:
                return {}
            case "_codecs.encode", (str(text), "latin1"):  # how protocol 2 spells bytes
                self._spend(len(text))
                return text.encode("latin1")
            case name, (StandIn(arguments=(str(kind), *_)), bytes(raw)) if name.endswith("multiarray.scalar"):
                return np.frombuffer(raw, kind).item() if kind in ("f4", "f8", "i4", "i8", "b1") else call
        return call

    def _tensor(self, dtype: Any, storage: Any, offset: Any, shape: Any, strides: Any, flags: Any = None) -> np.ndarray:
        if len(shape) > MAX_AXES or len(shape) != len(strides):
            raise BridgeError(f"A tensor has {len(shape)} axes and {len(strides)} strides. The most is {MAX_AXES}.")
        if not all(type(number) is int and 0 <= number < 2**62 for number in (offset, *shape, *strides)):
            raise BridgeError("A tensor has a size, a stride or an offset that is not a natural number.")
        if flags:
            raise BridgeError(
                "A tensor is a negated or conjugated view. Save it after resolve_neg() or resolve_conj()."
            )
        key = storage.arguments[1]
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        record, size = self._records[f"data/{key}"], np.dtype(dtype).itemsize
        self._spend(size * math.prod(max(length, 1) for length in shape))
        if 0 in shape:
            return np.empty(shape, dtype)
        reach = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if reach * size > len(record):
            raise BridgeError(
                f"A tensor of shape {tuple(shape)} needs {reach} values of a storage of {len(record) // size}."
            )
        return np.ndarray(shape, dtype, np.frombuffer(record, np.uint8), offset * size, [x * size for x in strides])

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise BridgeError(f"The tensors claim more than {MAX_EXPANSION} times the size of the file.")


def _record(content: Any, info: zipfile.ZipInfo) -> memoryview:
    if info.compress_type != zipfile.ZIP_STORED:
        raise BridgeError("The archive has been compressed, which torch.save does not do. Use the original file.")
    start = info.header_offset + 30 + sum(struct.unpack_from("<HH", content, info.header_offset + 26))
    return memoryview(content)[start : start + info.file_size]
