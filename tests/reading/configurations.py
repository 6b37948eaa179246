"""The datasets that must keep every guarantee. A new feature adds a line here."""

from collections.abc import Callable
from typing import NamedTuple

from streaming import Stream, StreamingDataset
from tests.datasets import write_shards

A, B, C = range(211), range(1000, 1097), range(2000, 2040)


def write_streams(root):
    return [
        write_shards(root / "a", [17, 0, 40, 1, 23, 23, 60, 9, 38, 0], A[0]),
        write_shards(root / "b", [30, 30, 30, 7], B[0]),
        write_shards(root / "c", [40], C[0]),
    ]


class Configuration(NamedTuple):
    make: Callable
    check_epoch: Callable
    """Takes the Counter of the ids in epoch 0."""


def dataset(*weights, **options):
    """One stream for each dict of weights."""
    options = {"shuffle": True, "num_canonical_nodes": 3, "shuffle_block_size": 50} | options

    def make(folders):
        pairs = zip(folders, weights or [{}], strict=False)
        return StreamingDataset(streams=[Stream(local=f, **w) for f, w in pairs], **options)

    return make


def once(*id_lists):
    def check(counts):
        assert counts == {number: 1 for ids in id_lists for number in ids}

    return check


CONFIGURATIONS = {
    "unshuffled": Configuration(dataset(shuffle=False), once(A)),
    "shuffled": Configuration(dataset(), once(A)),
    "one lane": Configuration(dataset(num_canonical_nodes=1, shuffle_block_size=None), once(A)),
    "many lanes": Configuration(dataset(num_canonical_nodes=64), once(A)),
    "perfect": Configuration(dataset(shuffle_algo="perfect"), once(A)),
    "streams": Configuration(dataset({}, {}, {}), once(A, B, C)),
}
