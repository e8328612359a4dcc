"""The mesh, and the sharding of weights and batches on it. One device is a mesh of one."""

import fnmatch
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxlm.errors import UserError
from jaxlm.parallel.devices import Device

AXES = ("replica", "fsdp")
ROWS = PartitionSpec(AXES)

# Which axis of a parameter is split under FSDP. The first pattern that matches counts; None replicates.
# Whole rows are gathered with no transpose. Where they do not divide, the columns are tried.
_SPLIT_AXIS = {
    "*norm.weight": None,
    "*bias": None,
    "*": -2,
}


def make_mesh(devices: list[Device], fsdp: int = 1) -> Mesh:
    if len(devices) % fsdp:
        fitting = ", ".join(str(n) for n in range(1, len(devices) + 1) if len(devices) % n == 0)
        raise UserError(f"parallel.fsdp {fsdp} does not divide the {len(devices)} device(s). These do: {fitting}.")
    return Mesh(np.reshape(devices, (-1, fsdp)), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def split_axis(name: str, shape: tuple[int, ...], mesh: Mesh) -> int | None:
    """The axis along which a parameter is shared out, or None if every device holds all of it."""
    wanted = next(axis for pattern, axis in _SPLIT_AXIS.items() if fnmatch.fnmatchcase(name, pattern))
    if wanted is None or mesh.shape["fsdp"] == 1:
        return None
    return next((len(shape) + axis for axis in (wanted, -1) if shape[axis] % mesh.shape["fsdp"] == 0), None)


def with_shardings(shapes: Mapping[str, Any], mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """Parameter shapes by name, each with its sharding on the mesh."""

    def place(name: str, shape: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
        split = split_axis(name, shape, mesh)
        spec = PartitionSpec(*("fsdp" if axis == split else None for axis in range(len(shape))))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    return {name: place(name, like.shape, like.dtype) for name, like in shapes.items()}


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, ROWS)


def local_rows(mesh: Mesh, rows: int) -> range:
    """Those of a batch that this host's devices work on."""
    each, devices = rows // mesh.size, list(mesh.devices.flat)
    first = devices.index(mesh.local_devices[0])
    return range(first * each, (first + len(mesh.local_devices)) * each)


def from_local_rows(batch: Any, mesh: Mesh) -> Any:
    return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(by_rows(mesh), rows), batch)


def from_host(array: np.ndarray, sharding: Any) -> jax.Array:
    """Each host takes its devices' parts of an array that all hosts have."""
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def on_one_device(weights: Mapping[str, jax.Array], mesh: Mesh) -> dict[str, jax.Array]:
    """Whole weights on each host's first device. All hosts have to call this together."""
    whole = weights if mesh.shape["fsdp"] == 1 else jax.jit(_same, out_shardings=replicated(mesh))(weights)
    return {name: array.addressable_data(0) for name, array in whole.items()}


def _same(value: Any) -> Any:
    return value
