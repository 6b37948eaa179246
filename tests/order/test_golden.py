"""Order version 1. Checkpoints depend on these values: never edit them, add a version."""

import hashlib
import json

import pytest

from streaming import StreamingDataLoader, StreamingDataset
from tests.datasets import ids_of, write_shards
from tests.ranks import Job

COUNTS = [(7 * shard) % 31 for shard in range(90)]
ORDERS = [
    ({}, "5dd63722a96ef9c6"),
    ({"num_canonical_nodes": 4}, "34b7406a0c86c447"),
    ({"shuffle": True}, "f2e67482d4f07814"),
    ({"shuffle": True, "shuffle_seed": 1, "shuffle_block_size": 70}, "d922f781b4cf5397"),
    ({"shuffle": True, "num_canonical_nodes": 1, "shuffle_block_size": 600}, "bfb16828049c7299"),
    ({"shuffle": True, "num_canonical_nodes": 6, "cache_limit": 30_000}, "8ca8777aa793a775"),
    ({"shuffle": True, "shuffle_algo": "perfect", "shuffle_block_size": 70}, "f4e5f46ca15e61e9"),
]
CHECKPOINT = {
    "epoch": 2,
    "sample_in_epoch": 400,
    "num_canonical_nodes": 2,
    "shuffle_seed": 3,
    "initial_physical_nodes": 1,
    "order_version": 1,
    "shuffle": True,
    "shuffle_algo": "window",
    "shuffle_block_size": 100,
    "window_cache_limit": None,
    "stream_shards": [90],
    "stream_fingerprints": ["2ad0c3a3f2a144533036d444"],
}
AFTER_CHECKPOINT = [1072, 1027, 154, 1147, 217, 769, 207, 251]


@pytest.fixture
def data(tmp_path):
    return write_shards(tmp_path / "data", COUNTS)


def digest(make):
    job = Job(make, 2, 2, batch_size=5)
    return hashlib.sha256(json.dumps([job.batches(), job.batches()]).encode()).hexdigest()[:16]


@pytest.mark.filterwarnings("ignore:With num_canonical_nodes")
@pytest.mark.parametrize(("options", "expected"), ORDERS)
def test_two_epochs_on_four_ranks(data, options, expected):
    assert digest(lambda: StreamingDataset(local=data, **options)) == expected


def test_a_stored_checkpoint_resumes(data):
    loader = StreamingDataLoader(StreamingDataset(local=data, shuffle=True), 8)
    loader.load_state_dict(CHECKPOINT)
    assert ids_of(loader)[0] == AFTER_CHECKPOINT
