"""A Ray cluster on loopback that calls nobody, for the benchmarks and the tests."""

import inspect
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes Ray bind to 127.0.0.1 and not look for a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
}


def unroutable_packets() -> int:
    """How often anything in this network namespace has tried an address beyond loopback."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def add_node(cluster: Any, cpus: int, store_bytes: int, **options: Any) -> Any:
    return cluster.add_node(
        num_cpus=cpus,
        object_store_memory=store_bytes,
        node_ip_address="127.0.0.1",
        include_dashboard=False,
        **options,
    )


def stop_node(cluster: Any, node: Any) -> None:
    """At once, and with its agents, which would take a minute to notice."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    started = raylet.children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def loopback_cluster(cpus: int, store_bytes: int, **system_config: Any) -> Iterator[Any]:
    """One node, to which this process is connected. It ends with this process at the latest."""
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        raise RuntimeError("Ray is run only in a network namespace with nothing but loopback.")
    # The folder's name is short because Ray's sockets go in it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as tmp:
        os.environ.update(_ENVIRONMENT, RAY_TMPDIR=tmp)
        import ray
        from ray.cluster_utils import Cluster

        has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters  # not in old ones
        cluster = Cluster(enable_token_auth=False) if has_tokens else Cluster()
        try:
            # With the dashboard and usage statistics both off, Ray still starts the dashboard's
            # process, which asks three clouds' metadata servers where it is.
            with mock.patch("ray._private.node.Node.start_api_server"):
                add_node(cluster, cpus, store_bytes, no_monitor=True, _system_config=system_config)
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1", logging_level="error")
            yield cluster
        finally:
            ray.shutdown()
            for node in [*cluster.worker_nodes, *filter(None, [cluster.head_node])]:
                stop_node(cluster, node)
