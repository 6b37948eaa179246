"""What a launcher's variables say about this process."""

import os
import sys
import warnings
from typing import NamedTuple

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # The batch script, or salloc's shell.


class Launch(NamedTuple):
    rank: int
    ranks: int
    names: tuple[str, ...] = ()
    nodes: int | None = None
    """Only where every rank is told the same number."""
    local_rank: int | None = None


def launch() -> Launch:
    """This process's rank where there is no process group to ask."""
    rank, ranks = variable("RANK"), variable("WORLD_SIZE")
    if rank is not None and ranks is not None:
        own = _pair("RANK", "WORLD_SIZE")
        # torchrun numbers its ranks by itself, whatever started it.
        outer = None if "GROUP_WORLD_SIZE" in os.environ else scheduler()
        if outer and outer.ranks == ranks and outer.rank != rank:
            raise ValueError(
                f"{shown('RANK', 'WORLD_SIZE')} contradict {shown(*outer.names)}. Set RANK in each "
                "task, not once for the job, or leave it unset."
            )
        return own
    outer = scheduler()
    local = variable("LOCAL_RANK") or 0
    # Another local rank means that the task has started several processes of its own.
    is_task = outer and local in (0, outer.local_rank)
    if outer and is_task and rank in (None, outer.rank) and ranks in (None, outer.ranks):
        return outer
    if rank is None and ranks and {"LOCAL_RANK", "NODE_RANK"} <= os.environ.keys():
        return _by_node_rank(ranks)
    if not outer and (variable("SLURM_PROCID") or 0) > 0:
        raise ValueError(
            f"{shown('SLURM_PROCID', 'SLURM_STEP_NUM_TASKS')}. Start the tasks with srun, or set "
            "RANK and WORLD_SIZE."
        )
    if outer or rank or ranks not in (None, 1) or (ranks is None and local > 0):
        given = shown("RANK", "WORLD_SIZE", "LOCAL_RANK", *(outer.names if outer else ()))
        raise ValueError(f"{given}. Set both RANK and WORLD_SIZE, or neither.")
    return Launch(0, 1)


def scheduler() -> Launch | None:
    """Open MPI comes first: under Slurm, its ranks inherit the variables of its daemons."""
    names = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"
    if os.environ.keys() & names:
        found = _pair(*names)
        on_one_node = variable("OMPI_COMM_WORLD_LOCAL_SIZE") == found.ranks
        local = variable("OMPI_COMM_WORLD_LOCAL_RANK")
        return found._replace(nodes=1 if on_one_node else None, local_rank=local)
    if not _is_slurm_task():
        return None
    found = _pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    nodes = node_count("SLURM_STEP_NUM_NODES", found.ranks)
    return found._replace(nodes=nodes, local_rank=variable("SLURM_LOCALID"))


def node_count(name: str, ranks: int) -> int | None:
    nodes = variable(name)
    if nodes is not None and not 1 <= nodes <= ranks:
        raise ValueError(f"{shown(name)} is no possible count of nodes for {ranks} ranks.")
    return nodes


def variable(name: str) -> int | None:
    if (text := os.environ.get(name)) is None:
        return None
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} is {text!r}, which is not a whole number.") from None


def shown(*names: str) -> str:
    return ", ".join(f"{n}={os.environ[n]}" if n in os.environ else f"{n} unset" for n in names)


def _pair(rank_name: str, size_name: str) -> Launch:
    rank, ranks = variable(rank_name), variable(size_name)
    if rank is None or ranks is None or not 0 <= rank < ranks:
        raise ValueError(
            f"{shown(rank_name, size_name)}. Set both, with {rank_name} from 0 and below "
            f"{size_name}."
        )
    return Launch(rank, ranks, (rank_name, size_name))


def _is_slurm_task() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though only one copy of it runs."""
    tasks = variable("SLURM_STEP_NUM_TASKS")
    if tasks is None or (variable("SLURM_STEP_ID") or 0) >= _FIRST_SPECIAL_SLURM_STEP:
        return False
    if tasks > 1 and "SLURM_PTY_PORT" in os.environ and variable("SLURM_PROCID") == 0:
        # Either the shell of `srun --pty`, or a step started from it, which has no terminal.
        if any(map(os.isatty, range(3))):
            return False
        warnings.warn(
            f"This process counts as rank 0 of {shown('SLURM_STEP_NUM_TASKS')}. If it runs alone "
            "in the shell of `srun --pty`, set RANK=0 and WORLD_SIZE=1. If not, unset "
            "SLURM_PTY_PORT.",
            stacklevel=2,
        )
    return True


def _by_node_rank(ranks: int) -> Launch:
    """Lightning's launcher sets no RANK, and does not say how many ranks a node has."""
    local, node = variable("LOCAL_RANK") or 0, variable("NODE_RANK") or 0
    stated = variable("LOCAL_WORLD_SIZE")
    sizes = [stated] if stated else range(1, ranks + 1)
    fitting = [n for n in sizes if not ranks % n and 0 <= local < n and 0 <= node < ranks // n]
    possible = {node * size + local for size in fitting}
    # Lightning makes a process group before it trains. Until then only the count of ranks matters.
    if len(possible) == 1 or (possible and sys.modules.keys() & _LIGHTNING):
        return Launch(max(possible), ranks)
    raise ValueError(
        f"{shown('NODE_RANK', 'LOCAL_RANK', 'LOCAL_WORLD_SIZE', 'WORLD_SIZE')} do not tell which "
        "rank this is. Set RANK, or create the process group first."
    )
