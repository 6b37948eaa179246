"""Writing a dataset to a folder: us, the other writers and the limits, side by side."""

import argparse
import os
import platform
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.child import ROOT, Child, ContenderError
from benchmarks.workloads import WORKLOADS
from benchmarks.write_runner import BATCH_ROWS, ZSTD_LEVEL

PEERS = {"mosaic": "mosaicml-streaming", "litdata": "litdata"}
PEER_TARGET, FILE_TARGET, CODEC_TARGET = 3, 0.7, 0.8
FILE, UNSYNCED, CODEC = "a file, with fsync", "a file, no fsync", "the codec alone"
ZSTD_SCALE = 4  # Nothing overlaps with the first shard and the last, so there must be many.
OURS = ("`write`", "`write_batch`")


@dataclass
class Entrant:
    label: str
    process: str
    way: str
    """Names a method of the process's Runner."""
    candidates: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    """The settings to try. After tuning, only the best."""
    seconds: list[float] = field(default_factory=list)


def entrants(workload: str, zstd: bool) -> list[Entrant]:
    ours = [Entrant(label, "ours", label.strip("`")) for label in OURS]
    if zstd:
        return [*ours, Entrant(CODEC, "ours", "codec", [{"own_threads": b} for b in (True, False)])]
    layouts = product(("8MB", "64MB"), (True, False) if workload == "tokens" else (False,))
    chunks = [{"chunk_bytes": size, "tokens_loader": tokens} for size, tokens in layouts]
    return [
        *ours,
        Entrant(PEERS["mosaic"], "mosaic", "write", [{"size_limit": s} for s in ("8mb", "64mb")]),
        Entrant(PEERS["litdata"], "litdata", "litdata", chunks),
        Entrant(FILE, "ours", "file", [{"fsync": True}]),
        Entrant(UNSYNCED, "ours", "file", [{"fsync": False}]),
    ]


def race(field: list[Entrant], children: dict[str, Child], repeats: int) -> list[int]:
    """Fills in the seconds. Returns the raw and the stored size of our shards."""

    def measure(entrant: Entrant, settings: dict[str, Any]) -> float:
        return children[entrant.process].call("measure", way=entrant.way, settings=settings)

    for entrant in field:
        child = children[entrant.process]
        if len(entrant.candidates) > 1:
            entrant.candidates = [min(entrant.candidates, key=lambda s: measure(entrant, s))]
        measure(entrant, entrant.candidates[0])
        if entrant.label in OURS:
            sizes = child.call("keep_shards")
        if entrant.label in (*OURS, *PEERS.values()):
            child.call("check", settings=entrant.candidates[0])
    for repeat in range(repeats):
        # Taking turns, from a moving start, spreads the machine's drift over everyone.
        first = repeat % len(field)
        for entrant in field[first:] + field[:first]:
            entrant.seconds.append(measure(entrant, entrant.candidates[0]))
    return sizes


def rows(workload: str, field: list[Entrant], count: int, size: int) -> list[str]:
    seconds = {entrant.label: median(entrant.seconds) for entrant in field}
    peer = min((seconds[label] for label in PEERS.values() if label in seconds), default=None)
    if CODEC in seconds:
        bases = [(seconds[CODEC], CODEC_TARGET)]
    else:
        bases = [(peer, PEER_TARGET), (seconds[FILE], FILE_TARGET), (seconds[UNSYNCED], None)]
    lines = []
    for entrant in field:
        own = seconds[entrant.label]
        met = any(base and target and base / own >= target for base, target in bases)
        cells = [
            workload,
            entrant.label,
            f"{count / own:,.0f}",
            f"{size / own / 1e6:,.0f}",
            " to ".join(f"{size / pick(entrant.seconds) / 1e6:,.0f}" for pick in (max, min)),
            *(f"{base / own:.2f}" if base else "" for base, _ in bases),
            ("met" if met else "MISSED") if entrant.label in OURS else "",
            ", ".join(f"{name}={value}" for name, value in entrant.candidates[0].items()),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def heading(zstd: bool) -> list[str]:
    title = f"Plain. Target: {PEER_TARGET}x the faster peer, or {FILE_TARGET} of {FILE}, as ours."
    ratios = ["x faster peer", "of file, fsync", "of file, no fsync"]
    if zstd:
        title, ratios = f"zstd:{ZSTD_LEVEL}. Target: {CODEC_TARGET} of {CODEC}.", ["of codec"]
    names = ["Workload", "Writer", "Samples/s", "MB/s", "Range", *ratios, "Target", "Settings"]
    return [
        title,
        "",
        f"| {' | '.join(names)} |",
        "|---|---|" + "--:|" * (3 + len(ratios)) + "---|---|",
    ]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.write", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=("tokens", "text"), default=["tokens", "text"])
    add("--tables", nargs="+", choices=("plain", "zstd"), default=["plain", "zstd"])
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--repeats", type=int, default=5)
    add("--scale", type=float, default=1.0, help="multiplies the number of samples")
    add("--peers-python", type=Path, default=ROOT / ".venv-peers/bin/python")
    add("--scratch", help="where to write the data (default: the temp folder)")
    options = parser.parse_args()
    if min(options.repeats, options.scale) <= 0:
        parser.error("--repeats and --scale must be positive")
    if options.peers and not options.peers_python.exists():
        parser.error(f"{options.peers_python} does not exist: run `make peers`")
    return options


def run(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.scratch)))
        scratch, children = scratch.absolute(), {}
        for name in dict.fromkeys(["ours", *options.peers]):
            python = options.peers_python if name in PEERS else Path(sys.executable)
            child = Child(name, python.absolute(), scratch, runner="benchmarks.write_runner")
            children[name] = stack.enter_context(closing(child))
        for zstd in (table == "zstd" for table in options.tables):
            lines, notes = heading(zstd), []
            for workload in options.workloads:
                scale = options.scale * (ZSTD_SCALE if zstd else 1)
                count = max(1, round(WORKLOADS[workload].count * scale))
                field = [e for e in entrants(workload, zstd) if e.process in children]
                for name in {entrant.process for entrant in field}:
                    task = {"workload": workload, "count": count, "zstd": zstd}
                    children[name].call("prepare", folder=str(scratch / name), **task)
                raw, stored = race(field, children, options.repeats)
                lines += rows(workload, field, count, raw)
                notes.append(f"{workload}: {raw / 1e6:,.0f} MB, stored in {stored / 1e6:,.0f}.")
            print(*lines, "", " ".join(notes), "", sep="\n", flush=True)
        versions = [
            f"{PEERS[name]} {children[name].call('version', distribution=PEERS[name])}"
            for name in options.peers
        ]
    machine = [f"{os.cpu_count()} cores", platform.machine(), f"Python {platform.python_version()}"]
    print(
        f"Medians of {options.repeats} interleaved repeats; {BATCH_ROWS} rows a batch, scale "
        f"{options.scale:g}. The peers do not fsync. {', '.join(machine + versions)}."
    )


if __name__ == "__main__":
    try:
        run(parse_options())
    except ContenderError as error:
        sys.exit(str(error))
