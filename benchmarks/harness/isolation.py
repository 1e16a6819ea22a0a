"""Keeps all traffic on loopback: some peers look for a cloud's metadata server on import."""

import os
import subprocess
import sys

_MARK = "HEADRACE_BENCHMARKS_ISOLATED"
_NO_PROBES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "JAX_PLATFORMS": "cpu",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
}
_UNSHARE = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def isolate() -> None:
    """Starts this command again in a network namespace of its own, where that is permitted."""
    os.environ.update(_NO_PROBES)
    if _MARK in os.environ:
        return
    if not _can_unshare():
        print("No network namespace here: only the environment stops probes.", file=sys.stderr)
        return
    os.environ[_MARK] = "1"
    os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.orig_argv[1:]])


def _can_unshare() -> bool:
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
