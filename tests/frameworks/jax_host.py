"""One of two JAX hosts with two CPU devices each."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import headrace as hr

address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
rows = hr.range(20).map(lambda i: {"x": np.full(2, i), "id": i, "name": str(i)}).shard()


def parts(array):
    return [(shard.index[0].start, shard.data.tolist()) for shard in array.addressable_shards]


local = NamedSharding(Mesh(jax.local_devices(), "data"), PartitionSpec("data"))
everywhere = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data", None))
for sharding, length, start in (local, 4, 0), (everywhere, 8, 4 * rank):
    batches = rows.batch(4).map(lambda batch: {**batch, "scale": np.float32(2)})
    with batches.prefetch(mode="thread", to=sharding) as loader:
        elements = iter(loader)
        for first in (rank, 8 + rank):
            batch = next(elements)
            assert (batch["x"].shape, batch["x"].sharding) == ((length, 2), sharding)
            halves = [(start, [first, first + 2]), (start + 2, [first + 4, first + 6])]
            assert parts(batch["id"]) == halves
            assert (batch["name"][0], float(batch["scale"])) == (str(first), 2)
        assert loader.state_dict()["taken"] == 2
    try:
        next(iter(rows.batch(3).prefetch(workers=0, to=sharding)))
    except hr.DataError as error:
        assert "field 'x' that divides over this host's 2 devices" in str(error)
    else:
        raise AssertionError("three rows were divided over two devices")

# Rows over the hosts, and a later axis over each one's devices.
grid = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
sharding = NamedSharding(grid, PartitionSpec("data", "model"))
batch = next(iter(rows.batch(2).prefetch(workers=0, to=sharding)))
assert (batch["x"].shape, batch["id"].shape) == ((4, 2), (4,))
assert parts(batch["x"]) == [(2 * rank, [[rank], [rank + 2]])] * 2

try:
    rows.prefetch(to=jax.devices()[2 * (1 - rank)])
except ValueError as error:
    assert "local_devices" in str(error)
    print("checked")
