"""What the two jobs did, counted from their notes, beside what they should have done."""

import zlib
from collections import Counter
from typing import Any, NamedTuple

Notes = list[dict[str, Any]]


class Count(NamedTuple):
    what: str
    found: int
    expected: int


def count_samples(
    texts: list[str], killed: Notes, resumed: Notes, saved_step: int, global_batch: int, ranks: int
) -> list[Count]:
    """`ranks` is the resumed job's, whose last step is padded to give each rank a like share."""
    # Steps after the checkpoint died with the model that they trained, and are taken again.
    kept = [note for note in killed if note["step"] <= saved_step] + resumed
    lost_steps = {note["step"] for note in killed if note["step"] > saved_step}
    last_step = max(note["step"] for note in kept)
    seen = Counter(i for note in kept for i in note["ids"])
    early = Counter(i for note in kept if note["step"] < last_step for i in note["ids"])
    checksums = {i: zlib.crc32(text.encode()) for i, text in enumerate(texts)}
    altered = sum(
        checksums.get(i) != checksum
        for note in killed + resumed
        for i, checksum in zip(note["ids"], note["checksums"], strict=True)
    )
    alike = sum(_ids(killed, step) == _ids(resumed, step) for step in lost_steps)
    padding = -(len(texts) % global_batch) % ranks
    return [
        Count("steps in the epoch", last_step, -(-len(texts) // global_batch)),
        Count("samples seen", len(seen.keys() & checksums.keys()), len(texts)),
        Count("repeats before the last step", early.total() - len(early), 0),
        Count("repeats in all (the last step's padding)", seen.total() - len(seen), padding),
        Count("samples that differ from the source", altered, 0),
        Count("lost steps taken again with the same samples", alike, len(lost_steps)),
    ]


def count_downloads(jobs: list[Notes], shards: int) -> list[Count]:
    by_node = Counter(
        (job, note["node"], note["name"])
        for job, notes in enumerate(jobs)
        for note in shard_requests(notes)
    )
    return [
        Count("shards downloaded", len({name for _, _, name in by_node}), shards),
        Count("most downloads of one shard by one node", max(by_node.values(), default=0), 1),
    ]


def shard_requests(notes: Notes) -> Notes:
    return [note for note in notes if note["name"].startswith("shard.")]


def _ids(notes: Notes, step: int) -> list[int]:
    return sorted(i for note in notes if note["step"] == step for i in note["ids"])
