"""StreamingDataset."""

import os
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from streaming.cache.prefetch import Prefetcher
from streaming.dataset import checkpoint
from streaming.dataset.arguments import one_of, optional_count, whole_number
from streaming.dataset.batches import Run, read_batches
from streaming.dataset.iterator import iterate_samples
from streaming.dataset.passes import Passes, Start, consuming_process
from streaming.dataset.planner import Pass, Planner
from streaming.dataset.samples import Sample, Samples
from streaming.dataset.shared_value import is_spawning
from streaming.dataset.stored import StoredSamples
from streaming.dataset.stream import Location, Stream
from streaming.format.sizes import parse_bytes, parse_count
from streaming.order.dealing import Topology
from streaming.order.settings import MAX_LANES, Algorithm, OrderSettings
from streaming.world import World

_ALGORITHMS: dict[str, Algorithm] = {
    **dict.fromkeys(("py1e", "py1br", "py1s", "py2s"), "window"),
    "perfect": "perfect",
    "naive": "naive",
}
_UNBATCHED_SAMPLES, _UNBATCHED_BYTES = 64, 1 << 20


class StreamingDataset(StoredSamples, IterableDataset[Any]):
    """Streams MDS shards through a cache that the node's processes share.

    Each pass is the next epoch, split over ranks and workers. The order depends only on the index,
    the arguments, the epoch and the position. The constructor reads the index and waits for no
    other rank. Subclasses may override `__getitem__` or `get_item` to transform samples.

    Args:
        streams: Several sources, in place of `remote` and `local`.
        remote: A URL or folder that holds index.json and the shards.
        local: The cache. With no `remote` it is the data itself, and is never written.
        split: A subfolder of both.
        download_retry: Attempts after the first, for faults that may pass.
        download_timeout: The longest silence in a download, in seconds.
        validate_hash: A hash that the index must have. Without it, any that it has is checked.
        keep_zip: Keep compressed files in the cache beside the unpacked ones.
        predownload: How many of its samples a worker fetches ahead. Default: eight shards' worth
            for the node.
        cache_limit: The most disk space that the cache takes, such as "100gb". It also bounds the
            default shuffle window, so give all ranks the same.
        num_canonical_nodes: The number of lanes that the shards are cut into. Default: the node
            count of the first run. A shard is fetched once where the node count divides it.
        batch_size: Per rank. Needed with several ranks or workers, unless StreamingDataLoader
            supplies it.
        shuffle_algo: "perfect" shuffles whole lanes from epoch 1 on, and "naive" from epoch 0.
            mosaicml-streaming's other names all mean the sliding window.
        shuffle_block_size: The window in samples per lane. Default: 4 GiB of shards.
        allow_unsafe_types: Load `pkl` columns, which can run any code.
        replication: This many consecutive ranks get the same samples.
        drop_last: Drop an epoch's short last step, where the default pads it with repeats.
        storage_options: For the remote's store, such as an endpoint and keys.

    Raises:
        ValueError: For a bad argument, a malformed index or a cache that cannot work.
        OSError: If the index cannot be fetched. The message names the URL and the likely cause.
    """

    def __init__(
        self,
        *,
        streams: Sequence[Stream] | None = None,
        remote: Location | None = None,
        local: Location | None = None,
        split: str | None = None,
        download_retry: int = 2,
        download_timeout: float = 60.0,
        validate_hash: str | None = None,
        keep_zip: bool = False,
        epoch_size: int | str | None = None,
        predownload: int | None = None,
        cache_limit: int | str | None = None,
        sampling_method: str = "balanced",
        sampling_granularity: int = 1,
        partition_algo: str = "relaxed",
        num_canonical_nodes: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = False,
        shuffle_algo: str = "py1e",
        shuffle_seed: int = 9176,
        shuffle_block_size: int | str | None = None,
        batching_method: str = "random",
        allow_unsafe_types: bool = False,
        replication: int | None = None,
        stream_name: str = "stream",
        stream_config: Mapping[str, Any] | None = None,
        drop_last: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if bool(streams) == bool(remote or local):
            raise ValueError("Pass either `streams`, or `remote` and/or `local`.")
        if epoch_size is not None or batching_method != "random":
            raise NotImplementedError("epoch_size and batching_method are not supported.")
        one_of(stream_name, "stream_name", ("stream",))
        self.predownload = optional_count(predownload, "predownload")
        self.cache_limit = None if cache_limit is None else parse_bytes(cache_limit, "cache_limit")
        self.sampling_method = one_of(sampling_method, "sampling_method", ("balanced", "fixed"))
        self.sampling_granularity = whole_number(sampling_granularity, "sampling_granularity", 1)
        self.partition_algo = one_of(partition_algo, "partition_algo", ("relaxed", "orig"))
        self.batch_size = optional_count(batch_size, "batch_size")
        self.shuffle = bool(shuffle)
        self.shuffle_algo = one_of(shuffle_algo, "shuffle_algo", _ALGORITHMS)
        if shuffle_block_size is not None:
            shuffle_block_size = parse_count(shuffle_block_size, "shuffle_block_size")
        self.shuffle_block_size = optional_count(shuffle_block_size, "shuffle_block_size")
        self.batching_method = batching_method
        self.allow_unsafe_types = allow_unsafe_types
        self.replication = optional_count(replication, "replication")
        self.drop_last = drop_last
        if self.predownload and self.predownload < (self.batch_size or 0):
            warnings.warn("predownload is below batch_size, so loading will stall.", stacklevel=2)
        settings = OrderSettings(
            shuffle=self.shuffle,
            seed=whole_number(shuffle_seed, "shuffle_seed", most=2**64 - 1),
            lanes=optional_count(num_canonical_nodes, "num_canonical_nodes", MAX_LANES) or 0,
            algorithm=_ALGORITHMS[shuffle_algo],
            block_size=self.shuffle_block_size,
            cache_limit=self.cache_limit or None,
        )

        self.streams = [
            stream._with_defaults(
                storage_options,
                split=split,
                download_retry=download_retry,
                download_timeout=download_timeout,
                validate_hash=validate_hash,
                keep_zip=keep_zip,
            )
            for stream in streams or [Stream(remote=remote, local=local, **(stream_config or {}))]
        ]
        sources = [stream._source() for stream in self.streams]
        self._samples = Samples(sources, self.cache_limit, allow_unsafe_types)
        for source, count in zip(sources, self.samples_per_stream, strict=True):
            if not count:
                raise RuntimeError(f"{source.store.url} holds no samples.")
        self._planner = Planner(self._samples.downloader)
        self._passes = Passes(Start(settings))
        self._parents_world: tuple[int, World] | None = None
        self._assigned_pass: Pass | None = None
        self._at_hand: dict[int, Sample] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        world = (os.getpid(), self._world()) if is_spawning() else None
        return self.__dict__ | {"_parents_world": world, "_at_hand": {}}

    def __len__(self) -> int:
        """Samples per rank in an epoch, padding included."""
        return self._samples_per_rank(self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        plan, self._assigned_pass = self._assigned_pass, None
        plan = plan or self._begin(self.batch_size, self.drop_last, by_loader=False)
        return iterate_samples(self._sample_batches(plan), self.batch_size)

    def get_item(self, sample_id: int, retry: int = 7) -> Sample:
        """The sample with this id, fetched on demand. `download_retry` counts, not `retry`."""
        return self._at_hand.pop(sample_id, None) or self._samples.get(sample_id)

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch. A loaded position stays unless `epoch` is past its own."""
        self._passes.set_epoch(whole_number(epoch, "epoch"))

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """A checkpoint of the current epoch after `num_samples`, counted over all ranks.

        They count from the epoch's start if `from_beginning`, else from where this pass began.
        StreamingDataLoader counts for you.
        """
        current, upcoming, _ = self._passes.peek()
        start = (current or upcoming).on_nodes(self._topology().nodes)
        position = whole_number(num_samples, "num_samples") + (not from_beginning) * start.position
        size = self._planner.size(start)
        if self.drop_last and self.batch_size and position:
            position += size * (size - position < self.batch_size * self._topology().ranks)
        return self._checkpoint(start, min(position, size))

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Make the next pass resume there, with the checkpoint's seed, lanes and window.

        Raises ValueError for a checkpoint of other data.
        """
        start = checkpoint.from_dict(obj, self._settings, self._samples.catalog)
        if start.position > (size := self._planner.size(start)):
            raise ValueError(f"The checkpoint is at sample {start.position} of an epoch of {size}.")
        self._passes.load(start)

    @property
    def next_epoch(self) -> int:
        """Goes up when a pass starts."""
        current, upcoming, named = self._passes.peek()
        if current:
            return current.epoch + 1
        return upcoming.epoch + (not named and upcoming.position >= self._planner.size(upcoming))

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    @property
    def epoch_size(self) -> int:
        """Samples in an epoch over all ranks, without padding."""
        current, upcoming, _ = self._passes.peek()
        start = current or upcoming
        size = self._planner.size(start)
        return size if start.position < size else self._planner.size(start.of_epoch(0))

    @property
    def num_canonical_nodes(self) -> int | None:
        """None until the first pass or a checkpoint settles it."""
        return self._settings.lanes or None

    @property
    def shuffle_seed(self) -> int:
        return self._settings.seed

    @property
    def num_streams(self) -> int:
        return len(self.streams)

    @property
    def stream_per_shard(self) -> NDArray[np.int64]:
        return np.array(self._samples.catalog.stream_of)

    @property
    def shards_per_stream(self) -> NDArray[np.int64]:
        return np.array(self._samples.catalog.shards_per_stream)

    @property
    def samples_per_stream(self) -> NDArray[np.int64]:
        return np.array([mirror.index.samples.sum() for mirror in self._samples.catalog.mirrors])

    @property
    def sample_offset_per_stream(self) -> NDArray[np.int64]:
        counts = self.samples_per_stream
        return np.cumsum(counts) - counts

    @property
    def cache_usage(self) -> int:
        """Bytes that the cache takes on this node: indexes, shards and downloads under way."""
        return self._samples.downloader.budget.usage()

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """Fetch a shard now, or else start to."""
        shard = range(self.num_shards)[shard_id]
        if blocking:
            self._samples.downloader.prepare(shard)
        elif not self._samples.catalog.is_ready()[shard]:
            Prefetcher(self._samples.downloader).fetch([shard])

    def evict_shard(self, shard_id: int) -> None:
        """Delete a shard's cached files. Source data stays, as does a shard that is arriving."""
        self._samples.downloader.budget.evict(range(self.num_shards)[shard_id])

    def evict_coldest_shard(self) -> None:
        """Evict the shard that was used longest ago."""
        self._samples.downloader.budget.evict_coldest()

    @property
    def _settings(self) -> OrderSettings:
        return self._passes.peek()[1].settings

    def _checkpoint(self, start: Start, position: int) -> dict[str, Any]:
        return checkpoint.to_dict(replace(start, position=position), self._samples.catalog)

    def _world(self) -> World:
        if get_worker_info() and self._parents_world:
            parent, world = self._parents_world
            if parent == consuming_process():
                return world
        return World.detect()

    def _topology(self) -> Topology:
        world, copies = self._world(), self.replication or 1
        if world.num_ranks % copies:
            raise ValueError(f"replication={copies} does not divide the {world.num_ranks} ranks.")
        return Topology(world.num_nodes, world.num_ranks // copies, world.rank // copies)

    def _samples_per_rank(self, batch_size: int | None, drop_last: bool) -> int:
        size, ranks = self.epoch_size, self._topology().ranks
        if drop_last:
            return size // (ranks * (batch_size or 1)) * (batch_size or 1)
        return -(-size // ranks)

    def _begin(self, batch_size: int | None, drop_last: bool, by_loader: bool) -> Pass:
        topology, worker = self._topology(), get_worker_info()
        if batch_size is None:
            if topology.ranks > 1 or (worker and worker.num_workers > 1) or drop_last:
                raise ValueError(
                    "Pass the loader's batch_size to StreamingDataset too, or use "
                    "StreamingDataLoader: several ranks, several workers and drop_last need it."
                )
            # Alone, the order is the same for any batch size, so this only sets how much is read.
            fitting = _UNBATCHED_BYTES // self._samples.mean_bytes
            batch_size = max(1, min(_UNBATCHED_SAMPLES, fitting))

        def plan_of(start: Start) -> Pass:
            return Pass(start, self._planner.size(start), topology, batch_size, drop_last)

        def settle(start: Start, named: bool) -> Start:
            start = start.on_nodes(topology.nodes)
            if start.position and not named and not plan_of(start).dealer().steps:
                start = start.of_epoch(start.epoch + 1)
            self._planner.check_cache_fits(plan_of(start))
            return start

        plan = plan_of((self._passes.begin if by_loader else self._passes.begin_or_join)(settle))
        if not worker or worker.id == 0:
            self._planner.warn_of_repeated_fetches(plan)
        return plan

    def _raw_batches(self, plan: Pass) -> Generator[tuple[Run, slice], None, None]:
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return read_batches(self._samples, self._planner, plan, first, stride, self.predownload)

    def _sample_batches(self, plan: Pass) -> Generator[list[Any], None, None]:
        transforms = self._overrides("__getitem__", "get_item")
        with closing(self._raw_batches(plan)) as batches:
            for run, part in batches:
                yield self._transformed(run, part) if transforms else run.samples(part)

    def _transformed(self, run: Run, part: slice) -> list[Any]:
        """Through `__getitem__`, with the samples decoded together beforehand."""
        ids = run.ids(part)
        try:
            self._at_hand = dict(zip(ids.tolist(), run.samples(part), strict=True))
        except ValueError:
            self._at_hand = {}  # `get_item` raises it again, where the subclass may handle it.
        try:
            return [self[sample_id] for sample_id in ids]
        finally:
            self._at_hand = {}

    def _overrides(self, *names: str) -> bool:
        """Whether a subclass or a patch has replaced any of these methods."""
        return any(getattr(getattr(self, n), "__func__", None) is not _ORIGINALS[n] for n in names)


_ORIGINALS = {n: getattr(StreamingDataset, n) for n in ("__getitem__", "get_item", "__iter__")}
