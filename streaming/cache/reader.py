"""Planned reads: the bytes of whole batches, from shards that are fetched whole."""

import mmap
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from streaming.cache.budget import NextUses
from streaming.cache.downloader import Downloader
from streaming.cache.system import is_network_device, open_file_limit
from streaming.cache.transfer import damaged_shard
from streaming.format.errors import FormatError
from streaming.format.shard_layout import Span, check_table, read_sample, unpack_span

_MAX_MAPS = 2048
_RECHECK_SECONDS = 0.01


class BatchReader:
    """Maps the shards in use. `on_miss` is called before it waits for a download.

    It reads with `pread` instead past its share of descriptors, on network file systems, where a
    vanished file under a map is a SIGBUS, and under a tight cache limit, where the maps of an idle
    process would keep the others from evicting.
    """

    def __init__(
        self, downloader: Downloader, next_uses: NextUses | None, on_miss: Callable[[], None]
    ) -> None:
        self._downloader = downloader
        self._catalog = downloader.catalog
        self._next_uses = next_uses
        self._on_miss = on_miss
        self._maps: dict[int, mmap.mmap] = {}
        self._max_maps = 0 if downloader.budget.is_tight else min(_MAX_MAPS, open_file_limit() // 8)
        self._checked_at = 0.0

    def read(self, shards: list[int], rows: list[int]) -> tuple[list[Any], list[Span]]:
        """For each sample, a buffer and its place in that buffer."""
        if (now := time.monotonic()) - self._checked_at > _RECHECK_SECONDS:
            # Reading a map past the end of a file that somebody truncated would be a SIGBUS.
            self._maps = {shard: m for shard, m in self._maps.items() if m.size() == len(m)}
            self._checked_at = now
        try:
            maps = list(map(self._maps.__getitem__, shards))
        except KeyError:
            pass
        else:
            return maps, [unpack_span(m, 4 * row + 4) for m, row in zip(maps, rows, strict=False)]
        return self._open_and_read(shards, rows)

    def keep_only(self, shards: Collection[int]) -> None:
        self._maps = {shard: m for shard, m in self._maps.items() if shard in shards}

    def _open_and_read(self, shards: list[int], rows: list[int]) -> tuple[list[Any], list[Span]]:
        places = defaultdict(list)
        for place, shard in enumerate(shards):
            places[shard].append(place)
        found: list[Any] = [None] * len(shards)

        def read_from(shard: int, fd: int | None) -> None:
            samples = self._read_rows(shard, fd, [rows[place] for place in places[shard]])
            for place, sample in zip(places[shard], samples, strict=True):
                found[place] = sample

        missing = []
        for shard in places:
            mirror, number = self._catalog.find(shard)
            if shard in self._maps:
                read_from(shard, None)
            elif (fd := mirror.open(number)) is not None:
                read_from(shard, fd)
            else:
                missing.append(shard)
        if missing:
            self._on_miss()
        for shard in missing:
            read_from(shard, self._downloader.open(shard, self._next_uses))
        return [buffer for buffer, _ in found], [span for _, span in found]

    def _read_rows(self, shard: int, fd: int | None, rows: list[int]) -> list[tuple[Any, Span]]:
        """Closes `fd`, which is None for a shard that is mapped already."""
        if fd is not None:
            samples, size = int(self._catalog.samples[shard]), int(self._catalog.raw_bytes[shard])
            try:
                if len(self._maps) >= self._max_maps or is_network_device(os.fstat(fd).st_dev):
                    read = partial(os.pread, fd)
                    datas = [read_sample(read, row, samples, size) for row in rows]
                    return [(data, (0, len(data))) for data in datas]
                mapped = mmap.mmap(fd, size, access=mmap.ACCESS_READ)
                check_table(mapped, samples, size)
                self._maps[shard] = mapped
            except FormatError as error:
                mirror, number = self._catalog.find(shard)
                raise damaged_shard(mirror.url_of(number), error) from None
            finally:
                os.close(fd)
        mapped = self._maps[shard]
        return [(mapped, unpack_span(mapped, 4 * row + 4)) for row in rows]
