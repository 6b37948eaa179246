"""Who am I: node, rank and worker."""

import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class World:
    """A worker's place in a job. `worker` counts through all ranks of all nodes."""

    num_nodes: int
    ranks_per_node: int
    workers_per_rank: int
    worker: int

    def __post_init__(self) -> None:
        counts = self.num_nodes, self.ranks_per_node, self.workers_per_rank
        if min(counts) < 1 or not 0 <= self.worker < self.num_workers:
            raise ValueError(f"{self} needs positive counts, and a worker below their product.")

    @classmethod
    def detect(cls) -> "World":
        """From the process group, else RANK and WORLD_SIZE; and from LOCAL_WORLD_SIZE.

        Raises ValueError, naming the variables, if they are partial or contradict each other.
        """
        # Where torch has not been imported, there is neither a process group nor a worker.
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            rank, ranks = distributed.get_rank(), distributed.get_world_size()
        else:
            rank, ranks = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
            if not 0 <= rank < ranks or (ranks > 1 and "RANK" not in os.environ):
                raise ValueError("Set both RANK and WORLD_SIZE, with RANK below WORLD_SIZE.")
        per_node = _variable("LOCAL_WORLD_SIZE", 1)
        if per_node < 1 or ranks % per_node:
            raise ValueError(f"LOCAL_WORLD_SIZE={per_node} does not divide the {ranks} ranks.")
        data = sys.modules.get("torch.utils.data")
        info = data.get_worker_info() if data else None
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return cls(ranks // per_node, per_node, workers, rank * workers + worker)

    @property
    def num_ranks(self) -> int:
        return self.num_nodes * self.ranks_per_node

    @property
    def workers_per_node(self) -> int:
        return self.ranks_per_node * self.workers_per_rank

    @property
    def num_workers(self) -> int:
        return self.num_ranks * self.workers_per_rank

    @property
    def node(self) -> int:
        return self.rank // self.ranks_per_node

    @property
    def rank(self) -> int:
        return self.worker // self.workers_per_rank

    @property
    def rank_of_node(self) -> int:
        return self.rank % self.ranks_per_node

    @property
    def worker_of_node(self) -> int:
        return self.worker % self.workers_per_node

    @property
    def worker_of_rank(self) -> int:
        return self.worker % self.workers_per_rank

    @property
    def is_multinode(self) -> bool:
        return self.num_nodes > 1

    @property
    def is_leader(self) -> bool:
        return self.worker == 0

    @property
    def is_local_leader(self) -> bool:
        return self.worker_of_node == 0


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} is {text!r}, which is not a whole number.") from None
