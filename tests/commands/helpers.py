import json

from streaming import MDSWriter
from streaming.storage import open_store
from streaming_writer import head

CODECS = [None, "zstd:5", "gz", "bz2", "br:1", "snappy"]


def write_samples(out, columns, samples, **options):
    with MDSWriter(out=out, columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return out


def read(folder, name):
    with open_store(folder).open(name) as download:
        return b"".join(iter(lambda: download.read(1 << 20), b""))


def ids(data):
    return [sample["id"] for sample in head(data, 10**6)]


def strict_lines(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.split("\n")[:-1]]
