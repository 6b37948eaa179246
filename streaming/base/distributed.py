"""This process's place in the job, as the dataset sees it."""

import sys

from streaming.world import World

__all__ = ["barrier", "get_local_rank", "get_local_world_size", "get_rank", "get_world_size"]


def get_rank() -> int:
    return World.detect().rank


def get_world_size() -> int:
    return World.detect().num_ranks


def get_local_rank() -> int:
    return World.detect().rank_of_node


def get_local_world_size() -> int:
    return World.detect().ranks_per_node


def barrier() -> None:
    """Wait for all ranks of the process group, if there is one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
