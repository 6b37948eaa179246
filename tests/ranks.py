"""A job's ranks, played one after another in this process."""

import json
import os
from itertools import islice
from unittest import mock

from streaming import StreamingDataLoader
from tests.datasets import flat, ids_of


def as_rank(rank, nodes, per_node):
    variables = {"RANK": rank, "WORLD_SIZE": nodes * per_node, "LOCAL_WORLD_SIZE": per_node}
    return mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()})


class Job:
    """`make()` builds the dataset, once for each rank."""

    def __init__(
        self, make, nodes=1, per_node=1, *, batch_size, state=None, changes=False, **options
    ):
        self._shape = nodes, per_node
        self.loaders = []
        for rank in range(nodes * per_node):
            with as_rank(rank, nodes, per_node):
                self.loaders.append(StreamingDataLoader(make(), batch_size, **options))
        if state is not None:
            self.each(lambda loader: loader.load_state_dict(state, allow_changes=changes))

    def each(self, action):
        results = []
        for rank, loader in enumerate(self.loaders):
            with as_rank(rank, *self._shape):
                results.append(action(loader))
        return results

    def batches(self, steps=None):
        """One pass, or its first steps: per rank, the ids in each batch."""
        return self.each(lambda loader: ids_of(islice(loader, steps)))

    def steps(self, steps=None):
        """One pass: the sorted ids of each step. Fails if the ranks' step counts differ."""
        return [sorted(flat(step)) for step in zip(*self.batches(steps), strict=True)]

    def state(self):
        """The checkpoint, which must be the same on every rank, after a trip through JSON."""
        states = self.each(lambda loader: json.dumps(loader.state_dict()))
        assert len(set(states)) == 1
        return json.loads(states[0])
