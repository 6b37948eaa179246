"""The layout of a shard file, built up sample by sample."""

from array import array
from collections import deque

import numpy as np

_CHUNK_BYTES = 1 << 20
_LARGE_SAMPLE = 1 << 16


class ShardBuilder:
    """Gathers encoded samples. `size` is the length that the file has so far."""

    def __init__(self, config: bytes) -> None:
        self.size = 8 + len(config)
        self._config = config
        self._lengths = array("I")
        self._chunks: deque[bytes] = deque()
        # Small pieces are joined now and then: each object costs memory, and later a system call.
        self._loose: list[bytes] = []
        self._join_at = _CHUNK_BYTES

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, pieces: list[bytes], length: int) -> None:
        self._lengths.append(length)
        self.size += length + 4
        if length >= _LARGE_SAMPLE:
            self._join()
            self._chunks += pieces
        else:
            self._loose += pieces
            if self.size >= self._join_at or len(self._loose) > 8192:
                self._join()

    def take_file(self) -> deque[bytes]:
        """The whole file in pieces. The builder is then spent."""
        self._join()
        start = 4 * len(self) + 8 + len(self._config)
        header = np.empty(len(self) + 2, "<u4")
        header[:2] = len(self), start
        header[2:] = start + np.cumsum(self._lengths, dtype=np.int64)
        self._chunks.appendleft(header.tobytes() + self._config)
        return self._chunks

    def _join(self) -> None:
        if self._loose:
            self._chunks.append(b"".join(self._loose))
            self._loose.clear()
        self._join_at = self.size + _CHUNK_BYTES
