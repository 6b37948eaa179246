"""Samples a second from warm local files, shuffled: us and the other loaders, side by side."""

import argparse
import os
import platform
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path

from benchmarks.child import ROOT, Child, ContenderError
from benchmarks.contenders import CONTENDERS
from benchmarks.photographs import write_jpegs
from benchmarks.report import Result, chart, table
from benchmarks.workloads import JPEG_FOLDER, WORKLOADS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.read", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--workers", nargs="+", type=int, default=[0, 2], help="worker counts (default: 0 2)")
    add("--batch-size", type=int, default=64)
    add("--repeats", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="least length of one measurement")
    add("--scale", type=float, default=1.0, help="multiplies the number of samples")
    add("--no-tune", dest="tune", action="store_false", help="use each one's first candidate")
    add("--quick", action="store_true", help="--scale 0.125 --repeats 3 --seconds 0.3 --no-tune")
    add("--peers-python", type=Path, default=ROOT / ".venv-peers/bin/python")
    add("--jpegs", type=Path, help="a folder of JPEG files (default: parts of five photographs)")
    add("--chart", help="a file to draw the results in")
    add("--scratch", help="where to write the data (default: the temp folder)")
    if parser.parse_args().quick:
        parser.set_defaults(scale=0.125, repeats=3, seconds=0.3, tune=False)
    options = parser.parse_args()
    if min(options.repeats, options.batch_size, options.scale) <= 0:
        parser.error("--repeats, --batch-size and --scale must be positive")
    if any(CONTENDERS[n].is_peer for n in options.contenders) and not options.peers_python.exists():
        parser.error(f"{options.peers_python} does not exist: run `make peers`")
    return options


def compare(
    children: dict[str, Child], workload: str, workers: int, data: str, options: argparse.Namespace
) -> list[Result]:
    results = []
    for name, child in children.items():
        print(f"{workload}, {workers} workers: preparing {name}", file=sys.stderr)
        count = WORKLOADS[workload].count * options.scale
        count *= CONTENDERS[name].share if workload in ("tokens", "text") else 1
        write, read = child.call(
            "prepare",
            workload=workload,
            count=max(options.batch_size, round(count)),
            folder=os.path.join(data, name),
            batch_size=options.batch_size,
            workers=workers,
            tune=options.tune,
        )
        results.append(Result(name, workload, workers, write | read))
    for repeat in range(options.repeats):
        print(f"{workload}, {workers} workers: repeat {repeat + 1}", file=sys.stderr)
        # Taking turns, from a moving start, spreads the machine's drift over everyone.
        first = repeat % len(results)
        for result in results[first:] + results[:first]:
            child = children[result.contender]
            result.rates.append(child.call("measure", min_seconds=options.seconds))
    for child in children.values():
        child.call("release")
    return results


def run(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=options.scratch))
        scratch = os.path.abspath(scratch)
        if options.jpegs:
            Path(scratch, JPEG_FOLDER).symlink_to(options.jpegs.absolute())
        elif "jpeg" in options.workloads:
            write_jpegs(options.peers_python, Path(scratch, JPEG_FOLDER))
        children, versions = {}, {"torch": metadata.version("torch")}
        for name in dict.fromkeys(options.contenders):
            python = options.peers_python if CONTENDERS[name].is_peer else Path(sys.executable)
            child = Child(name, python.absolute(), Path(scratch))
            children[name] = stack.enter_context(closing(child))
        for name, child in children.items():
            versions[CONTENDERS[name].distribution] = child.call("version")
        results = []
        for workload in options.workloads:
            with tempfile.TemporaryDirectory(dir=scratch) as data:
                for workers in options.workers:
                    results += compare(children, workload, workers, data, options)

    print(table(results))
    print(
        f"\nMedians of {options.repeats} interleaved repeats; batch {options.batch_size}, scale "
        f"{options.scale:g}, settings {'tuned' if options.tune else 'NOT tuned'}. "
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version}" for name, version in versions.items())
        + "."
    )
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    try:
        run(parse_options())
    except ContenderError as error:
        sys.exit(str(error))
