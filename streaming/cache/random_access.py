"""Unplanned reads of single samples, which fetch no more than they need."""

import os
from collections import Counter
from functools import partial

from streaming.cache.downloader import Downloader
from streaming.cache.mirror import Mirror
from streaming.cache.transfer import damaged_shard
from streaming.format.errors import FormatError
from streaming.format.shard_layout import read_sample

# A request takes about as long as moving this much, so a smaller shard is simply fetched.
_SMALL_SHARD = 256 * 1024
_RANGED_READS_PER_SHARD = 32


class RandomReader:
    def __init__(self, downloader: Downloader) -> None:
        self._downloader = downloader
        self._ranged_reads: Counter[int] = Counter()
        self._versions: dict[int, str] = {}

    def read(self, shard: int, row: int) -> bytes:
        catalog = self._downloader.catalog
        mirror, number = catalog.find(shard)
        samples, size = int(catalog.samples[shard]), int(catalog.raw_bytes[shard])
        fd = mirror.open(number)
        if fd is None and not self._is_worth_a_ranged_read(shard):
            fd = self._downloader.open(shard)
            del self._ranged_reads[shard]
        try:
            if fd is not None:
                return read_sample(partial(os.pread, fd), row, samples, size)
            self._ranged_reads[shard] += 1
            return read_sample(partial(self._read_range, mirror, number, shard), row, samples, size)
        except FormatError as error:
            raise damaged_shard(mirror.url_of(number), error) from None
        finally:
            if fd is not None:
                os.close(fd)

    def _is_worth_a_ranged_read(self, shard: int) -> bool:
        mirror, number = self._downloader.catalog.find(shard)
        index = mirror.index
        return bool(
            not mirror.source.validate_hash  # A hash covers only the whole file.
            and not index.zip_bytes[number]
            and index.raw_bytes[number] > _SMALL_SHARD
            and self._ranged_reads[shard] < min(_RANGED_READS_PER_SHARD, index.samples[number] // 2)
            and not (mirror.attachment.folder.root / index.files(number)[0].basename).exists()
        )

    def _read_range(self, mirror: Mirror, number: int, shard: int, count: int, start: int) -> bytes:
        source, raw = mirror.source, mirror.index.files(number)[0]

        def attempt() -> bytes:
            with source.store.open(raw.basename, start, count) as download:
                size, version = download.stat
                if size != raw.bytes:
                    raise FormatError(f"it has {size:,} bytes, where the index says {raw.bytes:,}")
                if self._versions.setdefault(shard, version) != version:
                    raise source.changed()
                data = bytearray()
                while len(data) < count and (piece := download.read(count - len(data))):
                    data += piece
                return bytes(data)

        return source.retrying(attempt)
