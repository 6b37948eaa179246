"""Subsets of the stored samples. A view's samples stay in stored order, and are indexed from 0."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from streaming.order.arrays import run_of, starts_of
from streaming.order.interleave import scaled
from streaming.order.permutation import Ints, Keys, derive_key, subkeys


@dataclass(frozen=True, eq=False)
class View:
    starts: Ints
    """The index of each shard's first sample, and last of all the size."""
    stages: tuple[Callable[[Ints], Ints], ...] = ()
    """Each maps indices to those of the view before it."""
    key: str = ""
    """Tells views apart in checkpoints."""

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    @property
    def counts(self) -> Ints:
        return np.diff(self.starts)

    def stored_ids(self, indices: Ints) -> Ints:
        for stage in reversed(self.stages):
            indices = stage(indices)
        return indices

    def indices_of(self, ids: Ints) -> Ints:
        """Of those of these stored ids that the view holds."""
        if not self.stages or not self.size:
            return ids[: len(ids) if self.size else 0]
        found = np.zeros(len(ids), np.int64)
        for bit in reversed(range(self.size.bit_length())):
            tried = np.minimum(found + (1 << bit), self.size - 1)
            found = np.where(self.stored_ids(tried) <= ids, tried, found)
        return found[np.flatnonzero(self.stored_ids(found) == ids)]

    def between(self, first: int, stop: int, name: str) -> "View":
        first = min(first, self.size)
        starts = np.clip(self.starts, first, max(first, stop)) - first
        return self._then(starts, partial(np.add, first), name.encode())

    def only(self, indices: Ints) -> "View":
        """`indices` rise."""
        return self._then(indices.searchsorted(self.starts), indices.take, b"+", indices.tobytes())

    def without(self, indices: Ints) -> "View":
        starts = self.starts - indices.searchsorted(self.starts)
        stage = partial(_past_gaps, indices - np.arange(len(indices)))
        return self._then(starts, stage, b"-", indices.tobytes())

    def split(self, share: Fraction, seed: int, number: Ints, group: Ints) -> tuple["View", "View"]:
        """That share of the samples, and the rest. Each shard has its `number` in its stream.

        Counts are rounded cumulatively from the shard `group[shard]`, so later shards change none.
        """
        minority = min(share, 1 - share)
        ratio, base = minority.as_integer_ratio(), self.starts[group]
        picks = (
            scaled(self.starts[1:] - base, *ratio)[0] - scaled(self.starts[:-1] - base, *ratio)[0]
        )
        keys, views = subkeys(derive_key(seed, "split"), number), []
        for picked in (share == minority, share != minority):
            starts = starts_of(picks if picked else self.counts - picks)
            stage = _Split(starts, self.starts, picks, keys, picked)
            views.append(self._then(starts, stage, f"split {minority} {seed} {picked}".encode()))
        return views[0], views[1]

    def _then(self, starts: Ints, stage: Callable[[Ints], Ints], *description: bytes) -> "View":
        key = hashlib.blake2b(b"/".join([self.key.encode(), *description]), digest_size=12)
        return View(starts, (*self.stages, stage), key.hexdigest())


def _past_gaps(kept_before_gap: Ints, indices: Ints) -> Ints:
    return indices + kept_before_gap.searchsorted(indices, side="right")


@dataclass(frozen=True, eq=False)
class _Split:
    """Cuts each shard into as many even blocks as it has picks, and picks one sample in each."""

    starts: Ints
    parent_starts: Ints
    picks: Ints
    keys: Keys
    picked: bool

    def __call__(self, indices: Ints) -> Ints:
        shard = run_of(self.starts, indices)
        slot, base = indices - self.starts[shard], self.parent_starts[shard]
        count, picks = self.parent_starts[shard + 1] - base, self.picks[shard]
        blocks = np.maximum(picks, 1)
        block = slot if self.picked else np.maximum((slot + 1) * picks - 1, 0) // (count - picks)
        first = block * count // blocks
        length = ((block + 1) * count // blocks - first).astype(np.uint64)
        pick = first + (subkeys(self.keys[shard], block) % length).astype(np.int64)
        row: Ints = pick if self.picked else slot + block + ((slot + block >= pick) & (picks > 0))
        return base + row
