"""Start-up time and memory on a huge index, and memory over a long epoch."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from streaming import MDSWriter

SAMPLES_PER_SHARD = 10_000
MB = 1e6
_LINKS_PER_FILE = 50_000  # ext4 allows 65,000.


def write_dataset(folder: Path, shards: int, sample_bytes: int) -> None:
    """One real shard under many names, so that a billion samples fit on any disk."""
    options: dict[str, Any] = {"hashes": ["xxh3_64"], "size_limit": None}
    with MDSWriter(columns={"id": "int", "data": "bytes"}, out=folder, **options) as writer:
        for number in range(SAMPLES_PER_SHARD):
            writer.write({"id": number, "data": bytes(sample_bytes)})
    (entry,) = json.loads((folder / "index.json").read_text())["shards"]
    entries, original = [entry], folder / entry["raw_data"]["basename"]
    for shard in range(1, shards):
        path = folder / f"shard.{shard:05}.mds"
        if shard % _LINKS_PER_FILE:
            os.link(original, path)
        else:
            path.write_bytes(original.read_bytes())
            original = path
        entries.append(entry | {"raw_data": entry["raw_data"] | {"basename": path.name}})
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))


def own_memory(process: psutil.Process) -> int:
    """Leaves out mapped files: their pages are the page cache's, and the node shares them."""
    info = process.memory_info()
    return int(info.rss - info.shared)


def peak_resident() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def first_batch(remote: str, local: str, fraction: str) -> dict[str, float]:
    import torch  # noqa: F401

    own, resident = own_memory(psutil.Process()), peak_resident()
    from streaming import StreamingDataLoader, StreamingDataset

    start = time.perf_counter()
    dataset = StreamingDataset(remote=remote, local=local, shuffle=True)
    loader = StreamingDataLoader(dataset, 64)
    if position := int(float(fraction) * dataset.num_samples):
        loader.load_state_dict(dataset.state_dict(position, True))
    batches = iter(loader)
    assert len(next(batches)["id"]) == 64
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "own at start": own, "resident": peak_resident() - resident}


def long_epoch(remote: str, local: str, fraction: str) -> dict[str, list[int]]:
    """The own memory of the loop and two workers, after each tenth."""
    from streaming import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(remote=remote, local=local, shuffle=True, shuffle_block_size="320k")
    loader = StreamingDataLoader(dataset, 1024, num_workers=2)
    readings, this = [], psutil.Process()
    for step, _ in enumerate(loader, 1):
        if step % (len(loader) // 10 - 1) == 0:
            readings.append(sum(map(own_memory, (this, *this.children()))))
    return {"readings": readings}


def in_new_process(function: Any, remote: Path, local: str, fraction: float = 0) -> Any:
    code = (
        f"import json, sys; from benchmarks.scale import {function.__name__} as f; "
        "print(json.dumps(f(*sys.argv[1:])))"
    )
    command = [sys.executable, "-c", code, str(remote), local, str(fraction)]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            peak = max(peak, own_memory(child))
            time.sleep(0.005)
        result = json.load(child.stdout)
    return result | {"own": peak - result.get("own at start", 0)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--sample-bytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Shards | Samples | Start | First batch, s | Own memory, MB | With mapped files, MB |")
    print("|--:|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for shards in (options.shards // 10, options.shards):
            write_dataset(remote := Path(scratch, str(shards)), shards, options.sample_bytes)
            runs: dict[str, list[dict[str, float]]] = {}
            for _ in range(options.repeats):
                for name, fraction in (("cold", 0), ("cold, resumed at 90%", 0.9)):
                    with tempfile.TemporaryDirectory(dir=scratch) as local:
                        run = in_new_process(first_batch, remote, local, fraction)
                        runs.setdefault(name, []).append(run)
                        if not fraction:
                            run = in_new_process(first_batch, remote, local)
                            runs.setdefault("a second process", []).append(run)
            for name, found in runs.items():
                seconds, own, resident = (
                    median(run[key] for run in found) for key in ("seconds", "own", "resident")
                )
                print(
                    f"| {shards:,} | {shards * SAMPLES_PER_SHARD:,} | {name} | {seconds:.2f} "
                    f"| {own / MB:.0f} | {resident / MB:.0f} |"
                )

        shards = max(10, options.shards // 50)
        write_dataset(remote := Path(scratch, "long"), shards, 16)
        readings = in_new_process(long_epoch, remote, str(Path(scratch, "cache")))["readings"]
    print(
        f"\nOwn memory of the loop and 2 workers after each tenth of an epoch of "
        f"{shards * SAMPLES_PER_SHARD:,} samples, in MB:",
        ", ".join(f"{reading / MB:.0f}" for reading in readings),
    )


if __name__ == "__main__":
    main()
