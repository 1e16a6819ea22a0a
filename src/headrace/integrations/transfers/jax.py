"""Elements as JAX arrays, on a device or a sharding."""

from typing import Any

import numpy as np

from headrace.api.loading.device_transfer import DeviceTransfer
from headrace.data import tensors
from headrace.data.trees import describe_path
from headrace.integrations.transfers.arrays import map_arrays
from headrace.support.errors import DataError
from headrace.support.extras import require

jax = require("jax", extra="jax", purpose='prefetch(to="jax")')


class JaxTransfer(DeviceTransfer):
    """JAX copies in the background, and holds the host's array until it is done with it.

    Nothing here waits for another host, so each may be ahead by its own amount.
    """

    starts_early = True

    def __init__(self, target: Any) -> None:
        self._target = target
        self._by_rank: dict[int, Any] = {}
        if isinstance(target, jax.Device) and target.process_index != jax.process_index():
            raise ValueError(
                f"prefetch expected a device of this host, but {target} belongs to process "
                f"{target.process_index}. Choose one of jax.local_devices(), or a sharding."
            )

    def start(self, element: Any) -> Any:
        return map_arrays(self._put, element)

    def _put(self, array: Any, path: str) -> Any:
        array = _as_jax_holds_it(array, path)
        if not isinstance(self._target, jax.sharding.Sharding):
            return jax.device_put(array, self._target)
        sharding = self._sharding(array.ndim)
        try:
            if sharding.is_fully_addressable:
                return jax.device_put(array, sharding)
            # Hosts may well differ in a scalar, and a global array would claim that they agree.
            return jax.make_array_from_process_local_data(sharding, array) if array.ndim else array
        except ValueError as error:
            raise DataError(
                f"Expected a shape in {describe_path(path)} that divides over this host's "
                f"{len(sharding.addressable_devices)} devices as {sharding} says, but got "
                f"{array.shape}. Choose a batch size that divides, and give batch "
                'drop_remainder=True or mask="valid".'
            ) from error

    def _sharding(self, rank: int) -> Any:
        """One spec serves all fields: those with fewer axes take its first entries."""
        if rank not in self._by_rank:
            sharding = self._target
            if isinstance(sharding, jax.sharding.NamedSharding) and len(sharding.spec) > rank:
                spec = jax.sharding.PartitionSpec(*tuple(sharding.spec)[:rank])
                sharding = jax.sharding.NamedSharding(
                    sharding.mesh, spec, memory_kind=sharding.memory_kind
                )
            self._by_rank[rank] = sharding
        return self._by_rank[rank]


def _as_jax_holds_it(array: Any, path: str) -> Any:
    if tensors.is_tensor(array):
        dtype = jax.numpy.dtype(tensors.dtype_name(array.dtype))
        array = tensors.as_array(array.detach().cpu()).view(dtype)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    held = array.astype(dtype, copy=False)
    if held is not array and dtype.kind in "iu" and not np.array_equal(held, array):
        raise DataError(
            f"JAX would hold {describe_path(path)} as {dtype}, but it has values from "
            f"{array.min()} to {array.max()}. Drop that field in a map, or call "
            'jax.config.update("jax_enable_x64", True).'
        )
    return held
