"""This process's place in the job."""

import sys

from streaming.world import World
from streaming.world.launchers import variable

__all__ = ["barrier", "get_local_rank", "get_local_world_size", "get_rank", "get_world_size"]


def get_rank() -> int:
    return World.detect().rank


def get_world_size() -> int:
    return World.detect().num_ranks


def get_local_rank() -> int:
    return _first_set("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", World.detect().rank_of_node)


def get_local_world_size() -> int:
    otherwise = World.detect().ranks_per_node
    return _first_set("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", otherwise)


def barrier() -> None:
    """Wait for all ranks of the process group, if there is one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()


def _first_set(name: str, other_name: str, otherwise: int) -> int:
    """The launcher knows the machines, where World may count each rank as a node."""
    return next(n for n in (variable(name), variable(other_name), otherwise) if n is not None)
