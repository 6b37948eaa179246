"""Joining the order to a catalog: what a pass holds, and whether the cache can play it."""

import warnings
from dataclasses import dataclass

import numpy as np

from streaming.cache.downloader import Downloader
from streaming.dataset.passes import Start
from streaming.format.sizes import format_bytes
from streaming.order.arrays import ranges
from streaming.order.dealing import Dealer, Topology
from streaming.order.permutation import Ints
from streaming.order.pool import PoolPass

_TOLERATED_FETCHES = 1.5


@dataclass(frozen=True)
class Pass:
    """One rank's way through one epoch. Small enough to send to workers."""

    start: Start
    size: int
    topology: Topology
    batch_size: int
    drop_last: bool

    def dealer(self) -> Dealer:
        lanes, position = self.start.settings.lanes, self.start.position
        return Dealer(self.size, position, lanes, self.topology, self.batch_size, self.drop_last)


class Planner:
    def __init__(self, downloader: Downloader) -> None:
        self._catalog = downloader.catalog
        self._budget = downloader.budget

    def size(self, start: Start) -> int:
        return int(self._offered(start).sum())

    def order(self, start: Start) -> PoolPass:
        catalog, settings = self._catalog, start.settings
        shards = ranges(catalog.first_shards, np.array(start.shards or catalog.shards_per_stream))
        counts = catalog.samples[shards]
        window = settings.window(counts, catalog.raw_bytes[shards], start.epoch)
        return PoolPass(shards, counts, settings, start.epoch, window)

    def check_cache_fits(self, plan: Pass) -> None:
        """Raises ValueError, with the settings that would fit, for a window beyond the cache."""
        if not self._budget.is_tight:
            return
        offered, settings = self._offered(plan.start), plan.start.settings
        window = settings.window(offered, self._catalog.raw_bytes, plan.start.epoch)
        sizes = self._catalog.footprints[offered > 0]
        lanes = max(map(len, plan.dealer().lanes_by_node()))
        live = lanes * min(window, -(-len(sizes) // settings.lanes))
        needed = int(min(live, len(sizes)) * sizes.mean())
        if needed <= self._budget.room:
            return
        fitting = int(self._budget.room // (lanes * sizes.mean()))
        if fitting and settings.algorithm == "window":
            cure = f"shuffle_block_size to at most {fitting * plan.size // len(sizes)}"
        elif fitting:
            cure = "shuffle_algo to its default"
        else:
            cure = "num_canonical_nodes lower"
        raise ValueError(
            f"The order keeps {live} shards live on a node ({format_bytes(needed)}), which does "
            f"not fit cache_limit={self._budget.limit}. Raise cache_limit to at least "
            f"{needed + self._budget.overhead}, or start a new run with {cure}."
        )

    def warn_of_repeated_fetches(self, plan: Pass) -> None:
        fetching = any(not mirror.source.in_place for mirror in self._catalog.mirrors)
        if plan.topology.nodes == 1 or not fetching:
            return
        lanes = np.concatenate(plan.dealer().lanes_by_node())
        factor = len(lanes) / len(np.unique(lanes))
        if factor > _TOLERATED_FETCHES:
            warnings.warn(
                f"With num_canonical_nodes={plan.start.settings.lanes} on {plan.topology.nodes} "
                f"nodes, each shard is fetched about {factor:.1f} times. To fetch it once, start "
                "runs with a num_canonical_nodes that each of their node counts divides.",
                stacklevel=4,
            )

    def _offered(self, start: Start) -> Ints:
        """How many samples each shard offers. Shards appended since a checkpoint offer none."""
        catalog = self._catalog
        counts: Ints = catalog.samples
        if start.shards is not None:
            stops = (catalog.first_shards + np.array(start.shards))[catalog.stream_of]
            counts = np.where(np.arange(len(catalog)) < stops, counts, 0)
        return counts
