"""Reads the files that `torch.save` writes, without torch, and without running any code that a file names.

- The file must be in the little-endian zip format of PyTorch 1.6 and later. The CRC of every record is checked.
- Each tensor must lie inside its storage, and have at most 8 axes and no negative stride.
- Tensors are views and may overlap. Together they may be as large as 16 times the file plus 256 MB.
- The pickle that holds everything else is limited to 256 MB, 20 million operations and 100 levels of nesting.
- An object of any class is read as a plain record of its attributes.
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

MAX_PICKLE_BYTES = 2**28
MAX_AXES = 8
# A view with a stride of 0 can be far larger than its storage, so the total size of the tensors is limited.
MAX_EXPANSION = 16
_EXTRA_BYTES = 2**28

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
# The errors that damaged or unexpected content raises while it is read.
_MALFORMED = (
    zipfile.BadZipFile, struct.error,
    ValueError, LookupError, TypeError, AttributeError, OverflowError, EOFError, RuntimeError,
)  # fmt: skip
_ZIP_HEADER_BYTES = 30  # the fixed part of a record's header, which ends with the lengths of its two variable parts


def read_torch(source: object) -> Any:
    """Returns the content of a `torch.save` file, given as a path, bytes or a memory map.

    Tensors become read-only NumPy views of the file, and objects of any class become inert `StandIn`s. CRCs are checked
    only if `source` is a path.
    """
    try:
        if isinstance(source, str | Path):
            source = _check_and_map(Path(source))
        return _Archive(source).read()
    except BridgeError:
        raise
    except OSError as error:
        raise BridgeError(f"The file cannot be read: {error.strerror or error}.") from error
    except _MALFORMED as error:
        raise BridgeError(
            f"This is not a whole file from torch.save of PyTorch 1.6 or later ({error!s:.200})."
        ) from error


def _check_and_map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise BridgeError("This is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                has_crc = info.CRC != 0  # torch can be told not to compute them
                if has_crc and info.compress_type == zipfile.ZIP_STORED:
                    with archive.open(info) as record:
                        while record.read(2**22):  # zipfile checks the CRC at the end of the record
                            pass
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _Archive:
    """The records of a `torch.save` zip: the pickle `data.pkl`, and one record under `data/` for each storage."""

    def __init__(self, content: Any) -> None:
        stream = io.BytesIO(content) if isinstance(content, bytes) else content
        self._records = {}
        with zipfile.ZipFile(stream) as archive:
            for info in archive.infolist():
                _top_folder, _, name = info.filename.partition("/")
                self._records[name] = _view_record(content, info)
        self._bytes_left = MAX_EXPANSION * len(content) + _EXTRA_BYTES

    def read(self) -> Any:
        if self._records.get("byteorder", b"little") != b"little":
            raise BridgeError("The file is big-endian. Load it with torch on this machine, and save it again.")
        pickle = self._records["data.pkl"]
        if len(pickle) > MAX_PICKLE_BYTES:
            raise BridgeError(f"The file has more than {MAX_PICKLE_BYTES >> 20} MB of data other than tensors.")
        return read_pickle(bytes(pickle), self._build, _describe_storage)

    def _build(self, call: StandIn) -> Any:
        """Returns the result of a pickled call that builds a tensor or plain data. Other calls stay `StandIn`s."""
        match call.name.removeprefix("torch._utils."), call.arguments:
            # The arguments are storage, offset, shape, strides, requires_grad, hooks and, optionally, metadata.
            case "_rebuild_tensor_v2", (StandIn(arguments=(StandIn() as kind, _)), *_) if kind.name in _DTYPES:
                return self._view_tensor(_DTYPES[kind.name], *call.arguments[:4], *call.arguments[6:7])
            # Version 3 has the dtype before the metadata.
            case "_rebuild_tensor_v3", (_, _, _, _, _, _, StandIn() as kind, *metadata) if kind.name in _DTYPES:
                return self._view_tensor(_DTYPES[kind.name], *call.arguments[:4], *metadata)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (tensor, *_):
                return tensor
            case "collections.OrderedDict", ():
                return {}
            case "collections.defaultdict", _:
                return {}
            case "_codecs.encode", (str(text), "latin1"):  # pickle protocol 2 stores bytes this way
                self._count_bytes(len(text))
                return text.encode("latin1")
            case name, (StandIn(arguments=(str(dtype), *_)), bytes(raw)) if name.endswith("multiarray.scalar"):
                if dtype in ("f4", "f8", "i4", "i8", "b1"):
                    return np.frombuffer(raw, dtype).item()
        return call

    def _view_tensor(
        self, dtype: Any, storage: Any, offset: Any, shape: Any, strides: Any, metadata: Any = None
    ) -> np.ndarray:
        if len(shape) > MAX_AXES or len(shape) != len(strides):
            raise BridgeError(
                f"A tensor has {len(shape)} axes and {len(strides)} strides. It must have one stride for each axis, "
                f"and at most {MAX_AXES} axes."
            )
        if not all(type(number) is int and 0 <= number < 2**62 for number in (offset, *shape, *strides)):
            raise BridgeError("A tensor has a size, stride or offset that is negative or not a valid integer.")
        if metadata:
            raise BridgeError(
                "A tensor is a negated or conjugated view. Save it after resolve_neg() or resolve_conj()."
            )
        key = storage.arguments[1]
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        record = self._records[f"data/{key}"]
        itemsize = np.dtype(dtype).itemsize
        self._count_bytes(itemsize * math.prod(max(length, 1) for length in shape))
        if 0 in shape:
            return np.empty(shape, dtype)
        needed = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        available = len(record) // itemsize
        if needed > available:
            raise BridgeError(
                f"A tensor of shape {tuple(shape)} needs {needed} values, but its storage has {available}."
            )
        byte_strides = [stride * itemsize for stride in strides]
        return np.ndarray(shape, dtype, np.frombuffer(record, np.uint8), offset * itemsize, byte_strides)

    def _count_bytes(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise BridgeError(f"The tensors would take more than {MAX_EXPANSION} times the size of the file.")


def _describe_storage(persistent_id: Any) -> StandIn:
    """Keeps the storage's class and its record's key from an id of the form ("storage", class, key, device, size)."""
    return StandIn("storage", persistent_id[1:3])


def _view_record(content: Any, info: zipfile.ZipInfo) -> memoryview:
    if info.compress_type != zipfile.ZIP_STORED:
        raise BridgeError("The archive has been compressed, which torch.save does not do. Use the original file.")
    header_end = info.header_offset + _ZIP_HEADER_BYTES
    name_length, extra_length = struct.unpack_from("<HH", content, header_end - 4)
    start = header_end + name_length + extra_length
    return memoryview(content)[start : start + info.file_size]
