"""A mix of 16 streams and a split, beside one plain stream; and the start of 1,000 streams."""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.workloads import WORKLOADS, Workload
from streaming import MDSWriter, Stream, StreamingDataLoader, StreamingDataset

STREAMS, REPEATS, TARGET = 16, 15, 0.8


def write(folder: Path, workload: Workload, samples: range) -> Path:
    with MDSWriter(columns=workload.columns, out=folder) as writer:
        for i in samples:
            writer.write({"id": i, workload.payload: workload.make_payload(i)})
    return folder


def rate(loader: Any, workload: Workload) -> float:
    start = time.perf_counter()
    count = sum(len(workload.ids(batch)) for batch in loader)
    assert count == len(loader.dataset)
    return count / (time.perf_counter() - start)


def compare(root: Path, workload: Workload) -> None:
    count = 4 * workload.count
    plain = StreamingDataset(local=write(root / "all", workload, range(count)), shuffle=True)
    streams = [
        Stream(local=write(root / f"{n}", workload, range(n, count, STREAMS)), proportion=16 + n)
        for n in range(STREAMS)
    ]
    datasets = [plain, StreamingDataset(streams=streams, shuffle=True)]
    datasets.append(plain.train_test_split(0.1)["train"])
    loaders = [StreamingDataLoader(dataset, 64) for dataset in datasets]
    # Twice in a row, since a process keeps only its latest pass's maps.
    rounds = [[[rate(x, workload) for _ in range(2)][1] for x in loaders] for _ in range(REPEATS)]
    ratios = [median(rates[n] / rates[0] for rates in rounds) for n in (1, 2)]
    cells = [f"{ratio:.2f}{'' if ratio >= TARGET else ' (MISSED)'}" for ratio in ratios]
    print(f"| {workload.name} | {median(r[0] for r in rounds):,.0f} | {' | '.join(cells)} |")


def start_many(root: Path) -> None:
    original = write(root / "small", WORKLOADS["text"], range(100))
    streams = [
        Stream(remote=shutil.copytree(original, root / f"{n}"), local=root / f"c{n}", repeat=1)
        for n in range(1000)
    ]
    start = time.perf_counter()
    next(iter(StreamingDataLoader(StreamingDataset(streams=streams, shuffle=True), 64)))
    print(f"\n1,000 weighted streams, cold: first batch after {time.perf_counter() - start:.1f} s.")


def main() -> None:
    print("| Workload | One stream, samples/s | 16 streams | A 90% split |\n|---|--:|--:|--:|")
    for name in ("tokens", "text"):
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), WORKLOADS[name])
    with tempfile.TemporaryDirectory() as folder:
        start_many(Path(folder))


if __name__ == "__main__":
    main()
