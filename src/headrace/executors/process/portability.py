"""What process mode needs of the system, and what to say where it is missing."""

import os
import sys
from typing import NamedTuple

from headrace.protocol.messages import Settings
from headrace.support import _native
from headrace.support.errors import PipelineError
from headrace.support.system.memory_file import MemoryFile, has_memfd

LEAST_REGION_BITS = 30

# For the bookkeeping, the coordinator, a spare worker, and those that stand in for the dead.
EXTRA_REGIONS = 64


class MemoryLayout(NamedTuple):
    budget: int
    region_bits: int
    portable: bool


def cannot_run(reason: str) -> PipelineError:
    return PipelineError(f'Process mode cannot run here: {reason}. Use prefetch(mode="thread").')


def create_memory() -> MemoryFile:
    if not hasattr(os, "fork"):
        raise cannot_run("this system has no fork()")
    if not sys.executable or getattr(sys, "frozen", False):
        raise cannot_run("there is no Python interpreter to start, as in a frozen program")
    try:
        return MemoryFile()
    except OSError as error:
        raise cannot_run(f"making shared memory failed ({error})") from error


def lay_out(file: MemoryFile, settings: Settings) -> MemoryLayout:
    """Makes it as large as its file system allows. Only the pages in use take any room."""
    for bits in range(_native.MOST_REGION_BITS, LEAST_REGION_BITS - 1, -1):
        try:
            os.ftruncate(file.descriptor, (settings.most_workers + EXTRA_REGIONS) << bits)
        except OSError as error:
            refusal = error
        else:
            return MemoryLayout(settings.memory, bits, portable=not has_memfd())
    raise cannot_run(f"shared memory needs a large sparse file ({refusal}); see ulimit -f")


def out_of_memory(error: OSError, layout: MemoryLayout) -> PipelineError:
    where = ", or set TMPDIR to a folder with more room" if layout.portable else ""
    return PipelineError(
        f"A worker could not get shared memory for its elements ({error}). Lower the buffer's "
        f'bound, as in prefetch(memory="1GB"), or keep fewer elements{where}.'
    )
