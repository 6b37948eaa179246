"""Cutting a pool of shards into lanes of equal sample count."""

from typing import NamedTuple

import numpy as np

from streaming.order.arrays import run_of, starts_of
from streaming.order.permutation import Ints, permute, subkeys


class Segments(NamedTuple):
    """The parts of shards that lanes hold, lane after lane. Few shards have more than one."""

    lane: Ints
    shard: Ints
    first_slot: Ints
    length: Ints

    def reordered(self, key: int) -> "Segments":
        """The same segments in another order within each lane."""
        per_lane = np.bincount(self.lane)
        first = starts_of(per_lane)[self.lane]
        place = np.arange(len(self.lane)) - first
        chosen = first + permute(place, per_lane[self.lane], subkeys(key, self.lane))
        return Segments(*(column[chosen] for column in self))


def lane_sizes(total: int, lanes: int, first_lane: int = 0) -> Ints:
    """What each lane gets when `total` samples are dealt in turn, starting at `first_lane`."""
    return total // lanes + ((np.arange(lanes) - first_lane) % lanes < total % lanes)


def cut_lanes(counts: Ints, lane_starts: Ints, key: int | None) -> Segments:
    """Lay the shards end to end, shuffled if there is a key, and cut them at `lane_starts`."""
    shards = np.flatnonzero(counts)
    if key is not None:
        shards = shards[permute(np.arange(len(shards)), len(shards), key)]
    shard_starts = starts_of(counts[shards])
    cuts = np.sort(np.concatenate([shard_starts, lane_starts]))
    lengths = np.diff(cuts)
    begins = cuts[:-1][lengths > 0]
    place = run_of(shard_starts, begins)
    return Segments(
        run_of(lane_starts, begins),
        shards[place],
        begins - shard_starts[place],
        lengths[lengths > 0],
    )
