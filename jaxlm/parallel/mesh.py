"""The mesh, and the sharding of weights and batches on it. One device is a mesh of one."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxlm.errors import UserError
from jaxlm.parallel.devices import Device

AXES = ("replica", "fsdp")
ROWS = PartitionSpec(AXES)


def make_mesh(devices: list[Device], fsdp: int = 1) -> Mesh:
    if len(devices) % fsdp:
        fitting = ", ".join(str(n) for n in range(1, len(devices) + 1) if len(devices) % n == 0)
        raise UserError(f"parallel.fsdp {fsdp} does not divide the {len(devices)} device(s). These do: {fitting}.")
    return Mesh(np.reshape(devices, (-1, fsdp)), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def split_axis(shape: tuple[int, ...], mesh: Mesh) -> int | None:
    """The axis along which a weight is shared out, or None if every device holds all of it, as it does of a vector.

    Whole rows are gathered with no transpose. Where they do not divide, the columns are tried.
    """
    shards, axes = mesh.shape["fsdp"], len(shape)
    if shards == 1 or axes < 2:
        return None
    return next((axis for axis in (axes - 2, axes - 1) if shape[axis] % shards == 0), None)


def with_shardings(shapes: PyTree, mesh: Mesh) -> PyTree:
    """The shapes of weights, or of an optimizer's state, each with its sharding on the mesh."""

    def place(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        split = split_axis(like.shape, mesh)
        spec = PartitionSpec(*("fsdp" if axis == split else None for axis in range(like.ndim)))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, shapes)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, ROWS)


def local_rows(mesh: Mesh, rows: int) -> range:
    """Those of a batch that this host's devices work on."""
    each, devices = rows // mesh.size, list(mesh.devices.flat)
    first = devices.index(mesh.local_devices[0])
    return range(first * each, (first + len(mesh.local_devices)) * each)


def from_local_rows(batch: PyTree, mesh: Mesh) -> PyTree:
    return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(by_rows(mesh), rows), batch)


def from_host(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Each host takes its devices' parts of an array that all hosts have."""
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def copy_to_one_device(weights: Mapping[str, jax.Array], mesh: Mesh) -> dict[str, jax.Array]:
    """Whole weights on each host's first device, in buffers of their own. All hosts have to call this together."""
    whole = weights if mesh.shape["fsdp"] == 1 else jax.jit(_same, out_shardings=replicated(mesh))(weights)
    return {name: jax.device_put(array.addressable_data(0), may_alias=False) for name, array in whole.items()}


def _same(value: PyTree) -> PyTree:
    return value
