"""The device mesh, and how weights and batches are sharded over it.

The mesh is a grid with the axes `replica` and `fsdp`, like a `DeviceMesh` for hybrid sharding in PyTorch. Eight devices
with `parallel.fsdp=4` make a 2 x 4 grid: there are two copies of the weights, each sharded over four devices, and each
of the eight devices takes an eighth of the batch. A single device is a 1 x 1 grid, and runs the same code.
"""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxlm.errors import UserError
from jaxlm.parallel.devices import Device

AXES = ("replica", "fsdp")
ROWS = PartitionSpec(AXES)
"""Shards an array's first axis over all devices."""


def make_mesh(devices: list[Device], fsdp: int = 1) -> Mesh:
    count = len(devices)
    if count % fsdp:
        divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        raise UserError(f"parallel.fsdp {fsdp} does not divide the {count} device(s). Choose one of: {divisors}.")
    return Mesh(np.reshape(devices, (-1, fsdp)), AXES, axis_types=(AxisType.Auto, AxisType.Auto))


def split_axis(shape: tuple[int, ...], mesh: Mesh) -> int | None:
    """Returns the axis along which FSDP shards a weight of this shape, or None if every device holds all of it.

    Rows are preferred, because they can be gathered without a transpose. Vectors are never sharded.
    """
    shards = mesh.shape["fsdp"]
    if shards == 1 or len(shape) < 2:
        return None
    row_axis = len(shape) - 2
    column_axis = len(shape) - 1
    for axis in (row_axis, column_axis):
        if shape[axis] % shards == 0:
            return axis
    return None


def with_shardings(shapes: PyTree, mesh: Mesh) -> PyTree:
    """Adds a sharding to each shape in a tree of weights or of optimizer state."""

    def add_sharding(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharded_axis = split_axis(like.shape, mesh)
        mesh_axes = ["fsdp" if axis == sharded_axis else None for axis in range(like.ndim)]
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, PartitionSpec(*mesh_axes)))

    return jax.tree.map(add_sharding, shapes)


def replicated(mesh: Mesh) -> NamedSharding:
    """Returns the sharding in which every device holds the whole array."""
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of a batch, in which every device holds an equal share of the rows."""
    return NamedSharding(mesh, ROWS)


def local_rows(mesh: Mesh, rows: int) -> range:
    """Returns which rows of a batch of this size belong to this host's devices."""
    rows_per_device = rows // mesh.size
    first_device = list(mesh.devices.flat).index(mesh.local_devices[0])
    end_device = first_device + len(mesh.local_devices)
    return range(first_device * rows_per_device, end_device * rows_per_device)


def from_local_rows(batch: PyTree, mesh: Mesh) -> PyTree:
    """Builds a global batch, to which each host contributes its own rows."""
    return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(by_rows(mesh), rows), batch)


def from_host(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Moves an array to the devices. Every host has the whole array, and copies only its own devices' shards."""
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def copy_to_one_device(weights: Mapping[str, jax.Array], mesh: Mesh) -> dict[str, jax.Array]:
    """Returns an unsharded copy of the weights on this host's first device. All hosts must call it together."""
    if mesh.shape["fsdp"] > 1:
        weights = jax.jit(_identity, out_shardings=replicated(mesh))(weights)
    return {name: jax.device_put(array.addressable_data(0), may_alias=False) for name, array in weights.items()}


def _identity(value: PyTree) -> PyTree:
    # JAX caches compiled programs by function, so a lambda would be compiled again on every call.
    return value
