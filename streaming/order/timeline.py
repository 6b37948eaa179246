"""Which of each stream's samples an epoch of a mixture holds, and at which positions.

A stream is an endless sequence, and its cursor counts along it. Nothing here knows of shards.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streaming.order.interleave import Turns, apportion
from streaming.order.permutation import Ints
from streaming.order.recipe import Batching, Recipe, Sizes


@dataclass(frozen=True)
class Anchor:
    """A point in a run, from which the recipe alone gives all that follows."""

    epoch: int
    position: int
    trained: int
    left: int
    """Samples from here to the end of this epoch."""
    cursors: tuple[int, ...]
    sizes: Sizes
    """As this epoch counts them. Appended samples count from the next."""
    first_turn: int | None = None
    """The stream that was in the middle of its turn when the mix changed."""

    def at_epoch(self, epoch: int, recipe: Recipe, sizes: Sizes, turn: int) -> "Anchor":
        anchor, samples = self, recipe.samples(sizes)
        while anchor.epoch < epoch:
            taken = [sum(q) for q in zip(*anchor.quotas(recipe, turn), strict=True)]
            epochs = 1
            if (anchor.left, anchor.sizes, anchor.first_turn) == (samples, sizes, None):
                alike = (recipe.next_change(anchor.trained) - anchor.trained) // max(1, samples)
                epochs = max(1, min(alike, epoch - anchor.epoch))
            cursors = tuple(c + epochs * t for c, t in zip(anchor.cursors, taken, strict=True))
            trained = anchor.trained + epochs * anchor.left
            anchor = Anchor(anchor.epoch + epochs, 0, trained, samples, cursors, sizes)
        return anchor

    def quotas(self, recipe: Recipe, turn: int) -> Iterator[list[int]]:
        """What each stream gives in each part of this epoch that has constant weights."""
        yield [turn * (stream == self.first_turn) for stream in range(len(self.sizes))]
        trained = self.trained + turn * (self.first_turn is not None)
        while trained < (end := self.trained + self.left):
            length = min(end, recipe.next_change(trained)) - trained
            yield apportion(length, recipe.weights_at(trained, self.sizes))
            trained += length


class Layout(NamedTuple):
    """How much a stream gives in one turn."""

    method: Batching
    lanes: int
    group: int
    """Samples that must be of one stream: a global batch, a rank's batch, or 1."""
    drop_short_groups: bool

    @property
    def turn(self) -> int:
        """A sample for every lane, so that a node meets only its own lanes of each stream."""
        turns = {"stratified": 1, "per_stream": self.group}
        return turns.get(self.method, self.lanes * self.group)


class _Stretch:
    """Turns of one length. A stream's last turn is filled up with repeats."""

    def __init__(self, start: int, turn: int, cursors: Ints, counts: Ints, by_lane: bool) -> None:
        self.start, self.turn, self.cursors, self.counts = start, turn, cursors, counts
        self.by_lane = by_lane
        turns = -(-counts // turn)
        self.turns, self.stop = Turns(turns), start + turn * int(turns.sum())


class Timeline:
    """The anchor's epoch, from the anchor on."""

    def __init__(self, anchor: Anchor, recipe: Recipe, layout: Layout) -> None:
        self.anchor, self._layout = anchor, layout
        self.size, self.stretches = anchor.position, list[_Stretch]()
        self.final_cursors = np.array(anchor.cursors)
        for quotas in map(np.array, anchor.quotas(recipe, layout.turn)):
            rest = quotas % layout.turn
            dropped = rest % layout.group * layout.drop_short_groups
            self._add(layout.turn, quotas - rest, by_lane=True)
            self._add(layout.group, rest - dropped, by_lane=False)
            self.final_cursors = self.final_cursors + dropped

    def locate(self, positions: Ints) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """The stream at each position, the place in its sequence, and whether it is a repeat."""
        streams, places = np.empty_like(positions), np.empty_like(positions)
        repeats = np.zeros(len(positions), bool)
        for stretch in self.stretches:
            chosen = np.flatnonzero((stretch.start <= positions) & (positions < stretch.stop))
            if not len(chosen):
                continue
            turn, offset = np.divmod(positions[chosen] - stretch.start, stretch.turn)
            stream, earlier = stretch.turns.at(turn)
            first = stretch.cursors[stream] + earlier * stretch.turn
            if stretch.turn > 1 and stretch.by_lane:
                offset = self._in_own_lane(positions[chosen], offset, first)
            elif stretch.turn > 1:
                real = stretch.counts[stream] - earlier * stretch.turn
                repeats[chosen], offset = offset >= real, offset % real
            streams[chosen], places[chosen] = stream, first + offset
        return streams, places, repeats

    def anchor_at(self, position: int) -> Anchor:
        """At the start of the turn that holds this position."""
        cursors, first_turn = self.final_cursors, None
        for stretch in self.stretches:
            if stretch.start <= position < stretch.stop:
                turn, offset = divmod(position - stretch.start, stretch.turn)
                taken = np.minimum(stretch.turns.before(turn) * stretch.turn, stretch.counts)
                cursors, position = stretch.cursors + taken, position - offset
                first_turn = int(stretch.turns.at(np.array([turn]))[0][0]) if offset else None
                break
        done = int(cursors.sum()) - sum(self.anchor.cursors)
        return replace(
            self.anchor,
            position=position,
            trained=self.anchor.trained + done,
            left=self.anchor.left - done,
            cursors=tuple(cursors.tolist()),
            first_turn=first_turn,
        )

    def _add(self, turn: int, counts: Ints, by_lane: bool) -> None:
        if counts.any():
            self.stretches.append(_Stretch(self.size, turn, self.final_cursors, counts, by_lane))
            self.size, self.final_cursors = self.stretches[-1].stop, self.final_cursors + counts

    def _in_own_lane(self, positions: Ints, offset: Ints, first: Ints) -> Ints:
        """Reorders a turn so that place j of a stream comes at a position of lane j % lanes."""
        method, lanes, group, _ = self._layout
        if method == "device_per_stream":
            within = offset % group
            return within * lanes + ((positions - within) // group - first) % lanes
        block = offset // lanes * lanes
        whole = block + lanes <= self._layout.turn
        return np.where(whole, block + (positions - first) % lanes, offset)
