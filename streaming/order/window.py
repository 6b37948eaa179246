"""Playing a lane's segments in rounds, so that only a window of them is live at a time."""

import numpy as np

from streaming.order.arrays import ranges, run_of, starts_of
from streaming.order.lanes import Segments
from streaming.order.permutation import Ints, permute, subkeys

# A wider window admits several segments per round. The bound keeps set-up at O(shards).
_MAX_ROUNDS_LIVE = 16


class Rounds:
    """Spreads each segment evenly over the rounds within half a window of its place.

    A round takes the next slice of every live segment and is permuted as a whole. A lane that
    fits the window is one round. Offsets count through all lanes, laid end to end.
    """

    def __init__(self, segments: Segments, window: int, key: int) -> None:
        self._segments = segments
        lane = segments.lane
        live = min(window, _MAX_ROUNDS_LIVE)
        per_lane = np.bincount(lane)
        place = np.arange(len(lane)) - starts_of(per_lane)[lane]
        windowed = per_lane > window
        rounds = np.where(windowed, (per_lane - 1) * live // window + 1, per_lane > 0)
        lane_first = starts_of(rounds)
        earliest = np.where(windowed[lane], place * live // window, 0) - live // 2
        self._first = lane_first[lane] + np.maximum(earliest, 0)
        self._stop = lane_first[lane] + np.minimum(earliest + live, rounds[lane])

        self._sizes = np.zeros(lane_first[-1], np.int64)
        for age in range(live):
            alive = np.flatnonzero(self._first + age < self._stop)
            number = self._first[alive] + age
            share = self._played(alive, number + 1) - self._played(alive, number)
            np.add.at(self._sizes, number, share)
        self._starts = starts_of(self._sizes)
        self._keys = subkeys(key, np.arange(len(self._sizes)))

    def locate(self, offsets: Ints) -> tuple[Ints, Ints]:
        """The shard at each offset, and the slot in that shard."""
        number = run_of(self._starts, offsets)
        place = permute(offsets - self._starts[number], self._sizes[number], self._keys[number])

        # Lay out the slices of just these rounds, end to end.
        touched = np.flatnonzero(np.bincount(number))
        oldest = np.searchsorted(self._stop, touched, side="right")
        live = np.searchsorted(self._first, touched, side="right") - oldest
        segment, slice_round = ranges(oldest, live), np.repeat(touched, live)
        played = self._played(segment, slice_round)
        slice_starts = starts_of(self._played(segment, slice_round + 1) - played)
        round_starts = np.zeros(touched[-1] + 1, np.int64)
        round_starts[touched] = starts_of(self._sizes[touched])[:-1]

        place += round_starts[number]
        chosen = run_of(slice_starts, place)
        slot_shift = self._segments.first_slot[segment] + played - slice_starts[:-1]
        return self._segments.shard[segment][chosen], place + slot_shift[chosen]

    def lifetimes(self) -> tuple[Ints, Ints]:
        """For each segment, the offsets between which all its samples come."""
        return self._starts[self._first], self._starts[self._stop]

    def _played(self, segment: Ints, number: Ints) -> Ints:
        """How many of each segment's samples come before that round."""
        first = self._first[segment]
        lifetime = self._stop[segment] - first
        played: Ints = self._segments.length[segment] * (number - first) // lifetime
        return played
