"""One shard, from its store through the hash check and decompression into a temporary file."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from streaming.cache.meter import Meter
from streaming.cache.source import PIECE_SIZE, Source
from streaming.format.compression import get_codec
from streaming.format.errors import FormatError
from streaming.format.hashes import HASHES, new_hash
from streaming.format.index import FileInfo, Index
from streaming.format.shard_layout import check_table, table_size
from streaming.storage.retry import with_retries
from streaming.storage.store import Download, NotFoundError, TransientError

_FASTEST_FIRST = ("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", *HASHES)


class CancelledError(Exception):
    """Nobody needs this download any more."""


class _DamagedError(TransientError):
    """Worth another attempt: the damage may have happened on the way."""


def usable_hash(file: FileInfo, required: str | None = None) -> str | None:
    """The required hash, or else the cheapest that the index records."""
    if required is None:
        return next((name for name in _FASTEST_FIRST if name in file.hashes), None)
    if required not in file.hashes:
        raise ValueError(
            f"validate_hash={required!r}, but the index has only {sorted(file.hashes)} for "
            f"{file.basename}. Name one of those, or leave validate_hash out."
        )
    return required


def check_file(fd: int, raw: FileInfo, samples: int, hash_name: str | None) -> None:
    """Raises FormatError unless the open file is that uncompressed shard."""
    size = os.fstat(fd).st_size
    if size != raw.bytes:
        raise FormatError(f"it has {size:,} bytes, where the index says {raw.bytes:,}")
    check_table(os.pread(fd, table_size(samples), 0), samples, size)
    if hash_name:
        digest = new_hash(hash_name)
        for offset in range(0, size, PIECE_SIZE):
            digest.update(os.pread(fd, PIECE_SIZE, offset))
        _check_digest(raw, hash_name, digest.hexdigest())


def damaged_shard(where: object, cause: object) -> FormatError:
    return FormatError(
        f"Shard {where} is damaged, or is not the file that the index describes: "
        f"{str(cause).rstrip('.')}. Restore it, or write the dataset again."
    )


def stored_version(source: Source, index: Index, shard: int) -> str | None:
    """The version of the file that `transfer` would read now, or None if it is gone."""
    for file in filter(None, reversed(index.files(shard))):
        try:
            return source.retrying(partial(source.store.stat, file.basename)).version
        except NotFoundError:
            continue
    return None


def transfer(
    source: Source,
    index: Index,
    shard: int,
    raw_path: Path,
    zip_path: Path | None,
    cancelled: Callable[[], bool],
    meter: Meter,
) -> str:
    """Write the checked shard, and its compressed form if wanted. Returns the remote's version."""
    raw, zipped = index.files(shard)

    def attempt() -> str:
        if cancelled():
            raise CancelledError
        with ExitStack() as stack:
            out = stack.enter_context(open(raw_path, "w+b", buffering=PIECE_SIZE // 16))
            stored, download = _open_stored(stack, source, raw, zipped)
            copy = stack.enter_context(open(zip_path, "wb")) if zip_path and stored != raw else None
            try:
                download = _observed(download, out.fileno(), meter)
                reader = _CheckedReader(download, stored, source.validate_hash, copy, cancelled)
                if stored is raw:
                    pieces = iter(lambda: reader.read(PIECE_SIZE), b"")
                else:
                    codec = get_codec(index.schema(shard).compression or "")
                    pieces = codec.decompress(reader.read, raw.bytes)
                out.writelines(pieces)
                out.flush()
                unchecked = None if reader.hash_name else usable_hash(raw)
                check_file(out.fileno(), raw, int(index.samples[shard]), unchecked)
            except FormatError as error:
                damage = damaged_shard(source.store.url_of(stored.basename), error)
                raise _DamagedError(str(damage)) from error
            return download.stat.version

    try:
        return with_retries(attempt, source.retries, on_retry=lambda _: meter.add(retries=1))
    except _DamagedError as error:
        raise FormatError(str(error)) from error


def _observed(download: Download, fd: int, meter: Meter) -> Download:
    def read(count: int) -> bytes:
        os.utime(fd)  # Those who wait watch the file, which buffers keep still for long.
        data = download.read(count)
        meter.add(bytes_fetched=len(data))
        return data

    return Download(download.stat, read)


def _open_stored(
    stack: ExitStack, source: Source, raw: FileInfo, zipped: FileInfo | None
) -> tuple[FileInfo, Download]:
    stored = zipped or raw
    try:
        return stored, stack.enter_context(source.store.open(stored.basename))
    except NotFoundError as missing:
        if zipped is None:
            raise
        try:
            # A copy of a full cache is a dataset too, and holds the shards unpacked.
            return raw, stack.enter_context(source.store.open(raw.basename))
        except NotFoundError:
            raise missing from None


class _CheckedReader:
    """Holds a download to its size and hash, and never passes on more than the index allows."""

    def __init__(
        self,
        download: Download,
        file: FileInfo,
        required_hash: str | None,
        copy: BinaryIO | None,
        cancelled: Callable[[], bool],
    ) -> None:
        self.hash_name = usable_hash(file, required_hash)
        self._digest = new_hash(self.hash_name) if self.hash_name else None
        self._download, self._file, self._copy, self._cancelled = download, file, copy, cancelled
        self._received = 0

    def read(self, count: int) -> bytes:
        expected = self._file.bytes
        if 0 < self._received < expected and self._cancelled():
            raise CancelledError
        data = self._download.read(count)
        self._received += len(data)
        if self._received > expected or (not data and self._received < expected):
            size = max(self._download.stat.size, self._received)
            raise FormatError(f"it has {size:,} bytes, where the index says {expected:,}")
        if self._copy:
            self._copy.write(data)
        if self.hash_name and self._digest:
            self._digest.update(data)
            if not data:
                _check_digest(self._file, self.hash_name, self._digest.hexdigest())
        return data


def _check_digest(file: FileInfo, name: str, found: str) -> None:
    if found != file.hashes[name].lower():
        raise FormatError(
            f"its {name} hash is {found}, not the index's {file.hashes[name][:128]!r}"
        )
