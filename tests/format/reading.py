"""A reader that follows the specification in few lines, apart from the library's own."""

import io
import json
import struct

from streaming.format.compression import get_codec
from streaming.format.encodings import get_encoding
from streaming.format.hashes import new_hash


def load_index(folder):
    return json.loads((folder / "index.json").read_bytes())


def _checked(data, record):
    assert len(data) == record["bytes"]
    for name, digest in record["hashes"].items():
        state = new_hash(name)
        state.update(data)
        assert state.hexdigest() == digest
    return data


def raw_shard(folder, entry):
    stored = entry["zip_data"] or entry["raw_data"]
    data = _checked((folder / stored["basename"]).read_bytes(), stored)
    if entry["compression"]:
        codec = get_codec(entry["compression"])
        data = b"".join(codec.decompress(io.BytesIO(data).read, entry["raw_data"]["bytes"]))
    return _checked(data, entry["raw_data"])


def read_samples(folder):
    samples = []
    for entry in load_index(folder)["shards"]:
        file = io.BytesIO(raw_shard(folder, entry))
        count = entry["samples"]
        stored_count, *offsets = struct.unpack(f"<{count + 2}I", file.read(4 * count + 8))
        assert stored_count == count
        file.seek(offsets[0])
        for end in offsets[1:]:
            sizes = [s or int.from_bytes(file.read(4), "little") for s in entry["column_sizes"]]
            columns = zip(entry["column_names"], entry["column_encodings"], sizes, strict=True)
            samples.append({n: get_encoding(e).decode(file.read(s)) for n, e, s in columns})
            assert file.tell() == end
    return samples


def assert_same_dataset(ours, theirs):
    """Equal byte for byte, but for the compressed bytes, which vary with the codec's version."""
    assert sorted(p.name for p in ours.iterdir()) == sorted(p.name for p in theirs.iterdir())
    indexes = load_index(ours), load_index(theirs)
    for our_entry, their_entry in zip(*(index["shards"] for index in indexes), strict=True):
        assert raw_shard(ours, our_entry) == raw_shard(theirs, their_entry)
        if our_entry["zip_data"]:
            their_entry["zip_data"] |= {k: our_entry["zip_data"][k] for k in ("bytes", "hashes")}
    if any(entry["zip_data"] for entry in indexes[0]["shards"]):
        assert (ours / "index.json").read_text() == json.dumps(indexes[1])
    else:
        assert (ours / "index.json").read_bytes() == (theirs / "index.json").read_bytes()
