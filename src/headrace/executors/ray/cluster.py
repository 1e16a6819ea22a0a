"""The cluster that the user has connected to, and this rank's share of it."""

from typing import Any

from headrace.support.errors import PipelineError
from headrace.support.extras import require
from headrace.support.system import machine
from headrace.support.system.ranks import rank_and_count


def connected_ray() -> Any:
    """Ray would start a cluster of its own at the first call, which is never what was meant."""
    ray = require("ray", extra="ray", purpose='prefetch(mode="ray")')
    if not ray.is_initialized():
        raise PipelineError(
            'prefetch(mode="ray") expected a connection to a Ray cluster, but this process has '
            'none. Call ray.init(address="auto") first to join a running cluster, or ray.init() '
            'to start one on this machine, or use mode="process".'
        )
    return ray


def usable_cores() -> int:
    """The cluster's CPUs, divided among the ranks."""
    cpus = connected_ray().cluster_resources().get("CPU", 0)
    try:
        ranks = rank_and_count()[1]
    except PipelineError:
        ranks = 1
    return max(1, int(cpus) // ranks)


def default_memory() -> int:
    """The buffer lies in the object store of the trainer's node, which spills to disk when full."""
    ray = connected_ray()
    here = ray.get_runtime_context().get_node_id()
    stores = [n["Resources"].get("object_store_memory") for n in ray.nodes() if n["NodeID"] == here]
    shares = [int(store) // 2 // machine.local_ranks() for store in stores if store]
    return min([machine.default_memory(), *shares])
