"""One job for each shard, on threads: fetching, hashing and unpacking all release the GIL."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_QUEUED = 1024


def for_each(job: Callable[[T], R], items: Sequence[T], workers: int | None) -> Iterator[R]:
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be 1 or more, not {workers}.")
    with ThreadPoolExecutor(workers or min(16, (os.cpu_count() or 1) + 4)) as pool:
        for start in range(0, len(items), _QUEUED):
            yield from pool.map(job, items[start : start + _QUEUED])
