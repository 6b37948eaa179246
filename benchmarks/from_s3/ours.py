"""Our dataset under our loader."""

from benchmarks.from_s3 import SAMPLES_PER_SHARD
from benchmarks.from_s3.mds import loader, write

__all__ = ["CANDIDATES", "RESUMING", "loader", "write"]

RESUMING = {"workers": 0}
CANDIDATES = [RESUMING, {"workers": 0, "shuffle_block_size": SAMPLES_PER_SHARD}, {"workers": 2}]
