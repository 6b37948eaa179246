"""Functions of mosaicml-streaming's `streaming.base.util`."""

import os
import warnings
from typing import Any

from streaming.writer.merging import merge_parts

__all__ = ["merge_index"]


def merge_index(*args: Any, **kwargs: Any) -> None:
    """Write one index.json over the datasets that several writers made below `out`.

        merge_index(out, keep_local=True, download_timeout=60)
        merge_index(index_file_urls, out, keep_local=True, download_timeout=60)

    The first form takes every folder below `out`, in natural order. The second takes a list of
    index files, in its order. `out` and each index file are a path, a URL or a pair
    (local, remote). With `keep_local=False`, a pair gets only the remote index. Nothing is deleted.
    """
    listed = "index_file_urls" in kwargs or (args and isinstance(args[0], list))
    (_merge_listed if listed else _merge_below)(*args, **kwargs)


def _merge_below(out: Any, keep_local: bool = True, download_timeout: float = 60) -> None:
    _merge_listed(None, out, keep_local, download_timeout)


def _merge_listed(
    index_file_urls: list[Any] | None,
    out: Any,
    keep_local: bool = True,
    download_timeout: float = 60,
) -> None:
    merge_parts(
        _places(out)[::-1],
        None if index_file_urls is None else [_places(url) for url in index_file_urls],
        write_copy=keep_local,
        on_mixed_columns=warnings.warn,
        timeout=download_timeout,
    )


def _places(value: Any) -> list[str]:
    pair = value if isinstance(value, tuple | list) else (value, None)
    if len(pair) != 2 or not any(pair):
        raise ValueError("merge_index takes a path, a URL, or a pair (local, remote).")
    return list(dict.fromkeys(os.fspath(place) for place in pair if place))
