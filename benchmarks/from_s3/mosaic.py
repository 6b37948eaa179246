"""mosaicml-streaming. Each worker fetches one shard at a time, so it needs many."""

from benchmarks.from_s3.mds import loader, write

__all__ = ["CANDIDATES", "RESUMING", "loader", "write"]

RESUMING = {"workers": 2, "predownload": 4096}
CANDIDATES = [{"workers": 4, "predownload": 4096}, RESUMING, {"workers": 8}]
