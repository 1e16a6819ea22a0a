"""Which rank of a distributed job this process is. Nothing here imports or starts a framework."""

import os
import sys
from typing import NamedTuple

from headrace.support.errors import PipelineError


class Rank(NamedTuple):
    number: int
    ranks: int
    told_by: str


# A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have the step's count.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def rank_and_count() -> tuple[int, int]:
    rank = from_framework() or _from_environment()
    if rank is None:
        raise PipelineError(
            "shard() expected to find this process's rank, but neither torch.distributed nor "
            "jax.distributed is initialised, and no launcher has set RANK and WORLD_SIZE "
            "(torchrun), SLURM_PROCID (srun) or OMPI_COMM_WORLD_RANK (mpirun). Initialise first, "
            "or say which: shard(index, count). For a single process that is shard(0, 1)."
        )
    return rank.number, rank.ranks


def own_rank() -> int:
    """It is 0 where nothing tells of ranks."""
    rank = from_framework() or _from_environment()
    return 0 if rank is None else rank.number


def in_step() -> Rank | None:
    """The rank in a job that trains together. The tasks of srun or mpirun may be unrelated."""
    rank, count = (os.environ.get(name, "") for name in _VARIABLES[0])
    launched = rank.isdecimal() and count.isdecimal()
    return from_framework() or (Rank(int(rank), int(count), "torchrun") if launched else None)


def from_framework() -> Rank | None:
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return Rank(torch.get_rank(), torch.get_world_size(), "torch.distributed")
    jax = sys.modules.get("jax")
    if jax is not None and (_jax_is_distributed() or _jax_has_several_hosts()):
        return Rank(jax.process_index(), jax.process_count(), "JAX")
    return None


def _jax_is_distributed() -> bool:
    is_initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)
    return bool(is_initialized())


def _jax_has_several_hosts() -> bool:
    """TPU pods need no `initialize`. Asking before the backends are up would start them."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    started = getattr(bridge, "backends_are_initialized", bool)
    return bool(started()) and bool(sys.modules["jax"].process_count() > 1)


def _from_environment() -> Rank | None:
    for names in _VARIABLES:
        rank, count = map(os.environ.get, names)
        if rank is None or count is None:
            continue
        if names[1] == "SLURM_NTASKS" and _is_batch_script() and count != "1":
            raise PipelineError(
                f"shard() found a SLURM job of {count} tasks, but this process was not started by "
                "srun, so it would read one share and nobody the others. Start it with srun, or "
                "say which share it reads: shard(index, count)."
            )
        if not (rank.isdecimal() and count.isdecimal() and int(rank) < int(count)):
            raise PipelineError(
                f"shard() expected a rank below the number of ranks, but got {names[0]}={rank!r} "
                f"and {names[1]}={count!r}. Mend them, or say which: shard(index, count)."
            )
        return Rank(int(rank), int(count), names[0])
    return None


def _is_batch_script() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ and "SLURM_STEP_ID" not in os.environ
