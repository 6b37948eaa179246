"""Convert a corpus, put it on S3, train on two nodes, kill the job, and resume it on one."""

import argparse
import json
import logging
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import tokenize
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import mean

import boto3
from job import Job, Topology
from tally import Count, count_downloads, count_samples, shard_requests

from streaming.storage import Store, StoreError, join, open_store

FIRST = Topology(nodes=2, ranks_per_node=2, workers=1, batch_size=16)
SECOND = Topology(nodes=1, ranks_per_node=2, workers=2, batch_size=32)
CHECKPOINT_EVERY = 20
KILL_AT = 67
LINES_PER_SAMPLE = 10


@contextmanager
def embedded_s3() -> Iterator[str]:
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        S3_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="demo",
        AWS_SECRET_ACCESS_KEY="demo",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy="127.0.0.1",
    )
    try:
        boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="demo")
        yield "s3://demo"
    finally:
        server.stop()


@contextmanager
def scratch_prefix(url: str) -> Iterator[Store]:
    """A new prefix under `url`, emptied afterwards."""
    store = open_store(join(url, f"mds-demo-{uuid.uuid4().hex[:12]}"))
    try:
        yield store
    finally:
        for name, _ in list(store.files()):
            store.delete(name)


def write_corpus(path: Path) -> list[str]:
    texts = []
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with tokenize.open(source) as file:
            lines = file.readlines()
        for start in range(0, len(lines), LINES_PER_SAMPLE):
            texts.append("".join(lines[start : start + LINES_PER_SAMPLE]))
    path.write_text("".join(json.dumps({"id": i, "text": t}) + "\n" for i, t in enumerate(texts)))
    return texts


def describe(job: Job) -> None:
    steps, shards = job.notes("steps"), [n["name"] for n in shard_requests(job.notes("gets"))]
    numbers = [note["step"] for note in steps]
    first, last = min(numbers), max(numbers)
    losses = [mean(n["loss"] for n in steps if n["step"] == step) for step in (first, last)]
    samples = sum(len(note["ids"]) for note in steps)
    rate = samples / max(note["seconds"] for note in steps)
    print(f"  steps {first} to {last}, loss {losses[0]:.2f} to {losses[1]:.2f}")
    print(f"  {samples:,} samples at {rate:,.0f} a second, training included")
    print(f"  {len(shards)} downloads of {len(set(shards))} shards")


def demonstrate(store: Store, folder: Path) -> list[Count]:
    print("1. Converting the Python standard library's sources")
    texts = write_corpus(folder / "corpus.jsonl")
    convert = [sys.executable, "-m", "streaming_writer", "convert", folder / "corpus.jsonl"]
    if subprocess.call([*convert, store.url, "--compression=zstd", "--size-limit=256kb"]):
        sys.exit(1)
    shards = sum(name.startswith("shard.") for name, _ in store.files())
    arguments = [
        f"--remote={store.url}",
        f"--checkpoint={folder / 'checkpoint.pt'}",
        f"--checkpoint-every={CHECKPOINT_EVERY}",
    ]

    print(f"\n2. Training: {FIRST}")
    with Job(folder / "first", FIRST, arguments, hold_at=KILL_AT) as first:
        first.wait_until_held()
        killed = first.kill()
    describe(first)
    print(f"  kill -9 of all {killed} processes")

    print(f"\n3. Resuming, with an empty cache: {SECOND}")
    with Job(folder / "second", SECOND, arguments) as second:
        second.wait_until_finished()
    describe(second)

    return count_samples(
        texts,
        first.notes("steps"),
        second.notes("steps"),
        saved_step=KILL_AT - KILL_AT % CHECKPOINT_EVERY,
        global_batch=SECOND.ranks * SECOND.batch_size,
        ranks=SECOND.ranks,
    ) + count_downloads([first.notes("gets"), second.notes("gets")], shards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="s3://bucket/prefix, in place of an embedded server")
    url = parser.parse_args().url
    if url and not url.startswith("s3://"):
        parser.error("the URL must start with s3://")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that the job ends too.

    with (
        nullcontext(url) if url else embedded_s3() as location,
        scratch_prefix(location) as store,
        tempfile.TemporaryDirectory(prefix="mds-demo-") as folder,
    ):
        counts = demonstrate(store, Path(folder))

    print(f"\n{'4. Counting':<50}{'found':>8}{'expected':>10}")
    for what, found, expected in counts:
        print(f"  {what:<48}{found:>8,}{expected:>10,}  {'ok' if found == expected else 'WRONG'}")
    if any(count.found != count.expected for count in counts):
        sys.exit("A count is wrong.")


if __name__ == "__main__":
    try:
        main()
    except StoreError as error:
        sys.exit(str(error))
